"""`omlx service`: keeps the server running through the system's service manager."""

import os
import sys
from pathlib import Path

import click

from omlx.cli.commands.serve import reset_failed_starts
from omlx.cli.options import SERVER_SETTINGS, json_option, raw_settings, setting_flags, with_settings
from omlx.cli.output import note, print_facts, print_json
from omlx.cli.resolve import ensure_model
from omlx.core.config.parsers import pattern
from omlx.core.config.settings import DECLARATIONS, Settings, absolute_texts, variable
from omlx.core.errors import OmlxError
from omlx.core.models import discovery

# A service starts with none of the shell's variables. These are passed on because they locate its files.
_FOLDER_VARIABLES = ("OMLX_HOME", "HF_HOME", "HF_HUB_CACHE", "XDG_CONFIG_HOME", "XDG_CACHE_HOME", "XDG_STATE_HOME")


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

    Run `omlx serve` with these arguments and the current OMLX_ variables, now and at each login.
    It restarts after a crash, but not after `omlx stop`. Install again to change or restart it.
    """
    from omlx.cli import service_managers, setup_checks
    from omlx.core.distributed import hostfile, launcher
    from omlx.server import middleware

    middleware.check_bind(settings)
    if launcher.is_wanted(settings):
        hostfile.read(launcher.fitted(settings, model))
    manager = service_managers.detect()
    # The manager would keep restarting a server that cannot bind its port.
    if not manager.pid() and (problem := setup_checks.port_problem(settings)):
        raise OmlxError(f"{problem} Stop what is using it, or pass another --port.")
    command = [sys.executable, "-P", "-m", "omlx.cli", "serve", "--as-service", *setting_flags()]
    folders = [Path(sys.prefix), settings.cache_dir, discovery.hub_cache(), *settings.model_dir]
    if model:
        info = ensure_model(model, settings)
        command += ["--", str(info.path) if discovery.expand(model).is_dir() else model]
        folders.append(info.path)
    reset_failed_starts()
    manager.install(command, _environment(settings))
    if protected := next(filter(manager.is_protected, folders), None):
        fix = f"give {os.path.realpath(sys.executable)} Full Disk Access in System Settings"
        note(f"macOS may keep a service out of {protected}. Move that folder, or {fix}.")
    note(f"Installed {manager.file}. The server is starting; `omlx service status` shows it. {manager.advice}")


@service.command(short_help="Stop the server and remove the service.")
def uninstall() -> None:
    """\b
    omlx service uninstall

    Stop the service and remove it. Models, settings and the cache stay.
    """
    from omlx.cli import service_managers

    manager = service_managers.detect()
    if manager.file.exists():
        manager.uninstall()
        note(f"Removed {manager.file}.")
    else:
        note("The service is not installed.")


@service.command(short_help="Say whether the service is installed and running.")
@json_option
def status(as_json: bool) -> None:
    """\b
    omlx service status

    Say whether the service is installed and running, and where it listens.
    """
    from omlx.cli import service_managers, setup_checks

    manager = service_managers.detect()
    is_installed = manager.file.exists()
    pid = manager.pid() if is_installed else None
    engine = setup_checks.running_engine() if pid else None
    url = engine["url"] if engine and engine["pid"] == pid else None
    if as_json:
        print_json({"installed": is_installed, "running": bool(pid), "pid": pid, "url": url, "file": str(manager.file)})
    elif is_installed:
        state = f"running as process {pid}" if pid else f"stopped; `{manager.start_command}` starts it"
        facts = {"Service": state, "URL": url, "File": str(manager.file), "Output": manager.log_command}
        print_facts({name: value for name, value in facts.items() if value})
    else:
        click.echo("Not installed. `omlx service install` sets it up.")


def _environment(settings: Settings) -> dict[str, str]:
    """Return the service's variables. Settings from config.toml are left out, so an edit applies at the next start."""
    environment = {"PATH": os.environ.get("PATH", os.defpath)}
    environment |= {name: str(discovery.expand(os.environ[name])) for name in _FOLDER_VARIABLES if os.environ.get(name)}
    for name, choice in raw_settings().items():
        if choice.source == variable(name):
            separator = "\n" if DECLARATIONS[name].parse is pattern else ","
            environment[choice.source] = separator.join(absolute_texts(name, choice))
        elif choice.source == "--api-key":
            environment[variable(name)] = settings.api_key or ""
    return environment
