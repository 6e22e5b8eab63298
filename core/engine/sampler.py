"""From logits to tokens. Randomness depends on the request's seed and the token's position, and on nothing else.

On CUDA, MLX compiles a kernel for each pair of types that it indexes with, and all streams would wait. So a step takes
slices where it can, and otherwise indexes with uint32, as the model's loader has done.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import mlx.core as mx
import numpy as np
from xxhash import xxh3_64_intdigest

from omlx.core.cache.keys import Tokens
from omlx.core.devices import sampling
from omlx.core.parsing.constraint import Mask
from omlx.core.types.events import Logprob
from omlx.core.types.sampling import SamplingParams

_NEVER = -float("inf")


def _fused(function: Callable[..., mx.array], shapeless: bool = True) -> Callable[..., mx.array]:
    """Fuse a function's element-wise operations, except on CUDA, where all streams would wait for its compiler.

    Settings must come as arrays, since each new number would compile the function again.
    """
    return function if mx.cuda.is_available() else mx.compile(function, shapeless=shapeless)


@_fused
def _tempered(logits: mx.array, temperature: mx.array) -> mx.array:
    return logits.astype(mx.float32) / temperature


@_fused
def _within(scores: mx.array, mass_before: mx.array, top_p: mx.array) -> mx.array:
    return mx.where(mass_before <= top_p, scores, -_NEVER)


@_fused
def _above(scores: mx.array, floor: mx.array) -> mx.array:
    return mx.where(scores >= floor, scores, _NEVER)


@_fused
def _less_repetition(logits: mx.array, counts: mx.array, in_prompt: mx.array, factors: list[mx.array]) -> mx.array:
    logits = logits.astype(mx.float32)
    return mx.where((counts > 0) | in_prompt, logits * mx.where(logits < 0, *factors), logits)


@_fused
def _less_frequency(logits: mx.array, counts: mx.array, penalty: mx.array) -> mx.array:
    return logits - penalty * counts


@_fused
def _less_presence(logits: mx.array, counts: mx.array, penalty: mx.array) -> mx.array:
    return logits - penalty * mx.minimum(counts, 1)


@functools.partial(_fused, shapeless=False)
def _gumbel(key: mx.array, size: int) -> mx.array:
    return mx.random.gumbel((size,), key=key)


@dataclass(frozen=True)
class Filter:
    """Temperature, top-k, top-p and min-p, applied in that order, as transformers does."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float

    def __call__(self, logits: mx.array) -> mx.array:
        scores = _tempered(logits, _scalar(self.temperature))
        floors = []
        has_top_k = 0 < self.top_k < scores.shape[-1]
        best = mx.topk(scores, self.top_k, axis=-1) if has_top_k else scores
        if self.top_p < 1:
            best = mx.sort(best, axis=-1)[:, ::-1]
            mass_before = mx.cumsum(mx.softmax(best, axis=-1), axis=-1, inclusive=False)
            floors.append(_within(best, mass_before, _scalar(self.top_p)).min(axis=-1, keepdims=True))
        elif has_top_k:
            floors.append(best.min(axis=-1, keepdims=True))
        if self.min_p > 0:
            floors.append(scores.max(axis=-1, keepdims=True) + float(np.log(self.min_p)))
        return functools.reduce(_above, floors, scores)


class Sampler:
    """One request's parameters and token counts. The counts stay on the device, so a penalty stalls nothing."""

    def __init__(self, params: SamplingParams, prompt: Tokens, vocab_size: int) -> None:
        self.params = params
        self.filter = None if params.is_greedy else Filter(params.temperature, params.top_k, params.top_p, params.min_p)
        self.adjusts = params.has_penalty or bool(params.logit_bias)
        self._num_counted = len(prompt)
        if params.logit_bias:
            bias = np.zeros(vocab_size, np.float32)
            bias[list(params.logit_bias)] = list(params.logit_bias.values())
            self._bias = mx.array(bias)
        if params.has_penalty:
            self._in_prompt = mx.array(np.bincount(np.array(prompt), minlength=vocab_size)) > 0
            self._counts = mx.zeros(vocab_size)

    def count(self, tokens: Tokens) -> None:
        """Bring the counts of output tokens up to date with the request's tokens."""
        if self.params.has_penalty and len(tokens) > self._num_counted:
            self._counts = self._counts.at[mx.array(tokens[self._num_counted :].tolist(), mx.uint32)].add(1)
            self._num_counted = len(tokens)

    def adjust(self, logits: mx.array, uncounted: mx.array | None) -> mx.array:
        """Apply the penalties and the bias. `uncounted` are earlier output tokens that `count` has not seen.

        Repetition counts the prompt too, as in transformers. Presence and frequency count only the output, as OpenAI's.
        """
        params = self.params
        if params.has_penalty:
            counts = self._counts if uncounted is None else self._counts.at[uncounted].add(1)
            if (repetition := params.repetition_penalty) != 1:
                logits = _less_repetition(
                    logits, counts, self._in_prompt, [_scalar(repetition), _scalar(1 / repetition)]
                )
            if params.frequency_penalty:
                logits = _less_frequency(logits, counts, _scalar(params.frequency_penalty))
            if params.presence_penalty:
                logits = _less_presence(logits, counts, _scalar(params.presence_penalty))
        return logits + self._bias if params.logit_bias else logits.astype(mx.float32)


@dataclass(frozen=True)
class Slot:
    """A token to sample: whose it is, its position in that sequence, and the tokens that may be chosen."""

    request_id: str
    sampler: Sampler
    position: int
    uncounted: mx.array | None = None
    mask: Mask | None = None

    @property
    def key(self) -> tuple[int, int]:
        """The key of the token's noise."""
        return divmod(xxh3_64_intdigest(f"{self.sampler.params.seed} {self.position}".encode()), 2**32)


class SamplerOutput:
    """A step's output: a token for each row of `logits`. A request's slots are consecutive."""

    def __init__(self, logits: mx.array, slots: Sequence[Slot]) -> None:
        self.logits = logits
        self.can_draft: set[str] = set()
        self.is_mid_chunk = False
        # A failure that belongs to the request and not to the step, such as logits that are not finite.
        self.error: Exception | None = None
        self.scores: Sequence[Logprob] = ()
        self._slots = slots
        self._first = {slot.request_id: index for index, slot in reversed(list(enumerate(slots)))}
        self._tokens: mx.array | None = None
        self._values: list[int] = []
        self._logprobs: dict[int, tuple[mx.array, ...]] = {}

    @property
    def tokens(self) -> mx.array:
        assert self._tokens is not None
        return self._tokens

    def sample(self, masks: Mapping[str, Mask]) -> None:
        if self._tokens is not None or not self._slots:
            return
        # A mask holds for a request's first slot. `read` is given the later ones, as each token is parsed.
        first = {self._first[request_id]: mask for request_id, mask in masks.items()}
        slots = [replace(slot, mask=first[i]) if i in first else slot for i, slot in enumerate(self._slots)]
        self._tokens = choose(self.logits, slots)
        self._logprobs = {
            index: _logprobs(self.logits[index : index + 1], self._tokens[index : index + 1], num_top)
            for index, slot in enumerate(slots)
            if (num_top := slot.sampler.params.logprobs) is not None
        }
        mx.async_eval(self._tokens, *self._logprobs.values())

    def read_scores(self) -> Sequence[Logprob]:
        if self.error:
            raise self.error
        return self.scores

    def read(self, request_id: str, num_accepted: int, mask: Mask | None) -> tuple[int, Logprob | None]:
        if self.error:
            raise self.error
        index = self._first[request_id] + num_accepted
        if num_accepted and mask is not None:
            masked = SamplerOutput(self.logits[index : index + 1], self._slots[index : index + 1])
            masked.sample({request_id: mask})
            return masked.read(request_id, 0, None)
        self._values = self._values or cast(list[int], self.tokens.tolist())
        token = self._values[index]
        if index not in self._logprobs:
            return token, None
        value, top, top_values = (np.array(array).tolist() for array in self._logprobs[index])
        return token, Logprob(token, value, tuple(sorted(zip(top, top_values, strict=True), key=lambda pair: -pair[1])))


def choose(logits: mx.array, slots: Sequence[Slot]) -> mx.array:
    """Return a token for each row of logits."""
    if any(slot.sampler.adjusts or slot.mask is not None for slot in slots):
        rows = zip(logits, slots, strict=True)
        logits = mx.stack([_masked(slot.sampler.adjust(row, slot.uncounted), slot.mask) for row, slot in rows])
    # On a GPU, a greedy batch needs only MLX's argmax.
    if (kernel := sampling.kernel()) and (mx.default_device() == mx.cpu or any(slot.sampler.filter for slot in slots)):
        return kernel(logits, b"".join(sampling.pack(slot.sampler.params, slot.key, logits.shape[1]) for slot in slots))
    return choose_portably(logits, slots)


def choose_portably(logits: mx.array, slots: Sequence[Slot]) -> mx.array:
    """Take the highest score of each row. With Gumbel noise added, that is a sample of its distribution."""
    groups: dict[Filter | None, list[int]] = defaultdict(list)
    for row, slot in enumerate(slots):
        groups[slot.sampler.filter].append(row)
    chosen = []
    for keep, rows in groups.items():
        scores = logits if len(groups) == 1 else logits[mx.array(rows)]
        if keep:
            noise = [_gumbel(mx.array(slots[row].key, mx.uint32), logits.shape[1]) for row in rows]
            scores = keep(scores) + mx.stack(noise)
        chosen.append(mx.argmax(scores, axis=-1))
    if len(chosen) == 1:
        return chosen[0]
    return mx.concatenate(chosen)[mx.array(np.argsort([row for rows in groups.values() for row in rows]))]


def _scalar(value: float) -> mx.array:
    return mx.array(value, mx.float32)


def _masked(logits: mx.array, allowed: Mask | None) -> mx.array:
    if allowed is None:
        return logits
    # A model's head is often wider than its tokenizer.
    padded: Any = np.pad(allowed[: logits.size], (0, max(0, logits.size - len(allowed))))
    return mx.where(mx.array(padded), logits, _NEVER)


def _logprobs(logits: mx.array, token: mx.array, num_top: int) -> tuple[mx.array, mx.array, mx.array]:
    values = logits.astype(mx.float32).squeeze(0)
    values = values - mx.logsumexp(values)
    top = mx.argpartition(-values, num_top - 1)[:num_top] if num_top else mx.zeros((0,), mx.uint32)
    return values[token.squeeze(0)], top, values[top]
