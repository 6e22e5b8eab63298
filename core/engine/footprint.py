"""What a model takes in memory, by arithmetic. No MLX."""

import bisect
from dataclasses import dataclass

from omlx.core.cache.keys import BLOCK, COPY_BYTES

MIN_CHUNK = 16
# A longer step risks the GPU's watchdog, and keeps a cancelled request running.
MAX_CHUNK_BY_CONTEXT = 2048 * 32768
# The checkpoints that a prompt always gets: after the system text, the last two messages and the reply.
NUM_CHECKPOINTS = 4
# Measured scratch varies a little from run to run.
_MARGIN = 1.15


@dataclass
class Footprint:
    """Bytes. Scratch is per token of a chunk, and per pair of such a token and one of its context.

    `correction` scales the scratch, once a step has been seen to take more than was predicted.
    """

    weights: int
    token_bytes: int = 0
    recurrent_bytes: int = 0
    window: int = 0
    window_token_bytes: int = 0
    token_scratch: int = 0
    pair_scratch: int = 0
    vocab_size: int = 0
    num_layers: int = 1
    batchable: bool = False
    correction: float = 1.0

    def state(self, length: int) -> int:
        return self.recurrent_bytes + min(self.window, _capacity(length)) * self.window_token_bytes

    def resident(self, num_rows: int, length: int) -> int:
        """The KV of rows padded to `length`, with room for one more token."""
        return num_rows * (_capacity(length) * self.token_bytes + self.state(length))

    def scratch(self, chunk: int, context: int) -> int:
        """What a step holds for a moment, beside the KV. `context` includes the chunk."""
        per_token = self.token_scratch + self.window_token_bytes + context * self.pair_scratch
        # A step builds the new state while the old one is still there.
        return int(self.correction * (chunk * per_token + self.state(context) + MIN_CHUNK * self.vocab_size * 8))

    def copying(self, num_rows: int, length: int) -> int:
        """The extra while rows are merged, split or grown, which happens a few layers at a time."""
        resident = self.resident(num_rows, length)
        return min(2 * resident, 4 * resident // self.num_layers + 3 * COPY_BYTES)

    def passing(self, length: int) -> int:
        """The most that a lone request of this length must hold for a moment."""
        return max(self.scratch(MIN_CHUNK, length), BLOCK * self.token_bytes + self.copying(1, length + 1))

    def alone(self, length: int) -> int:
        """The least that a request of this length needs, beside the weights."""
        return self.resident(1, length) + NUM_CHECKPOINTS * self.state(length) + self.passing(length)

    def longest(self, capacity: int, limit: int) -> int:
        """The longest context, up to `limit`, that fits under the capacity."""
        return bisect.bisect_right(range(1, limit + 1), capacity - self.weights, key=self.alone)

    def chunk(self, wanted: int, position: int, room: float) -> int:
        """The largest chunk, halving from `wanted`, that fits the room. It never goes under MIN_CHUNK."""
        chunk = wanted
        while chunk > MIN_CHUNK and (
            self.scratch(chunk, position + chunk) > room or chunk * (position + chunk) > MAX_CHUNK_BY_CONTEXT
        ):
            chunk = max(MIN_CHUNK, 1 << (chunk - 1).bit_length() - 1)
        return chunk

    def observe(self, chunk: int, context: int, measured: int) -> None:
        self.correction *= max(1, _MARGIN * measured / max(1, self.scratch(chunk, context)))


def _capacity(length: int) -> int:
    return (length // BLOCK + 1) * BLOCK
