"""Stores the explanations of recent cache misses, so that `omlx cache why` works after the engine exits."""

import contextlib
import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import orjson
from xxhash import xxh3_64

from omlx.core import fs
from omlx.core.cache.keys import BLOCK, Tokens
from omlx.core.errors import NotFound

FILE_NAME = "misses.json"
FORMAT_VERSION = 1
NUM_PREFIXES = 500
NUM_SAVED = 20


@dataclass(frozen=True)
class Explanation:
    """Why one request hit or missed the cache. The field names are the keys of misses.json and of the API.

    `tokens` and `seconds` are the cost of the miss. `before` is the cached text and `after` is the new text. `message`
    and `line` count from 1. `time` is when the request arrived.
    """

    id: str
    model: str
    cause: str
    summary: str
    tokens: int
    seconds: float
    fix: str
    message: int | None = None
    line: int | None = None
    before: str | None = None
    after: str | None = None
    tool: str | None = None
    time: float | None = None
    prompt_tokens: int | None = None

    @property
    def is_miss(self) -> bool:
        """Whether the request missed. A long prompt that was mostly computed is a miss even if it was simply new."""
        return self.cause not in ("hit", "new") or self.tokens > max(BLOCK, (self.prompt_tokens or 0) // 2)

    def without_text(self) -> "Explanation":
        """Return a copy without any text from the prompt."""
        summary = self.summary.replace(f"the tool {self.tool!r}", "a tool")
        fix = re.sub(r"--volatile .*", "--volatile REGEX.", self.fix, flags=re.DOTALL)
        return replace(self, summary=summary, fix=fix, before=None, after=None, tool=None)


@dataclass
class PrefixHistory:
    """Maps the hash of each recently computed prefix to its length and time, so that evictions can be recognised."""

    prefixes: dict[str, tuple[int, float]] = field(default_factory=dict)

    def add(self, root: str, tokens: Tokens, lengths: Iterable[int]) -> None:
        for digest, length in _prefix_digests(root, tokens, lengths):
            self.prefixes[digest] = self.prefixes.pop(digest, (length, time.time()))
        self.prefixes = dict(list(self.prefixes.items())[-NUM_PREFIXES:])

    def longest(self, root: str, tokens: Tokens, before: float) -> int:
        """Return the length of the longest recorded prefix of `tokens` that was computed by the time `before`."""
        lengths = (length for length, _ in self.prefixes.values())
        found = (self.prefixes.get(digest) for digest, _ in _prefix_digests(root, tokens, lengths))
        return max((length for length, added in filter(None, found) if added <= before), default=0)


def choose(explanations: Sequence[Explanation], request_id: str | None) -> Explanation:
    """Return the explanation of a request, or without an id, that of the last miss or else of the last request.

    `request_id` may have a protocol's prefix, such as `chatcmpl-`.
    """
    if request_id:
        named = request_id.replace("_", "-").rpartition("-")[2]
        found = [each for each in explanations if named and (each.id.startswith(named) or named.startswith(each.id))]
    else:
        found = [each for each in explanations if each.is_miss] or list(explanations)
    if found:
        return found[-1]
    if request_id:
        raise NotFound(f"No recent request has the id {request_id!r}. `omlx ps` and `omlx logs` show the ids.")
    raise NotFound("No request has been made yet, so there is nothing to explain.")


def load(folder: Path) -> tuple[list[Explanation], PrefixHistory]:
    """Return the saved explanations and prefix history. A missing or damaged file counts as empty."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        saved = orjson.loads((folder / FILE_NAME).read_bytes())
        if saved["version"] == FORMAT_VERSION:
            prefixes = {digest: (int(length), float(added)) for digest, (length, added) in saved["prefixes"].items()}
            return [Explanation(**each) for each in saved["requests"]], PrefixHistory(prefixes)
    return [], PrefixHistory()


def append(folder: Path, explanation: Explanation, history: PrefixHistory) -> None:
    """Save an explanation, keeping the most recent ones and the last miss.

    The earlier ones are read back from the file, since another process may have erased their text.
    """
    with contextlib.suppress(OSError), fs.locked(folder):
        explanations = [*load(folder)[0], explanation]
        latest, last_miss = explanations[-NUM_SAVED:], choose(explanations, None)
        _save(folder, latest if last_miss in latest else [last_miss, *latest], history)


def erase_text(folder: Path) -> None:
    """Erase the prompt text from all saved explanations, since any of them may quote a deleted conversation."""
    if (folder / FILE_NAME).exists():
        with fs.locked(folder):
            explanations, history = load(folder)
            _save(folder, [each.without_text() for each in explanations], history)


def _save(folder: Path, explanations: Sequence[Explanation], history: PrefixHistory) -> None:
    """Write the file, ignoring errors.

    The file is overwritten in place, so that erasing works on a full disk and a crash leaves no copy of the text.
    """
    saved = {"version": FORMAT_VERSION, "requests": list(explanations), "prefixes": history.prefixes}
    with contextlib.suppress(OSError), open(folder / FILE_NAME, "wb", opener=partial(os.open, mode=0o600)) as file:
        file.write(orjson.dumps(saved))


def _prefix_digests(root: str, tokens: Tokens, lengths: Iterable[int]) -> Iterator[tuple[str, int]]:
    digest, start = xxh3_64(root.encode()), 0
    for end in sorted({length for length in lengths if 0 < length <= len(tokens)}):
        digest.update(tokens[start:end].tobytes())
        yield digest.hexdigest(), end
        start = end
