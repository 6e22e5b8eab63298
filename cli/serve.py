"""omlx serve"""

import click

from omlx.cli.engine import warn_if_slow
from omlx.cli.fetch import ensure_draft, ensure_model
from omlx.cli.options import with_settings
from omlx.cli.output import note
from omlx.core.settings import DECLARATIONS, Settings


@click.command(short_help="Serve the HTTP APIs in the foreground.")
@click.argument("model", required=False)
@with_settings(*(name for name in DECLARATIONS if name not in ("keepalive", "no_store")))
def serve(model: str | None, settings: Settings) -> None:
    """\b
    omlx serve qwen
    omlx serve --model-dir ~/models --port 9000

    Serve every model on disk, at http://127.0.0.1:8000. MODEL is loaded at once, and is the default.
    """
    from omlx.server import guard, logs
    from omlx.server.lifecycle import Lifecycle
    from omlx.server.serve import Server, listen_on, take_over

    guard.check_bind(settings)
    listener, url = listen_on(settings.host, settings.port)
    with listener:
        info = ensure_model(model, settings) if model else None
        ensure_draft(settings)
        warn_if_slow()
        with take_over(note) as owners:
            logs.configure(settings.log_level, to_file=True, to_terminal=True)
            server = Server(settings, Lifecycle("serve", settings, url))
            if model and info:
                server.service.serve(info, model)
            server.service.load_pinned()
            note(f"Serving {f'{info.name} ' if info else ''}at {url}")
            server.run([listener, *owners])
