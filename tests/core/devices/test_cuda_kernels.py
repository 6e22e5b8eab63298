"""On a GPU these run the real kernels, and elsewhere their source in an emulator."""

import shutil
import sys

import mlx.core as mx
import pytest
from mlx import nn
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.models.gated_delta import gated_delta_ops
from mlx_lm.models.switch_layers import SwitchLinear
from mlx_lm.utils import load_model

from omlx.core.cache import batch
from omlx.core.cache.kv import KV
from omlx.core.cache.layers import KVLayout
from omlx.core.devices import attention
from omlx.core.devices.cuda import kernels, layers, nvrtc
from omlx.core.devices.cuda.attention import CudaCache
from omlx.core.models.adapter import adapt
from support import cuda as emulator
from support import models, programs, ragged


@pytest.fixture(autouse=True)
def device(monkeypatch):
    mx.random.seed(0)
    if not mx.cuda.is_available():
        if sys.platform != "linux" or not shutil.which("g++"):
            pytest.skip("The emulator needs Linux and g++.")
        monkeypatch.setattr(nvrtc, "_compile", str.encode)
        monkeypatch.setattr(mx.fast, "precompiled_cuda_kernel", emulator.launch)
        for module in (kernels, nvrtc):
            monkeypatch.setattr(module, "num_multiprocessors", lambda: 12)
        monkeypatch.setattr(kernels, "takes", lambda dtype: dtype == mx.bfloat16)


@pytest.fixture(params=[mx.bfloat16, mx.float16] if mx.cuda.is_available() else [mx.bfloat16], ids=str)
def dtype(request):
    return request.param


@pytest.mark.parametrize(
    ("bits", "group_size", "shape", "num_columns"),
    [(4, 64, (8, 1, 1152), 32), (8, 32, (1, 27, 96), 21), (3, 128, (2, 256), 16), (6, 64, (3, 3, 576), 5)],
)
def test_the_product_equals_that_of_the_unpacked_weights(dtype, bits, group_size, shape, num_columns):
    layer = nn.Linear(shape[-1], num_columns, bias=False)
    layer.set_dtype(dtype)
    layer, x = layer.to_quantized(group_size, bits), mx.random.normal(shape).astype(dtype)
    scales, biases = layer.scales.astype(mx.float32), layer.biases.astype(mx.float32)
    expected = x @ mx.dequantize(layer.weight, scales, biases, group_size, bits).T
    found = kernels.multiply(x, layer)
    assert mx.allclose(found, expected, atol=0.01, rtol=0.01)
    assert mx.array_equal(layers.QuantizedLinear(layer)(x), found)


@pytest.mark.parametrize("case", ragged.CASES)
def test_a_batchs_attention_equals_mlxs(dtype, case):
    ragged.check(CudaCache, dtype, 0.02, **{"dims": 64, **ragged.CASES[case]})


@pytest.mark.parametrize(
    ("dims", "case", "is_evaluated"), [(128, "draft tokens", True), (256, "one", True), (64, "window", False)]
)
def test_so_does_that_of_wider_heads_and_of_a_step_that_writes_through_mlx(dtype, dims, case, is_evaluated):
    ragged.check(CudaCache, dtype, 0.02, dims=dims, is_evaluated=is_evaluated, **ragged.CASES[case])


@pytest.mark.parametrize(
    ("family", "config"),
    [("dense", {}), ("window", {"sliding_window": 8}), ("hybrid", {}), ("dense", programs.EXPERTS)],
    ids=["dense", "window", "hybrid", "experts"],
)
def test_a_quantised_model_computes_what_it_does_without_the_kernels(tmp_path, family, config):
    folder, results = models.random_model(tmp_path, family, head_dim=64, **config), []
    for tune in (layers.tune, lambda model: model.set_dtype(mx.float32)):
        model = load_model(folder)[0]
        model.set_dtype(mx.bfloat16)
        nn.quantize(model, group_size=32, bits=4)
        tune(model)
        cache = make_prompt_cache(model)
        steps = [model(mx.arange(2 * length).reshape(2, length), cache=cache) for length in (9, 1, 1)]
        results.append(mx.concatenate(steps, axis=1))
    found, expected = results
    assert found.dtype == mx.bfloat16
    assert mx.linalg.norm(found - expected) < 0.05 * mx.linalg.norm(expected)


@pytest.mark.parametrize("bits", [None, 8])
def test_a_batch_computes_what_its_rows_do_alone(tmp_path, bits):
    module = load_model(models.random_model(tmp_path, "window", head_dim=64, sliding_window=8))[0]
    module.set_dtype(mx.bfloat16)
    layers.tune(module)
    attention.install(module)
    model = adapt(module)
    batch.probe(model, layout := KVLayout(model, bits, stays_packed=False), CudaCache)

    def run(kvs, tokens):
        packing = attention.Packing([kv.length for kv in kvs], [len(tokens) // len(kvs)] * len(kvs), is_evaluated=True)
        mx.eval(hidden := batch.forward(model, kvs, tokens, packing))
        return hidden

    def decoded(*lengths):
        kvs = [KV(layout) for _ in lengths]
        for kv, length in zip(kvs, lengths, strict=True):
            run([kv], mx.arange(length) + length)
        return [run(kvs, mx.full(len(kvs), token)) for token in (40, 41)][-1].astype(mx.float32)

    expected = mx.concatenate([decoded(5), decoded(21)])
    assert mx.linalg.norm(decoded(5, 21) - expected) < 0.03 * mx.linalg.norm(expected)


@pytest.mark.parametrize("name", programs.MODELS)
def test_a_program_computes_what_the_modules_do(tmp_path, monkeypatch, name):
    monkeypatch.setattr("omlx.core.devices.cuda.launcher.UNVERIFIED", ())
    programs.check(tmp_path, name, layers.tune, CudaCache, 0.05)


@pytest.mark.parametrize(
    ("shape", "experts"), [((38, 1, 160), [0] * 3 + [1] * 30 + [3] * 5), ((2, 1, 1, 160), [[3, 0], [1, 3]])]
)
def test_experts_equal_mlxs_whether_or_not_they_are_sorted(dtype, shape, experts):
    layer = SwitchLinear(160, 40, 4)
    layer.set_dtype(dtype)
    layer, x, experts = layer.to_quantized(32, 4), mx.random.normal(shape).astype(dtype), mx.array(experts)
    found = layers.QuantizedSwitchLinear(layer)(x, experts, sorted_indices=experts.ndim == 1)
    weights = mx.dequantize(layer.weight, layer.scales, layer.biases, 32, 4).astype(mx.float32)
    expected = x @ weights[experts].swapaxes(-1, -2) + layer.bias[experts][..., None, :]
    assert found.shape == expected.shape and mx.allclose(found, expected, atol=0.02, rtol=0.02)


def test_the_delta_rule_equals_mlx_lms():
    queries, keys = (mx.random.normal((2, 5, 2, 64)) / 8 for _ in range(2))
    decays, rates = (mx.random.uniform(shape=(2, 5, 4)) for _ in range(2))
    inputs = (queries, keys, mx.random.normal((2, 5, 4, 8)), decays, rates, mx.random.normal((2, 4, 8, 64)))
    for found, expected in zip(kernels.delta_rule(*inputs), gated_delta_ops(*inputs), strict=True):
        assert mx.allclose(found, expected, atol=1e-5)
