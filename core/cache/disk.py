"""The cache's SSD tier. It reads ahead, writes in the background, and treats every fault as a miss."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from omlx.core.cache.counts import Counts
from omlx.core.cache.files import CorruptFile, Entry, Tensor
from omlx.core.cache.index import Match
from omlx.core.cache.keys import READ_AHEAD, CacheNamespace, Chain, Tokens, as_tokens, common_prefix
from omlx.core.cache.labels import ConversationLabel
from omlx.core.cache.store import INDEX_ERRORS, Store, is_corruption
from omlx.core.errors import is_shortage
from omlx.core.units import MB

log = logging.getLogger(__name__)

T = TypeVar("T")
# Takes the kinds of a conversation's checkpoints, by position, and returns the positions to drop.
CheckpointThinner = Callable[[Mapping[int, str]], list[int]]

QUEUE_BYTES = 128 * MB
_SHORTAGE_SECONDS = 1.0
# The engine thread waits this long for the disk, and then runs another step.
_PATIENCE_SECONDS = 0.002
# A match that was not collected within this time is looked up again.
_STALE_SECONDS = 1.0


class Unreadable(Exception):
    """A cache file could not be read. Later matches skip the file."""


@dataclass(frozen=True, eq=False)
class PendingWrite:
    """A file in the write queue: a segment that ends with `tokens`, or a checkpoint after them."""

    root: str
    tokens: Tokens
    is_checkpoint: bool
    num_bytes: int

    def num_covered(self, tokens: Tokens) -> int:
        """Return how many of these tokens the file will cover once it is written."""
        shared = common_prefix(self.tokens, tokens)
        return 0 if self.is_checkpoint and shared < len(self.tokens) else shared


class DiskTier:
    """The engine thread's interface to the store.

    Its generators yield while they wait for the disk, so that the engine can run other steps. Other threads call `wake`
    when a match is ready or the write queue gains room. Without `wake`, the generators block instead.
    """

    def __init__(self, store: Store, wake: Callable[[], None] | None = None) -> None:
        self.store = store
        self.queued_bytes = 0
        self.used_bytes = 0
        self.cap_bytes = 0
        self.counts: dict[str, Counts] = {}
        self._wake = wake or (lambda: None)
        self._patience = _PATIENCE_SECONDS if wake else None
        self._lock = threading.Lock()
        self._warned = False
        # Maps each unreadable file to the time until which matches skip it. The entry goes when the file is removed.
        self._skip_until: dict[str, float] = {}
        self._queued: set[PendingWrite] = set()
        self._writer = ThreadPoolExecutor(1, "omlx-writer")
        self._matcher = ThreadPoolExecutor(1, "omlx-matcher")
        self._readers = ThreadPoolExecutor(READ_AHEAD, "omlx-reader")
        self._submit(self._clean_up)

    def has_room(self, num_bytes: int, room: int) -> bool:
        """Return whether a write fits in the queue and in `room` bytes. An empty queue accepts any write."""
        return not self.queued_bytes or num_bytes <= min(room, QUEUE_BYTES - self.queued_bytes)

    def queued(self, namespace: CacheNamespace) -> list[PendingWrite]:
        """Return the pending writes, which `match` may not find yet."""
        with self._lock:
            return [file for file in self._queued if file.root == namespace.root]

    def match(self, namespace: CacheNamespace, tokens: Tokens) -> Match:
        """Return the longest prefix of `tokens` that is stored in readable files."""
        skipped = {name for name, until in dict(self._skip_until).items() if time.monotonic() < until}
        found = self._catch_errors(lambda: self.store.index.match(Chain(namespace.root, tokens))) or Match()
        if not skipped:
            return found
        length = next((entry.start for entry in found.segments if entry.name in skipped), found.length)
        segments = [entry for entry in found.segments if entry.start < length]
        usable = {end: entry for end, entry in found.checkpoints.items() if end <= length and entry.name not in skipped}
        return Match(length, segments, usable, found.following if length == found.length else as_tokens())

    def look_up(self, namespace: CacheNamespace, tokens: Tokens, polls: bool = False) -> Generator[None, None, Match]:
        """Run `match` on another thread, since another process may hold the index's lock for seconds.

        A caller that `polls` sleeps until it is woken, so after the first wait this yields without waiting.
        """
        while True:
            future = self._matcher.submit(lambda: (self.match(namespace, tokens), time.monotonic()))
            if wait([future], self._patience).not_done:
                future.add_done_callback(lambda _: self._wake())
                yield
                while wait([future], 0 if polls else self._patience).not_done:
                    yield
            found, ended = future.result()
            if time.monotonic() - ended < _STALE_SECONDS:
                return found

    def read(
        self,
        entries: Sequence[Entry],
        fetch: Callable[[int, Path], T],
        use: Callable[[int, T], object],
        depth: int = 1,
        held_bytes: int = 0,
    ) -> Iterator[None]:
        """Call `use` with each entry's number and what `fetch` made of its file, in order, yielding between entries.

        Other threads fetch up to `depth` files that are yet to be used, and each holds `held_bytes`. Raises Unreadable.
        """
        ahead: deque[Future[T]] = deque()
        try:
            for number, entry in enumerate(entries):  # noqa: B007 (the except clause uses it)
                for upcoming in range(number + len(ahead), min(len(entries), number + depth)):
                    ahead.append(self._readers.submit(fetch, upcoming, self.store.path(entries[upcoming].name)))
                if number:
                    yield
                yield from self._await(ahead[0])
                use(number, ahead.popleft().result())
        except (CorruptFile, OSError) as error:
            self._discard(entry.name, error)
            yield from self._await(*ahead)
            raise Unreadable from error
        finally:
            for future in ahead:
                self._count_until_done(future, held_bytes)

    def write_segment(
        self, namespace: CacheNamespace, label: ConversationLabel, tokens: Tokens, rows: Tensor
    ) -> Future[bool | None]:
        """Queue the KV of the last tokens, which must lie in one block. The result is true if they are then on disk."""

        def write() -> bool:
            chain, (num_rows, width) = Chain(namespace.root, tokens), rows.shape
            start, parent = self.store.index.tip(chain)
            missing = len(tokens) - start
            if not 0 < missing <= num_rows:
                return missing == 0
            entry = Entry(*chain.locate(len(tokens)), start, len(tokens), "kv", parent.name if parent else "")
            kv = Tensor("U8", (missing, width), rows.flat()[(num_rows - missing) * width :])
            return self.store.add(entry, namespace, label, {"kv": kv})

        return self._submit(write, PendingWrite(namespace.root, tokens, False, rows.data.nbytes))

    def write_checkpoint(
        self,
        namespace: CacheNamespace,
        label: ConversationLabel,
        tokens: Tokens,
        kind: str,
        state: Mapping[str, Tensor],
        thin: CheckpointThinner,
    ) -> None:
        """Queue a checkpoint of the state after `tokens`, and thin the conversation's earlier checkpoints."""

        def write() -> None:
            chain, end = Chain(namespace.root, tokens), len(tokens)
            found = self.store.index.match(chain)
            if found.length < end or end in found.checkpoints:
                return
            checkpoint = Entry(*chain.locate(end), end, end, kind, found.segments[-1].name)
            if self.store.add(checkpoint, namespace, label, state):
                kinds = {position: entry.kind for position, entry in found.checkpoints.items()} | {end: kind}
                self.store.remove(found.checkpoints[position].name for position in thin(kinds))

        num_bytes = sum(tensor.data.nbytes for tensor in state.values())
        self._submit(write, PendingWrite(namespace.root, tokens, True, num_bytes))

    def record(self, namespace: CacheNamespace, tokens: Tokens, resumed: int, counts: Counts) -> None:
        """Add a request's counts to the index, and mark the files that its prompt would need again as recently used."""

        def write() -> None:
            index = self.store.index
            found = index.match(Chain(namespace.root, tokens))
            wanted = (entry for end, entry in found.checkpoints.items() if end >= resumed or entry.kind == "system")
            with index.transaction():
                index.touch(entry.name for entry in (*found.segments, *wanted))
                index.add_counts(namespace.model, counts)
                index.add_namespace(namespace)
            self.counts = index.counts()

        self._submit(write)

    def refresh(self) -> None:
        """Queue an update of `used_bytes` and `cap_bytes`, as happens after each write."""
        self._submit(lambda: None)

    def drain(self) -> None:
        """Wait for all the jobs queued so far."""
        self._writer.submit(lambda: None).result()

    def close(self) -> None:
        self._writer.submit(self.store.disconnect)
        self._matcher.submit(self.store.disconnect)
        self._writer.shutdown()
        self._matcher.shutdown()
        self._readers.shutdown()
        self.store.disconnect()

    def _await(self, *futures: Future[Any]) -> Iterator[None]:
        while wait(futures, self._patience).not_done:
            yield

    def _count_until_done(self, future: Future[Any], num_bytes: int) -> None:
        """Count the buffer of an abandoned read as queued, since it stays in memory until the read ends."""

        def add(more: int) -> None:
            with self._lock:
                self.queued_bytes += more
            self._wake()

        add(num_bytes)
        future.add_done_callback(lambda _: add(-num_bytes))

    def _clean_up(self) -> None:
        self.store.evict()
        for path in self.store.abandoned_files():
            path.unlink(missing_ok=True)

    def _discard(self, name: str, error: Exception) -> None:
        def remove() -> None:
            self.store.remove([name])
            self._skip_until.pop(name, None)

        if is_shortage(error):
            self._skip_until[name] = time.monotonic() + _SHORTAGE_SECONDS
            return
        # A missing file needs no warning: it was most likely pruned a moment ago.
        if not isinstance(error, FileNotFoundError):
            self._warn(f"The cache file {self.store.path(name)} is unusable ({error}), so its KV is recomputed.")
        self._skip_until[name] = math.inf
        self._submit(remove)

    def _submit(self, job: Callable[[], T], *pending: PendingWrite) -> Future[T | None]:
        """Queue a job on the writer thread. `pending` is the file that the job writes, if any."""
        num_bytes = sum(file.num_bytes for file in pending)

        def run() -> T | None:
            try:
                result = self._catch_errors(job)
                self._catch_errors(self._update_usage)
                return result
            finally:
                with self._lock:
                    self.queued_bytes -= num_bytes
                    self._queued.difference_update(pending)
                self._wake()

        with self._lock:
            self.queued_bytes += num_bytes
            self._queued.update(pending)
        return self._writer.submit(run)

    def _update_usage(self) -> None:
        self.used_bytes, self.cap_bytes = self.store.used(), self.store.cap()

    def _catch_errors(self, job: Callable[[], T], may_rebuild: bool = True) -> T | None:
        """Run a job, or warn and return None if the disk fails. A corrupt index is rebuilt, and the job retried."""
        try:
            return job()
        except (OSError, *INDEX_ERRORS) as error:
            if may_rebuild and is_corruption(error):
                self._warn(f"The cache's index is damaged ({error}), so it is rebuilt from the files.")
                self._catch_errors(self.store.rebuild, may_rebuild=False)
                return self._catch_errors(job, may_rebuild=False)
            self._warn(
                f"Cannot use the cache in {self.store.folder} ({error}), so new KV may be lost at exit. "
                "Free some space there, or choose another folder with --paged-ssd-cache-dir."
            )
            return None

    def _warn(self, message: str) -> None:
        """Log the first fault as a warning, and later ones at debug level."""
        with self._lock:
            level, self._warned = logging.DEBUG if self._warned else logging.WARNING, True
        log.log(level, message)
