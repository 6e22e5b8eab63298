"""Shares time between decoding and the longer steps, which are prefill, restores and jobs."""

from weakref import WeakKeyDictionary

from omlx.core.engine.memory_model import LAST_CHUNK, MIN_CHUNK
from omlx.core.engine.request import Request

# A prefill that others have kept waiting this long competes as if it were half as long.
AGEING_SECONDS = 5.0
# With so little of a prompt left, decoding gets only the steps that keep its pauses short. Its other steps are
# better spent once the request has joined the batch.
_ENDING_TOKENS = 4 * MIN_CHUNK
# So few tokens at a prompt's end join the chunk before them, since a chunk of their own would read all weights again.
_STUB_TOKENS = MIN_CHUNK // 2
# A request that arrives during a prefetch waits for the end of its chunk.
_PREFETCH_SECONDS = 0.2


class TimeShare:
    """Gives decoding half of the time, and keeps the gap between two of its tokens under `pause_seconds`."""

    def __init__(self, max_chunk: int, pause_seconds: float) -> None:
        self.max_chunk = max_chunk
        self.job_went_last = False
        self._pause_seconds = pause_seconds
        self._owed_to_decode = self._paused = self._decode_seconds = self._plain_seconds = 0.0
        self._seconds_per_token: dict[str, float] = {}
        self._passed_over: WeakKeyDictionary[Request, float] = WeakKeyDictionary()
        # The time of the slices so far of each request's chunk.
        self._chunk_seconds: WeakKeyDictionary[Request, float] = WeakKeyDictionary()

    @property
    def is_decode_due(self) -> bool:
        return self._owed_to_decode > 0 or self.is_decode_overdue

    @property
    def is_decode_overdue(self) -> bool:
        """Whether one more step of another kind could make the pause too long."""
        return self._paused > self._pause_seconds / 4

    @property
    def _budget(self) -> float:
        """The seconds that the next step of another kind may take."""
        return self._pause_seconds - self._paused - self._decode_seconds

    def slice_seconds(self, request: Request) -> float:
        """Return the length of a chunk's next slice. It is never under a plain step's, or prefill would starve."""
        # Where a step alone is too long a pause, a request that is about to join spares the batch some of its steps.
        is_hurried = self._plain_seconds > self._pause_seconds and request.num_remaining <= _ENDING_TOKENS
        return max(self._budget, self._plain_seconds * (2 if is_hurried else 1))

    def next_prefill(self, prefilling: list[Request]) -> Request:
        """Return the request to prefill now, and start to count how long the others are passed over."""
        self._passed_over = WeakKeyDictionary({request: self._passed_over.get(request, 0.0) for request in prefilling})
        return self.first_in_line(prefilling)

    def first_in_line(self, prefilling: list[Request]) -> Request:
        """Return the request with the least left to prefill, allowing for how long each has been passed over."""
        waits = {request: self._passed_over.get(request, 0.0) for request in prefilling}
        return min(prefilling, key=lambda request: request.num_remaining * 0.5 ** (waits[request] / AGEING_SECONDS))

    def chunk(self, request: Request, has_streams: bool) -> int:
        """Return the longest chunk of a request's prefill to run now."""
        if not (has_streams or request.background):
            return self.max_chunk
        seconds_per_token = self._seconds_per_token.get(request.model.id)
        budget = self._budget if has_streams else _PREFETCH_SECONDS
        affordable = max(MIN_CHUNK, int(budget / seconds_per_token) if seconds_per_token else 0)
        # Round lengths suit a GPU. The steps are small, or a chunk whose time is mostly fixed could never grow.
        step = 1 << affordable.bit_length() - 5
        affordable = affordable // step * step
        # A longer rest cannot be the last chunk, so it would save no pass.
        is_nearly_all = affordable < request.num_remaining <= min(affordable + _STUB_TOKENS, LAST_CHUNK)
        return min(self.max_chunk, request.num_remaining if is_nearly_all else affordable)

    def start_decode(self) -> None:
        """Count a decoding step as it is scheduled, since the next choice may be made before it ends."""
        self._owed_to_decode, self._paused = self._owed_to_decode - (self._decode_seconds or self._owed_to_decode), 0

    def record_decode(self, seconds: float, is_plain: bool) -> None:
        """Time a decoding step. A plain one has a single token for each request."""
        self._decode_seconds = seconds
        self._plain_seconds = seconds if is_plain else self._plain_seconds

    def record_other(self, seconds: float, request: Request | None, is_decoding: bool) -> None:
        """Count a piece of a request's prefill or restore, or a piece of a job if there is no request."""
        self._paused += seconds if is_decoding else 0
        is_ending = request is not None and request.num_remaining <= _ENDING_TOKENS and not request.images_ahead
        # The cap keeps a kernel's compiling from starving prefill afterwards.
        self._owed_to_decode = min(seconds, 1.0) if is_decoding and not is_ending else 0
        self.job_went_last = request is None
        for other in self._passed_over:
            self._passed_over[other] += 0 if other is request else seconds

    def record_speed(self, request: Request, seconds: float, num_tokens: int) -> None:
        """Time a chunk of prefill. Its tokens come with its last slice."""
        seconds += self._chunk_seconds.pop(request, 0.0)
        if not num_tokens:
            self._chunk_seconds[request] = seconds
        elif num_tokens >= MIN_CHUNK:
            self._seconds_per_token[request.model.id] = seconds / num_tokens
