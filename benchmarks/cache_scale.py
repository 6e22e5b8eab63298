"""Time start-up, a prefix match and a write with eviction, on caches of 5,000 and of 50,000 files.

    python benchmarks/cache_scale.py

Half the conversations share a system prompt, so that one segment has thousands of children.
"""

import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from omlx.core.cache.disk import DiskTier
from omlx.core.cache.files import Tensor
from omlx.core.cache.keys import BLOCK, CacheNamespace, Tokens, as_tokens
from omlx.core.cache.labels import ConversationLabel
from omlx.core.cache.store import Store
from omlx.core.units import Size

NAMESPACE = CacheNamespace("model", "/model", "weights", "0.32", "none", stateful=False)
SYSTEM = list(range(300))
NUM_BLOCKS = 10
ROWS = Tensor("U8", (BLOCK, 1), np.zeros(BLOCK, np.uint8))


def new_conversation() -> Tokens:
    return as_tokens(
        (SYSTEM * random.randrange(2) + random.choices(range(50_000), k=NUM_BLOCKS * BLOCK))[: NUM_BLOCKS * BLOCK]
    )


def write(disk: DiskTier, tokens: Tokens) -> None:
    for end in range(BLOCK, len(tokens) + 1, BLOCK):
        assert disk.write_segment(NAMESPACE, ConversationLabel(), tokens[:end], ROWS).result()


class Cache:
    def __init__(self, folder: Path, num_files: int) -> None:
        self.folder, self.stored = folder, []
        disk = DiskTier(Store(folder), lambda: None)
        while disk.store.index.total()[1] < num_files:
            self.stored.append(new_conversation())
            write(disk, self.stored[-1])
        self.full = DiskTier(Store(folder, Size(disk.store.used())), lambda: None)
        disk.close()

    def start(self) -> None:
        disk = DiskTier(Store(self.folder), lambda: None)
        assert disk.match(NAMESPACE, self.stored[-1]).length == NUM_BLOCKS * BLOCK
        disk.close()

    def look_up(self) -> None:
        assert self.full.match(NAMESPACE, random.choice(self.stored)).length == NUM_BLOCKS * BLOCK

    def evict_and_write(self) -> None:
        write(self.full, new_conversation())


def seconds(action: Callable[[], None]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        caches = [Cache(Path(scratch, str(size)), size) for size in (5_000, 50_000)]
        for name in ("start", "look_up", "evict_and_write"):
            rounds = [[seconds(getattr(cache, name)) for cache in caches] for _ in range(100)]
            small, large = (1000 * statistics.median(each) for each in zip(*rounds, strict=True))
            print(f"{name}: {small:.2f} ms at 5,000 files, {large:.2f} ms at 50,000, {large / small:.2f}x")


if __name__ == "__main__":
    main()
