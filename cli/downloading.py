"""Downloads a model, and shows the progress on stderr."""

import contextlib
import sys
from collections.abc import Iterator

import rich.console
import rich.progress

from omlx.cli.output import note
from omlx.core.config.settings import Settings
from omlx.core.devices import host
from omlx.core.errors import ModelUnusable, OmlxError
from omlx.core.models import catalogue
from omlx.core.models.download import Download, Progress, plan
from omlx.core.models.find import BrokenModel
from omlx.core.models.hub import Hub
from omlx.core.models.info import ModelInfo, describe
from omlx.core.units import GB, format_size

LARGE_BYTES = GB


def download(hub_id: str, settings: Settings) -> ModelInfo:
    """Download a model, and then the catalogue's prediction head for it, which the model can do without."""
    info = _download(hub_id, settings)
    if head := catalogue.head_for(info.name):
        try:
            _download(head, settings)
        except OmlxError as error:
            note(f"{info.name} also runs without its prediction head, which was not downloaded. {error}")
    return info


def _download(hub_id: str, settings: Settings) -> ModelInfo:
    job = plan(Hub(hub_id, settings.hf_endpoint))
    job.check_space()
    for line in _start_messages(job):
        note(line)
    with (_progress_bar if sys.stderr.isatty() else _progress_lines)(job) as progress:
        info = describe(job.run(progress))
    if info.is_incomplete:
        # Every file was just checked against the hub's, so pulling again would not help.
        problem = f"Incomplete: {info.why_incomplete}, on the hub too."
        raise ModelUnusable(f"{hub_id} cannot be used. {problem} Choose another build of the model.")
    if info.problem:
        raise BrokenModel(info)
    return info


def _start_messages(job: Download) -> Iterator[str]:
    hub_id, total, remaining = job.revision.hub_id, job.total_bytes, job.remaining_bytes
    if total and not remaining:
        yield f"Checking {hub_id}, which is already on disk."
        return
    amount = format_size(total) if remaining == total else f"{format_size(remaining)} left of {format_size(total)}"
    yield f"Downloading {hub_id} ({amount if total else 'size unknown'}) from {job.hub.host}."
    if total > (memory := host.total_memory()):
        yield f"It is larger than this machine's {format_size(memory)} of memory. Ctrl-C stops the download."
    elif total > LARGE_BYTES and host.device_kind() == "cpu":
        yield "On this CPU a model so large is slow. Ctrl-C stops the download; `smollm` is small and quick."


@contextlib.contextmanager
def _progress_bar(job: Download) -> Iterator[Progress]:
    columns = (
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.DownloadColumn(binary_units=True),
        rich.progress.TransferSpeedColumn(),
        rich.progress.TimeRemainingColumn(),
    )
    with rich.progress.Progress(*columns, console=rich.console.Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task("", total=job.total_bytes or None, completed=job.total_bytes - job.remaining_bytes)
        yield lambda num_bytes: bar.update(task, completed=num_bytes)


@contextlib.contextmanager
def _progress_lines(job: Download) -> Iterator[Progress]:
    """Print a line at every 10%, for a stderr that is not a terminal."""
    total = job.total_bytes
    shown = 10 * (total - job.remaining_bytes) // (total or 1)

    def progress(num_bytes: int) -> None:
        nonlocal shown
        if total and (tenths := min(10, 10 * num_bytes // total)) > shown:
            shown = tenths
            note(f"{10 * tenths}% of {format_size(total)}")

    yield progress
