"""omlx launch"""

import contextlib
import os
import shlex
import shutil
import signal
from http import HTTPStatus
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import quote

import click
import psutil

from omlx.cli.agents import AGENTS, LaunchTarget, Setup
from omlx.cli.commands.show import measure
from omlx.cli.engine_client import warn_if_slow
from omlx.cli.options import ENGINE_SETTINGS, current_choices, with_settings
from omlx.cli.output import note, write
from omlx.cli.resolve import chat_models, ensure_model, find_model
from omlx.core import fs, paths
from omlx.core.config import model_settings
from omlx.core.config.settings import Settings
from omlx.core.errors import OmlxError
from omlx.core.models.info import ModelInfo
from omlx.server.client import daemon
from omlx.server.client.http import Client, Refused

# Agents insist on a key, even for a server that wants none.
_NO_KEY = "omlx"


@click.command(short_help="Run a coding agent on a local model.")
@click.argument("agent", type=click.Choice(list(AGENTS)))
@click.argument("arguments", nargs=-1, metavar="[-- ARGS]")
@click.option("-m", "--model", metavar="MODEL", help="Default: the default model, or the only chat model on disk.")
@click.option("--print", "only_print", is_flag=True, help="Print the set-up as shell commands, and run nothing.")
@with_settings("api_key", *(name for name in ENGINE_SETTINGS if name != "keepalive"))
def launch(agent: str, arguments: tuple[str, ...], model: str | None, only_print: bool, settings: Settings) -> None:
    """\b
    omlx launch claude --model qwen
    omlx launch codex -- exec "Fix the failing test."
    omlx launch openclaw --print

    Run an agent against `omlx serve`, or against a server that lasts as long as the agent does. None of your files is
    changed. ARGS go to the agent.
    """
    if only_print:
        write(_script(agent, AGENTS[agent].set_up(_planned(model, settings), arguments)))
        return
    if not (program := shutil.which(agent)):
        raise OmlxError(f"`{agent}` is not on your PATH. Install it with `{AGENTS[agent].install}`.")
    target = _serving(model, settings)
    note(f"Running {agent} on {target.model}, with a window of {target.window:,} tokens.")
    _become(program, AGENTS[agent].set_up(target, arguments))


def _serving(model: str | None, settings: Settings) -> LaunchTarget:
    """Have the model loaded in a server that will outlive this process."""
    name = _known_to_server(model, _server()) or str(_on_disk(model, settings, may_download=True).path)
    warn_if_slow()
    client, url, own_key = daemon.hold(current_choices(), note)
    return _target(url, client.post("/omlx/load", {"model": name})["model"], settings.api_key or own_key, _own_folder())


def _planned(model: str | None, settings: Settings) -> LaunchTarget:
    """What the running server offers, or else what `omlx serve` would."""
    folder, server = paths.state_dir() / "agents" / "printed", _server()
    if server and server[1]["mode"] == "serve":
        if not (name := _known_to_server(model, server)):
            path = _on_disk(model, settings, may_download=False).path
            name = server[0].get(f"/v1/models/{quote(str(path))}")["id"]
        return _target(server[1]["url"], name, settings.api_key, folder)
    info = _on_disk(model, settings, may_download=False)
    note(f"No `omlx serve` is running. Start one with: {shlex.join(['omlx', 'serve', str(info.path)])}")
    url = _reachable(f"http://{f'[{settings.host}]' if ':' in settings.host else settings.host}:{settings.port}")
    return LaunchTarget(url, settings.api_key or _NO_KEY, info.name, measure(info, settings)["context_window"], folder)


def _server() -> tuple[Client, dict[str, Any]] | None:
    found = daemon.running()
    return found if found and found[1]["url"] else None


def _known_to_server(model: str | None, server: tuple[Client, dict[str, Any]] | None) -> str | None:
    """A server has a default, and perhaps model folders, that this command was not told of."""
    if server and not (model and os.path.lexists(model)):
        with contextlib.suppress(OmlxError):
            card = server[0].get(f"/v1/models/{quote(model or 'default')}")
            return card["id"] if card["kind"] == "chat" else None
    return None


def _on_disk(model: str | None, settings: Settings, may_download: bool) -> ModelInfo:
    if not (name := model or model_settings.read().target("default")):
        return _only_chat_model(settings)
    info = (ensure_model if may_download else find_model)(name, settings)
    if info.kind != "chat":
        raise OmlxError(f"{info.name!r} is not a chat model. Name another with --model.")
    return info


def _only_chat_model(settings: Settings) -> ModelInfo:
    found = chat_models(settings)
    if len(found) == 1:
        return found[0]
    names = f"one of {', '.join(info.name for info in found)}" if found else "none is on disk, but qwen is a good start"
    raise OmlxError(f"Name a model with --model: {names}.")


def _target(url: str, model: str, key: str | None, folder: Path) -> LaunchTarget:
    """Asks as the agent will, so that a wrong key is reported here and not in the agent's words."""
    url = _reachable(url)
    try:
        card = Client(url, key).get(f"/v1/models/{quote(model)}")
    except Refused as error:
        if error.status != HTTPStatus.UNAUTHORIZED:
            raise
        raise OmlxError(f"The server at {url} wants its key. Pass it with --api-key, or set OMLX_API_KEY.") from None
    return LaunchTarget(url, key or _NO_KEY, card["id"], card["context_length"], folder)


def _reachable(url: str) -> str:
    return url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")


def _own_folder() -> Path:
    """Named for this process. Nothing of ours runs when an agent ends, so each launch clears up after earlier ones."""
    parent = paths.state_dir() / "agents"
    for folder in parent.glob("[0-9]*"):
        if folder.name.isdecimal() and not psutil.pid_exists(int(folder.name)):
            shutil.rmtree(folder, ignore_errors=True)
    return parent / str(os.getpid())


def _variables(setup: Setup) -> dict[str, str]:
    """A proxy must not be sent the prompts, nor could it reach this machine's loopback."""
    if not any(
        os.environ.get(name) or os.environ.get(name.upper()) for name in ("http_proxy", "https_proxy", "all_proxy")
    ):
        return setup.variables
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    hosts = exempt if exempt == "*" else ",".join(filter(None, (exempt, "127.0.0.1,localhost,::1")))
    return {**setup.variables, "no_proxy": hosts, "NO_PROXY": hosts}


def _script(agent: str, setup: Setup) -> str:
    lines = []
    for file, text in setup.files.items():
        lines.append(shlex.join(["mkdir", "-p", "-m", "700", str(file.parent)]))
        lines.append(f"printf '%s\\n' {shlex.quote(text)} > {shlex.quote(str(file))}")
    lines += [f"{name}={shlex.quote(value)} \\" for name, value in _variables(setup).items()]
    return "\n".join([*lines, shlex.join([agent, *setup.arguments]), ""])


def _become(program: str, setup: Setup) -> NoReturn:
    """The agent takes this process over, so its terminal, signals and exit code are its own."""
    for file, text in setup.files.items():
        fs.make_private(file.parent)
        file.write_text(f"{text}\n", encoding="utf-8")
    # Python ignores these, and the agent's shell commands would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(program, [program, *setup.arguments], os.environ | _variables(setup))
    except OSError as error:
        raise OmlxError(f"Cannot run {program}: {error.strerror}. Install it again.") from None
