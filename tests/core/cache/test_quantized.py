import io

import mlx.core as mx
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import QuantizedKVCache
from mlx_lm.utils import load_model

from omlx.core.cache import quantized
from support.engine import conversation, words
from support.models import random_model


@pytest.mark.parametrize("bits", [8, 4])
def test_it_equals_mlx_lms_quantised_cache_and_takes_less_memory(tiny, rigs, bits):
    rig, model = rigs(tiny(), kv_bits=str(bits)), load_model(tiny())[0]
    run = rig.ask([70], 30)
    cache = [QuantizedKVCache(group_size=32, bits=bits) for _ in model.layers]
    assert run.tokens == [token for token, _ in generate_step(mx.array([70]), model, max_tokens=30, prompt_cache=cache)]
    # Each group of 32 also has a scale and a bias in float32.
    assert rig.model().memory.token_bytes == rigs(tiny()).model().memory.token_bytes * (bits + 2) // 32


@pytest.mark.parametrize("family", ["dense", "window", "hybrid", "listed"])
def test_batched_and_restored_equal_alone(tiny, rigs, family):
    rig, alone = rigs(tiny(family), kv_bits="8"), rigs(tiny(family), kv_bits="8", no_cache=True)
    questions = [conversation(words(length, length)) for length in (230, 20, 100)]
    expected = [alone.ask(question, 8) for question in questions]
    runs = [rig.submit(question, 5000) for question in questions]
    rig.step_until(lambda: all(len(run.tokens) >= 8 for run in runs))
    assert max(len(batch.requests) for batch in rig.queues.batches) > 1
    rig.core.abort_all(RuntimeError("Enough."))
    from_ram = rig.ask(questions[0], 8)
    rig.restart()
    from_ssd = rig.ask(questions[0], 8)
    assert min(from_ram.request.restored.num_from_ram, from_ssd.request.restored.num_from_ssd) > 230
    for run, wanted in zip([*runs, from_ram, from_ssd], [*expected, expected[0], expected[0]], strict=True):
        assert run.tokens[:8] == wanted.tokens
        assert run.logprobs[:8] == pytest.approx(wanted.logprobs, abs=0.05)


def test_kv_of_another_width_is_a_miss(tiny, rigs):
    for bits in (None, "8", "4"):
        rig = rigs(tiny(), kv_bits=bits)
        assert rig.ask(words(100)).cached == 0
        rig.restart()


@pytest.mark.parametrize(
    "shape",
    [
        {"model_type": "gpt_oss", "num_local_experts": 2, "num_experts_per_tok": 1, "sliding_window": 48},
        {
            "model_type": "gemma4_text",
            "num_hidden_layers": 4,
            "num_kv_shared_layers": 2,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "global_head_dim": 64,
            "hidden_size_per_layer_input": 0,
        },
    ],
    ids=["sinks", "shared KV"],
)
def test_attention_that_cannot_read_packed_kv_is_handed_it_unpacked(rigs, tmp_path, shape):
    folder = random_model(tmp_path / "model", **shape)
    small, full = rigs(folder, kv_bits="8"), rigs(folder)
    assert small.model().memory.token_bytes < full.model().memory.token_bytes / 2
    assert small.ask(words(100), 1).logprobs == pytest.approx(full.ask(words(100), 1).logprobs, abs=0.1)


def test_on_cuda_a_layer_is_unpacked_only_once_those_before_it_have_run(monkeypatch):
    monkeypatch.setattr(mx.cuda, "is_available", lambda: True)

    def runs_what_came_before(layer, length):
        keys, graph = mx.exp(mx.zeros((1, 2, length, 64))), io.StringIO()
        layer.update_and_fetch(keys, keys)
        mx.export_to_dot(graph, keys)
        return "Exp" not in graph.getvalue()

    layer = quantized.QuantizedKV(8, stays_packed=False)
    assert [runs_what_came_before(layer, length) for length in (2, 300, 1)] == [False, True, True]
