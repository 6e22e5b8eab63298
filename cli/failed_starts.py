"""Ends the retries of a service that never starts. launchd has no limit of its own, and stops only at exit code 0."""

import contextlib
from pathlib import Path

import click

from omlx.cli.output import note
from omlx.core import fs, paths

MAX_FAILED_STARTS = 5


def count_start(ctx: click.Context, param: click.Parameter, is_service: bool) -> bool:
    """Count a start as failed until `forget` is called, since it may crash. After too many, exit with 0."""
    num_failed = 0
    if is_service and not ctx.resilient_parsing:
        with contextlib.suppress(OSError), (fs.make_private(_tally().parent) / _tally().name).open("ab") as tally:
            num_failed = tally.tell()
            tally.write(b".")
    if num_failed >= MAX_FAILED_STARTS:
        forget()
        note(f"The service failed to start {num_failed} times, and stays stopped. Mend the cause, and start it again.")
        ctx.exit(0)
    return is_service


def forget() -> None:
    with contextlib.suppress(OSError):
        _tally().unlink()


def _tally() -> Path:
    return paths.state_dir() / "failed-starts"
