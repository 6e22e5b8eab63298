"""Images in the step loop: the prefix cache, batches, speculation, memory and pauses."""

import threading
import time

import pytest

from omlx.core.engine import towers
from omlx.core.engine.speculation import ngram_draft
from omlx.core.engine.step import Encode
from omlx.core.types.events import Failed
from omlx.core.types.images import is_image_id
from omlx.core.vision import runner
from support.engine import force_speculation, portable, words
from support.heads import Pair
from support.models import FEW_TOKENS
from support.vision import PRINTABLE, seeing_model, shot, shown


def ask(rig, *turns, max_tokens=5, **options):
    return rig.ask(shown(rig, *turns), max_tokens, **{"logit_bias": PRINTABLE, **options})


def assert_same(run, expected):
    assert run.tokens == expected.tokens and run.logprobs == pytest.approx(expected.logprobs, abs=2e-3)


def num_encoded(rig):
    return rig.scheduler.history.num_encoded


@pytest.mark.parametrize("case", ["qwen3_5", "gemma3", "mistral3"])
def test_a_new_picture_keeps_the_earlier_turns_even_after_a_crash(rigs, seeing, case):
    rig, cold = rigs(seeing(case)), rigs(seeing(case), no_cache=True)
    first = ask(rig, [shot(1), "One?"])
    turns = [[shot(1), "One?"], first.text, [shot(2), "Two?"]]
    second = ask(rig, *turns)
    assert second.cached >= first.request.num_prompt - 1 and num_encoded(rig) == 2
    assert_same(second, ask(cold, *turns))
    rig.crash()
    third = ask(rig, *(turns := [*turns, second.text, "And now?"]))
    assert third.cached >= second.request.num_prompt - 1 and num_encoded(rig) == 0 and not rig.worker.towers.resident
    assert_same(third, ask(cold, *turns))


def test_another_picture_or_other_settings_never_hit(rigs, seeing, tmp_path):
    rig = rigs(seeing("smolvlm"))
    first, other = (ask(rig, [shot(seed), "What?"]) for seed in (1, 2))
    assert other.request.num_prompt == first.request.num_prompt and other.logprobs != pytest.approx(first.logprobs)
    assert other.cached == other.request.prompt.images[0].start
    rig.folder = seeing_model(tmp_path, "smolvlm", preprocessor={"image_mean": [0.1] * 3})
    assert ask(rig, [shot(1), "What?"]).cached == other.cached


def test_a_prefill_that_was_cancelled_inside_an_image_resumes_there(rigs, seeing):
    rig, cold = rigs(seeing("qwen3_vl"), chunk=16), rigs(seeing("qwen3_vl"), no_cache=True)
    cancelled = rig.submit(shown(rig, [shot(1), "What?"]))
    rig.step_until(lambda: cancelled.request.num_computed)
    rig.abort(cancelled)
    rig.finish()
    run, (image,) = ask(rig, [shot(1), "What?"]), cancelled.request.prompt.images
    assert image.start < run.cached < image.end
    assert_same(run, ask(cold, [shot(1), "What?"]))


@pytest.mark.parametrize("case", ["gemma3", "gemma4"])
def test_no_chunk_or_checkpoint_splits_tokens_that_see_each_other(rigs, seeing, case):
    rig, cold = rigs(seeing(case), chunk=16), rigs(seeing(case), no_cache=True)
    ask(rig, "Load.")
    rig.worker.pool.runner(rig.model()).cache.stride, ends = 7, set()
    run = rig.submit(shown(rig, question := [shot(1), "and", shot(2), words(30)]), 5, logit_bias=PRINTABLE)
    rig.step_until(lambda: ends.add(run.request.num_computed) or run.request.outcome)
    runs = [each for image in run.request.prompt.images for each in image.runs]
    assert any(start < at < end for start, end in runs for at in run.request.checkpoints)
    assert not any(start < at < end for start, end in runs for at in ends)
    assert_same(run, ask(cold, question))


@pytest.mark.parametrize("path", [lambda rig: rig, portable], ids=["tuned", "portable"])
@pytest.mark.parametrize("case", ["qwen3_5", "qwen3_vl"])
def test_requests_with_and_without_images_share_a_prefix_and_a_batch_and_speculate(
    rigs, seeing, monkeypatch, case, path
):
    """Each has a rotary shift of its own."""
    force_speculation(monkeypatch)
    monkeypatch.setattr("omlx.core.engine.time_share.TimeShare.is_decode_due", False)
    monkeypatch.setattr("omlx.core.cache.prefix_cache.MIN_SHARED_TOKENS", 32)
    rig, alone = path(rigs(seeing(case))), rigs(seeing(case), no_cache=True, no_speculation=True)
    questions = [[words(40), *more] for more in (["?"], [shot(1), "?"], [shot(2, (90, 200)), shot(3), "?"])]
    options = {"logit_bias": FEW_TOKENS, "repetition_penalty": 1.2}
    runs = [rig.submit(shown(rig, each), 40, **options) for each in questions]
    rig.step_until(lambda: all(run.tokens for run in runs))
    assert rig.worker.ram.shared_bytes
    rig.preempt()
    rig.finish()
    for run, question in zip(runs, questions, strict=True):
        assert run.request.max_batch_size == 3 and run.request.num_accepted
        assert_same(run, ask(alone, question, max_tokens=40, **options))


@pytest.mark.parametrize("drafter", ["head", "model"])
def test_a_head_or_a_draft_model_drafts_after_an_image(rigs, seeing, tmp_path, monkeypatch, drafter):
    force_speculation(monkeypatch)
    draft = Pair(tmp_path, "qwen", seeing()).head_folder if drafter == "head" else seeing("qwen3_vl")
    rig, plain = rigs(seeing(), draft_model=draft), rigs(seeing(), no_cache=True, no_speculation=True)
    run = ask(rig, [shot(1), "What?"], max_tokens=12)
    assert run.request.num_drafted
    assert_same(run, ask(plain, [shot(1), "What?"], max_tokens=12))


def test_an_ngram_draft_stops_before_an_image(rigs, seeing):
    rig = rigs(seeing())
    tokens = rig.submit(shown(rig, ["abcde", shot(1), "abcd"])).request.tokens
    tokens = tokens[: len(tokens) - len("\nassistant\n") - 2]
    assert len(draft := ngram_draft(tokens, 8)) == 2 and not any(map(is_image_id, draft))


def test_the_tower_is_counted_from_its_first_use_and_gives_way_to_text(rigs, seeing):
    # The default ceiling moves with other programs' memory.
    rig = rigs(seeing(), memory_guard_gb=1)
    ask(rig, "Hello")
    model, question = rig.model(), shown(rig, [shot(1), "What?"])
    assert rig.memory.usage()["weights"] == model.memory.weights
    run = rig.submit(question)
    rig.step_until(lambda: run.request.encoded)
    usage, scratch = rig.memory.usage(), model.image_bytes(run.request.prompt.images)
    assert usage["weights"] == model.memory.weights + model.vision.sizes.weights
    assert usage["live_kv"] == model.memory.kv_bytes([run.request.num_prompt]) + scratch
    rig.finish()
    rig.core.flush()
    rig.worker.ram.clear()
    assert rig.memory.make_room(rig.memory.ceiling - model.memory.weights, model)
    assert rig.memory.usage()["weights"] == model.memory.weights
    assert ask(rig, [shot(2), "What?"]).tokens


def test_the_towers_scratch_is_within_its_estimate(rigs, tmp_path):
    rig = rigs(seeing_model(tmp_path, preprocessor={"max_pixels": 2**16}))
    ask(rig, [shot(1), "Load."])
    run = rig.submit(shown(rig, [shot(2, (256, 256)), "What?"]))
    rig.step_until(lambda: run.request.phase == "prefill")
    with rig.worker.device.watching_memory(0) as rise:
        rig.step_until(lambda: run.request.encoded)
        assert 0.2 < rise() / rig.model().image_bytes(run.request.prompt.images) < 1


def test_a_stream_goes_on_while_a_tower_loads_and_between_its_pieces(rigs, seeing, monkeypatch):
    monkeypatch.setattr(runner, "_PIECE_FLOPS", dict.fromkeys(runner._PIECE_FLOPS, 0))
    rig, gate, steps = rigs(seeing(), wake=lambda: None, no_speculation=True), threading.Event(), []
    question, load, execute = shown(rig, [shot(1), "What?"]), towers.load_tower, rig.worker.execute
    monkeypatch.setattr(towers, "load_tower", lambda info: gate.wait() and load(info))
    monkeypatch.setattr(rig.worker, "execute", lambda step: steps.append(type(step)) or execute(step))
    monkeypatch.setattr(rig.worker.towers, "_step_seconds", 0)
    stream, run = rig.submit("Go on.", 5000, logit_bias=PRINTABLE), rig.submit(question, logit_bias=PRINTABLE)

    def step_until(is_done):
        while not is_done():
            rig.core.step() or time.sleep(0.001)

    step_until(lambda: Encode in steps and len(stream.tokens) > 20)
    gate.set()
    step_until(lambda: run.request.outcome)
    assert steps.count(Encode) > 10 and (Encode, Encode) not in zip(steps, steps[1:], strict=False)  # noqa: RUF007
    assert_same(run, ask(rigs(seeing(), no_cache=True), [shot(1), "What?"], max_tokens=6))


def test_a_tower_that_fails_to_load_fails_only_its_request_and_is_tried_again(rigs, seeing, monkeypatch):
    rig = rigs(seeing())
    question = shown(rig, [shot(1), "What?"])
    with monkeypatch.context() as patch:
        patch.setattr(towers, "load_tower", lambda info: 1 / 0)
        failed, other = rig.submit(question), rig.submit("Hello", logit_bias=PRINTABLE)
        rig.finish()
    assert isinstance(failed.final, Failed) and len(other.tokens) == 6
    assert ask(rig, [shot(1), "What?"]).tokens
