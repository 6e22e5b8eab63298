"""What other requests can do while a chunk of prefill is paused between two of its slices."""

import gc
import itertools
import weakref

import pytest

from omlx.core.cache.disk import DiskTier
from omlx.core.units import GB
from support.engine import in_slices, reference, stalled, step_until, words
from support.models import FEW_TOKENS, random_model


def beside_a_stream(rig, prompt="Hi"):
    """Give the rig a stream, and a clock by which all steps take equally long."""
    clock = itertools.count()
    in_slices(rig).scheduler._clock = lambda: next(clock) / 20
    stream = rig.submit(prompt, 5000, logit_bias=FEW_TOKENS)
    step_until(rig, lambda: stream.tokens)
    return stream


@pytest.mark.parametrize("ending", ["finished", "cancelled", "preempted", "discarded", "failed"])
def test_a_stream_goes_on_while_a_chunks_graph_is_half_built(tmp_path, rigs, ending):
    folder = random_model(tmp_path / "model", "listed", num_hidden_layers=4)
    rig, prompt = in_slices(rigs(folder, no_speculation=True)), list(range(50, 150))
    stream = rig.submit([50, 60, 70], 40)
    rig.step_until(lambda: stream.tokens)
    run = rig.submit(prompt)
    rig.step_until(lambda: run.request in rig.queues.mid_chunk)
    kv, num_streamed = weakref.ref(rig.worker.ram.sequences[-1].kv), len(stream.tokens)
    rig.step_until(lambda: kv().tails()[1].offset)
    assert [tail.offset for tail in kv().tails()] == [99, 99, 0, 0]
    assert len(stream.tokens) > num_streamed
    if ending == "cancelled":
        rig.abort(run)
    elif ending == "preempted":
        rig.preempt()
    elif ending == "discarded":
        run.request.has_invalid_kv = True
    elif ending == "failed":
        kv().tails()[2].offset = None
    rig.finish()
    gc.collect()
    # An error's traceback holds the frames.
    assert (kv() is None) == (ending != "failed")
    assert stream.tokens == reference(folder, [50, 60, 70], 40)[0]
    expected, again = reference(folder, prompt, 6)[0], rig.ask(prompt)
    assert run.tokens == ([] if ending in ("cancelled", "failed") else expected)
    assert again.tokens == expected and again.cached == (0 if ending == "failed" else 99)


@pytest.mark.parametrize(("num_shared", "settings"), [(400, {}), (1300, {"no_cache": True})])
def test_a_request_that_could_borrow_little_does_not_wait_for_a_chunk(tiny, rigs, num_shared, settings):
    beside_a_stream(rig := rigs(tiny(), no_speculation=True, **settings))
    long = rig.submit(words(2000))
    rig.step_until(lambda: long.request.num_computed > num_shared and rig.queues.mid_chunk)
    short, position = rig.submit(words(num_shared) + "?"), long.request.num_computed
    rig.step_until(lambda: short.request not in rig.queues.waiting)
    assert long.request.num_computed == position


def test_a_long_prefix_is_lent_at_the_end_of_the_chunk_although_the_index_is_slow(tiny, rigs, monkeypatch):
    monkeypatch.setattr("omlx.core.engine.admission._LENDING_SECONDS", 60)
    beside_a_stream(rig := rigs(tiny(), wake=lambda: None, no_speculation=True))
    lender, _ = rig.submit(words(2000)), rig.submit(words(2000, 1))
    step_until(rig, lambda: lender.request.num_computed > 1200 and lender.request in rig.queues.mid_chunk)
    (row,) = rig.queues.mid_chunk[lender.request].rows
    with stalled(monkeypatch, DiskTier, "match"):
        borrower = rig.submit(words(1100) + "?")
        step_until(rig, lambda: rig.queues.look_ups)
        for _ in range(20):
            rig.core.step()
    step_until(rig, lambda: borrower.request not in rig.queues.waiting)
    assert lender.request.num_computed == row.start + row.num_tokens
    step_until(rig, lambda: borrower.tokens)
    assert borrower.request.restored.num_from_ram == 1100


def test_a_locked_index_holds_up_a_lender_only_for_a_moment(tiny, rigs, monkeypatch):
    beside_a_stream(rig := rigs(tiny(), wake=lambda: None, no_speculation=True))
    lender = rig.submit(words(1600), 1)
    step_until(rig, lambda: lender.request.num_computed > 1200 and rig.queues.mid_chunk)
    with stalled(monkeypatch, DiskTier, "match"):
        borrower = rig.submit(words(1100) + "?")
        step_until(rig, lambda: lender.tokens)
        assert borrower.request in rig.queues.waiting and rig.queues.batches


def test_paused_chunks_leave_the_room_that_a_stream_needs_to_grow(tmp_path, rigs):
    folder, settings = random_model(tmp_path / "model", intermediate_size=8192), {"no_cache": True}
    sizes = rigs(folder, **settings).model().memory
    ceiling = sizes.weights + 5 * sizes.kv_bytes([700]) + 1.1 * sizes.scratch(256, 700)
    rig = rigs(folder, no_speculation=True, memory_guard_gb=ceiling / GB, **settings)
    beside_a_stream(rig, words(245))
    runs, most_paused = [rig.submit(words(600, salt), 1) for salt in range(1, 5)], 0
    while not all(run.tokens for run in runs):
        rig.core.step()
        most_paused = max(most_paused, len(rig.queues.mid_chunk))
        assert rig.memory.free_bytes() >= rig.memory.reserved() or not rig.queues.mid_chunk
    assert most_paused and rig.memory.peak <= rig.memory.ceiling
    assert [run.computed for run in runs] == [600] * 4


def test_a_request_that_is_cancelled_in_its_last_chunk_gets_no_token(tiny, rigs):
    beside_a_stream(rig := rigs(tiny(), no_speculation=True))
    run = rig.submit(words(20, 1), 1)
    rig.step_until(lambda: rig.queues.mid_chunk)
    rig.abort(run)
    rig.step_until(lambda: run.request.outcome)
    assert (run.tokens, run.final.reason) == ([], "cancelled")
