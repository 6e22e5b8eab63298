"""The self-test's checks. Each of `CHECKS` is run on every model, and gives one result or more."""

import gc
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import mlx.core as mx
from mlx_lm.utils import load_model

from omlx.cli.selftest.models import FAMILIES, FOUR_BITS, SPECIAL, random_model
from omlx.cli.selftest.replies import RecordedReply, difference, engine, stock_reply, stock_speed
from omlx.core.devices import metal
from omlx.core.errors import short_message
from omlx.core.units import MB, format_size

# The most by which a log-probability may differ. A GPU may multiply float32 at a lower precision.
_TOLERANCE, _BFLOAT16_TOLERANCE = 0.05, 0.6
_SLOW = 0.9
# Metal rounds each buffer up to a page of 16 KB, which shows in a model this small.
_ROUNDING = 2 * MB
_PUBLISHED = {"quantization": FOUR_BITS, "hidden_size": 128, "intermediate_size": 256}
MODELS: dict[str, dict[str, Any]] = {
    **{family: {"family": family} for family in FAMILIES},
    "dense-4bit": {"family": "dense", **_PUBLISHED, "head_dim": 64},
    "hybrid-4bit": {"family": "hybrid", **_PUBLISHED, "head_dim": 256, "num_attention_heads": 2},
}
# With only these to choose from, a reply repeats itself, so that there is something to guess.
_FEW_TOKENS = {len(SPECIAL) + ord(letter): 50.0 for letter in "ab"}


def _text(length: int) -> str:
    return "".join(random.Random(length).choices("abcdefghij     ", k=length))


# Each is prefilled in one chunk, so that none ends before the others have joined it.
_QUESTIONS = [(_text(length),) for length in (12, 2, 7)]
_NEXT_TURN = (_text(600), _text(20), _text(40))


@dataclass(frozen=True)
class CheckResult:
    """Only a `mismatch` fails the self-test. Speed varies too much to."""

    model: str
    check: str
    level: Literal["ok", "slow", "mismatch"]
    detail: str


@dataclass(frozen=True)
class Plain:
    """The replies of an engine with no cache and no speculation, and the memory that it took."""

    alone: list[RecordedReply]
    together: list[RecordedReply]
    next_turn: RecordedReply
    repetitive: RecordedReply
    predicted_peak: int
    measured_peak: int


@dataclass
class Subject:
    name: str
    folder: Path

    @cached_property
    def plain(self) -> Plain:
        gc.collect()
        before = mx.get_active_memory()
        with engine(self.folder, no_cache=True, no_speculation=True) as asker:
            next_turn, repetitive = asker.ask(*_NEXT_TURN), asker.ask("Hi", max_tokens=60, logit_bias=_FEW_TOKENS)
            alone = [asker.ask(*question, max_tokens=40) for question in _QUESTIONS]
            together = asker.ask_together(_QUESTIONS, max_tokens=40)
            peaks = asker.status()["memory"]
        return Plain(alone, together, next_turn, repetitive, peaks["predicted_peak"], peaks["measured_peak"] - before)

    def compare(self, check: str, gap: float, lack: str | None = None) -> CheckResult:
        """`lack` says that what was to be checked did not take place."""
        tolerance = _BFLOAT16_TOLERANCE if "quantization" in MODELS[self.name] else _TOLERANCE
        detail = lack or f"differs by {gap:.2g}, of {tolerance} allowed"
        return CheckResult(self.name, check, "ok" if gap <= tolerance and not lack else "mismatch", detail)


def stock(subject: Subject) -> Iterator[CheckResult]:
    ours, model = subject.plain.next_turn, load_model(subject.folder)[0]
    theirs = stock_reply(model, ours)
    yield subject.compare("equals stock mlx-lm", difference(ours.logprobs, theirs))
    if ours.request.model.memory.can_force_fusion:
        queries, keys, values = (mx.random.normal((1, 2, n, 256)).astype(mx.bfloat16) for n in (100, 700, 700))
        usual = mx.fast.scaled_dot_product_attention(queries, keys, values, scale=1 / 16, mask="causal")
        gap = mx.abs(metal.fused_attention(queries, keys, values, 1 / 16, "causal") - usual).max() / mx.abs(usual).max()
        yield subject.compare("fused equals unfused", 10 * float(gap))


def batching(subject: Subject) -> Iterator[CheckResult]:
    alone, together = subject.plain.alone, subject.plain.together
    gap = max(difference(one.logprobs, other.logprobs) for one, other in zip(alone, together, strict=True))
    has_shared = max(each.request.max_batch_size for each in together) > 1 or not alone[0].request.model.memory.batching
    yield subject.compare("batched equals alone", gap, None if has_shared else "no batch was formed")


def caching(subject: Subject) -> Iterator[CheckResult]:
    with engine(subject.folder, no_speculation=True) as asker:
        asker.ask(_NEXT_TURN[0], max_tokens=2)
        live = asker.ask(*_NEXT_TURN)
    lack = None if live.request.restored.num_from_ram else "nothing came from RAM"
    yield subject.compare("cached equals cold", difference(live.logprobs, subject.plain.next_turn.logprobs), lack)
    with engine(subject.folder, no_speculation=True) as asker:
        restored = asker.ask(*_NEXT_TURN)
    lack = None if restored.request.restored.num_from_ssd else "nothing came from the disk"
    yield subject.compare("restored equals live", difference(restored.logprobs, live.logprobs), lack)


def speculation(subject: Subject) -> Iterator[CheckResult]:
    with engine(subject.folder, no_cache=True) as asker:
        guessed = asker.ask("Hi", max_tokens=60, logit_bias=_FEW_TOKENS)
    lack = None if guessed.request.num_drafted else "no token was drafted"
    yield subject.compare(
        "speculation changes nothing", difference(guessed.logprobs, subject.plain.repetitive.logprobs), lack
    )


def memory(subject: Subject) -> Iterator[CheckResult]:
    predicted, measured = subject.plain.predicted_peak, subject.plain.measured_peak
    detail = f"{format_size(predicted)} predicted, {format_size(measured)} measured"
    yield CheckResult(
        subject.name, "estimate covers the peak", "ok" if predicted + _ROUNDING >= measured else "mismatch", detail
    )


CHECKS: tuple[Callable[[Subject], Iterator[CheckResult]], ...] = (stock, batching, caching, speculation, memory)


def run(parent: Path, names: Sequence[str] = tuple(MODELS)) -> Iterator[CheckResult]:
    """The models are built in `parent`."""
    for name in names:
        subject = Subject(name, random_model(parent / name, **MODELS[name]))
        for check in CHECKS:
            yield from _guarded(name, check.__name__, check(subject))
    yield from _guarded("deep-4bit", "speed", _speed(parent))


def _speed(parent: Path) -> Iterator[CheckResult]:
    """The model has as many layers as a real one, since the host's time for a step goes with those."""
    folder = random_model(parent / "deep-4bit", **MODELS["dense-4bit"], num_hidden_layers=28)
    with engine(folder, no_speculation=True) as asker:
        answers = [asker.ask(_text(10 + number), max_tokens=48, logprobs=None, ignore_eos=False) for number in range(2)]
    ours = max(answer.request.usage().decode_tokens_per_second for answer in answers)
    theirs = max(stock_speed(folder, answer) for answer in answers)
    detail = f"{ours:.0f} tokens/s, and mlx-lm's loop {theirs:.0f}"
    yield CheckResult(folder.name, "decoding speed", "ok" if ours >= _SLOW * theirs else "slow", detail)


def _guarded(model: str, check: str, results: Iterator[CheckResult]) -> Iterator[CheckResult]:
    try:
        yield from results
    except Exception as error:  # noqa: BLE001 (one failure must not hide the other results)
        yield CheckResult(model, check, "mismatch", f"failed with {type(error).__name__}: {short_message(error)}")
