"""The explanations of the latest requests, kept so that `omlx cache why` works after the engine has gone."""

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
    """`tokens` and `seconds` are what it cost. `before` is the cached text and `after` the new; places count from 1.

    `time` is when the request arrived.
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
        """A long prompt that was mostly computed counts as one, even if it was simply new."""
        return self.cause not in ("hit", "new") or self.tokens > max(BLOCK, (self.prompt_tokens or 0) // 2)

    def without_text(self) -> "Explanation":
        """The same, with nothing that a prompt said."""
        summary = self.summary.replace(f"the tool {self.tool!r}", "a tool")
        fix = re.sub(r"--volatile .*", "--volatile REGEX.", self.fix, flags=re.DOTALL)
        return replace(self, summary=summary, fix=fix, before=None, after=None, tool=None)


@dataclass
class PrefixHistory:
    """The latest prefixes that were computed: by the hash of each, its length and time. They show up an eviction."""

    prefixes: dict[str, tuple[int, float]] = field(default_factory=dict)

    def add(self, root: str, tokens: Tokens, lengths: Iterable[int]) -> None:
        for digest, length in _digests(root, tokens, lengths):
            self.prefixes[digest] = self.prefixes.pop(digest, (length, time.time()))
        self.prefixes = dict(list(self.prefixes.items())[-NUM_PREFIXES:])

    def longest(self, root: str, tokens: Tokens, before: float) -> int:
        lengths = (length for length, _ in self.prefixes.values())
        found = (self.prefixes.get(digest) for digest, _ in _digests(root, tokens, lengths))
        return max((length for length, moment in filter(None, found) if moment <= before), default=0)


def choose(explanations: Sequence[Explanation], request_id: str | None) -> Explanation:
    """The named request's, whatever its protocol put around the id; else the last miss; else the last request."""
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
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        saved = orjson.loads((folder / FILE_NAME).read_bytes())
        if saved["version"] == FORMAT_VERSION:
            prefixes = {digest: (int(length), float(moment)) for digest, (length, moment) in saved["prefixes"].items()}
            return [Explanation(**each) for each in saved["requests"]], PrefixHistory(prefixes)
    return [], PrefixHistory()


def append(folder: Path, explanation: Explanation, computed: PrefixHistory) -> None:
    """Keeps the latest few and the last miss. The others come from the file, where their text may have been erased."""
    with contextlib.suppress(OSError), fs.locked(folder):
        explanations = [*load(folder)[0], explanation]
        latest, last_miss = explanations[-NUM_SAVED:], choose(explanations, None)
        _save(folder, latest if last_miss in latest else [last_miss, *latest], computed)


def erase_text(folder: Path) -> None:
    """Any excerpt may be of a conversation that is gone, so all of them go."""
    if (folder / FILE_NAME).exists():
        with fs.locked(folder):
            explanations, computed = load(folder)
            _save(folder, [each.without_text() for each in explanations], computed)


def _save(folder: Path, explanations: Sequence[Explanation], computed: PrefixHistory) -> None:
    """As best it can: a file that is lost or torn reads as empty."""
    saved = {"version": FORMAT_VERSION, "requests": list(explanations), "prefixes": computed.prefixes}
    with contextlib.suppress(OSError), open(folder / FILE_NAME, "wb", opener=partial(os.open, mode=0o600)) as file:
        file.write(orjson.dumps(saved))


def _digests(root: str, tokens: Tokens, lengths: Iterable[int]) -> Iterator[tuple[str, int]]:
    digest, start = xxh3_64(root.encode()), 0
    for end in sorted({length for length in lengths if 0 < length <= len(tokens)}):
        digest.update(tokens[start:end].tobytes())
        yield digest.hexdigest(), end
        start = end
