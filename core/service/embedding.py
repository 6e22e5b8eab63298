"""Embedding and reranking as engine jobs. Chat goes on between their steps, and other jobs between them."""

import asyncio
import bisect
import functools
import threading
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from omlx.core.embeddings.pipeline import unusable
from omlx.core.embeddings.tokenizer import EncoderInput, batches, scratch_bytes
from omlx.core.engine.engine import Engine
from omlx.core.engine.request import Job, Model
from omlx.core.errors import InvalidRequest, NotFinite
from omlx.core.models.info import ModelInfo
from omlx.core.units import format_size

if TYPE_CHECKING:
    from omlx.core.embeddings.encoder import Encoder

# A batch of several takes at most this much of what the weights leave, so that it seldom has to wait for chat.
_SHARE = 0.25
# A job holds its model, so short ones would swap models at every batch; and it holds up other jobs, so none is long.
TOKENS_PER_JOB = 4096


def longest_input(info: ModelInfo, room: int) -> int:
    """The longest input that the model reads and whose scratch fits the room."""
    lengths = range(1, info.context_length + 1)
    try:
        return bisect.bisect_right(lengths, room, key=lambda length: scratch_bytes(info, 1, length))
    except (KeyError, TypeError) as error:
        raise unusable(info, f"its config.json does not give its shape ({error})") from None


class EmbeddingRun:
    """One request's inputs. Making it refuses any that can never fit, under the name of their `field`."""

    def __init__(self, engine: Engine, model: Model, inputs: Sequence[EncoderInput], field: str) -> None:
        self.name = model.info.name
        self.num_inputs, self.num_tokens = len(inputs), sum(map(len, inputs))
        self._engine, self._model, self._inputs = engine, model, inputs
        self._abandoned = threading.Event()
        self._room = engine.limits.capacity - model.memory.weights
        groups = batches(inputs, engine.limits.prefill_chunk)
        self._batches = [batch for group in groups for batch in self._split(group)]
        for batch in self._batches:
            if self._scratch(batch) > self._room:
                raise InvalidRequest(self._too_large(batch[0]), field)

    async def rows(self) -> AsyncGenerator[tuple[int, Any], None]:
        """Each input's index with its vector or score, shortest first. Closing this cancels the rest."""
        jobs = map(self._submit, self._turns())
        try:
            following = next(jobs, None)
            while job := following:
                # With the next job always queued, the model is never idle in the middle of a request.
                following = next(jobs, None)
                for row in await asyncio.wrap_future(job.result):
                    yield row
        finally:
            self._abandoned.set()

    def _turns(self) -> Iterator[list[list[int]]]:
        turn, num_tokens = [], 0
        for batch in self._batches:
            turn.append(batch)
            num_tokens += sum(len(self._inputs[index]) for index in batch)
            if num_tokens >= TOKENS_PER_JOB or batch is self._batches[-1]:
                yield turn
                turn, num_tokens = [], 0

    def _submit(self, turn: list[list[int]]) -> Job:
        job = Job(self._model, functools.partial(self._steps, turn), max(map(self._scratch, turn)))
        self._engine.submit_job(job)
        return job

    def _steps(self, turn: list[list[int]], encoder: "Encoder") -> Iterator[list[tuple[int, Any]]]:
        rows: list[tuple[int, Any]] = []
        for batch in turn:
            for result in encoder.steps([self._inputs[index] for index in batch]):
                if self._abandoned.is_set():
                    return
                if result is not None:
                    if not np.isfinite(result).all():
                        raise NotFinite(self._model.info.name)
                    rows += zip(batch, result, strict=True)
                yield rows

    def _scratch(self, batch: list[int]) -> int:
        return scratch_bytes(self._model.info, len(batch), max(len(self._inputs[index]) for index in batch))

    def _split(self, batch: list[int]) -> list[list[int]]:
        if len(batch) == 1 or self._scratch(batch) <= _SHARE * self._room:
            return [batch]
        return self._split(batch[: len(batch) // 2]) + self._split(batch[len(batch) // 2 :])

    def _too_large(self, index: int) -> str:
        limits, need = self._engine.limits, self._model.memory.weights + self._scratch([index])
        return (
            f"Input {index} has {len(self._inputs[index])} tokens. Prefill context too large for available memory: "
            f"it needs {format_size(need)} with the weights, and the ceiling is {format_size(limits.capacity)}. "
            f"Split it into parts of {self._model.max_context} tokens, use a smaller model, or {limits.how_to_raise()}."
        )
