import gc
import math

import mlx.core as mx
import pytest

from omlx.core.engine.devices import ceiling
from omlx.core.engine.devices.ceiling import Reading
from omlx.core.engine.events import Failed
from omlx.core.engine.footprint import MAX_CHUNK_BY_CONTEXT, MIN_CHUNK, Footprint
from omlx.core.errors import Unavailable
from omlx.core.units import GB, MB, Size
from support.engine import conversation, words
from support.models import random_model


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


def test_the_live_ceiling_follows_other_programs():
    busy = Reading(32 * GB, available=6 * GB, ours=10 * GB, others_active=8 * GB)
    tiers = {tier: ceiling.ceiling(busy, tier, None) / GB for tier in ceiling.TIERS}
    assert tiers == pytest.approx({"safe": 16 - 6.4, "balanced": 16 + 2 - 3, "aggressive": 16 + 4 - 1.5, "off": 32})
    assert ceiling.ceiling(busy, "safe", 20) == 20 * GB


def test_an_unfused_wide_head_gets_a_chunk_that_fits_at_100_000_tokens():
    # Qwen3.5-9B in bfloat16 on Metal, where a head of 256 writes its scores out.
    footprint = Footprint(5 * GB, token_bytes=32768, token_scratch=327_680, pair_scratch=5 * 16 * 2, vocab_size=248_320)
    assert footprint.chunk(2048, 2_000, math.inf) == 2048
    assert footprint.chunk(2048, 100_000, math.inf) == 512 <= MAX_CHUNK_BY_CONTEXT / 100_000
    chunk = footprint.chunk(2048, 100_000, 2 * GB)
    assert chunk == 128
    assert 2 * 16 * chunk * 100_000 * 2 < footprint.scratch(chunk, 100_000 + chunk) <= 2 * GB
    assert footprint.chunk(2048, 100_000, 0) == MIN_CHUNK


def test_measured_peaks_correct_the_estimate_but_not_the_window():
    footprint = Footprint(GB, token_bytes=1000, token_scratch=10_000, pair_scratch=100)
    estimate, window = footprint.scratch(256, 4096), footprint.longest(2 * GB, 10**6)
    for share in (0.5, 3):
        for _ in range(3):
            footprint.observe(256, 4096, int(share * estimate))
        assert share * estimate < footprint.scratch(256, 4096) < 1.25 * share * estimate
    assert footprint.scratch(256, 40_960) > 3 * estimate
    assert footprint.longest(2 * GB, 10**6) == window


@pytest.mark.parametrize("family", ["dense", "window", "hybrid"])
def test_the_ceiling_holds_and_every_request_is_served(tiny, rigs, family):
    gc.collect()
    baseline, cold = mx.get_active_memory(), rigs(tiny(family), no_cache=True)
    prompts = [words(length, salt) for salt, length in enumerate([1500, 1400, 250, 30, 1300, 500])]
    expected = [cold.ask(prompt, 12).tokens for prompt in prompts]
    cold.loop.close()
    limit = cold.model().footprint.weights + cold.model().footprint.alone(1600)
    rig = rigs(tiny(family), memory_guard_gb=limit / GB)
    runs, most = [rig.submit(prompt, 12) for prompt in prompts], 0
    while rig.loop.scheduler.requests:
        if not rig.loop.turn():
            rig.loop.flush()
        most = max(most, len(rig.loop.scheduler.running))
    assert [run.tokens for run in runs] == expected
    assert most < len(prompts)
    assert rig.loop.device.peak - baseline <= limit


def test_a_request_with_no_limit_does_not_reserve_the_window(tiny, rigs):
    rig = rigs(tiny(), memory_guard_gb=12 * MB / GB)
    runs = [rig.submit(words(20, salt), max_tokens=32000) for salt in range(4)]
    rig.turn_until(lambda: all(run.tokens for run in runs))
    assert len(rig.loop.scheduler.running) == 4


@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_a_request_is_paused_into_the_cache_when_memory_runs_out(tiny, rigs, family, monkeypatch):
    rig, sampling = rigs(tiny(family)), {"temperature": 1.0, "seed": 5, "frequency_penalty": 0.5}
    expected = [rigs(tiny(family), no_cache=True).ask(words(240, salt), 40, **sampling).tokens for salt in (0, 1)]
    runs = [rig.submit(words(240, salt), 40, **sampling) for salt in (0, 1)]
    rig.turn_until(lambda: all(run.tokens for run in runs))
    footprint = rig.model().footprint
    squeeze(rig, monkeypatch, footprint.weights + footprint.alone(300))
    rig.turn_until(lambda: runs[1].request.phase == "queue")
    rig.finish()
    assert [run.tokens for run in runs] == expected
    assert runs[1].computed <= 240 + 2


def squeeze(rig, monkeypatch, limit):
    """Other programs leave only this much."""
    monkeypatch.setattr(rig.loop.device, "ceiling", lambda: limit)
    monkeypatch.setattr("omlx.core.engine.ledger._ALWAYS_BYTES", 0)
    rig.loop.ledger.ceiling = limit


def test_pressure_spills_the_cache_then_unloads_then_shrinks_the_chunk(tiny, rigs, tmp_path, monkeypatch):
    rig, other = rigs(tiny()), random_model(tmp_path / "other", hidden_size=256)
    rig.ask("hi", folder=other)
    rig.ask(words(900))
    rig.loop.flush()
    held = sum(rig.loop.ledger.shares().values())
    squeeze(rig, monkeypatch, held)
    assert rig.loop.ledger.make_room(MB)
    assert (rig.loop.ram.nbytes, len(rig.loop.pool.loaded)) == (0, 2)
    assert rig.loop.ledger.make_room(2 * MB)
    assert list(rig.loop.pool.loaded) == [rig.model()]
    squeeze(rig, monkeypatch, rig.model().footprint.weights + rig.model().footprint.alone(1200))
    run = rig.submit(words(1200))
    rig.turn_until(lambda: run.computed)
    assert run.request.restored.num_from_ssd == 900
    assert run.computed < 256


def test_waiting_for_other_programs_has_a_deadline(tiny, rigs, monkeypatch):
    rig = rigs(tiny(), paged_ssd_cache_max_size=Size(0))
    rig.ask("hi")
    squeeze(rig, monkeypatch, rig.model().footprint.weights + rig.model().footprint.alone(100))
    monkeypatch.setattr("omlx.core.engine.admission.WAIT_SECONDS", 0.01)
    long, short = rig.submit(conversation(words(3000))), rig.submit("hi")
    rig.finish()
    assert isinstance(long.final, Failed)
    assert isinstance(long.final.error, Unavailable)
    assert "Close other programs" in str(long.final.error)
    assert len(short.tokens) == 6
