"""The kernels in csrc/, as lazy operations."""

import functools
import math
from collections.abc import Sequence

import mlx.core as mx
from mlx import nn

from omlx.core.devices.cuda.nvrtc import compiled
from omlx.core.devices.program import shape_of

WARPS = 8
TYPES = {mx.bfloat16: "bf16", mx.float16: "f16"}

_TILE = 16
_EXPERT_WARPS, _MAX_BLOCK_PAIRS = 4, 64
_SAMPLING_WARPS = 16
_NUM_ADDRESSES = 64
_NUM_UPLOADED = 256
# From csrc/matrix.cuh.
_MXFP4 = 1


@functools.cache
def takes(dtype: mx.Dtype) -> bool:
    """Whether the kernels do, on this card."""
    return dtype in TYPES and int(mx.device_info().get("compute_capability_major", 0)) >= 8


def can_multiply(matrix: nn.Module, dtype: mx.Dtype) -> bool:
    """Whether csrc/matrix.cuh can multiply inputs of this type by the matrix."""
    mode = matrix.mode if "scales" in matrix else None
    floats = ("bias",) if mode == "mxfp4" else ("scales", "biases", "bias") if mode else ("weight", "bias")
    is_known = mode in (None, "affine") or (mode == "mxfp4" and dtype == mx.bfloat16)
    fits = takes(dtype) and shape_of(matrix)[1] % 32 == 0
    return is_known and fits and all(matrix[name].dtype == dtype for name in floats if name in matrix)


def format_of(matrix: nn.Module) -> tuple[int, ...]:
    """Return the last four fields of `Matrix` in csrc/matrix.cuh."""
    if "scales" not in matrix:
        return 16, 0, *shape_of(matrix)
    return _MXFP4 if matrix.mode == "mxfp4" else matrix.bits, matrix.group_size, *shape_of(matrix)


def formats(matrices: list[nn.Module]) -> dict[str, int]:
    """Return the constants with which csrc/matrix.cuh can read all of these."""
    widths, is_ragged = {format_of(each)[0] for each in matrices}, any(shape_of(each)[1] % 128 for each in matrices)
    return {"BIT_WIDTHS": sum(1 << bits for bits in widths), "IS_DEPTH_RAGGED": int(is_ragged)}


def multiply(x: mx.array, matrix: nn.Module) -> mx.array:
    """Return `x` times the transpose of a quantised matrix, which is unpacked once for every sixteen rows."""
    num_rows, (num_columns, _) = math.prod(x.shape[:-1]), shape_of(matrix)
    return launch(
        compiled("product", WARPS=WARPS, TYPE=TYPES[x.dtype], **formats([matrix])),
        inputs=[x, *_parts(matrix, "scales", "biases")],
        shapes=[(*x.shape[:-1], num_columns)],
        dtypes=[x.dtype],
        scalars=[*format_of(matrix), num_rows],
        blocks=(-(-num_rows // _TILE), -(-num_columns // (2 * _TILE)), 1),
    )[0]


def unpack(matrix: nn.Module, x: mx.array) -> mx.array:
    """Return an affine matrix's weights. MLX computes them only after `x`, so that they are not held for long."""
    num_pieces = math.prod(shape := shape_of(matrix)) // 8
    return launch(
        compiled("unpack", WARPS=WARPS, TYPE=TYPES[x.dtype], BITS=matrix.bits),
        inputs=[*_parts(matrix, "scales", "biases"), x],
        shapes=[shape],
        dtypes=[x.dtype],
        scalars=[(matrix.group_size // 8).bit_length() - 1, num_pieces],
        blocks=(-(-num_pieces // (4 * 32 * WARPS)), 1, 1),
    )[0]


def multiply_experts(x: mx.array, matrices: nn.Module, experts: mx.array, order: mx.array | None) -> mx.array:
    """Return a row of the product for each of `experts`, which names the same number of matrices for each row of `x`.

    With the `order` that sorts the experts, each is unpacked once for many rows. The matrices need a multiple of four
    columns, which an MLP's have if `can_multiply` takes them all.
    """
    (bits, group, num_columns, depth), num_pairs = format_of(matrices), experts.size
    # A block takes its experts in turn. With about two for each, even a short chunk has enough blocks to fill the card.
    block_pairs = 1 if order is None else min(_MAX_BLOCK_PAIRS, 2 * -(-num_pairs // len(matrices["weight"])))
    order = mx.arange(num_pairs, dtype=mx.uint32) if order is None else order
    sizes = {"WARPS": _EXPERT_WARPS, "PAIRS": _MAX_BLOCK_PAIRS, "WEIGHT_BITS": bits, "GROUP": group, "DEPTH": depth}
    return launch(
        compiled("experts", TYPE=TYPES[x.dtype], **sizes, **formats([matrices])),
        inputs=[x, *_parts(matrices, "scales", "biases", "bias"), experts.astype(mx.uint32), order],
        shapes=[(*experts.shape, num_columns)],
        dtypes=[x.dtype],
        scalars=[num_columns, int("bias" in matrices), num_pairs, num_pairs * depth // x.size, block_pairs],
        blocks=(-(-num_pairs // block_pairs) * -(-num_columns // (32 * _EXPERT_WARPS)), 1, 1),
        num_threads=32 * _EXPERT_WARPS,
    )[0]


def _parts(matrix: nn.Module, *names: str) -> list[mx.array]:
    """Return the weights and these other parts. A kernel reads none that is absent, so the weights stand in for it."""
    return [matrix.get(name, matrix["weight"]) for name in ("weight", *names)]


def delta_rule(
    queries: mx.array, keys: mx.array, values: mx.array, decays: mx.array, rates: mx.array, state: mx.array
) -> tuple[mx.array, mx.array]:
    """Each token's output, and the state after the last. All is float32, and a key's width a multiple of 32."""
    (batch, length, key_heads, key_dim), (value_heads, value_dim) = keys.shape, values.shape[2:]
    sizes = {"KEY_HEADS": key_heads, "KEY_DIM": key_dim, "VALUE_HEADS": value_heads, "VALUE_DIM": value_dim}
    output, state = launch(
        compiled("delta", WARPS=WARPS, **sizes),
        inputs=[queries, keys, values, decays, rates, state],
        shapes=[values.shape, state.shape],
        dtypes=[mx.float32, mx.float32],
        scalars=[length],
        blocks=(-(-value_dim // (4 * WARPS)), value_heads, batch),
    )
    return output, state


def sample(logits: mx.array, settings: bytes) -> mx.array:
    """Return a token for each row of logits, given the rows' packed settings."""
    (num_rows, size), num_threads = logits.shape, 32 * _SAMPLING_WARPS
    return launch(
        compiled("sample", WARPS=_SAMPLING_WARPS),
        inputs=[logits.astype(mx.float32), on_card(memoryview(settings).cast("i"))],
        shapes=[(num_rows,), (num_rows, -(-size // num_threads) * num_threads)],
        dtypes=[mx.uint32, mx.uint64],
        scalars=[size],
        blocks=(num_rows, 1, 1),
        num_threads=num_threads,
    )[0]


def addresses(arrays: list[mx.array]) -> mx.array:
    """Return where these contiguous arrays lie. That holds for as long as they live and the host does not read them."""
    # The host can read a lone address where it lies. MLX first moves a longer array, and holds the GIL meanwhile.
    count = 1 if len(arrays) == 1 else _NUM_ADDRESSES
    padded, kernel = [*arrays, *arrays[:1] * (-len(arrays) % count)], compiled("address", EACH_ARRAY=range(count))
    pieces = (padded[start : start + count] for start in range(0, len(padded), count))
    return mx.concatenate([launch(kernel, each, [(len(each),)], [mx.uint64], [], (1, 1, 1), 1)[0] for each in pieces])


def on_card(numbers: Sequence[int]) -> mx.array:
    """Return the numbers as an array. One that the host filled would cost the card a page fault of 0.2 ms."""
    padded = [*numbers, *[0] * (-len(numbers) % _NUM_UPLOADED)]
    kernel = compiled("upload", EACH_NUMBER=range(_NUM_UPLOADED))
    pieces = (padded[start : start + _NUM_UPLOADED] for start in range(0, len(padded), _NUM_UPLOADED))
    return mx.concatenate([launch(kernel, [], [(len(each),)], [mx.int32], each, (1, 1, 1), 1)[0] for each in pieces])


def launch(
    kernel: tuple[str, bytes],
    inputs: list[mx.array],
    shapes: list[tuple[int, ...]],
    dtypes: list[mx.Dtype],
    scalars: list[int],
    blocks: tuple[int, int, int],
    num_threads: int = 32 * WARPS,
    shared_bytes: int = 0,
) -> list[mx.array]:
    """Return a kernel's lazy outputs. The scalars are whole, since MLX refuses most floats."""
    return mx.fast.precompiled_cuda_kernel(
        name=kernel[0],
        compiled_source=kernel[1],
        inputs=inputs,
        output_shapes=shapes,
        output_dtypes=dtypes,
        scalars=scalars,
        grid=(blocks[0] * num_threads, blocks[1], blocks[2]),
        threadgroup=(num_threads, 1, 1),
        shared_memory=shared_bytes,
        ensure_row_contiguous=True,
    )
