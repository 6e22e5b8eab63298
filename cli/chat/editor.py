"""The chat's input line: editing, history and multi-line messages."""

import re
from collections.abc import Container, Iterable

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.enums import DEFAULT_BUFFER
from prompt_toolkit.filters import has_focus
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.shortcuts import CompleteStyle

from omlx.cli.chat import conversations
from omlx.cli.output import note
from omlx.core import fs, paths

_QUOTES = '"""'


def create_editor(commands: Iterable[str], is_stored: bool) -> PromptSession[str]:
    """Return the prompt. Enter sends unless triple quotes are open; Alt-Enter and pasted newlines add a line."""
    keys = KeyBindings()

    @keys.add("enter", filter=has_focus(DEFAULT_BUFFER))
    def send(event: KeyPressEvent) -> None:
        if _has_open_quotes(event.current_buffer.text):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter", filter=has_focus(DEFAULT_BUFFER))
    def add_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return PromptSession(
        [("bold", ">>> ")],
        multiline=True,
        prompt_continuation=lambda width, line, is_wrapped: " " * width if is_wrapped else "... ",
        key_bindings=keys,
        history=_history() if is_stored else InMemoryHistory(),
        completer=WordCompleter(list(commands), sentence=True),
        complete_style=CompleteStyle.READLINE_LIKE,
        enable_suspend=True,
    )


def strip_quotes(text: str) -> str:
    stripped = text.strip()
    if len(stripped) >= 2 * len(_QUOTES) and stripped.startswith(_QUOTES) and stripped.endswith(_QUOTES):
        return stripped[len(_QUOTES) : -len(_QUOTES)].strip("\n")
    return text


def forget_typed(questions: Container[str]) -> None:
    """Remove these messages from the input history."""
    with fs.locked(paths.chats_dir()) as folder:
        typed, rest = FileHistory(conversations.history_file()), folder / ".partial"
        rest.unlink(missing_ok=True)
        rest.touch(mode=0o600)
        for text in reversed(list(typed.load_history_strings())):
            if strip_quotes(text) not in questions:
                FileHistory(rest).store_string(text)
        rest.replace(conversations.history_file())


def _has_open_quotes(text: str) -> bool:
    """Whether the message, or a command's argument, starts with triple quotes that are not closed yet."""
    return bool(re.match(rf"\s*(/[a-z ]+)?{_QUOTES}", text)) and text.count(_QUOTES) % 2 == 1


def _history() -> History:
    file = conversations.history_file()
    try:
        fs.make_private(file.parent)
        file.touch(mode=0o600)
        file.open("ab").close()
    except OSError as error:
        note(f"What you type will not be remembered, since {file} cannot be written: {error.strerror}.")
        return InMemoryHistory()
    return FileHistory(file)
