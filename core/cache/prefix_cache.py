"""One model's prefix cache: match a prompt's longest cached prefix, restore it, and keep what a request computed."""

import time
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field, replace

from omlx.core.cache import checkpoints, files, segments
from omlx.core.cache.checkpoints import HEADER_TOKENS, CheckpointPlan
from omlx.core.cache.counts import Counts, Restored
from omlx.core.cache.disk import DiskTier, PendingWrite, Unreadable
from omlx.core.cache.files import Tensor
from omlx.core.cache.index import Match
from omlx.core.cache.keys import EXCERPT_TOKENS, CacheNamespace, Tokens, as_tokens
from omlx.core.cache.kv import KV, State, import_state, max_waste
from omlx.core.cache.labels import ConversationLabel
from omlx.core.cache.layers import KVLayout
from omlx.core.cache.ram import RamTier
from omlx.core.cache.sequence import CachedSequence, Checkpoint
from omlx.core.models.batching import Batching
from omlx.core.units import MB

# Each shared block adds work to every step. So a shorter stretch is copied, and too many blocks are copied into one.
MIN_SHARED_TOKENS = 1024
MAX_SHARED_BLOCKS = 16
# A stream would notice the copy of a longer tail. It becomes a block instead, while the sequence has only a few.
MAX_GROWN_BYTES = {"host": 32 * MB, "card": 256 * MB}
_MAX_OWN_BLOCKS = MAX_SHARED_BLOCKS // 2
_PIECE_SECONDS = 0.01
# The KV of this many tokens is copied or allocated within about that time.
_QUICK_TOKENS = 1024


@dataclass(frozen=True)
class PrefixMatch:
    """Where a prompt can resume: at `length`, of the `matched` tokens that the cache knows.

    `source` has the first `num_in_ram` of those tokens, and the disk has the rest. The new sequence takes over the
    source's buffers if `in_place`. Otherwise it shares the first `num_shared` tokens with the source, and copies the
    others. `following` is how the nearest cached prompt went on.
    """

    matched: int = 0
    length: int = 0
    source: CachedSequence | None = None
    num_in_ram: int = 0
    in_place: bool = False
    num_shared: int = 0
    checkpoints: dict[int, Checkpoint] = field(default_factory=dict)
    disk: Match = field(default_factory=Match)
    following: Tokens = field(default_factory=as_tokens)

    @property
    def reused_bytes(self) -> int:
        """The part of the new sequence's KV that needs no new memory."""
        if not self.source:
            return 0
        kv = self.source.kv
        if self.in_place:
            return self.source.idle_bytes + min(kv.num_shared, self.num_in_ram) * kv.layout.token_bytes
        waste = max_waste(self.num_shared - kv.num_shared) if self.num_shared > kv.num_shared else 0
        return int(self.num_shared - waste) * kv.layout.token_bytes

    @property
    def split_length(self) -> int:
        """The source's length if its KV must first be split into a shared block and a tail, which copies it, or 0."""
        if not self.source or self.in_place:
            return 0
        return self.source.length if self.num_shared > self.source.kv.num_shared else 0


@dataclass(frozen=True)
class _LookUp:
    """What the disk had of some tokens, and the files that were in the write queue as it was asked."""

    tokens: Tokens = field(default_factory=as_tokens)
    found: Match = field(default_factory=Match)
    queued: list[PendingWrite] = field(default_factory=list)


class PrefixCache:
    """Without a RAM tier this caches nothing, and still hands out sequences."""

    def __init__(self, namespace: CacheNamespace, layout: KVLayout, ram: RamTier | None, disk: DiskTier | None) -> None:
        self.namespace = namespace
        self.layout = layout
        self.stride = checkpoints.grid_stride(layout.state_bytes, layout.token_bytes)
        self.has_checkpoints = bool(ram and layout.stateful)
        self.can_share = bool(ram and layout.full) and layout.batching >= Batching.RAGGED
        # Whether a kernel reads the KV in several parts as fast as in one. The model's loader sets it.
        self.reads_parts = False
        self._ram = ram
        self._disk = disk if ram else None
        self._latest = _LookUp()

    @property
    def enabled(self) -> bool:
        return self._ram is not None

    def look_up(self, tokens: Tokens, polls: bool = False) -> Iterator[None]:
        """Yield until the disk's index has been searched, so that matching these tokens next need not wait for it."""
        if self._disk:
            tokens, queued = tokens[:], self._disk.queued(self.namespace)
            self._latest = _LookUp(tokens, (yield from self._disk.look_up(self.namespace, tokens, polls)), queued)

    def match_prefix(self, tokens: Tokens, allow_truncate: bool = False) -> PrefixMatch:
        """Find the longest cached prefix that leaves at least one token to compute.

        With `allow_truncate`, an idle sequence may be cut short in place, where it would otherwise be kept.
        """
        if not self._ram:
            return PrefixMatch()
        found = self._ram.matches(self.namespace, tokens)
        disk = (
            self._disk.match(self.namespace, tokens)
            if self._disk and self._latest.tokens != tokens
            else self._latest.found
        )
        nearest = [(n, other.used, _following(other, n)) for n, other in found]
        matched, _, following = max([(disk.length, 0.0, disk.following), *nearest])
        length = min(matched, len(tokens) - 1)
        in_ram = {at: point for n, other in found for at, point in other.checkpoints.items() if at <= min(n, length)}
        if self.has_checkpoints:
            length = max((at for at in (*in_ram, *disk.checkpoints) if at <= length), default=0)
        if not (found and length):
            return PrefixMatch(matched, length, disk=disk, following=following)

        def merit(pair: tuple[int, CachedSequence]) -> tuple[int, bool, int, int, int]:
            (n, other), usable = pair, min(pair[0], length)
            sharing = self._shareable(other.kv, usable), min(other.kv.num_shared, usable)
            return usable, self._may_cut(other, n, allow_truncate), *sharing, n

        best = max(found, key=merit)
        (num_in_ram, in_place, num_shared, *_), source = merit(best), best[1]
        return PrefixMatch(matched, length, source, num_in_ram, in_place, num_shared, in_ram, disk, following)

    def is_worth_borrowing(self, tokens: Tokens, length: int) -> bool:
        """Whether to wait for a sequence in the middle of a chunk, which has the first `length` of these tokens."""
        if not self._ram:
            return False
        at_hand = max((n for n, _ in self._ram.matches(self.namespace, tokens)), default=0)
        return length - at_hand >= MIN_SHARED_TOKENS

    def is_being_written(self, tokens: Tokens) -> bool:
        """Whether KV that has left RAM and has not reached the disk would save more than a message's header."""
        queued = [*self._latest.queued, *self._disk.queued(self.namespace)] if self._disk else []
        if not queued:
            return False
        match, usable = self.match_prefix(tokens), tokens[:-1]
        gains = (file.num_covered(usable) - (match.length if file.is_checkpoint else match.matched) for file in queued)
        return max(gains) > HEADER_TOKENS

    def holds(self, tokens: Tokens) -> Iterator[bool | None]:
        """Yield at last whether a prompt that goes on from these tokens would resume after them. This is a use."""
        self.record(tokens, Counts())
        yield from self.look_up(longer := tokens + as_tokens([0]))
        match = self.match_prefix(longer)
        yield match.length == len(tokens) and (not self._disk or match.disk.length >= len(tokens))

    def begin(
        self, tokens: Tokens, num_prompt: int, history_end: int, label: ConversationLabel, eager: bool
    ) -> CachedSequence:
        kv = KV(self.layout)
        return CachedSequence(self.namespace, label, tokens, kv, self.stride, history_end, eager, num_prompt=num_prompt)

    def restore(self, sequence: CachedSequence, match: PrefixMatch) -> Generator[None, None, Restored]:
        """Fill a new sequence, yielding between pieces. Run the first piece before anything else changes the cache."""
        while True:
            self._latest = _LookUp()
            self._take_from_ram(sequence, match)
            # The source's KV would otherwise stay in memory after its eviction.
            match = replace(match, source=None)
            yield from self._make_room(sequence, match)
            try:
                yield from self._take_from_disk(sequence, match)
                break
            except Unreadable:
                yield from self.look_up(sequence.tokens)
                match = self._salvage(sequence, match)
        # A checkpoint in RAM is of no use without the KV before it, nor is that KV without a checkpoint from the disk.
        from_disk = self.has_checkpoints and match.length not in match.checkpoints
        num_from_ram = 0 if from_disk else match.num_in_ram
        if self.has_checkpoints and match.length:
            sequence.kv.resume(sequence.checkpoints[match.length].state)
        kinds = {position: checkpoint.kind for position, checkpoint in sequence.checkpoints.items()}
        for position in checkpoints.thin(kinds, self.stride, sequence.history_end):
            del sequence.checkpoints[position]
        if self._ram:
            self._ram.add(sequence)
        return Restored(num_from_ram, match.length - num_from_ram, match.matched, match.following, self.enabled)

    def avoid_long_copy(self, sequence: CachedSequence, num_tokens: int) -> None:
        """Freeze a long tail that has no room for more tokens, so that growing it copies only its last ones."""
        kv, end = sequence.kv, sequence.length - 1
        limit = MAX_GROWN_BYTES["host" if self.layout.is_on_host else "card"]
        is_long = (end - kv.num_shared) * self.layout.token_bytes > limit
        may_freeze = self.can_share and self.reads_parts and len(kv.shared) < _MAX_OWN_BLOCKS
        if self._ram and is_long and may_freeze and not kv.has_room(num_tokens):
            kv.freeze(end, num_tokens)
            self._ram.recount()

    def checkpoint(self, sequence: CachedSequence, plan: CheckpointPlan) -> None:
        """Save a sequence's state where it stands."""
        if self._ram and self.has_checkpoints:
            if sequence.length not in sequence.checkpoints:
                sequence.checkpoints[sequence.length] = Checkpoint(sequence.kv.snapshot(), plan.kind, eager=False)
            sequence.checkpoints[sequence.length].eager |= plan.eager and sequence.eager and not sequence.is_private
            self._ram.recount()

    def release(self, sequence: CachedSequence) -> None:
        """Keep what a sequence has computed, however its request ended."""
        sequence.kv.leave_batch()
        if not self._ram or sequence not in self._ram.sequences or not sequence.length:
            self.discard(sequence)
            return
        sequence.kv.evaluate()
        length = sequence.length
        # A request that is cancelled during a step never takes the token that the step ran, so its state is one ahead.
        if length == sequence.kv.length:
            # An unfinished prompt is about to be sent again, and a long reply has no grid to fall back on.
            is_short_reply = 0 <= length - sequence.num_prompt < self.stride
            self.checkpoint(sequence, CheckpointPlan("turn", eager=not is_short_reply))
        sequence.tokens = sequence.tokens[:length]
        sequence.kv = sequence.kv.cut(length)
        self._ram.insert(sequence)

    def discard(self, sequence: CachedSequence) -> None:
        """Forget a sequence whose own layers can no longer be trusted. Shared blocks are never written, and stay."""
        sequence.kv.batch = None
        if self._ram:
            self._ram.remove(sequence)

    def record(self, tokens: Tokens, counts: Counts) -> None:
        if self._disk:
            self._disk.record(self.namespace, tokens[:], counts.ram_tokens + counts.ssd_tokens, counts)

    def _may_cut(self, source: CachedSequence, shared: int, allow_truncate: bool) -> bool:
        """Whether to continue in the source's buffers, which drops its tokens past `shared` from RAM."""
        tail = source.length - shared
        if not source.idle or not tail:
            return source.idle
        if self._disk and not source.is_refused():
            return source.is_saved() and (allow_truncate or 8 * tail <= shared)
        return allow_truncate or shared >= source.num_prompt - HEADER_TOKENS

    def _shareable(self, source: KV, length: int) -> int:
        """Return how many of the source's first `length` tokens a new sequence should share rather than copy."""
        if not self.can_share or length < MIN_SHARED_TOKENS:
            return 0
        if length - source.num_shared >= MIN_SHARED_TOKENS:
            return length if len(source.shared) < MAX_SHARED_BLOCKS else source.shared[0][1]
        # A sequence that used less than half of a block would keep all of it in memory. An outgrown block has a whole
        # conversation, though, whose opening its sub-agents should share.
        worthwhile = (
            min(end, length)
            for block, end in source.shared
            if block.start < length and (block.is_outgrown or 2 * (length - block.start) >= end - block.start)
        )
        return max(worthwhile, default=0)

    def _take_from_ram(self, sequence: CachedSequence, match: PrefixMatch) -> None:
        source, capacity = match.source, len(sequence.tokens) + 1
        if self._ram and source and match.in_place:
            sequence.kv = source.kv.cut(match.num_in_ram)
            self._ram.remove(source)
            sequence.kv.shrink(capacity)
        elif source:
            # Lending its opening to another conversation is no reason to keep this one.
            if 2 * match.num_in_ram > source.length:
                source.used = time.monotonic()
            # A fork is one piece. So after a short copy, the room for a long prompt is made later, in several.
            num_copied, num_new = match.num_in_ram - match.num_shared, capacity - match.num_in_ram
            capacity = match.num_in_ram + 1 if num_copied < _QUICK_TOKENS < num_new else capacity
            sequence.kv = source.kv.fork(match.num_in_ram, match.num_shared, capacity)
            source.idle_bytes = source.kv.own_bytes if source.idle else 0
        else:
            sequence.kv = KV(self.layout)
        sequence.checkpoints = dict(match.checkpoints)
        sequence.saved = match.disk.length
        for position, checkpoint in sequence.checkpoints.items():
            checkpoint.saved &= position <= match.disk.length
        if self._ram:
            self._ram.restoring.add(sequence)
            self._ram.recount()

    def _make_room(self, sequence: CachedSequence, match: PrefixMatch) -> Iterator[None]:
        """Give a sequence buffers for its whole prompt. That may copy gigabytes, so other steps run in between."""
        kv = sequence.kv
        # Joining a few outgrown blocks would be the very copy that they spared.
        is_scattered = len(kv.shared) > _MAX_OWN_BLOCKS // 2 or not kv.has_only_outgrown
        unshare = bool(self._ram and match.in_place and is_scattered and self._ram.is_sole_holder(sequence))
        yield from _in_pieces(kv.grow(len(sequence.tokens) + 1, unshare))

    def _take_from_disk(self, sequence: CachedSequence, match: PrefixMatch) -> Iterator[None]:
        if not self._disk:
            return
        yield from segments.read(self._disk, match.disk, sequence.kv, match.length)
        # This comes last, or a bad checkpoint would hide the bad segments under it, which would never be written again.
        if self.has_checkpoints and match.length and match.length not in sequence.checkpoints:
            entry = match.disk.checkpoints[match.length]
            tensors: dict[str, Tensor] = {}
            state: State = {}
            yield from self._disk.read([entry], lambda _, path: files.read(path), lambda _, read: tensors.update(read))
            yield from _in_pieces(state.update(import_state({name: each})) for name, each in tensors.items())
            sequence.checkpoints[match.length] = Checkpoint(state, entry.kind, True, saved=True)

    def _salvage(self, sequence: CachedSequence, failed: PrefixMatch) -> PrefixMatch:
        """Match again without the bad file. What was taken from RAM may be nowhere else, so it is offered again."""
        assert self._ram
        partial = CachedSequence(
            self.namespace, sequence.label, sequence.tokens[: sequence.length], sequence.kv, self.stride
        )
        partial.checkpoints = {at: point for at, point in sequence.checkpoints.items() if at <= sequence.length}
        partial.idle = True
        if failed.num_in_ram:
            self._ram.add(partial)
        match = self.match_prefix(sequence.tokens)
        self._ram.remove(partial)
        return match


def _in_pieces(work: Iterable[object]) -> Iterator[None]:
    """Run through some work, and yield whenever it has taken the time of one piece."""
    started = time.monotonic()
    for _ in work:
        if time.monotonic() - started > _PIECE_SECONDS:
            yield
            started = time.monotonic()


def _following(sequence: CachedSequence, start: int) -> Tokens:
    """Return an excerpt from `start`. It may be saved to explain a miss, so a private sequence gives none."""
    return sequence.tokens[start : start if sequence.is_private else min(sequence.length, start + EXCERPT_TOKENS)]
