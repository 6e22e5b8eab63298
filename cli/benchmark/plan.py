"""The benchmark's tests and their order. Servers take turns in each round, so that noise affects them equally."""

import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from omlx.cli.benchmark.target import Target
from omlx.cli.benchmark.timer import Messages, RequestRefused, Timing, decode_rate
from omlx.core.errors import OmlxError

COLD, NEXT_TURN, WARM, RESTART, BATCH = "cold", "next turn", "warm", "restart", "batch"
COUNTS = ("prompt_tokens", "cached_tokens", "output_tokens", "accepted_tokens")

# The reply length when only the first token is timed. One is too few, as a reasoning model starts with a marker.
_FEW_TOKENS = 8
_FOLLOW_UP = "Go on."
# The most tokens that the template and question of a second turn add.
_TURN_TOKENS = 64


@dataclass
class Measurement:
    """The runs of one test on one server. `size` is the prompt's length in tokens, or the batch's size."""

    server: str
    test: str
    size: int
    runs: list[dict[str, Any]] = field(default_factory=list)
    peak_memory: int | None = None


@dataclass
class BenchmarkPlan:
    targets: list[Target]
    contexts: list[int]
    batches: list[int]
    num_runs: int
    max_tokens: int
    rows: dict[tuple[str, str, int], Measurement] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    has_failed: bool = False

    @property
    def num_steps(self) -> int:
        return len(self.contexts) * (self.num_runs + 1) + len(self.batches) * self.num_runs

    def steps(self) -> Iterator[str]:
        """Run the tests, yielding the name of each step before it starts.

        Peak memory never falls within a process, so each prompt length, and then the batches, get a new process.
        """
        is_fresh = True
        for length in self.contexts:
            if targets := [target for target in self.targets if self._fits(target, length)]:
                if not is_fresh:
                    self._restart_all()
                is_fresh = False
                yield from self._measure_context(targets, length)
        if self.batches and not is_fresh:
            self._restart_all()
        for size in self.batches:
            yield from self._rounds(list(self.targets), f"Batch of {size}", self._measure_batch, size)

    def _measure_context(self, targets: list[Target], length: int) -> Iterator[str]:
        prompts: list[Messages] = []
        yield from self._rounds(targets, f"{length:,} tokens", self._measure_conversation, length, prompts)
        yield f"{length:,} tokens, restarting"
        for target in (target for target in targets if target.server):
            target.restart(keep_cache=True)
            for prompt in prompts:
                self._record(target, RESTART, length, target.timer.time(prompt, _FEW_TOKENS))

    def _rounds(self, targets: list[Target], title: str, measure: Callable[..., None], *args: Any) -> Iterator[str]:
        """Run `measure` on each target in every round, in rotating order. A target that fails leaves `targets`."""
        for number in range(self.num_runs):
            yield f"{title}, run {number + 1}"
            first = number % max(1, len(targets))
            for target in targets[first:] + targets[:first]:
                try:
                    measure(target, *args)
                except OmlxError as error:
                    self.has_failed |= not isinstance(error, RequestRefused)
                    self._note(f"{title}: skipped on {target.name}. {error}")
                    targets.remove(target)

    def _measure_conversation(self, target: Target, length: int, prompts: list[Messages]) -> None:
        prompts.append(prompt := target.prompt(length))
        cold = target.timer.time(prompt, self.max_tokens)
        row = self._record(target, COLD, length, cold)
        # Only the first round's peak is kept, since later peaks include the RAM cache of earlier rounds.
        row.peak_memory = row.peak_memory or target.peak_memory()
        self._check_cold_run(target, length, cold)
        turn = [*prompt, {"role": "assistant", "content": cold.text}, {"role": "user", "content": _FOLLOW_UP}]
        self._record(target, NEXT_TURN, length, target.timer.time(turn, _FEW_TOKENS))
        self._record(target, WARM, length, target.timer.time(prompt, _FEW_TOKENS))

    def _measure_batch(self, target: Target, size: int) -> None:
        def send_batch(max_tokens: int) -> list[Timing]:
            pool = ThreadPoolExecutor(size)
            try:
                return list(pool.map(lambda _: target.timer.time(target.prompt(0), max_tokens), range(size)))
            finally:
                pool.shutdown(wait=False)

        if (target.name, BATCH, size) not in self.rows:
            send_batch(_FEW_TOKENS)
        self._record(target, BATCH, size, *send_batch(self.max_tokens)).peak_memory = target.peak_memory()

    def _record(self, target: Target, test: str, size: int, *timings: Timing) -> Measurement:
        def median(name: str) -> Any:
            values = [getattr(timing, name) for timing in timings]
            return None if None in values else statistics.median_low(values)

        run = {name: median(name) for name in (*COUNTS, "time_to_first_token")}
        run["prefill_tokens_per_second"] = median("prefill_tokens_per_second") if test == COLD else None
        run["decode_tokens_per_second"] = decode_rate(list(timings)) if test in (COLD, BATCH) else None
        if test in (COLD, BATCH) and any(timing.output_tokens < self.max_tokens for timing in timings):
            self._note(f"{target.name} ended some replies before {self.max_tokens} tokens. Speeds count what it sent.")
        if run["decode_tokens_per_second"] and run["accepted_tokens"]:
            self._note(f"{target.name} used speculation, so its decode speed depends on how much its replies repeat.")
        row = self.rows.setdefault((target.name, test, size), Measurement(target.name, test, size))
        row.runs.append(run)
        return row

    def _check_cold_run(self, target: Target, length: int, cold: Timing) -> None:
        if cold.prompt_tokens is None:
            self._note(f"{target.name} reports no usage, so each prompt word and reply chunk counts as a token.")
        elif abs(cold.prompt_tokens - length) > 0.1 * length:
            self._note(f"{target.name} counted far from {length:,} tokens in the prompt. See the PROMPT column.")
        if cold.cached_tokens is None:
            self._note(f"{target.name} reports no cached tokens, so its cold runs may have used a cache.")
        elif cold.cached_tokens >= target.min_tokens:
            self._note(f"{target.name} had more than the template's opening cached in a cold run, so it was not cold.")

    def _fits(self, target: Target, length: int) -> bool:
        if target.window and length + self.max_tokens + _TURN_TOKENS > target.window:
            self._note(f"{length:,} tokens: skipped on {target.name}, whose window of {target.window:,} is too short.")
            return False
        return True

    def _restart_all(self) -> None:
        for target in self.targets:
            target.restart(keep_cache=False)

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
