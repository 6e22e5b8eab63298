"""omlx completion. The scripts ask omlx itself, by Click's protocol, so they know every command and flag."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import click
from click.shell_completion import BashComplete, CompletionItem, FishComplete, ZshComplete

from omlx.cli.output import write
from omlx.cli.survey import survey
from omlx.core import model_settings, settings
from omlx.core.errors import OmlxError
from omlx.core.models import catalogue, places
from omlx.core.settings import DECLARATIONS

Completer = Callable[[click.Context, str], list[CompletionItem]]


class _Bash(BashComplete):
    """Click's own script needs bash 4.4, where macOS has 3.2, and it neither quotes names nor reads --flag=value."""

    source_template = r"""%(complete_func)s() {
    local line=${COMP_LINE:0:COMP_POINT} index=-1 kind value
    # bash replaces only what follows a colon.
    local word=${line##*[ =]} kept=
    [[ $word == *:* && $2 != *:* ]] && kept=${word%%:*}:
    [[ $line == *[!\\]" " ]] && index=9999
    COMPREPLY=()
    compopt +o default 2>/dev/null
    while IFS=, read -r kind value; do
        case $kind in
            plain) printf -v value %%q "${value#"$kept"}" && COMPREPLY+=("$value") ;;
            dir) compopt -o dirnames 2>/dev/null ;;
            file) compopt -o default 2>/dev/null ;;
        esac
    done <<<"$(env COMP_WORDS="$line" COMP_CWORD=$index %(complete_var)s=bash_complete %(prog_name)s 2>/dev/null)"
}

complete -o default -F %(complete_func)s %(prog_name)s
"""

    def source(self) -> str:
        return self.source_template % self.source_vars()


SHELLS = {"bash": _Bash, "zsh": ZshComplete, "fish": FishComplete}


@click.command(short_help="Print a shell's completion script.")
@click.argument("shell", type=click.Choice(list(SHELLS)))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """\b
    omlx completion fish > ~/.config/fish/completions/omlx.fish
    omlx completion zsh > ~/.omlx.zsh && echo 'source ~/.omlx.zsh' >> ~/.zshrc
    omlx completion bash > ~/.omlx.bash && echo 'source ~/.omlx.bash' >> ~/.bashrc

    Print the script that completes commands, flags, values and the names of models. zsh needs `compinit` first.
    """
    write(SHELLS[shell](ctx.find_root().command, {}, "omlx", "_OMLX_COMPLETE").source())


def attach(command: click.Command) -> None:
    """Make the parameters of a command and its subcommands complete, by their names. For completing only."""
    for parameter in command.params:
        if completer := _completer(command, parameter):
            parameter.type = _Completed(completer)
    if isinstance(command, click.Group):
        for subcommand in command.commands.values():
            attach(subcommand)


class _Completed(click.ParamType[Any]):
    name = "value"

    def __init__(self, completer: Completer) -> None:
        self._completer = completer

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        return self._completer(ctx, incomplete)


def _completer(command: click.Command, parameter: click.Parameter) -> Completer | None:
    name = parameter.name or ""
    if name.rpartition("_")[2] in ("model", "models") or (command.name, name) == ("rm", "names"):
        return _models
    if parameter.nargs == -1 and (parameter.metavar or "").startswith("MODEL "):
        return lambda ctx, typed: [] if ctx.params.get(name) else _models(ctx, typed)
    if name == "setting":
        return lambda ctx, typed: _starting(typed, DECLARATIONS)
    if name == "setting_values":
        return lambda ctx, typed: _values(str(ctx.params["setting"]).replace("-", "_"), ctx, typed)
    if name in DECLARATIONS and DECLARATIONS[name].parse is not settings.switch:
        return lambda ctx, typed: _values(name, ctx, typed)
    return None


def _values(name: str, ctx: click.Context, typed: str) -> list[CompletionItem]:
    if not (declaration := DECLARATIONS.get(name)):
        return []
    if declaration.metavar == "MODEL":
        return _models(ctx, typed)
    if declaration.metavar in ("DIR", "FILE"):
        return [CompletionItem(typed, declaration.metavar.lower())]
    if isinstance(declaration.parse, settings.OneOf):
        return _starting(typed, declaration.parse.choices)
    return _starting(typed, ("true", "false") if declaration.parse is settings.switch else ())


def _models(ctx: click.Context, typed: str) -> list[CompletionItem]:
    folders = tuple(map(places.expand, ctx.params.get("model_dir") or ())) or survey().settings.model_dir
    aliases: list[str] = []
    with contextlib.suppress(OmlxError):
        aliases += model_settings.read().aliases
    names = sorted({place.name for place in places.scan(folders)})
    # A model answers to its name without the publisher too.
    found = _starting(typed, [*aliases, *catalogue.CATALOGUE, *names])
    found += _starting(typed, (name.partition("/")[2] for name in names if typed and not name.startswith(typed)))
    return found or [CompletionItem(typed, "dir")]


def _starting(typed: str, words: Iterable[str]) -> list[CompletionItem]:
    return [CompletionItem(word) for word in dict.fromkeys(words) if word.startswith(typed) and word.isprintable()]
