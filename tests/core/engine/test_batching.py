import io
import pkgutil

import mlx.core as mx
import mlx_lm.models
import pytest

from omlx.core.cache import layers
from omlx.core.models.batching import BATCHABLE
from omlx.core.types.events import Failed
from support.engine import reference, words
from support.models import SPECIAL, custom_model

FAMILIES = ["dense", "window", "hybrid", "listed", "chunked", "recurrent", "latent"]

# Reads its input, as real models never do, so that a test can make one request's step fail.
POISONED = f"""
class Model(llama.Model):
    def __call__(self, inputs, cache):
        if (inputs == {len(SPECIAL) + ord("~")}).any().item():
            raise RuntimeError("poisoned")
        return super().__call__(inputs, cache)
"""


def assert_matches_mlx_lm(folder, run):
    tokens, logprobs = reference(folder, run.request.prompt.tokens, run.request.max_tokens)
    assert run.tokens == tokens
    assert run.logprobs == pytest.approx(logprobs, abs=2e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_alone_equals_generate_step(tiny, rigs, family):
    rig = rigs(tiny(family), chunk=64, no_cache=True)
    for length in (1, 17, 150):
        assert_matches_mlx_lm(tiny(family), rig.ask(words(length), max_tokens=12))


@pytest.mark.parametrize("family", FAMILIES)
def test_requests_that_join_and_leave_equal_generate_step(tiny, rigs, family):
    rig, runs, widest = rigs(tiny(family), no_cache=True), [], 0
    for salt, (length, max_tokens) in enumerate([(30, 60), (240, 30), (1, 9), (70, 25), (5, 45)]):
        runs.append(rig.submit(words(length, salt), max_tokens))
        rig.step_until(lambda: runs[-1].request.num_output >= 3)
        widest = max(widest, *(len(batch.requests) for batch in rig.queues.batches))
    rig.finish()
    assert widest == 1 if family == "chunked" else widest >= 2
    for run in runs:
        assert_matches_mlx_lm(tiny(family), run)


def test_an_architecture_that_is_not_known_to_batch_takes_turns(rigs, tmp_path):
    rig = rigs(custom_model(tmp_path / "new", "class Model(llama.Model): pass"), trust_remote_code=True)
    runs = [rig.submit(words(length), 30) for length in (40, 5)]
    rig.step_until(lambda: all(run.tokens for run in runs))
    assert [len(batch.requests) for batch in rig.queues.batches] == [1, 1]


def test_every_architecture_that_is_listed_exists():
    assert {module.name for module in pkgutil.iter_modules(mlx_lm.models.__path__)} >= BATCHABLE


def test_eight_run_at_once_and_the_rest_wait(tiny, rigs):
    rig = rigs(tiny())
    runs = [rig.submit(words(10, salt), max_tokens=5000) for salt in range(10)]
    rig.step_until(lambda: all(run.tokens for run in runs[:8]))
    assert [len(batch.requests) for batch in rig.queues.batches] == [8]
    assert rig.queues.waiting == [run.request for run in runs[8:]]
    rig.abort(runs[0])
    rig.step_until(lambda: runs[8].tokens)
    assert not runs[9].tokens


def test_a_long_prefill_shares_time_with_decoding_and_a_short_one_overtakes_it(tiny, rigs):
    rig = rigs(tiny(), chunk=64)
    decoding = rig.submit("A", max_tokens=5000)
    rig.step_until(lambda: decoding.tokens)
    long = rig.submit(words(1500, 1))
    rig.step_until(lambda: long.request.num_computed)
    before, short = len(decoding.tokens), rig.submit(words(50, 2))
    rig.step_until(lambda: short.tokens)
    assert not long.tokens
    rig.step_until(lambda: long.tokens)
    assert len(decoding.tokens) - before >= 1500 // 64 - 2


@pytest.mark.parametrize(("family", "groups"), [("dense", [[20, 40, 1500]]), ("latent", [[20, 40], [1500]])])
def test_short_and_long_requests_share_a_step_unless_they_would_be_padded(tiny, rigs, family, groups):
    rig = rigs(tiny(family))
    runs = [rig.submit(words(length, length), max_tokens=5000) for length in (20, 1500, 40)]
    rig.step_until(lambda: all(run.tokens for run in runs))
    assert sorted(sorted(request.num_prompt for request in batch.requests) for batch in rig.queues.batches) == groups


@pytest.mark.parametrize("phase", ["queue", "prefill", "decode"])
def test_a_cancelled_request_stops_within_a_step(tiny, rigs, phase):
    rig = rigs(tiny(), chunk=32)
    other, run = rig.submit(words(9), max_tokens=40), rig.submit(words(200, 1), max_tokens=500)
    rig.step_until(lambda: run.request.phase == phase)
    progress = run.tokens
    rig.abort(run)
    rig.core.step()
    assert run.final.reason == "cancelled"
    assert run.tokens == progress
    rig.finish()
    assert_matches_mlx_lm(tiny(), other)


@pytest.mark.parametrize("when", ["prefill", "decode"])
def test_a_failed_request_takes_no_other_with_it(tiny, rigs, tmp_path, when):
    rig = rigs(custom_model(tmp_path / "poisoned", POISONED), trust_remote_code=True)
    poison = len(SPECIAL) + ord("~")
    others = [rig.submit(words(20, salt), 40, logit_bias={poison: -100}) for salt in (0, 1)]
    rig.step_until(lambda: all(len(run.tokens) > 2 for run in others))
    bad = rig.submit("a ~ b") if when == "prefill" else rig.submit("a", logit_bias={poison: 100})
    rig.finish()
    assert isinstance(bad.final, Failed)
    assert str(bad.final.error) == "poisoned"
    for run in others:
        assert run.tokens == rig.ask(run.request.prompt.tokens, 40, logit_bias={poison: -100}).tokens
    assert rig.memory.usage()["live_kv"] == 0


def test_a_long_reply_leaves_no_growing_graph(tiny, rigs):
    rig = rigs(tiny("hybrid"))
    runs = [rig.submit(words(5, salt), max_tokens=5000) for salt in (0, 1)]

    def pending_after(num_tokens):
        rig.step_until(lambda: len(runs[1].tokens) >= num_tokens)
        kvs, graph = [sequence.kv for sequence in rig.worker.ram.sequences], io.StringIO()
        arrays = layers.arrays([*kvs[0].batch.layers, *kvs[0].layers, *kvs[1].layers])
        mx.export_to_dot(graph, *arrays)
        return graph.getvalue().count("->")

    assert pending_after(40) >= pending_after(40 + 256)
