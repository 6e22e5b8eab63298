"""`omlx doctor`: runs the set-up checks or the self-test."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import click

from omlx.cli.options import json_option
from omlx.cli.output import print_json, printable, styled

_COLOURS = {"ok": "green", "warning": "yellow", "fault": "red"}


@click.command(short_help="Check the set-up, and say how to fix it.")
@click.option("--self-test", is_flag=True, help="Check the results of tiny models on this device instead.")
@json_option
@click.pass_context
def doctor(ctx: click.Context, self_test: bool, as_json: bool) -> None:
    """\b
    omlx doctor
    omlx doctor --self-test

    Check the settings, the device and its fast path, memory, folders, models, the port and PATH.
    The exit code is 1 if there is a fault, and 0 if there are only warnings.
    """
    if self_test:
        from omlx.cli.selftest import report

        ctx.exit(0 if report.self_test(as_json) else 1)
    findings = []
    for finding in _run_checks():
        findings.append(finding)
        if not as_json:
            _print_finding(**finding)
    is_ok = all(finding["level"] != "fault" for finding in findings)
    if as_json:
        print_json({"ok": is_ok, "findings": findings})
    ctx.exit(0 if is_ok else 1)


def _run_checks() -> Iterator[dict[str, Any]]:
    from omlx.cli.lenient_config import load_config_leniently
    from omlx.cli.setup_checks import CHECKS, Finding

    settings = load_config_leniently().settings
    for check in CHECKS:
        findings: list[Finding] = []
        try:
            findings.extend(check(settings))
        except Exception as error:  # noqa: BLE001 (one broken check must not hide the others)
            fix = "If you cannot fix that cause, reinstall omlx in a new virtual environment."
            findings.append(Finding("fault", f"The check failed with {type(error).__name__}: {error}", fix))
        for finding in findings:
            texts = {name: text and printable(text) for name, text in dataclasses.asdict(finding).items()}
            yield {"check": check.__name__, **texts}


def _print_finding(check: str, level: str, message: str, fix: str | None) -> None:
    click.echo(f"{styled(level.ljust(8), fg=_COLOURS[level])} {check:<8} {message}")
    if fix:
        click.echo(f"{'':<17} Fix: {fix}")
