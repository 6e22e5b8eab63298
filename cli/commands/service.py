"""omlx service"""

import os
import sys
from pathlib import Path

import click

from omlx.cli.options import SERVER_SETTINGS, current_choices, given_flags, json_option, with_settings
from omlx.cli.output import note, print_facts, print_json
from omlx.cli.resolve import ensure_model
from omlx.core.config.parsers import pattern
from omlx.core.config.settings import DECLARATIONS, Settings, absolute_texts, variable
from omlx.core.errors import OmlxError
from omlx.core.models import discovery

# A service starts with none of the shell's variables. These say where its files are.
_FOLDERS = ("OMLX_HOME", "HF_HOME", "HF_HUB_CACHE", "XDG_CONFIG_HOME", "XDG_CACHE_HOME", "XDG_STATE_HOME")


@click.group(short_help="Keep the server running, from login on.")
def service() -> None:
    """\b
    omlx service install qwen
    omlx service status

    Keep `omlx serve` running through launchd or systemd's user manager.
    """


@service.command(short_help="Start the server now and at each login.")
@click.argument("model", required=False)
@with_settings(*SERVER_SETTINGS)
def install(model: str | None, settings: Settings) -> None:
    """\b
    omlx service install qwen --port 9000

    Run `omlx serve` with these arguments and the present OMLX_ variables, now and at each login.
    It restarts after a crash, but not after `omlx stop`. Install again to change or restart it.
    """
    from omlx.cli import failed_starts, service_managers, setup_checks
    from omlx.core.distributed import hostfile, launcher
    from omlx.server import middleware

    middleware.check_bind(settings)
    if launcher.is_wanted(settings):
        launcher.check_model(model)
        hostfile.read(settings)
    manager = service_managers.of_this_machine()
    # The manager would start it again and again.
    if not manager.pid() and (problem := setup_checks.port_problem(settings)):
        raise OmlxError(f"{problem} Stop what is using it, or pass another --port.")
    command = [sys.executable, "-P", "-m", "omlx.cli", "serve", "--as-service", *given_flags()]
    if model:
        info = ensure_model(model, settings)
        command += ["--", str(info.path) if discovery.expand(model).is_dir() else model]
    failed_starts.forget()
    manager.install(command, _environment(settings))
    folders = [
        Path(sys.prefix),
        settings.cache_dir,
        discovery.hub_cache(),
        *settings.model_dir,
        *([info.path] if model else []),
    ]
    if guarded := next(filter(manager.is_guarded, folders), None):
        fix = f"give {os.path.realpath(sys.executable)} Full Disk Access in System Settings"
        note(f"macOS may keep a service out of {guarded}. Move that folder, or {fix}.")
    note(f"Installed {manager.file}. The server is starting; `omlx service status` shows it. {manager.advice}")


@service.command(short_help="Stop the server, and start it no more.")
def uninstall() -> None:
    """\b
    omlx service uninstall

    Stop the service and remove it. Models, settings and the cache stay.
    """
    from omlx.cli import service_managers

    manager = service_managers.of_this_machine()
    if manager.file.exists():
        manager.uninstall()
        note(f"Removed {manager.file}.")
    else:
        note("The service is not installed.")


@service.command(short_help="Say whether it is installed and running.")
@json_option
def status(as_json: bool) -> None:
    """\b
    omlx service status

    Say whether the service is installed and running, and where it listens.
    """
    from omlx.cli import service_managers, setup_checks

    manager = service_managers.of_this_machine()
    is_installed = manager.file.exists()
    pid = manager.pid() if is_installed else None
    engine = setup_checks.running_engine() if pid else None
    url = engine["url"] if engine and engine["pid"] == pid else None
    if as_json:
        print_json({"installed": is_installed, "running": bool(pid), "pid": pid, "url": url, "file": str(manager.file)})
    elif is_installed:
        state = f"running as process {pid}" if pid else f"stopped; `{manager.how_to_start}` starts it"
        facts = {"Service": state, "URL": url, "File": str(manager.file), "Output": manager.how_to_read}
        print_facts({name: value for name, value in facts.items() if value})
    else:
        click.echo("Not installed. `omlx service install` sets it up.")


def _environment(settings: Settings) -> dict[str, str]:
    """What config.toml says is left to the file, so that a change there applies at the next start."""
    environment = {"PATH": os.environ.get("PATH", os.defpath)}
    environment |= {name: str(discovery.expand(os.environ[name])) for name in _FOLDERS if os.environ.get(name)}
    for name, choice in current_choices().items():
        if choice.source == variable(name):
            separator = "\n" if DECLARATIONS[name].parse is pattern else ","
            environment[choice.source] = separator.join(absolute_texts(name, choice))
        elif choice.source == "--api-key":
            environment[variable(name)] = settings.api_key or ""
    return environment
