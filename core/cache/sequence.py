"""A run of tokens whose KV is in memory."""

import time
from concurrent.futures import Future
from dataclasses import dataclass, field

from omlx.core.cache.keys import CacheNamespace, Tokens, block_start
from omlx.core.cache.kv import KV, State
from omlx.core.cache.labels import PRIVATE, ConversationLabel


@dataclass(eq=False)
class Checkpoint:
    """The state of the layers that cannot be rewound, at one position. Sequences with a common prefix share it.

    An eager checkpoint is written to disk at once, and any other when its sequence is evicted from RAM.
    """

    state: State
    kind: str
    eager: bool
    saved: bool = False

    def __post_init__(self) -> None:
        self.nbytes = sum(array.nbytes for array in self.state.values())


@dataclass(eq=False)
class CachedSequence:
    """Tokens, with the KV of the first `length` of them.

    A sequence is idle once its request has ended. It then has only its full-attention layers, and its state is among
    the checkpoints. `saved` counts the tokens that the disk has, or that the writer was given.
    """

    namespace: CacheNamespace
    label: ConversationLabel
    tokens: Tokens
    kv: KV
    # The spacing of the grid of checkpoints.
    stride: int
    history_end: int = 0
    # Whether checkpoints may be written at once. A sequence that is only prefetched leaves that until its eviction.
    eager: bool = True
    checkpoints: dict[int, Checkpoint] = field(default_factory=dict)
    num_prompt: int = 0
    saved: int = 0
    last_write: Future[bool | None] | None = None
    # The position and the state to go back to if the last step's draft tokens were wrong.
    rollback: tuple[int, State] | None = None
    # Whether only some layers of its last chunk have been computed. Reading its KV would compute the rest at once.
    is_mid_chunk: bool = False
    idle: bool = False
    evicting: bool = False
    idle_bytes: int = 0
    used: float = field(default_factory=time.monotonic)

    @property
    def length(self) -> int:
        """The tokens whose KV is final. The KV may run ahead, with a token in flight or with draft tokens."""
        return min(self.rollback[0] if self.rollback else self.kv.length, len(self.tokens))

    @property
    def is_private(self) -> bool:
        return self.label == PRIVATE

    def advance(self, new_tokens: list[int], start: int) -> None:
        """Add the tokens that were sampled since the last step, and drop any KV from `start` on."""
        self.tokens.extend(new_tokens)
        if start < self.kv.length:
            self.kv.rewind(start, self.rollback[1] if self.rollback else None)
        self.rollback = None

    def unsaved_checkpoints(self) -> list[int]:
        """Return the positions of the checkpoints that the disk should have now, and lacks."""
        due = {at for at, point in self.checkpoints.items() if point.eager}
        if self.evicting:
            # On eviction, write only the last two turn checkpoints and the one before the current tool loop.
            lazy = sorted(self.checkpoints.keys() - due)
            needed = sorted(at for at in self.checkpoints if at <= self.history_end)[-1:]
            turns = [at for at in lazy if self.checkpoints[at].kind == "turn" and at not in needed]
            due |= {*lazy} - {*turns[:-2]}
        return sorted(at for at in due if not self.checkpoints[at].saved)

    def savable(self) -> int:
        """Return how far to write now. A growing sequence waits for whole blocks, unless a checkpoint needs its KV."""
        return self.length if self.idle else max([block_start(self.length), *self.unsaved_checkpoints()])

    def is_refused(self) -> bool:
        """Whether the disk will never hold this sequence, since it is private or one of its files was turned down."""
        last = self.last_write
        return self.is_private or (last is not None and last.done() and not last.result())

    def can_write(self) -> bool:
        return not (self.is_mid_chunk or self.is_saved())

    def is_saved(self) -> bool:
        return self.is_refused() or (self.saved >= self.savable() and not self.unsaved_checkpoints())
