"""`omlx bench`: measures the speed, memory and cache of a server over HTTP."""

import contextlib
import re
import signal
import sys
from typing import TYPE_CHECKING, Any

import click

from omlx.cli.engine_client import warn_if_slow
from omlx.cli.options import ENGINE_SETTINGS, Parsed, json_option, raw_settings, setting_flags, with_settings
from omlx.cli.output import note, print_json
from omlx.cli.resolve import chat_models, ensure_chat_model, ensure_draft
from omlx.core.config.parsers import secret
from omlx.core.config.settings import Settings
from omlx.core.errors import OmlxError
from omlx.core.units import format_size

if TYPE_CHECKING:
    from omlx.cli.benchmark.plan import BenchmarkPlan
    from omlx.cli.benchmark.target import Target

_MAX_BATCH = 256
_SETTINGS = [name for name in ENGINE_SETTINGS if name not in ("keepalive", "mcp_config", "no_speculation")]


def _parse_counts(text: str) -> list[int]:
    """Parse a list such as `512,8k`, or `none`."""
    matches = [re.fullmatch(r"([1-9][0-9]{0,6})(k?)", part.strip()) for part in text.lower().split(",")]
    if not all(matches) and text != "none":
        raise OmlxError(f"{text!r} is not a list of numbers. Write it like 512,8k, or none.")
    return sorted({int(match[1]) * (1024 if match[2] else 1) for match in matches if match})


_COUNTS: dict[str, Any] = {"type": Parsed(_parse_counts), "metavar": "LIST", "show_default": True}
_COUNT: dict[str, Any] = {"type": click.IntRange(min=1), "metavar": "N", "show_default": True}


@click.command(short_help="Measure speed, memory and the cache.")
@click.argument("model", required=False)
@click.option("--context", "contexts", default="1k,4k", help="Prompt lengths in tokens, or none.", **_COUNTS)
@click.option("--batch", "batches", default="1,2,4,8", help="Requests at once, or none.", **_COUNTS)
@click.option("--runs", default=3, help="Runs of each test, after the warm-up.", **_COUNT)
@click.option("--max-tokens", default=64, help="Length of the replies.", **_COUNT)
@click.option(
    "--speculation/--no-speculation",
    default=None,
    help="Use speculative decoding, which inflates the speed of repetitive replies. Default: only with --draft-model.",
)
@click.option("--url", "urls", metavar="URL[#MODEL]", multiple=True, help="Measure this server. Repeat to compare.")
@click.option("--api-key", "key", type=Parsed(secret), metavar="KEY", help="Sent to every --url.")
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@with_settings(*_SETTINGS)
def bench(
    model: str | None,
    contexts: list[int],
    batches: list[int],
    runs: int,
    max_tokens: int,
    speculation: bool | None,
    urls: tuple[str, ...],
    key: str | None,
    as_json: bool,
    as_csv: bool,
    settings: Settings,
) -> None:
    """\b
    omlx bench qwen --context 1k,8k,32k
    omlx bench --url 127.0.0.1:8000#qwen --url 127.0.0.1:8080 --csv > both.csv

    Measure MODEL over HTTP: each prompt length cold, on the next turn, warm and after a restart; then batches.
    Without --url it runs a server of its own, and leaves your cache as it was. Nothing is uploaded.
    """
    from omlx.cli.benchmark import report
    from omlx.cli.benchmark.plan import BenchmarkPlan

    if as_json and as_csv:
        raise click.UsageError("Give --json or --csv, not both.")
    if not (contexts or batches) or max(batches, default=0) > _MAX_BATCH:
        raise click.UsageError(f"Give a --context, or a --batch of at most {_MAX_BATCH}.")
    flags = setting_flags()
    if speculation is not None:
        flags.append("--speculation" if speculation else "--no-speculation")
    if urls and flags:
        raise click.UsageError(f"{flags[0]} cannot change a server that is already running. Drop that flag or --url.")
    thermal = report.thermal_pressure()
    with contextlib.ExitStack() as stack:
        targets = _url_targets(urls, model, key) if urls else [_local_target(model, speculation, settings, stack)]
        plan = BenchmarkPlan(targets, contexts, batches, runs, max_tokens)
        about = {"cache": "as it was found"} if urls else _describe_local(settings)
        result = report.build_result(plan, [server | about for server in _run(plan)], thermal)
    if plan.rows:
        (print_json if as_json else report.print_csv if as_csv else report.print_report)(result)
    for text in plan.notes:
        note(text)
    if not plan.rows:
        raise OmlxError("Nothing could be measured. Try a shorter --context.")
    if plan.has_failed:
        raise OmlxError("A server stopped answering, so some tests are missing.")


def _url_targets(urls: tuple[str, ...], model: str | None, key: str | None) -> list["Target"]:
    from omlx.cli.benchmark.target import SAMPLING, Target
    from omlx.cli.benchmark.timer import Timer

    named = (url.partition("#") for url in urls)
    targets = [Target(Timer(url, own or model or "", key, **SAMPLING)) for url, _, own in named]
    if len({target.name for target in targets}) < len(targets):
        for number, target in enumerate(targets, start=1):
            target.name += f" ({number})"
    return targets


def _local_target(
    model: str | None, speculation: bool | None, settings: Settings, stack: contextlib.ExitStack
) -> "Target":
    """Start a temporary server that lasts as long as `stack`, and return its target."""
    from omlx.cli import setup_checks
    from omlx.cli.benchmark.target import SAMPLING, Target, temporary_server
    from omlx.cli.benchmark.timer import Timer

    model = model or _smallest_model(settings)
    info = ensure_chat_model(model, settings)
    if speculation is None:
        speculation = any(flag.startswith("--draft-model=") for flag in setting_flags())
    if speculation:
        ensure_draft(settings)
    warn_if_slow()
    if held := sum(loaded["weight_bytes"] for loaded in (setup_checks.running_engine() or {}).get("models", ())):
        note(f"Another engine holds {format_size(held)} of models, which may slow this one. `omlx stop` ends it.")
    # Exiting by an exception lets the stack stop the server and delete its folder.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            stack.callback(signal.signal, number, signal.signal(number, lambda number, frame: sys.exit(128 + number)))
    server = stack.enter_context(temporary_server(model, setting_flags(), speculation, settings))
    return Target(Timer(server.restart(keep_cache=False), info.name, server.key, **SAMPLING), server)


def _smallest_model(settings: Settings) -> str:
    if not (usable := chat_models(settings)):
        raise OmlxError("There is no chat model on disk. Name one to download, as in `omlx bench smollm`.")
    return min(usable, key=lambda info: info.weight_bytes).name


def _describe_local(settings: Settings) -> dict[str, Any]:
    chosen = {name: list(choice.texts) for name, choice in raw_settings().items() if name in _SETTINGS}
    return {"cache": "off" if settings.no_cache else "empty at first", "settings": chosen}


def _run(plan: "BenchmarkPlan") -> list[dict[str, Any]]:
    """Run the plan with a progress bar, and return each server's description."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal) as progress:
        task = progress.add_task("Warming up", total=plan.num_steps + 1)
        servers = [target.prepare() for target in plan.targets]
        for step in plan.steps():
            progress.update(task, description=step, advance=1)
    return servers
