"""A stream goes on while another request waits for the index, the disk or a model. Each wait here has no end."""

import contextlib
import dataclasses
import sqlite3

import pytest

from omlx.core.cache import batch, files
from omlx.core.cache.disk import DiskTier
from omlx.core.cache.kv import KV
from omlx.core.engine import large_tensors
from omlx.core.engine.admission import Admission
from support.engine import reference, stalled, step_until, words
from support.models import random_model
from support.server import eventually


@pytest.fixture
def streaming(tiny, rigs):
    """A rig with a prompt on its disk, and a function that decodes some more tokens of another request."""
    rig = rigs(tiny(), wake=lambda: None, no_speculation=True)
    stored = finish(rig, rig.submit(words(600, 1)))
    rig.restart()
    stream = rig.submit(words(20), max_tokens=30_000)

    def go_on():
        wanted = len(stream.tokens) + 10
        step_until(rig, lambda: len(stream.tokens) >= wanted)

    go_on()
    return rig, stored, go_on


def finish(rig, run):
    step_until(rig, lambda: run.request.outcome)
    return run


def test_a_locked_index_holds_up_only_the_new_request(streaming):
    rig, stored, go_on = streaming
    with contextlib.closing(sqlite3.connect(rig.worker.disk.store.folder / "index.sqlite")) as other:
        other.execute("BEGIN EXCLUSIVE")
        run = rig.submit(words(600, 1))
        go_on()
        assert run.request.phase == "queue"
    assert (finish(rig, run).tokens, run.cached) == (stored.tokens, 599)


def test_a_stalled_read_holds_up_only_its_own_request_which_can_be_cancelled(streaming, monkeypatch):
    rig, stored, go_on = streaming
    rig.core.flush()
    with stalled(monkeypatch, files, "read"):
        cancelled = rig.submit(words(600, 1))
        step_until(rig, lambda: cancelled.request.phase == "restore")
        go_on()
        rig.abort(cancelled)
        go_on()
        assert cancelled.final.reason == "cancelled"
        assert rig.memory.usage()["write_queue"] >= 3 * 256 * rig.model().memory.token_bytes
    eventually(lambda: not rig.memory.usage()["write_queue"])
    run = finish(rig, rig.submit(words(600, 1)))
    assert (run.tokens, run.cached) == (stored.tokens, 599)


def test_a_load_holds_up_only_the_requests_for_that_model(streaming, tiny, monkeypatch):
    rig, stored, go_on = streaming
    with stalled(monkeypatch, rig.worker.loader, "load"):
        run = rig.submit(words(20), folder=tiny("window"))
        assert finish(rig, rig.submit(words(600, 1))).tokens == stored.tokens
        go_on()
        assert run.request.phase == "load"
    assert len(finish(rig, run).tokens) == 6


def test_a_waiting_request_is_planned_again_only_when_it_is_due_or_something_changes(streaming, monkeypatch):
    rig, _, go_on = streaming
    plans, plan = [], Admission._plan
    monkeypatch.setattr(Admission, "_plan", lambda admission: plans.append(1) or plan(admission))
    monkeypatch.setattr("omlx.core.engine.admission._PLANNING_SHARE", 1e-12)
    monkeypatch.setattr("omlx.core.engine.admission._MAX_PLANNING_GAP", 1e6)
    rig.queues.max_running = 1
    for count in (1, 2):
        rig.submit(words(20, count))
        go_on()
        assert len(plans) == count


def test_a_draft_model_reads_a_greedy_requests_prompt_between_the_steps_of_others(tiny, rigs):
    rig = rigs(tiny(), draft_model=tiny("window"))
    stream = rig.submit(words(20), max_tokens=30_000, folder=tiny("hybrid"))
    step_until(rig, lambda: stream.tokens)
    run, before = rig.submit(words(600, 1)), len(stream.tokens)
    step_until(rig, lambda: run.request.phase == "prefill")
    drafted = rig.worker.pool.runner(rig.model()).proposers[-1]._requests[run.request.id]
    assert drafted.sequence.length > 500 and len(stream.tokens) > before + 5


def test_agents_that_wait_for_one_prefix_ask_the_index_twice_each(tiny, rigs, monkeypatch):
    rig, asked, usual = rigs(tiny(), chunk=64), [], DiskTier.match
    monkeypatch.setattr(DiskTier, "match", lambda *args: asked.append(1) or usual(*args))
    for salt in range(4):
        rig.submit(words(900) + words(9, salt + 1))
    rig.finish()
    assert len(asked) <= 2 * 4


def test_a_prefetch_does_not_bring_back_an_unloaded_model(tiny, rigs):
    rig = rigs(tiny())
    run = rig.submit(words(20), max_tokens=0, background=True)
    rig.finish()
    assert run.final.reason == "cancelled" and not rig.worker.pool.loaded


def test_a_model_whose_layers_keep_arrays_from_their_first_call_can_be_loaded_on_another_thread(rigs, tmp_path):
    rig = rigs(random_model(tmp_path / "plamo", model_type="plamo3", window_size=16), wake=lambda: None)
    assert len(finish(rig, rig.submit(words(20))).tokens) == 6


@pytest.mark.parametrize("family", ["window", "hybrid"])
def test_a_loader_that_compiles_kernels_runs_the_model_and_changes_no_reply(tmp_path, rigs, monkeypatch, family):
    folder, lengths, forward = random_model(tmp_path / "model", family, num_hidden_layers=2), [], batch.forward
    rig = rigs(folder, no_cache=True)
    rig.worker.device.traits = dataclasses.replace(rig.worker.device.traits, warms_up=True)
    monkeypatch.setattr(batch, "forward", lambda *args: lengths.append(len(args[2])) or forward(*args))
    assert rig.ask([50, 60, 70], 3).tokens == reference(folder, [50, 60, 70], 3)[0]
    assert lengths[:3] == [256, 1, 3]


@pytest.mark.parametrize("family", ["dense", "hybrid", "listed"])
def test_large_tensors_that_are_read_beside_another_model_change_no_reply(tiny, rigs, monkeypatch, family):
    expected, filled, fill = rigs(tiny(family), no_cache=True).ask(words(40)), [], large_tensors._fill
    (rig := rigs(tiny("window"), no_cache=True)).ask("Load the first model.")
    monkeypatch.setattr(large_tensors, "MIN_BYTES", 200)
    monkeypatch.setattr(large_tensors, "_fill", lambda *args: filled.append(fill(*args)))
    run = rig.ask(words(40), folder=tiny(family))
    assert (run.tokens, run.logprobs) == (expected.tokens, expected.logprobs)
    assert bool(filled) != rig.worker.device.is_portable


def test_branches_of_an_unwritten_prefix_copy_it_for_the_writer_once_and_a_little_at_a_time(tiny, rigs, monkeypatch):
    rig, starts, export = rigs(tiny(), no_speculation=True), [], KV.export_rows
    with monkeypatch.context() as patch:
        patch.setattr(DiskTier, "has_room", lambda *args: False)
        runs = [finish(rig, rig.submit(words(2600) + words(20, salt), max_tokens=1)) for salt in range(3)]
    monkeypatch.setattr(KV, "export_rows", lambda kv, start, end: starts.append(start) or export(kv, start, end))
    rig.worker.ram.write_back(2**30)
    assert len(starts) == 8
    rig.crash()
    assert sorted(starts) == [*range(0, 2560, 256), 2560, 2560, 2560]
    assert [rig.ask(run.request.prompt.tokens, 1).cached for run in runs] == [2619] * 3
