"""omlx serve"""

import contextlib

import click

from omlx.cli import failed_starts
from omlx.cli.engine_client import warn_if_slow
from omlx.cli.inputs import encoding_option, given_encoding
from omlx.cli.options import ENGINE_SETTINGS, SERVER_SETTINGS, current_choices, with_settings
from omlx.cli.output import note
from omlx.cli.resolve import ensure_draft, ensure_model
from omlx.core.config.settings import Settings, absolute_texts
from omlx.core.errors import OmlxError


@click.command(short_help="Serve the HTTP APIs in the foreground.")
@click.argument("model", required=False)
@click.option(
    "--as-service",
    is_flag=True,
    callback=failed_starts.count_start,
    help="After five failed starts in a row, exit with 0, so that a service manager stops trying.",
)
@encoding_option
@with_settings(*SERVER_SETTINGS)
def serve(model: str | None, as_service: bool, settings: Settings) -> None:
    """\b
    omlx serve qwen
    omlx serve --model-dir ~/models --port 9000
    omlx serve qwen --hostfile hosts.json

    Serve every model on disk, at http://127.0.0.1:8000. MODEL is loaded at once, and is the default.
    """
    from omlx.core.distributed import hostfile, launcher
    from omlx.server import logs, middleware
    from omlx.server.client.daemon import take_over
    from omlx.server.lifecycle import Lifecycle
    from omlx.server.port import listen_on
    from omlx.server.runtime import Server

    if is_cluster := launcher.is_wanted(settings):
        launcher.check_model(model)
        if hostfile.launched_rank():
            logs.configure("warning", to_file=False, to_terminal=True)
            info = ensure_model(model or "", settings)
            return launcher.follow(launcher.join(hostfile.RankConfig()), info, settings)
    middleware.check_bind(settings)
    listener, url = listen_on(settings.host, settings.port)
    with listener, contextlib.ExitStack() as owned, contextlib.ExitStack() as stack:
        default = ensure_model(model, settings) if model else None
        ensure_draft(settings)
        warn_if_slow()
        owners = [] if is_cluster else owned.enter_context(take_over(note))
        logs.configure(settings.log_level, to_file=True, to_terminal=True)
        cluster = (
            stack.enter_context(launcher.start(default, settings, _for_ranks())) if is_cluster and default else None
        )
        server = Server(settings, Lifecycle("serve", settings, url), cluster, given_encoding())
        stack.callback(server.service.stop)
        if is_cluster:
            # Only now is it known that the hosts answer and agree, and that the model splits. No weight is loaded yet.
            owners = owned.enter_context(take_over(note))
        if model and default:
            server.service.serve(default, model)
        server.service.load_pinned()
        if as_service:
            failed_starts.forget()
        note(f"Serving {f'{default.name} ' if default else ''}at {url}")
        # A cluster reports its own loss. A service manager restarts only a server that exits with an error.
        if (failure := server.run([listener, *owners])) and not cluster:
            raise OmlxError(failure)
        return None


def _for_ranks() -> dict[str, tuple[str, ...]]:
    """The settings that the user gave, which outrank those of each other machine."""
    chosen = current_choices().items()
    return {name: absolute_texts(name, choice) for name, choice in chosen if name in (*ENGINE_SETTINGS, "pipeline")}
