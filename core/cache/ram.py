"""The RAM tier of the prefix cache: the sequences of every model, their eviction, and their way to the disk."""

import functools
import time
from collections import Counter
from collections.abc import Container, Iterable

from omlx.core.cache import checkpoints
from omlx.core.cache.disk import DiskTier
from omlx.core.cache.keys import BLOCK, WRITE_AHEAD, CacheNamespace, Tokens, block_start, common_prefix
from omlx.core.cache.kv import SharedBlock, export_state
from omlx.core.cache.sequence import CachedSequence, Checkpoint

# A look-up compares the prompt with every sequence.
MAX_IDLE = 128


class RamTier:
    """The running and idle sequences. Only the engine thread uses this, but others may read its byte counts.

    `nbytes` counts all checkpoints, and the KV that only idle sequences hold. The MemoryManager counts the KV of
    running requests from their lengths, as if none were shared. Of that, `borrowed_bytes` really lie in shared blocks,
    which take `shared_bytes`.
    """

    def __init__(self, cap: int, disk: DiskTier | None) -> None:
        self.cap = cap
        self.nbytes = self.shared_bytes = self.borrowed_bytes = self.unsaved_bytes = 0
        self.sequences: list[CachedSequence] = []
        # These hold memory, but cannot be matched or written until their restore is complete.
        self.restoring: set[CachedSequence] = set()
        self._disk = disk
        # The idle sequences that the disk has. There are too many to check them again after each step.
        self._settled: set[CachedSequence] = set()

    def matches(self, namespace: CacheNamespace, tokens: Tokens) -> list[tuple[int, CachedSequence]]:
        """Return each sequence that has the KV of a prefix of `tokens`, with the length of that prefix."""
        ours = (
            sequence
            for sequence in self.sequences
            if sequence.namespace.root == namespace.root and not sequence.is_mid_chunk
        )
        found = ((min(sequence.length, common_prefix(sequence.tokens, tokens)), sequence) for sequence in ours)
        return [(length, sequence) for length, sequence in found if length]

    def is_saved(self, sequence: CachedSequence) -> bool:
        return self._disk is None or sequence.is_saved()

    def is_sole_holder(self, sequence: CachedSequence) -> bool:
        """Whether no other sequence holds any of this one's shared blocks."""
        others = (other for other in (*self.sequences, *self.restoring) if other is not sequence)
        return _blocks([sequence]).isdisjoint(_blocks(others))

    def add(self, sequence: CachedSequence) -> None:
        self.restoring.discard(sequence)
        self.sequences.append(sequence)
        self.recount()

    def remove(self, sequence: CachedSequence) -> None:
        self.restoring.discard(sequence)
        self._drop({sequence})

    def insert(self, sequence: CachedSequence) -> None:
        """Keep a sequence whose request has ended, in place of the idle ones that it wholly contains."""
        sequence.idle, sequence.used = True, time.monotonic()
        sequence.idle_bytes = sequence.kv.own_bytes
        for length, other in self.matches(sequence.namespace, sequence.tokens):
            is_contained = other is not sequence and other.idle and length == other.length
            # A private sequence would never write what the other still owes the disk.
            if is_contained and sequence.is_private and not other.is_private:
                other.evicting = True
            elif is_contained:
                sequence.checkpoints = other.checkpoints | sequence.checkpoints
                self.sequences.remove(other)
        self.recount()
        # A prediction head's sequences are counted apart, so that they push out no conversation.
        alike = [each for each in self._idle() if each.namespace.is_head == sequence.namespace.is_head]
        for oldest in alike[:-MAX_IDLE]:
            oldest.evicting = True
        self.evict(self.nbytes - self.cap)

    def evict(self, num_bytes: int, spare: CachedSequence | None = None) -> None:
        """Free about that much, least recently used first. A sequence that the disk lacks goes once it is written."""
        holders = Counter(each for sequence in (*self.sequences, *self.restoring) for each in _shareable(sequence))
        for sequence in self._idle():
            if num_bytes > 0 and sequence is not spare:
                sequence.evicting = True
                holders.subtract(_shareable(sequence))
                freed = (each.nbytes for each in _shareable(sequence) if not holders[each])
                num_bytes -= sequence.idle_bytes + sum(freed)
        self.write_back()

    def evict_model(self, namespace: CacheNamespace | None = None) -> None:
        """Send the idle sequences of one model, or of all, to the disk."""
        for sequence in self._idle():
            sequence.evicting |= namespace in (None, sequence.namespace)
        self.write_back()

    def drop_checkpoints(self, num_bytes: int, num_kept: int) -> None:
        """Free about that much of running sequences' checkpoints, but keep the latest and those due to the disk."""
        # A prediction head's checkpoints would free next to nothing.
        for sequence in (each for each in self.sequences if not (each.idle or each.namespace.is_head)):
            due = [] if self.is_saved(sequence) else sequence.unsaved_checkpoints()
            for position in sorted(sequence.checkpoints)[:-num_kept]:
                if num_bytes > 0 and position not in due:
                    num_bytes -= sequence.checkpoints.pop(position).nbytes
        self.recount()

    def clear(self, titles: Container[str] | None = None) -> None:
        """Forget the idle sequences, or those with these titles, without writing them."""
        self._drop({each for each in self._idle() if titles is None or each.label.title in titles})

    @property
    def is_evicting(self) -> bool:
        return any(sequence.evicting for sequence in self.sequences)

    @property
    def has_work(self) -> bool:
        """Whether `write_back` has anything to write or to drop."""
        return self.unsaved_bytes > 0 or any(each.evicting or not self.is_saved(each) for each in self._unsettled())

    def write_back(self, room: int = 0, max_files: int = WRITE_AHEAD) -> int:
        """Give the writer what fits its queue and `room`, or else one file, and drop the evicted sequences that it has.

        Returns a bound on the bytes that were copied.
        """
        copied = num_files = 0
        for sequence in self._unsettled():
            size, before = max(BLOCK * sequence.kv.layout.token_bytes, sequence.kv.layout.state_bytes), sequence.saved
            while self._disk and sequence.can_write() and self._disk.has_room(size, room - copied):
                if num_files == max_files:
                    break
                _write_next(sequence, self._disk)
                copied, num_files = copied + size, num_files + 1
            if sequence.saved > before:
                # Sequences that branched off before their prefix was written need not copy it for the writer again.
                for length, other in self.matches(sequence.namespace, sequence.tokens[: sequence.saved]):
                    other.saved = max(other.saved, block_start(length))
        if evicted := {each for each in self.sequences if each.evicting and self.is_saved(each)}:
            self._drop(evicted)
        self._count_unsaved()
        return copied

    def recount(self) -> None:
        running = [each for each in (*self.sequences, *self.restoring) if not each.idle]
        held = {each for sequence in (*self.sequences, *self.restoring) for each in _shareable(sequence)}
        self.shared_bytes = sum(block.nbytes for block in _blocks(running))
        self.borrowed_bytes = sum(each.kv.num_shared * each.kv.layout.token_bytes for each in running)
        own = sum(sequence.idle_bytes for sequence in self.sequences)
        self.nbytes = own + sum(each.nbytes for each in held) - self.shared_bytes
        self._settled = set()
        self._count_unsaved()

    def _unsettled(self) -> list[CachedSequence]:
        return [each for each in self.sequences if each.evicting or each not in self._settled]

    def _count_unsaved(self) -> None:
        saved = {each: self.is_saved(each) for each in self._unsettled()}
        self._settled.update(each for each, is_saved in saved.items() if is_saved and each.idle)
        self.unsaved_bytes = sum(
            max(0, sequence.savable() - sequence.saved) * sequence.kv.layout.token_bytes
            + sum(sequence.checkpoints[position].nbytes for position in sequence.unsaved_checkpoints())
            for sequence, is_saved in saved.items()
            if not is_saved
        )

    def _drop(self, dropped: Container[CachedSequence]) -> None:
        self.sequences = [sequence for sequence in self.sequences if sequence not in dropped]
        self.recount()

    def _idle(self) -> list[CachedSequence]:
        return sorted((sequence for sequence in self.sequences if sequence.idle), key=lambda sequence: sequence.used)


def _blocks(sequences: Iterable[CachedSequence]) -> set[SharedBlock]:
    return {block for sequence in sequences for block, _ in sequence.kv.shared}


def _shareable(sequence: CachedSequence) -> list[SharedBlock | Checkpoint]:
    """Return the memory of a sequence that others may hold too."""
    return [*_blocks([sequence]), *sequence.checkpoints.values()]


def _write_next(sequence: CachedSequence, disk: DiskTier) -> None:
    namespace, label, start = sequence.namespace, sequence.label, sequence.saved
    due = sequence.unsaved_checkpoints()
    if due and due[0] <= start:
        checkpoint = sequence.checkpoints[due[0]]
        checkpoint.saved = True
        state = export_state(checkpoint.state)
        thin = functools.partial(checkpoints.thin, stride=sequence.stride, needed=sequence.history_end)
        disk.write_checkpoint(namespace, label, sequence.tokens[: due[0]], checkpoint.kind, state, thin)
    else:
        sequence.saved = end = min(sequence.savable(), block_start(start) + BLOCK)
        rows = sequence.kv.export_rows(start, end)
        sequence.last_write = disk.write_segment(namespace, label, sequence.tokens[:end], rows)
