"""The explanations of the latest requests, kept so that `omlx cache why` works after the engine has gone."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import orjson

from omlx.core.errors import NotFound

FILE_NAME = "misses.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Explanation:
    """`tokens` and `seconds` are what it cost. `before` is the cached text and `after` the new; places count from 1."""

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

    @property
    def is_miss(self) -> bool:
        return self.cause not in ("hit", "new")


def choose(explanations: Sequence[Explanation], request_id: str | None) -> Explanation:
    """The named request's, whatever its protocol put before the id; else the last miss; else the last request."""
    if request_id:
        named = request_id.replace("_", "-").rpartition("-")[2]
        found = [each for each in explanations if named and each.id.startswith(named)]
    else:
        found = [each for each in explanations if each.is_miss] or list(explanations)
    if found:
        return found[-1]
    if request_id:
        raise NotFound(f"No recent request has the id {request_id!r}. `omlx ps` and `omlx logs` show the ids.")
    raise NotFound("No request has been made yet, so there is nothing to explain.")


def load(folder: Path) -> list[Explanation]:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        saved = orjson.loads((folder / FILE_NAME).read_bytes())
        if saved["version"] == FORMAT_VERSION:
            return [Explanation(**each) for each in saved["requests"]]
    return []


def save(folder: Path, explanations: Sequence[Explanation]) -> None:
    """As best it can: a file that is lost or torn reads as empty."""
    with contextlib.suppress(OSError), open(folder / FILE_NAME, "wb", opener=_privately) as file:
        file.write(orjson.dumps({"version": FORMAT_VERSION, "requests": list(explanations)}))


def _privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
