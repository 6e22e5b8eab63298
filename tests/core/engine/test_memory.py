import gc
import json
import math

import mlx.core as mx
import pytest

from omlx.core.config.settings import Settings
from omlx.core.devices import ceiling, host
from omlx.core.devices.ceiling import Reading
from omlx.core.devices.device import Device
from omlx.core.engine.memory_model import MIN_CHUNK, MemoryModel
from omlx.core.engine.request import Job
from omlx.core.errors import Unavailable
from omlx.core.types.events import Failed
from omlx.core.units import GB, MB, Size
from support.engine import conversation, portable, words
from support.models import random_model
from support.programs import EXPERTS
from support.server import eventually


@pytest.mark.parametrize(
    ("tier", "total", "expected"),
    [
        ("balanced", 128, 120),
        ("balanced", 16, 13),
        ("balanced", 64, 58.88),
        ("safe", 16, 10),
        ("safe", 128, 112),
        ("aggressive", 16, 14.5),
        ("aggressive", 512, 508),
        ("off", 16, 16),
    ],
)
def test_each_tier_keeps_its_reserve(tier, total, expected):
    assert ceiling.capacity(Reading(total * GB, 0, 0), tier, None) / GB == pytest.approx(expected)


def test_the_device_limits_every_tier_and_a_fixed_ceiling():
    mac = Reading(128 * GB, 100 * GB, 0, limit=96 * GB)
    assert [ceiling.capacity(mac, "off", fixed) / GB for fixed in (None, 200, 0.5)] == [96, 96, 0.5]
    assert ceiling.capacity(Reading(16 * GB, 0, 0), "balanced", 200) == 16 * GB


def test_the_live_ceiling_follows_other_programs():
    busy = Reading(32 * GB, available=6 * GB, ours=10 * GB, others_active=8 * GB)
    tiers = {tier: ceiling.ceiling(busy, tier, None) / GB for tier in ceiling.TIERS}
    assert tiers == pytest.approx({"safe": 16 - 6.4, "balanced": 16 + 2 - 3, "aggressive": 16 + 4 - 1.5, "off": 32})
    assert ceiling.ceiling(busy, "safe", 20) == 20 * GB


def test_an_unfused_wide_head_gets_a_chunk_that_fits_at_100_000_tokens():
    # Qwen3.5-9B in bfloat16 on Metal, where a head of 256 writes its scores out.
    memory = MemoryModel(5 * GB, token_bytes=32768, token_scratch=327_680, pair_scratch=5 * 16 * 2, vocab_size=248_320)
    assert memory.fit_chunk(2048, 2_000, math.inf) == 2048
    assert memory.fit_chunk(2048, 100_000, math.inf) == 512 <= memory.max_chunk_by_context / 100_000
    chunk = memory.fit_chunk(2048, 100_000, 2 * GB)
    assert chunk == 128
    assert 2 * 16 * chunk * 100_000 * 2 < memory.scratch(chunk, 100_000 + chunk) <= 2 * GB
    assert memory.fit_chunk(2048, 100_000, 0) == MIN_CHUNK


def test_measured_peaks_correct_the_estimate_but_not_the_window():
    memory = MemoryModel(GB, token_bytes=1000, token_scratch=10_000, pair_scratch=100)
    estimate, window = memory.scratch(256, 4096), memory.longest_context(2 * GB, 10**6)
    for share in (0.5, 3):
        for _ in range(3):
            memory.observe(256, 4096, int(share * estimate))
        assert share * estimate < memory.scratch(256, 4096) < 1.25 * share * estimate
    assert memory.scratch(256, 40_960) > 3 * estimate
    assert memory.longest_context(2 * GB, 10**6) == window


@pytest.mark.parametrize("kind", ["cuda", "metal"])
def test_only_cuda_is_held_to_the_leeway_and_only_meanwhile(kind):
    device = Device(Settings())
    device.kind, usual, held = kind, mx.get_memory_limit(), mx.get_active_memory()
    with pytest.raises(ValueError, match="reshape"), device.watching_memory(MB):
        assert mx.get_memory_limit() == (pytest.approx(held + MB, abs=MB) if kind == "cuda" else usual)
        mx.zeros(3).reshape(2)
    assert mx.get_memory_limit() == usual


def test_chunks_that_are_held_to_their_leeway_stay_under_the_prediction_without_dragging_it_down():
    memory = MemoryModel(GB, token_bytes=1000, token_scratch=10_000)
    first = memory.sync_threshold(2048, 8192)
    for _ in range(20):
        measured = int(1.02 * memory.sync_threshold(2048, 8192))
        assert measured < memory.scratch(2048, 8192)
        memory.observe(2048, 8192, measured)
    assert memory.sync_threshold(2048, 8192) == first


@pytest.mark.parametrize("family", ["dense", "window", "hybrid"])
def test_the_ceiling_holds_and_every_request_is_served(tiny, rigs, family):
    gc.collect()
    baseline, cold = mx.get_active_memory(), rigs(tiny(family), no_cache=True)
    prompts = [words(length, salt) for salt, length in enumerate([1500, 1400, 250, 30, 1300, 500])]
    expected = [cold.ask(prompt, 12).tokens for prompt in prompts]
    limit = cold.model().memory.weights + cold.model().memory.min_request_bytes(1600)
    cold.restart()
    rig = rigs(tiny(family), memory_guard_gb=limit / GB)
    runs, most = [rig.submit(prompt, 12) for prompt in prompts], 0
    while rig.queues.requests:
        if not rig.core.step():
            rig.core.flush()
        most = max(most, len(rig.queues.running))
    assert [run.tokens for run in runs] == expected
    assert most < len(prompts)
    assert rig.worker.device.peak - baseline <= limit


def test_a_short_branch_of_a_long_conversation_plans_for_the_copy_of_the_long_one(tiny, rigs):
    rig = rigs(tiny(), paged_ssd_cache_max_size=Size(0))
    rig.ask(words(8000), 1)
    held = mx.get_active_memory() - sum(rig.memory.usage().values())
    rig.memory.peak = rig.worker.device._peak = 0
    mx.reset_peak_memory()
    assert rig.ask(words(1100) + "?", 1).cached == 1100
    assert rig.worker.device.peak - held <= rig.memory.peak


def test_a_models_weights_are_freed_without_the_garbage_collector(tiny, rigs):
    rig = rigs(tiny("hybrid"), no_cache=True)
    gc.collect()
    gc.disable()
    try:
        before = mx.get_active_memory()
        rig.ask(words(300))
        rig.restart()
        mx.synchronize()
        assert mx.get_active_memory() - before < rig.model().memory.weights / 20
    finally:
        gc.enable()


def test_a_request_with_no_limit_does_not_reserve_the_window(tiny, rigs):
    rig = rigs(tiny(), memory_guard_gb=12 * MB / GB)
    runs = [rig.submit(words(20, salt), max_tokens=32000) for salt in range(4)]
    rig.step_until(lambda: all(run.tokens for run in runs))
    assert len(rig.queues.running) == 4


@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_a_request_is_preempted_into_the_cache_when_memory_runs_out(tiny, rigs, family, monkeypatch):
    rig, sampling = rigs(tiny(family)), {"temperature": 1.0, "seed": 5, "frequency_penalty": 0.5}
    expected = [rigs(tiny(family), no_cache=True).ask(words(496, salt), 40, **sampling).tokens for salt in range(3)]
    runs = [rig.submit(words(496, salt), 40, **sampling) for salt in range(3)]
    rig.step_until(lambda: all(run.tokens for run in runs))
    memory = rig.model().memory
    squeeze(rig, monkeypatch, memory.weights + memory.min_request_bytes(556))
    rig.step_until(lambda: runs[2].request.phase == "queue")
    rig.finish()
    assert [run.tokens for run in runs] == expected
    assert runs[2].computed <= 496 + 2


def squeeze(rig, monkeypatch, limit):
    """Other programs leave only this much. As it is the capacity too, no request is assured of more."""
    monkeypatch.setattr(rig.worker.device, "ceiling", lambda: limit)
    monkeypatch.setattr(rig.worker.device, "capacity", limit)
    monkeypatch.setattr("omlx.core.engine.memory_manager._ALWAYS_BYTES", 0)
    monkeypatch.setattr("omlx.core.engine.memory_manager._READING_SECONDS", 0)
    rig.memory.ceiling = limit


@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_a_loaded_model_answers_a_short_prompt_and_finishes_replies_whatever_others_hold(
    tiny, rigs, family, monkeypatch
):
    rig = rigs(tiny(family))
    runs = [rig.submit(words(1200, salt), 300) for salt in (0, 1)]
    rig.step_until(lambda: all(run.tokens for run in runs))
    capacity = rig.worker.device.capacity
    squeeze(rig, monkeypatch, 0)
    rig.worker.device.capacity = capacity
    rig.finish()
    assert [len(run.tokens) for run in runs] == [300, 300]
    assert len(rig.ask(words(1000, 2)).tokens) == 6


def test_two_loaded_models_both_go_on_and_a_short_prompt_passes_a_long_one_that_must_wait(tiny, rigs, monkeypatch):
    rig, folders = rigs(tiny(), no_cache=True), (tiny(), tiny("window"))
    runs = [rig.submit(words(240), 60, folder) for folder in folders]
    rig.step_until(lambda: all(run.tokens for run in runs))
    capacity = rig.worker.device.capacity
    squeeze(rig, monkeypatch, 0)
    rig.worker.device.capacity = capacity
    rig.finish()
    long = rig.submit(words(3000))
    runs += [rig.submit("hi", 60, folder) for folder in folders]
    rig.step_until(lambda: all(run.request.outcome for run in runs))
    assert [len(run.tokens) for run in runs] == [60] * 4 and len(rig.worker.pool.loaded) == 2 and not long.tokens


def test_pressure_spills_the_cache_then_unloads_then_shrinks_the_chunk(tiny, rigs, tmp_path, monkeypatch):
    rig, other = portable(rigs(tiny())), random_model(tmp_path / "other", hidden_size=256)
    rig.ask("hi", folder=other)
    rig.ask(words(900))
    rig.core.flush()
    held = sum(rig.memory.usage().values())
    squeeze(rig, monkeypatch, held)
    assert rig.memory.make_room(MB)
    assert (rig.worker.ram.nbytes, len(rig.worker.pool.loaded)) == (0, 2)
    assert rig.memory.make_room(2 * MB)
    assert list(rig.worker.pool.loaded) == [rig.model()]
    squeeze(rig, monkeypatch, rig.model().memory.weights + rig.model().memory.min_request_bytes(1200))
    run = rig.submit(words(1200))
    rig.step_until(lambda: run.computed)
    assert run.request.restored.num_from_ssd == 900
    assert run.computed < 256


def test_waiting_for_other_programs_has_a_deadline(tiny, rigs, monkeypatch):
    rig = rigs(tiny(), paged_ssd_cache_max_size=Size(0))
    rig.ask("hi")
    squeeze(rig, monkeypatch, rig.model().memory.weights + rig.model().memory.min_request_bytes(100))
    monkeypatch.setattr("omlx.core.engine.admission.WAIT_SECONDS", 0.01)
    long, short = rig.submit(conversation(words(3000))), rig.submit("hi")
    rig.finish()
    assert isinstance(long.final, Failed)
    assert isinstance(long.final.error, Unavailable)
    assert "Close other programs" in str(long.final.error)
    assert len(short.tokens) == 6


def test_running_requests_shed_their_older_checkpoints_and_still_answer(tiny, rigs, monkeypatch):
    rig, prompt = rigs(tiny("hybrid"), paged_ssd_cache_max_size=Size(0)), words(2500)
    monkeypatch.setattr("omlx.core.cache.checkpoints.grid_stride", lambda *_: 256)
    run, ram, memory_manager = rig.submit(prompt), rig.worker.ram, rig.memory
    rig.step_until(lambda: run.tokens)
    (sequence,) = ram.sequences
    positions, state = sorted(sequence.checkpoints), rig.model().memory.state_bytes(2500)
    assert len(positions) > 5
    squeeze(rig, monkeypatch, sum(memory_manager.usage().values()))
    before = mx.get_active_memory()
    assert memory_manager.make_room(state)
    assert sorted(sequence.checkpoints) == positions[1:]
    assert not memory_manager.make_room(GB)
    assert sorted(sequence.checkpoints) == positions[-3:]
    assert before - mx.get_active_memory() >= (len(positions) - 4) * state
    squeeze(rig, monkeypatch, GB)
    rig.finish()
    assert run.tokens == rigs(tiny("hybrid"), no_cache=True).ask(prompt).tokens


def test_a_checkpoint_that_is_due_to_the_disk_is_not_shed(tiny, rigs, monkeypatch):
    rig, system = rigs(tiny("hybrid")), words(600)
    with monkeypatch.context() as patch:
        patch.setattr(rig.worker.disk, "has_room", lambda *_: False)
        run = rig.submit(conversation("One", "Two", "Three", system=system))
        rig.step_until(lambda: run.tokens)
        rig.worker.ram.drop_checkpoints(GB, 1)
    rig.finish()
    rig.crash()
    assert rig.ask(conversation("Another", system=system)).cached > 600


def test_the_pool_of_freed_buffers_gets_only_what_nothing_else_wants(tiny, rigs):
    rig = rigs(tiny(), memory_guard_gb=64 * MB / GB)
    memory_manager = rig.memory

    def pool_after_churn():
        mx.eval([mx.zeros(64 * 1024 + number, mx.uint8) for number in range(400)])
        mx.synchronize()
        return mx.get_cache_memory()

    assert 4 * MB < pool_after_churn() < 8.1 * MB
    memory_manager.record_peak(memory_manager.free_bytes() - MB)
    assert mx.get_cache_memory() <= MB
    assert pool_after_churn() < 1.1 * MB
    memory_manager.make_room(0)
    assert pool_after_churn() > 4 * MB


def test_finding_room_does_not_wait_for_the_step_in_flight(tiny, rigs, monkeypatch):
    rig, limits = rigs(tiny()), []
    monkeypatch.setattr(mx, "set_cache_limit", limits.append)
    assert len(rig.ask(words(600)).tokens) == 6
    assert not limits


def test_unloading_gives_the_memory_back_to_the_system(rigs, tmp_path):
    rig = rigs(random_model(tmp_path / "wide", hidden_size=1024, intermediate_size=2048), no_cache=True)
    rig.ask("hi")
    mx.clear_cache()
    weights, active, ours = rig.model().memory.weights, mx.get_active_memory(), host.read_memory().ours
    rig.worker.pool.unload(rig.model())
    assert active - mx.get_active_memory() >= weights
    # Another thread gives it back.
    eventually(lambda: mx.get_cache_memory() == 0, seconds=10)
    # Metal's driver takes its time.
    eventually(lambda: rig.worker.device.kind != "cpu" or ours - host.read_memory().ours > 0.8 * weights, seconds=10)


def test_a_restore_that_is_under_way_holds_nothing_that_the_ledger_misses(tiny, rigs):
    rig, prompt = rigs(tiny()), words(3000)
    rig.ask(prompt)
    rig.crash()
    rig.ask(prompt[:300] + words(900, 1))
    rig.core.flush()

    def uncounted():
        gc.collect()
        mx.synchronize()
        return mx.get_active_memory() - sum(rig.memory.usage().values())

    before, run = uncounted(), rig.submit(prompt)
    rig.core.step()
    rig.worker.ram.evict_model()
    assert run.request.phase == "restore"
    assert uncounted() - before < 64 * 1024
    rig.finish()
    assert run.cached == 2999


@pytest.mark.parametrize(
    ("tier", "fixed_gb", "limit", "kind", "advice"),
    [
        ("balanced", None, 96, "metal", f"iogpu.wired_limit_mb={120 * 1024}`"),
        ("off", None, 96, "metal", f"iogpu.wired_limit_mb={int(125.44 * 1024)}`"),
        ("balanced", None, 126, "metal", "--memory-guard aggressive"),
        ("balanced", 8, 96, "metal", "a larger --memory-guard-gb"),
        ("aggressive", None, 127, "cuda", "a GPU with more memory"),
        ("balanced", None, 8, "cpu", "the container"),
    ],
)
def test_the_way_to_more_memory_names_the_limit_that_binds(tier, fixed_gb, limit, kind, advice):
    assert advice in ceiling.how_to_raise(Reading(128 * GB, 0, 0, limit=limit * GB), tier, fixed_gb, kind)


@pytest.mark.parametrize(("config", "is_fused"), [({}, True), ({"attn_logit_softcapping": 50.0}, False)])
def test_scores_are_counted_where_a_model_goes_round_the_fused_kernel(rigs, tmp_path, monkeypatch, config, is_fused):
    rig = portable(rigs(random_model(tmp_path / "model", **config)))
    monkeypatch.setattr(rig.worker.device, "fuses_attention", lambda *_: True)
    assert (rig.model().memory.pair_scratch == 0) == is_fused


def test_a_mixtures_scratch_follows_its_experts_and_the_sizes_that_its_config_leaves_out(rigs, tmp_path):
    def scratch(name, left_out=(), **config):
        folder = random_model(tmp_path / name, **config)
        stated = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({key: stated[key] for key in stated.keys() - left_out}))
        return portable(rigs(folder)).model().memory.token_scratch

    assert scratch("narrow", **EXPERTS, intermediate_size=96) == scratch("wide", **EXPERTS, intermediate_size=128)
    gpt_oss = {"family": "window", "model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 4}
    assert scratch("brief", {"num_experts_per_tok"}, **gpt_oss) == scratch("whole", **gpt_oss)


def test_a_stream_of_requests_does_not_starve_a_job(tiny, rigs, monkeypatch):
    monkeypatch.setattr("omlx.core.engine.admission.PASSING_SECONDS", 0)
    rig = rigs(tiny(), memory_guard_gb=12 * MB / GB, no_cache=True)
    first = rig.submit("hi", 10)
    rig.step_until(lambda: first.tokens)
    job = Job(rig.model(), lambda _: ["done"], scratch=12 * MB - rig.model().memory.weights)
    rig.scheduler.add_job(job)
    rig.step_until(lambda: job in rig.queues.blocked_since)
    later = rig.submit("ho", 100)
    rig.step_until(job.result.done)
    assert len(later.tokens) < 100
    rig.finish()
    assert (job.result.result(), len(later.tokens)) == ("done", 100)


def test_waiting_for_our_own_job_has_no_deadline(tiny, rigs, monkeypatch):
    monkeypatch.setattr("omlx.core.engine.admission.WAIT_SECONDS", 0)
    rig = rigs(tiny(), memory_guard_gb=12 * MB / GB, no_cache=True)
    job = Job(rig.model(), lambda _: range(20), scratch=12 * MB - rig.model().memory.weights)
    rig.scheduler.add_job(job)
    rig.step_until(lambda: job.progress)
    assert len(rig.ask("hi").tokens) == 6
    assert job.result.done()
