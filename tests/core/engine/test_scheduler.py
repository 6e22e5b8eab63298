"""The scheduler, with admission and preemption, on a worker that has no model: token n is followed by n + 1."""

import contextlib
import dataclasses
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import pytest

from omlx.core.cache.checkpoints import CheckpointPlan
from omlx.core.cache.counts import Restored
from omlx.core.engine.memory_model import MemoryModel
from omlx.core.engine.request import Model, Request
from omlx.core.engine.scheduler import Scheduler
from omlx.core.engine.speculation import ngram_draft
from omlx.core.engine.step import Draft, Forward, Load, Propose, Release, Restore, RestoreOutput
from omlx.core.engine.time_share import TimeShare
from omlx.core.errors import Unavailable
from omlx.core.models.batching import Batching
from omlx.core.types.conversation import Prompt
from omlx.core.types.events import Failed, Finished
from omlx.core.types.sampling import SamplingParams
from omlx.core.units import GB, MB

PAUSE, DECODE_SECONDS = 0.15, 0.01
NUM_SLICES = 5


def returning(value):
    return lambda *_, **__: value


class PaperWorker:
    """Keeps the tokens that each request's KV would hold, and checks each row against them."""

    overlaps_steps, ram, disk = True, None, None

    def __init__(self, capacity, chunk):
        traits = SimpleNamespace(prefill_chunk=chunk, pause_seconds=PAUSE, at_once_bytes=0)
        traits.slices_chunks, traits.max_unsliced = False, 0
        self.device = SimpleNamespace(
            kind="cuda", capacity=capacity, ceiling=returning(capacity), can_overcommit=False, traits=traits
        )
        match = SimpleNamespace(length=0, num_in_ram=0, reused_bytes=0, split_length=0, source=None)
        cache = SimpleNamespace(enabled=False, is_being_written=returning(False), match_prefix=returning(match))
        cache.look_up, cache.is_worth_borrowing = returning(()), returning(False)
        self.pool = SimpleNamespace(loaded={}, loading={}, nbytes=0, runner=returning(SimpleNamespace(cache=cache)))
        self.pool.register = self.pool.finished_loading = self.pool.expired = self.set_limits = returning(None)
        self.pool.idle, self.pool.bytes_added_by, self.pool.bytes_freed_by = returning([]), returning(0), returning(0)
        self.towers = SimpleNamespace(resident={}, nbytes=0, is_waiting=returning(False))
        self.tokens, self.kv, self.sampled = {}, {}, {}
        self.poisoned, self.num_slices = None, Counter()

    def execute(self, step, model):
        match step:
            case Load():
                self.pool.loaded[model] = None
                return 0.001
            case Restore():
                self.tokens[step.request_id], self.kv[step.request_id] = [*step.new.prompt.tokens, *step.new.output], []
                return RestoreOutput(Restored(), {}, "")
            case Propose():
                return [Draft(ngram_draft(each.tokens, each.limit)) for each in step.requests]
            case Forward():
                return self._forward(step)
            case Release():
                self.kv.pop(step.request_id, None)
        return None

    def _forward(self, step):
        self.num_slices[step.rows[0].request_id] += step.slice_seconds is not None
        is_mid_chunk = self.num_slices[step.rows[0].request_id] % NUM_SLICES > 0
        for row in step.rows:
            if row.request_id == self.poisoned and not step.is_prefill:
                return RuntimeError("poisoned")
            known, kv = self.tokens[row.request_id], self.kv[row.request_id]
            known += row.new_tokens
            assert row.start <= len(kv) and kv[: row.start] == known[: row.start]
            kv[row.start :] = (
                known[row.start : row.start + row.num_tokens] or self.sampled[row.request_id]
            ) + row.draft_tokens
            self.sampled[row.request_id] = [token + 1 for token in kv[-1 - len(row.draft_tokens) :]]
        sampled = dict(self.sampled)
        return SimpleNamespace(
            can_draft=set(),
            is_mid_chunk=is_mid_chunk,
            read=lambda request_id, index, mask: (sampled[request_id][index], None),
        )


class Desk:
    """Steps a scheduler as EngineCore does, on a clock that only steps advance."""

    def __init__(self, capacity=GB, chunk=16, max_running=8, prefill_seconds=lambda chunk: 0.025, **memory):
        self.now, self.steps, self.events, self._prefill_seconds, self._in_flight = 0, [], {}, prefill_seconds, None
        self.worker = PaperWorker(capacity, chunk)
        self.scheduler = Scheduler(self.worker, max_running, lambda: self.now)
        memory = MemoryModel(0, **{"token_bytes": 1000, "num_layers": 100, "batching": Batching.PACKED, **memory})
        self.model = Model(SimpleNamespace(name="paper"), "", memory, 10**6)

    def add(self, tokens, max_tokens=10**5):
        parser = SimpleNamespace(feed=returning([]), truncate=returning([]), finish_reason=None, stop_string=None)
        parser.close = returning(None)
        parser.constrained, parser.num_reasoning_tokens = False, 0
        request = Request(self.model, Prompt(list(tokens)), parser, SamplingParams(), max_tokens)
        self.scheduler.add(request, self.events.setdefault(request, []).append)
        return request

    def step(self):
        with frozen_requests():
            step = self.scheduler.schedule()
            output = step and self.worker.execute(step, self.model)
        previous, self._in_flight = self._in_flight, None
        if previous:
            self._update(*previous)
        if step:
            self.steps.append(step)
            if isinstance(step, Forward) and step.can_overlap:
                self._in_flight = step, output
            else:
                self._update(step, output)

    def until(self, is_done):
        for _ in range(10_000):
            if is_done():
                return
            self.step()
        raise AssertionError("The scheduler makes no progress")

    def finish(self):
        self.until(lambda: not self.scheduler.queues.requests)

    def turns(self, count):
        """P for each of the next chunks of prefill, and D for each step of decoding."""
        self.steps.clear()
        self.until(lambda: sum(isinstance(step, Forward) for step in self.steps) == count)
        return "".join("P" if step.is_prefill else "D" for step in self.steps if isinstance(step, Forward))

    def _update(self, step, output):
        if isinstance(step, Forward):
            seconds = self._prefill_seconds(step.rows[0].num_tokens) / (1 if step.slice_seconds is None else NUM_SLICES)
            self.now += seconds if step.is_prefill else DECODE_SECONDS
        self.scheduler.update(step, output)


@contextlib.contextmanager
def frozen_requests():
    """Every test here also checks that nothing but `update` changes a request."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Request, "__setattr__", lambda _, name, value: pytest.fail(f"{name} was set outside update"))
        yield


def counts_on(request):
    last = request.prompt.tokens[-1]
    return list(request.tokens[request.num_prompt :]) == list(range(last + 1, last + 1 + request.max_tokens))


def decoding(**options):
    desk = Desk(**options)
    first = desk.add([10**6])
    desk.until(lambda: first.num_output > 5)
    return desk


def test_it_needs_no_mlx():
    code = "import sys, omlx.core.engine.scheduler; sys.exit('mlx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_request_is_admitted_prefilled_in_chunks_decoded_and_released():
    desk = Desk()
    request = desk.add(range(40), max_tokens=3)
    desk.finish()
    assert [type(step) for step in desk.steps] == [Load, Restore, *[Forward] * 5, Release]
    rows = [(step.rows[0].start, step.rows[0].num_tokens, step.samples) for step in desk.steps[2:-1]]
    assert rows == [(0, 16, False), (16, 16, False), (32, 8, True), (40, 1, True), (41, 1, True)]
    assert counts_on(request) and [type(event) for event in desk.events[request]] == [Finished]
    assert all(dataclasses.asdict(step) for step in desk.steps)


def test_only_so_many_run_at_once_in_order_of_arrival():
    desk = Desk(max_running=2)
    requests = [desk.add([100 * number], max_tokens=20) for number in range(5)]
    desk.finish()
    assert max(len(step.rows) for step in desk.steps if isinstance(step, Forward)) == 2
    assert [step.request_id for step in desk.steps if isinstance(step, Restore)] == [each.id for each in requests]
    assert all(map(counts_on, requests))


def test_a_request_waits_for_memory_and_none_passes_it():
    desk = Desk(capacity=5 * MB, chunk=512)
    first, second, small = (desk.add(range(length), max_tokens=10) for length in (2000, 2000, 5))
    desk.until(lambda: first.num_output == 9)
    assert desk.scheduler.queues.waiting == [second, small] and second in desk.scheduler.queues.blocked_since
    desk.finish()
    assert all(map(counts_on, (first, second, small))) and desk.scheduler.memory.peak <= 5 * MB


def test_a_wait_for_other_programs_memory_ends_in_an_error(monkeypatch):
    monkeypatch.setattr("omlx.core.engine.admission.WAIT_SECONDS", 0)
    desk = Desk(capacity=MB)
    request = desk.add(range(2000))
    desk.finish()
    (event,) = desk.events[request]
    assert isinstance(event.error, Unavailable)


def test_the_newest_request_is_preempted_and_resumes_with_its_output():
    desk = Desk(capacity=2 * MB, chunk=512)
    older, newer = desk.add([0], max_tokens=1000), desk.add([5000], max_tokens=1000)
    desk.finish()
    resumed = [step for step in desk.steps if isinstance(step, Restore) and step.new.output]
    assert resumed and {step.request_id for step in resumed} == {newer.id}
    assert counts_on(older) and counts_on(newer) and len(desk.events[newer]) == 1


def test_a_failed_batch_goes_on_one_by_one_and_only_the_cause_fails():
    desk = Desk()
    good, bad = desk.add([0], max_tokens=30), desk.add([100], max_tokens=30)
    desk.until(lambda: bad.num_output > 3)
    desk.worker.poisoned = bad.id
    desk.finish()
    assert counts_on(good) and [type(event) for event in desk.events[bad]] == [Failed]


@pytest.mark.parametrize("can_trim", [True, False])
def test_draft_tokens_are_verified_in_a_batch_and_the_wrong_ones_are_taken_back(can_trim):
    desk = Desk(chunk=512, max_positions=8, can_trim=can_trim)
    # The reply counts from 1, and the prompt has those numbers with gaps.
    requests = [desk.add([*(n for n in range(200) if n % gap), 0], max_tokens=150) for gap in (11, 23, 1)]
    desk.finish()
    assert any(
        sum(bool(row.draft_tokens) for row in step.rows) == 2 for step in desk.steps if isinstance(step, Forward)
    )
    assert all(map(counts_on, requests))
    assert [0 < each.num_accepted < each.num_drafted for each in requests] == [True, True, False]


def test_a_long_prefill_shares_the_time_evenly():
    desk = decoding()
    desk.add(range(1000))
    assert desk.turns(8) == "PDDDPDDD"


def test_a_prompt_that_is_nearly_done_leaves_decoding_one_step_between_its_chunks():
    desk = decoding(prefill_seconds=lambda chunk: PAUSE / 2)
    desk.add(range(60))
    assert desk.turns(7) == "PDPDPDP"


@pytest.mark.parametrize(("length", "expected"), [(35, [16, 19]), (40, [16, 24]), (41, [16, 16, 9])])
def test_the_last_few_tokens_of_a_prompt_get_no_chunk_of_their_own(length, expected):
    desk = decoding(chunk=256, prefill_seconds=lambda chunk: PAUSE)
    request = desk.add(range(length), max_tokens=1)
    desk.until(lambda: request.outcome)
    rows = [step.rows[0] for step in desk.steps if isinstance(step, Forward) and step.is_prefill]
    assert [row.num_tokens for row in rows if row.request_id == request.id] == expected


@pytest.mark.parametrize("fixed", [0.05, 0.08, 0.125])
def test_a_chunk_grows_to_the_pause_that_is_allowed_even_if_most_of_its_time_is_fixed(fixed):
    desk = decoding(chunk=2048, prefill_seconds=lambda chunk: fixed + chunk * 50e-6)
    desk.add(range(100_000))
    desk.turns(500)
    pauses = [fixed + step.rows[0].num_tokens * 50e-6 for step in desk.steps if getattr(step, "is_prefill", False)]
    assert 0.9 * PAUSE < max(pauses) + DECODE_SECONDS <= PAUSE


def test_a_device_that_needs_long_chunks_runs_them_in_slices():
    desk = decoding(chunk=512, prefill_seconds=lambda chunk: chunk * 1e-3)
    desk.worker.device.traits.slices_chunks = True
    request = desk.add(range(1400), max_tokens=2)
    desk.until(lambda: request.outcome)
    chunks = [step for step in desk.steps if isinstance(step, Forward) and step.rows[0].request_id == request.id]
    assert Counter(step.rows[0].start for step in chunks if step.is_prefill) == {0: 5, 512: 5, 1024: 5, 1399: 5}
    assert all(0 < step.slice_seconds < PAUSE for step in chunks if step.rows[0].num_tokens > 1)
    assert counts_on(request)


@pytest.mark.parametrize(
    ("length", "chunks"), [(32, [32]), (33, [32, 1]), (60, [32, 28]), (100, [99, 1]), (2**15 + 542, [29, 1])]
)
def test_a_chunk_that_cannot_pause_is_kept_short(length, chunks):
    desk = decoding(chunk=512, prefill_seconds=lambda chunk: chunk * 1e-6, token_bytes=1)
    desk.worker.device.traits.slices_chunks, desk.worker.device.traits.max_unsliced = True, 64
    for _ in range(2):
        desk.steps.clear()
        request = desk.add(range(length), max_tokens=2)
        desk.until(lambda request=request: request.outcome)
    prefills = [step for step in desk.steps if getattr(step, "is_prefill", False)]
    assert all(step.slice_seconds for step in prefills)
    assert [step.rows[0].num_tokens for step in prefills[::NUM_SLICES]][-len(chunks) :] == chunks


@pytest.mark.parametrize(
    ("plain_seconds", "num_remaining", "expected"), [(0.01, 9, 0.14), (0.1, 9, 0.1), (0.3, 900, 0.3), (0.3, 9, 0.6)]
)
def test_slow_decoding_does_not_starve_a_sliced_chunk(plain_seconds, num_remaining, expected):
    share, request = TimeShare(512, PAUSE), SimpleNamespace(num_remaining=num_remaining)
    share.record_decode(plain_seconds, is_plain=True)
    assert share.slice_seconds(request) == pytest.approx(expected)
    share.record_decode(5, is_plain=False)
    assert share.slice_seconds(request) <= expected


@pytest.mark.parametrize("stream_ends", [False, True])
def test_a_cancelled_request_ends_its_chunk_in_slices_while_a_stream_runs(stream_ends):
    desk = decoding(chunk=512, prefill_seconds=lambda chunk: chunk * 1e-3)
    desk.worker.device.traits.slices_chunks = True
    request, queues = desk.add(range(1400)), desk.scheduler.queues
    desk.until(lambda: request in queues.mid_chunk)
    desk.add(range(2000, 2100))
    for each in (request, *queues.batches[0].requests[:stream_ends]):
        desk.scheduler.abort(each)
    desk.steps.clear()
    desk.until(lambda: request.outcome)
    slices = [step.rows[0].request_id for step in desk.steps if getattr(step, "is_prefill", 0)]
    assert slices == ([] if stream_ends else [request.id] * (NUM_SLICES - 1))
    assert [event.reason for event in desk.events[request]] == ["cancelled"]


@pytest.mark.parametrize(
    ("joins_prefix", "starts"), [(True, [0, 300, 512, 1024, 1399]), (False, [0, 300, 812, 1324, 1399])]
)
def test_its_chunks_end_on_round_positions_only_where_mlx_attends(joins_prefix, starts):
    desk = Desk(chunk=512, joins_prefix=joins_prefix)
    desk.worker.device.traits.slices_chunks = True
    stream = desk.add([10**6])
    desk.until(lambda: stream.num_output)
    request = desk.add(range(1400), max_tokens=2)
    desk.until(lambda: request.phase == "prefill")
    request.checkpoints[300] = CheckpointPlan("grid")
    desk.steps.clear()
    desk.until(lambda: request.outcome)
    assert sorted({each.rows[0].start for each in desk.steps if getattr(each, "is_prefill", 0)}) == starts


def test_requests_that_arrive_together_are_admitted_between_a_streams_steps(monkeypatch):
    desk = decoding()
    usual = desk.worker.execute

    def execute(step, model):
        desk.now += PAUSE / 5 if isinstance(step, Restore) else 0
        return usual(step, model)

    monkeypatch.setattr(desk.worker, "execute", execute)
    desk.steps.clear()
    requests = [desk.add(range(100 * number, 100 * number + 10)) for number in range(6)]
    desk.until(lambda: all(request.num_output for request in requests))
    pauses = "".join("R" if isinstance(step, Restore) else " " for step in desk.steps).split()
    assert len(pauses) > 1 and max(map(len, pauses)) * PAUSE / 5 < PAUSE


def test_a_release_that_keeps_failing_ends_only_its_own_request(monkeypatch):
    desk = decoding()
    request, usual = desk.add([0], max_tokens=3), desk.worker.execute
    monkeypatch.setattr(
        desk.worker, "execute", lambda s, model: OSError() if isinstance(s, Release) else usual(s, model)
    )
    desk.until(lambda: request.id not in desk.scheduler.queues.by_id)
    assert [type(event) for event in desk.events[request]] == [Finished] and desk.turns(2) == "DD"


def test_short_prompts_go_first_but_keep_no_batch_waiting_long():
    desk = decoding(prefill_seconds=lambda chunk: PAUSE / 10)
    for number in range(6):
        desk.add(range(100 * number, 100 * number + 10))
    assert desk.turns(8) == "PPPDPPPD"
