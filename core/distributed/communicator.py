"""Exchanges small JSON messages between the ranks, over MLX's collectives."""

import signal
from typing import Any

import mlx.core as mx
import numpy as np
import orjson

from omlx.core.errors import Fatal, OmlxError, short_message

JOIN_SECONDS = 60
# Most steps fit in one frame, so a broadcast usually takes one collective.
_FRAME_BYTES = 1024
_HEADER_BYTES = 4


class Communicator:
    """This rank's connection to the group.

    Every rank must create it at about the same time, on the main thread. After that, any one thread may use it.
    """

    def __init__(self, backend: str) -> None:
        # MLX waits for the other ranks for ever while it holds the GIL, so only a signal can interrupt it.
        previous = {number: signal.signal(number, lambda *_: None) for number in (signal.SIGALRM, signal.SIGCHLD)}
        signal.alarm(JOIN_SECONDS)
        try:
            self.group = mx.distributed.init(strict=True, backend=backend)
        except (RuntimeError, ValueError) as error:
            raise OmlxError(
                f"The ranks could not connect ({short_message(error)}). Check that the first host is this "
                "machine, that each address is right, and that --cluster-port is free and open on all of them."
            ) from None
        finally:
            signal.alarm(0)
            for number, handler in previous.items():
                signal.signal(number, handler)
        self.rank, self.size = self.group.rank(), self.group.size()

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value, decoded from JSON. All ranks must call this together. Raises Fatal."""
        data = orjson.dumps(value)
        data = len(data).to_bytes(_HEADER_BYTES, "little") + data
        parts = self._all_gather(data[:_FRAME_BYTES].ljust(_FRAME_BYTES), [_FRAME_BYTES] * self.size)
        sizes = [_HEADER_BYTES + int.from_bytes(part[:_HEADER_BYTES], "little") for part in parts]
        if max(sizes) > _FRAME_BYTES:
            tails = self._all_gather(data[_FRAME_BYTES:], [max(0, size - _FRAME_BYTES) for size in sizes])
            parts = [part + tail for part, tail in zip(parts, tails, strict=True)]
        return [orjson.loads(part[_HEADER_BYTES:size]) for part, size in zip(parts, sizes, strict=True)]

    def _all_gather(self, data: bytes, sizes: list[int]) -> list[bytes]:
        """Return every rank's bytes, given their sizes."""
        # Every back end has all_sum, so each rank fills its own slice of a zeroed buffer.
        starts = np.cumsum([0, *sizes])
        buffer = np.zeros(starts[-1], np.uint8)
        buffer[starts[self.rank] : starts[self.rank + 1]] = np.frombuffer(data, np.uint8)
        try:
            total = mx.distributed.all_sum(mx.array(buffer), group=self.group)
            mx.eval(total)
        except RuntimeError as error:
            raise Fatal(f"The link to another rank broke ({error}).") from error
        return [part.tobytes() for part in np.split(np.array(total), starts[1:-1])]
