"""Sequences hold a common prefix once, and whatever they do beside one another, each gets the answer it would alone."""

import gc
import random
import shutil

import mlx.core as mx
import pytest

from omlx.core.cache.kv import KV
from omlx.core.models.batching import Batching
from omlx.core.types.events import Failed
from omlx.core.units import GB
from support.engine import conversation, force_speculation, in_slices, portable, words
from support.models import FEW_TOKENS


def sliced(rig):
    return portable(in_slices(rig))


def native(rig):
    return rig


def freezing(rig):
    """The test gives this rig's replies a new block whenever their KV grows."""
    return rig


def assert_equal(run, expected, tolerance=2e-3):
    assert run.tokens == expected.tokens[: len(run.tokens)]
    assert run.logprobs == pytest.approx(expected.logprobs[: len(run.tokens)], abs=tolerance)


@pytest.fixture
def eager_sharing(monkeypatch):
    monkeypatch.setattr("omlx.core.cache.prefix_cache.MIN_SHARED_TOKENS", 40)


@pytest.fixture
def eager_freezing(monkeypatch, eager_sharing):
    monkeypatch.setattr("omlx.core.cache.prefix_cache.MAX_GROWN_BYTES", {"host": 0, "card": 0})


@pytest.mark.parametrize(
    ("family", "start"), [("dense", "cold"), ("dense", "ram"), ("hybrid", "cold"), ("hybrid", "disk")]
)
def test_eight_agents_hold_one_prefix_and_run_under_a_ceiling_for_two(tiny, rigs, family, start):
    system, sizes = words(8190), portable(rigs(tiny(family))).model().memory
    one = sizes.kv_bytes([8300])
    rig = portable(rigs(tiny(family), memory_guard_gb=(sizes.weights + sizes.min_request_bytes(8300) + 2 * one) / GB))
    if start != "cold":
        rig.ask(conversation("Plan the work.", system=system))
    if start == "disk":
        rig.restart()
        portable(rig)
    runs = [rig.submit(conversation(words(30, salt), system=system), max_tokens=5000) for salt in range(8)]
    rig.step_until(lambda: all(run.tokens for run in runs))
    assert [len(batch.requests) for batch in rig.queues.batches] == [8]
    kvs = [sequence.kv for sequence in rig.worker.ram.sequences]
    held = sum(block.nbytes for block in {block for kv in kvs for block, _ in kv.shared})
    held += sum(tail.nbytes for kv in kvs for tail in kv.tails())
    assert 8190 * sizes.token_bytes < held <= 1.3 * 8300 * sizes.token_bytes
    counted = rig.memory.usage()["live_kv"] - sizes.logits_bytes([0] * 8) - 8 * sizes.state_bytes(0)
    assert counted == pytest.approx(held, rel=0.05)


def fan_out(rig, prefix):
    """Return how much of a prefix each of three new agents shares."""
    runs = [rig.submit(prefix + words(9, salt + 3), max_tokens=500) for salt in range(3)]
    rig.step_until(lambda: all(run.tokens for run in runs))
    shared = [sequence.kv.num_shared for sequence in rig.worker.ram.sequences if not sequence.idle]
    for run in runs:
        rig.abort(run)
    rig.finish()
    return shared


def test_agents_share_whatever_has_been_shared_before(tiny, rigs, monkeypatch, eager_sharing):
    monkeypatch.setattr("omlx.core.cache.prefix_cache.MAX_SHARED_BLOCKS", 3)
    rig = rigs(tiny())
    # When the blocks run out, they are copied into one, and only the first agent keeps the old ones. The last prefix is
    # less than half of the first block.
    for length in (300, 400, 500, 600, 700, 100):
        assert fan_out(rig, words(1000)[:length])[1:] == [length] * 2


def test_a_sequence_that_is_cut_short_in_place_keeps_no_more_than_the_ledger_counts(tiny, rigs):
    rig = rigs(tiny())
    rig.ask(conversation(words(1500)))
    rig.core.flush()
    run = rig.submit(conversation(words(400, 1)), max_tokens=0, background=True)
    rig.step_until(lambda: run.request.phase == "prefill")
    (sequence,) = rig.worker.ram.sequences
    assert run.request.restored.num_tokens and sequence.kv.own_bytes == rig.memory.usage()["live_kv"]


@pytest.mark.parametrize(("family", "kv_bits"), [("dense", None), ("hybrid", None), ("window", None), ("dense", "8")])
def test_a_long_reply_grows_without_a_copy_of_its_prompt(tiny, rigs, monkeypatch, eager_freezing, family, kv_bits):
    force_speculation(monkeypatch)
    rig, sampling = rigs(tiny(family), kv_bits=kv_bits), {"logit_bias": FEW_TOKENS, "temperature": 3.0, "seed": 1}
    run = rig.submit(words(500), 300, **sampling)
    rig.step_until(lambda: run.tokens)
    (sequence,) = rig.worker.ram.sequences
    first = sequence.kv.tail_buffers()[0]
    rig.step_until(lambda: len(run.tokens) > 280)
    assert len(sequence.kv.shared) == 2 and sequence.kv.shared[0][0].parts[0].keys is first
    held = sum(block.nbytes for block, _ in sequence.kv.shared) + sum(a.nbytes for a in sequence.kv.tail_buffers())
    sizes = rig.model().memory
    assert rig.memory.usage()["live_kv"] - sizes.logits_bytes([800]) - sizes.state_bytes(800) == held
    rig.finish()
    cold = rigs(tiny(family), kv_bits=kv_bits, no_cache=True, no_speculation=True)
    assert run.tokens == cold.ask(words(500), 300, **sampling).tokens
    following = [*run.request.tokens, 50, 60]
    for _ in range(2):
        assert_equal(resumed := rig.ask(following), cold.ask(following), 0.05 if kv_bits else 2e-3)
        assert resumed.cached >= 799
        rig.restart()


@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_a_draft_models_kv_grows_without_a_copy_too(tiny, rigs, monkeypatch, tmp_path, eager_freezing, family):
    force_speculation(monkeypatch)
    draft = shutil.copytree(tiny(family), tmp_path / "draft")
    # The same model under another fingerprint, so that the two have KV of their own.
    (draft / "config.json").write_text((draft / "config.json").read_text().replace("{", '{"copy": true,', 1))
    rig = rigs(tiny(family), draft_model=draft)
    run = rig.ask(words(500), 80)
    assert [len(sequence.kv.shared) for sequence in rig.worker.ram.sequences] == [1, 1]
    assert run.final.usage.acceptance_rate > 0.7
    assert run.tokens == rigs(tiny(family), no_cache=True, no_speculation=True).ask(words(500), 80).tokens


def test_an_outgrown_prompt_is_copied_neither_for_the_next_turn_nor_for_sub_agents(tiny, rigs, eager_freezing):
    rig = rigs(tiny())
    parent = rig.ask(words(1270), 20, logit_bias=FEW_TOKENS)
    ((block, _),) = rig.worker.ram.sequences[0].kv.shared
    rig.ask([*parent.request.tokens, 50, 60], 2)
    assert fan_out(rig, words(1270)[:500]) == [500] * 3
    assert all(sequence.kv.shared[0][0] is block for sequence in rig.worker.ram.sequences)


def test_a_conversation_that_is_cut_short_gives_up_its_outgrown_block(tiny, rigs, eager_freezing):
    rig = rigs(tiny())
    rig.ask(words(1270), 20, logit_bias=FEW_TOKENS)
    rig.core.flush()
    run = rig.submit([*rig.worker.ram.sequences[0].tokens[:500], *[50] * 20], max_tokens=0, background=True)
    rig.finish()
    assert run.request.restored.num_tokens == 500 and not any(each.kv.shared for each in rig.worker.ram.sequences)


def test_joining_and_leaving_a_batch_copies_no_kv(tiny, rigs, monkeypatch):
    rig = rigs(tiny())
    long = rig.submit(words(1300), max_tokens=5000)
    rig.step_until(lambda: long.tokens)
    (sequence,), rebuilt, rebuild = rig.worker.ram.sequences, [], KV._rebuild_tails
    monkeypatch.setattr(KV, "_rebuild_tails", lambda kv, *args: rebuilt.append(kv) or rebuild(kv, *args))
    for salt in (1, 2):
        short = rig.submit(words(20, salt))
        rig.step_until(lambda short=short: short.request.outcome)
    assert short.request.max_batch_size == 2 and len(rebuilt) == 2 and sequence.kv not in rebuilt


@pytest.mark.parametrize(
    ("family", "choose", "settings"),
    [
        *((family, choose, {}) for family in ("dense", "window", "hybrid") for choose in (sliced, in_slices, native)),
        *((family, freezing, {}) for family in ("dense", "window", "hybrid")),
        ("listed", native, {}),
        ("listed", in_slices, {}),
        ("dense", portable, {"kv_bits": "8"}),
        ("hybrid", native, {"kv_bits": "8"}),
    ],
)
def test_random_mixes_of_joins_branches_cancellations_preemption_and_drafts_change_no_token(
    request, tiny, rigs, monkeypatch, eager_sharing, family, choose, settings
):
    if choose is freezing:
        request.getfixturevalue("eager_freezing")
    force_speculation(monkeypatch)
    pick, rig = (
        random.Random(f"{family} {settings} {choose.__name__}"),
        choose(rigs(tiny(family), chunk=64, **settings)),
    )
    histories, runs, most_shared = [[]], [], 0
    for salt in range(14):
        texts = [*pick.choice(histories), words(pick.choice([3, 50, 130]), salt)]
        sampling = {"logit_bias": FEW_TOKENS, "temperature": pick.choice([0, 3.0]), "seed": salt}
        runs.append((rig.submit(conversation(*texts, system=words(210)), 30, **sampling), sampling))
        for _ in range(pick.randrange(1, 14)):
            rig.core.step()
            most_shared = max(most_shared, rig.worker.ram.borrowed_bytes)
        if pick.random() < 0.2 and rig.queues.running:
            rig.scheduler.abort(pick.choice(rig.queues.running))
        elif pick.random() < 0.3 and rig.queues.running:
            rig.preempt()
        elif pick.random() < 0.2:
            rig.worker.ram.evict_model()
        histories.append([*texts, runs[-1][0].text or "nothing"])
    rig.finish()
    can_pack = rig.model().memory.batching == Batching.PACKED
    assert most_shared and (sum(run.request.num_drafted for run, _ in runs) or not can_pack)
    cold = rigs(tiny(family), no_cache=True, no_speculation=True, **settings)
    for run, sampling in runs:
        assert len(run.tokens) == 30 or run.final.reason == "cancelled"
        assert_equal(run, cold.ask(run.request.prompt.tokens, 30, **sampling), 0.05 if settings else 2e-3)


def test_a_failed_step_spoils_no_shared_prefix(tiny, rigs, monkeypatch, eager_sharing):
    rig, questions = rigs(tiny()), [conversation(words(9, salt), system=words(300)) for salt in range(3)]
    runs = [rig.submit(question, 40) for question in questions]
    rig.step_until(lambda: all(run.tokens for run in runs))
    runner = rig.worker.pool.runner(rig.model())

    def forward(step, usual=runner.forward):
        output = usual(step)
        if any(row.request_id == runs[0].request.id for row in step.rows):
            for sequence in rig.worker.ram.sequences:
                if any(sequence is runner._running[row.request_id].sequence for row in step.rows):
                    sequence.kv.tails()[0].values *= mx.nan
            raise RuntimeError("poisoned")
        return output

    monkeypatch.setattr(runner, "forward", forward)
    rig.finish()
    assert isinstance(runs[0].final, Failed)
    for run, question in zip(runs[1:], questions[1:], strict=True):
        assert len(run.tokens) == 40
        assert_equal(run, rigs(tiny(), no_cache=True).ask(question, 40))


def test_a_shared_prefix_is_freed_with_its_last_holder(tiny, rigs):
    rig = rigs(tiny())
    rig.ask("Load the model.")
    rig.core.clear_cache(None)

    def held():
        gc.collect()
        mx.synchronize()
        return mx.get_active_memory()

    before = held()
    for salt in range(3):
        rig.submit(conversation(words(400, salt), system=words(2000)))
    rig.finish()
    rig.core.flush()
    assert held() - before == pytest.approx(rig.worker.ram.nbytes, rel=0.05)
    assert rig.worker.ram.nbytes < 0.6 * 3 * rig.model().memory.kv_bytes([2400])
    rig.core.clear_cache(None)
    assert held() - before < 64 * 1024
