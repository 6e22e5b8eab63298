"""Cache keys for token prefixes: a chain of block hashes, whose root covers everything else that affects the KV."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import TypeAlias

import numpy as np
from xxhash import xxh3_128_hexdigest

Tokens: TypeAlias = "array[int]"

BLOCK = 256
TOKEN_BYTES = 4
# The number of tokens of the nearest cached prompt that are kept to explain a miss.
EXCERPT_TOKENS = 96
# The number of cache files that are read at once.
READ_AHEAD = 8
# The most files that are copied for the writer between two steps. One that keeps up would never fill its queue.
WRITE_AHEAD = 8
# KV is copied in pieces of about this size, so that the old and new buffers never all coexist.
COPY_BYTES = 32 * 2**20
# The revision of omlx's own arithmetic: each device's kernels and layers, and the programs' portable form. Raise it
# where results change, so that KV computed before is a cache miss. mlx-lm's own modules are always at revision 1.
REVISIONS = {"cpu": 2, "cuda": 2, "portable": 1}


def as_tokens(ids: Iterable[int] | bytes = ()) -> Tokens:
    return array("I", ids)


def common_prefix(a: Tokens, b: Tokens) -> int:
    """Return the length of the longest common prefix."""
    length = min(len(a), len(b))
    differs = np.frombuffer(a, np.uint32)[:length] != np.frombuffer(b, np.uint32)[:length]
    return int(differs.argmax()) if differs.any() else length


def block_start(position: int) -> int:
    return position // BLOCK * BLOCK


def runtime() -> str:
    """Return mlx-lm's minor version. It is part of the key, since a fix to a model there invalidates older KV."""
    return ".".join(version("mlx-lm").split(".")[:2])


def _parse_version(text: str) -> list[int]:
    return [int(part) for part in text.split(".")]


def _revision(numerics: str) -> int:
    device, *words = numerics.split()
    return 1 if "stock" in words else REVISIONS.get("portable" if "portable" in words else device, 1)


def revised(numerics: str) -> str:
    """Append the revision to a description of numerics that starts with the kind of device. Revision 1 adds nothing."""
    revision = _revision(numerics)
    return numerics if revision == 1 else f"{numerics} revision {revision}"


@dataclass(frozen=True)
class CacheNamespace:
    """The weights and code that computed some KV.

    `model` and `folder` are only for display, so a renamed or moved model keeps its cache.
    """

    model: str
    folder: str
    weights: str
    runtime: str
    numerics: str
    stateful: bool

    @property
    def is_superseded(self) -> bool:
        """Whether the KV was computed by an earlier mlx-lm, or an earlier revision of omlx's arithmetic."""
        if _parse_version(self.runtime) < _parse_version(runtime()):
            return True
        _, has_revision, revision = self.numerics.rpartition(" revision ")
        return int(revision if has_revision else 1) < _revision(self.numerics)

    @property
    def is_head(self) -> bool:
        return self.numerics.split()[1:2] == ["head"]

    def for_head(self, head: str) -> "CacheNamespace":
        """Return the namespace of this model's prediction head. It is stale whenever the model's is."""
        device, _, rest = self.numerics.partition(" ")
        return replace(self, numerics=f"{device} head {head} {rest}", stateful=True)

    @property
    def root(self) -> str:
        return xxh3_128_hexdigest(f"{self.weights} {self.runtime} {self.numerics}".encode())


class Chain:
    """A sequence's tokens and its block hashes. A block's hash, or anchor, covers the root and all earlier blocks."""

    def __init__(self, root: str, tokens: Tokens) -> None:
        self.tokens = tokens
        self.anchors = [root]
        for end in range(BLOCK, len(tokens), BLOCK):
            self.anchors.append(xxh3_128_hexdigest(self.anchors[-1].encode() + tokens[end - BLOCK : end].tobytes()))

    def locate(self, end: int) -> tuple[str, bytes]:
        """Return the anchor of the block that holds the token before `end`, and that block's tokens up to `end`."""
        return self.anchors[(end - 1) // BLOCK], self.tokens[block_start(end - 1) : end].tobytes()


def entry_name(anchor: str, tokens: bytes, start: int) -> str:
    return xxh3_128_hexdigest(f"{anchor} {start} ".encode() + tokens)
