"""Runs the self-test in a temporary OMLX_HOME, and prints a report that contains none of the user's names or paths."""

import dataclasses
import os
import platform
import tempfile
import time
from importlib import metadata
from pathlib import Path
from unittest import mock

import click

from omlx.cli.output import print_json, printable, styled
from omlx.core import VERSION, devices
from omlx.core.devices import host
from omlx.core.units import format_size

_COLOURS = {"ok": "green", "slow": "yellow", "mismatch": "red"}


def self_test(as_json: bool) -> bool:
    """Run the checks and print the report. Return whether all of them passed."""
    started = time.monotonic()
    devices.prepare()
    from omlx.cli.selftest import checks

    machine, results = _machine(), []
    if not as_json:
        click.echo("".join(f"{name:<9}{value}\n" for name, value in machine.items()))
    with tempfile.TemporaryDirectory(prefix="omlx-") as home, mock.patch.dict(os.environ, OMLX_HOME=home):
        for result in checks.run(Path(home, "models")):
            results.append(result)
            if not as_json:
                level = styled(result.level.ljust(9), fg=_COLOURS[result.level])
                click.echo(f"{level}{result.model:<13}{result.check:<29}{printable(result.detail)}")
    num_failed, seconds = sum(result.level == "mismatch" for result in results), time.monotonic() - started
    if as_json:
        rows = list(map(dataclasses.asdict, results))
        print_json({"ok": not num_failed, "machine": machine, "seconds": round(seconds, 1), "results": rows})
    else:
        verdict = f"{num_failed} of {len(results)} checks failed" if num_failed else f"All {len(results)} checks passed"
        click.echo(f"\n{verdict}, in {seconds:.0f} s." + " Please paste this report into a bug." * bool(num_failed))
    return not num_failed


def _machine() -> dict[str, str]:
    import mlx.core as mx

    device = mx.device_info().get("device_name") or platform.machine()
    return {
        "omlx": VERSION,
        **{name: metadata.version(name) for name in ("mlx", "mlx-lm")},
        "python": platform.python_version(),
        "system": platform.platform(),
        "device": f"{device} ({mx.default_device().type.name})",
        "memory": format_size(host.total_memory()),
    }
