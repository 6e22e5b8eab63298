"""On a GPU these run the real kernels, and elsewhere their source in an emulator."""

import ctypes
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.models.gated_delta import gated_delta_ops
from mlx_lm.models.switch_layers import SwitchGLU, SwitchMLP
from mlx_lm.utils import load_model

from omlx.core.cache import batch
from omlx.core.cache.kv import KV
from omlx.core.cache.layers import KVLayout
from omlx.core.cache.pacing import LayerPacer
from omlx.core.devices import attention, unmasked
from omlx.core.devices.cuda import kernels, layers, nvrtc, transfer
from omlx.core.devices.cuda.attention import CudaCache
from omlx.core.engine import large_tensors
from omlx.core.models.adapter import adapt
from omlx.core.models.info import describe
from omlx.core.models.loader import load_lazily, read_tensors
from support import cuda as emulator
from support import models, programs, ragged, samples


@pytest.fixture(autouse=True)
def device(monkeypatch):
    mx.random.seed(0)
    if not mx.cuda.is_available():
        if sys.platform != "linux" or not shutil.which("g++"):
            pytest.skip("The emulator needs Linux and g++.")
        monkeypatch.setattr(nvrtc, "_compile", str.encode)
        monkeypatch.setattr(mx.fast, "precompiled_cuda_kernel", emulator.launch)
        monkeypatch.setattr(nvrtc, "num_multiprocessors", lambda: 5)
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
    assert mx.allclose(
        kernels.unpack(layer, x), mx.dequantize(layer.weight, scales, biases, group_size, bits), rtol=0.005
    )


@pytest.mark.parametrize(("size", "spread"), [(7, 1), (259, 0.01), (1025, 30), (9001, 1)])
def test_sampling_chooses_the_portable_forms_tokens(size, spread):
    samples.check_tokens(kernels.sample, size, spread, every=1 if mx.cuda.is_available() else 7)


def test_sampling_keeps_ties_and_survives_logits_that_are_not_finite():
    samples.check_edges(kernels.sample)


@pytest.mark.parametrize("case", ragged.CASES)
def test_a_batchs_attention_equals_mlxs(dtype, case):
    ragged.check(CudaCache, dtype, 0.02, **{"dims": 64, **ragged.CASES[case]})


@pytest.mark.parametrize(
    ("dims", "case", "is_evaluated"),
    [(128, "long", True), (256, "chunk", True), (512, "shared", True), (64, "window", False)],
)
def test_so_does_that_of_wider_heads_and_of_a_step_whose_output_is_not_needed(dtype, dims, case, is_evaluated):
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


@pytest.mark.parametrize(
    ("bits", "tolerance", "is_eager"), [(None, 0.05, False), (8, 0.05, False), (4, 0.4, False), (8, 0.05, True)]
)
def test_a_batch_computes_what_mlx_does_for_its_rows_alone(tmp_path, bits, tolerance, is_eager):
    """The long prompt goes through the modules, and the rest through the program. Both take float16 as bfloat16."""
    module = load_model(models.random_model(tmp_path, "window", head_dim=64, sliding_window=8))[0]
    # Rounding would decide between the random model's large scores.
    for layer in module.layers:
        layer.self_attn.q_proj.weight /= 2
    expected = mx.concatenate([module.model(mx.array([[*range(n, 2 * n), 40, 41]]))[0, -1:] for n in (5, 67)])
    module.set_dtype(mx.float16 if bits == 8 else mx.bfloat16)
    layers.tune(module)
    attention.install(module)
    model = adapt(module)
    batch.probe(model, layout := KVLayout(model, bits, stays_packed=False), CudaCache)

    def run(kvs, tokens):
        packing = attention.Packing([kv.length for kv in kvs], [len(tokens) // len(kvs)] * len(kvs))
        pacer = LayerPacer(kvs[0].layers)
        packing.start_layer = pacer.start_through if is_eager and len(tokens) == 67 else None
        packing.is_evaluated = not packing.start_layer
        # RoPE is relative, so a rotary shift that lasts for a whole sequence changes nothing.
        packing.shifts = [3] * len(kvs)
        mx.eval(hidden := batch.forward(model, kvs, tokens, packing))
        assert packing.is_fused == (len(tokens) < 67)
        assert pacer.num_started == (len(kvs[0].layers) if packing.start_layer else 0)
        return hidden

    kvs = [KV(layout), KV(layout)]
    for kv, length in zip(kvs, (5, 67), strict=True):
        run([kv], mx.arange(length) + length)
    found = [run(kvs, mx.full(2, token)) for token in (40, 41)][-1].astype(mx.float32)
    assert mx.linalg.norm(found - expected) < tolerance * mx.linalg.norm(expected)


@pytest.mark.parametrize("name", programs.MODELS)
def test_a_program_computes_what_the_modules_do(tmp_path, name):
    programs.check(tmp_path, name, layers.tune, CudaCache, 0.05)


@pytest.mark.parametrize(
    ("kind", "mode", "bits", "num_tokens", "width"),
    [
        (SwitchGLU, "affine", 4, 41, 160),
        (SwitchGLU, "mxfp4", 4, 2, 160),
        (SwitchMLP, "affine", 4, 3, 160),
        (SwitchMLP, "affine", 6, 3, 288),
        (SwitchMLP, "affine", 4, 150, 288),
    ],
)
def test_experts_equal_mlxs_whether_or_not_they_are_sorted(dtype, kind, mode, bits, num_tokens, width):
    layer = kind(width, 96, 4, bias=True)
    layer.update(tree_map(lambda array: (mx.random.normal(array.shape) / 8).astype(dtype), layer.parameters()))
    nn.quantize(layer, 32, bits, mode=mode)
    x, experts = mx.random.normal((1, num_tokens, width)).astype(dtype), mx.random.randint(0, 4, (1, num_tokens, 2))
    found = layers.Experts(layer)(x, experts)
    layer.set_dtype(mx.float32)
    with mx.stream(mx.cpu):
        expected = layer(x.astype(mx.float32), experts)
    assert found.shape == expected.shape and mx.allclose(found, expected, atol=0.05, rtol=0.03)


def test_a_towers_queries_see_every_key(dtype):
    queries, keys, values = (mx.random.normal((70, 2, 40)).astype(dtype) for _ in range(3))
    both_ways = unmasked.UnmaskedAttention(CudaCache, 40, dtype)
    mx.eval(joined := [both_ways.join([*map(both_ways.by_head, (each[:9], each[9:]))]) for each in (keys, values)])
    attend = both_ways.attend_to(attention.Part(*joined, 70), 0.2)
    found = mx.concatenate([attend(queries[:64]), attend(queries[64:])])
    by_head = (each.swapaxes(0, 1)[None].astype(mx.float32) for each in (queries, keys, values))
    assert both_ways.kernel_size == 64
    assert mx.allclose(found, mx.fast.scaled_dot_product_attention(*by_head, scale=0.2)[0].swapaxes(0, 1), atol=0.02)


def test_the_delta_rule_equals_mlx_lms():
    queries, keys = (mx.random.normal((2, 67, 2, 64)) / 8 for _ in range(2))
    decays, rates = (mx.random.uniform(shape=(2, 67, 4)) for _ in range(2))
    inputs = (queries, keys, mx.random.normal((2, 67, 4, 8)), decays, rates, mx.random.normal((2, 4, 8, 64)))
    for found, expected in zip(kernels.delta_rule(*inputs), gated_delta_ops(*inputs), strict=True):
        assert mx.allclose(found, expected, atol=1e-5)


@pytest.fixture
def small_transfers(monkeypatch):
    """Transfers go through buffers of 64 bytes."""
    pinned = []

    def driver(name, *arguments):
        if name == "cuMemHostAlloc":
            pinned.append(buffer := ctypes.create_string_buffer(arguments[1].value))
            ctypes.cast(arguments[0], ctypes.POINTER(ctypes.c_void_p))[0] = ctypes.addressof(buffer)
        elif name == "cuMemcpyAsync":
            ctypes.memmove(*(each.value for each in arguments[:3]))

    monkeypatch.setattr(transfer, "_STAGING_BYTES", 64)
    monkeypatch.setattr(transfer, "_spare_channels", [])
    if not mx.cuda.is_available():
        monkeypatch.setattr(transfer, "_call", driver)


def test_another_thread_fills_an_array_and_fetches_it(small_transfers):
    def read(staging, use):
        for start in range(0, 250, len(staging)):
            staging[:] = np.arange(start, start + len(staging))
            use(start)

    transfer.open_channels(2)
    array = mx.zeros(150, mx.uint8)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(transfer.Upload(array), read).result()
        downloads = transfer.downloads([array + 1, array[:0], array[:2] + 7])
        assert [pool.submit(each).result().tolist() for each in downloads] == [[*range(1, 151)], [], [7, 8]]
    assert len(transfer._spare_channels) == 2


@pytest.mark.parametrize("bits", [None, 4])
def test_a_cache_files_rows_are_those_that_mlx_gathers_and_come_back_in_place(tmp_path, small_transfers, bits):
    """With quantised KV a row has columns of two bytes. The tokens lie in a shared block and in a tail."""
    module = load_model(models.random_model(tmp_path, head_dim=64, num_key_value_heads=2))[0]
    module.set_dtype(mx.bfloat16)
    attention.install(module)
    batch.probe(model := adapt(module), layout := KVLayout(model, bits), CudaCache)
    data, row = mx.random.randint(0, 64, (9 * layout.token_bytes,)).astype(mx.uint8), layout.token_bytes
    source = KV(layout)
    source.import_rows(data[: 5 * row], 5)
    kv = source.fork(5, 4, 10)
    kv.import_rows(data[5 * row :], 4)
    assert layout.row_copier and kv.export_rows(2, 8).flat().tolist() == data[2 * row : 8 * row].tolist()
    layout.row_copier = None
    assert kv.export_rows(0, 9).flat().tolist() == data.tolist()


@pytest.mark.parametrize("family", ["dense", "hybrid", "listed"])
def test_large_tensors_that_are_uploaded_in_pieces_equal_those_that_mlx_reads(
    tmp_path, small_transfers, monkeypatch, family
):
    """Loading renames the hybrid's tensors and replaces some. It scales many of Falcon-H1's in place."""
    info, uploaded = describe(models.random_model(tmp_path, family, embedding_multiplier=3.0)), []
    weights = read_tensors([tmp_path / "model.safetensors"])
    mx.eval(weights := {name: w.swapaxes(1, 2) if "conv1d.weight" in name else w for name, w in weights.items()})
    for number in range(2):
        mx.save_safetensors(str(tmp_path / f"model-{number}"), dict([*weights.items()][number::2]))
    (tmp_path / "model.safetensors").unlink()
    monkeypatch.setattr(large_tensors, "MIN_BYTES", 200)
    monkeypatch.setattr(large_tensors, "Upload", lambda array: uploaded.append(array) or transfer.Upload(array))
    model = large_tensors.load_with_large_tensors(info, False, on_card=True)
    found, expected = (dict(tree_flatten(each.parameters())) for each in (model, load_lazily(info, False)))
    assert found.keys() == expected.keys() and all(mx.array_equal(found[name], expected[name]) for name in found)
    assert {id(array) for name, array in found.items() if name.endswith("up_proj.weight")} < set(map(id, uploaded))
    assert "sanitize" not in vars(model)
