"""The kernels in csrc/, as lazy operations."""

import functools
import math
import operator
import struct
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn

from omlx.core.devices.cuda.nvrtc import compiled, num_multiprocessors
from omlx.core.devices.program import shape_of
from omlx.core.devices.spans import SpanTable

WARPS = 8
# Each span's buffers are arguments of the attention kernel, which is compiled for these numbers of spans.
SPAN_COUNTS = (2, 16, 128)

_TYPES = {mx.bfloat16: "bf16", mx.float16: "f16"}
_TILE = 16
_NUM_ADDRESSES = 64


@functools.cache
def takes(dtype: mx.Dtype) -> bool:
    """Whether `multiply` and `attend` do, on this card."""
    return dtype in _TYPES and int(mx.device_info().get("compute_capability_major", 0)) >= 8


def formats(matrices: list[nn.Module]) -> dict[str, int]:
    """Return the constants with which csrc/matrix.cuh can read all of these."""
    widths = {matrix.bits if "scales" in matrix else 16 for matrix in matrices}
    is_ragged = any(shape_of(matrix)[1] % 128 for matrix in matrices)
    return {"BIT_WIDTHS": sum(1 << bits for bits in widths), "IS_DEPTH_RAGGED": int(is_ragged)}


def multiply(x: mx.array, matrix: nn.Module) -> mx.array:
    """Return `x` times the transpose of an affine quantised matrix, which is unpacked once for every sixteen rows."""
    num_rows, (num_columns, depth) = math.prod(x.shape[:-1]), shape_of(matrix)
    return launch(
        compiled("product", TYPE=_TYPES[x.dtype], **formats([matrix])),
        inputs=[x, matrix["weight"], matrix["scales"], matrix["biases"]],
        shapes=[(*x.shape[:-1], num_columns)],
        dtypes=[x.dtype],
        scalars=[matrix.bits, matrix.group_size, num_columns, depth, num_rows],
        blocks=(-(-num_rows // _TILE), -(-num_columns // (2 * _TILE)), 1),
    )[0]


def multiply_experts(x: mx.array, matrices: nn.Module, experts: mx.array, is_sorted: bool) -> mx.array:
    """The same for a stack of matrices. `experts` names one for each row of `x`."""
    (num_columns, depth), block_rows = shape_of(matrices), 32 if is_sorted else 1
    return launch(
        compiled("experts", TYPE=_TYPES[x.dtype], **formats([matrices])),
        inputs=[x, matrices["weight"], matrices["scales"], matrices["biases"], experts.astype(mx.uint32)],
        shapes=[(*x.shape[:-1], num_columns)],
        dtypes=[x.dtype],
        scalars=[matrices.bits, matrices.group_size, num_columns, depth, experts.size, block_rows],
        blocks=(-(-experts.size // block_rows), -(-num_columns // (WARPS * 2 * _TILE)), 1),
    )[0]


def attend(
    buffers: list[mx.array],
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    table: SpanTable,
    scale: float,
    window: int | None,
    sinks: mx.array | None,
    mask: mx.array | None = None,
) -> mx.array:
    """Write the spans' new keys and values into their buffers, and return causal attention over those.

    The three inputs and the result have a row for each head of each token. A head's size is a multiple of 64. A `mask`
    of [tokens, positions] hides further keys.
    """
    (num_rows, dims), num_kv_heads, dtype = queries.shape, buffers[0].shape[1], buffers[0].dtype
    group = num_rows // table.num_tokens // num_kv_heads
    num_tiles, num_parts = divide_attention(table, group, num_kv_heads)
    count, num_slots = next(n for n in SPAN_COUNTS if n >= len(table.spans)), table.depth * num_parts
    # The kernel reads none of an input that is absent, so any array can stand in for it.
    mask_rows, mask_width = (0, 0) if mask is None else (1, *mask.shape)[-2:]
    inputs = [queries.astype(dtype), keys, values, table.numbers, keys if mask is None else mask]
    sizes = (num_kv_heads, group, len(table.spans), table.depth, window or 0, mask_rows, mask_width)
    mixed, levels = launch(
        compiled("attend", TYPE=_TYPES[dtype], DIMS=dims, EACH_SPAN=range(count)),
        inputs=[*inputs, *buffers, *buffers[:2] * (count - len(table.spans))],
        shapes=[(num_rows, num_slots * dims), (num_rows, num_slots)],
        dtypes=[dtype, mx.float32],
        scalars=[*struct.unpack("i", struct.pack("f", scale)), *sizes],
        blocks=(num_tiles, num_parts, len(table.spans) * num_kv_heads),
    )
    if num_slots > 1 or sinks is not None:
        (mixed,) = launch(
            compiled("merge", TYPE=_TYPES[dtype], DIMS=dims),
            inputs=[mixed, levels, levels if sinks is None else sinks.astype(mx.float32)],
            shapes=[(num_rows, dims)],
            dtypes=[dtype],
            scalars=[num_rows, num_slots, 0 if sinks is None else sinks.size],
            blocks=(-(-num_rows // WARPS), 1, 1),
        )
    return mixed


@functools.lru_cache(maxsize=1)
def divide_attention(table: SpanTable, group: int, num_kv_heads: int) -> tuple[int, int]:
    """Return the most tiles of queries that a span has, and the parts into which each span's keys are split."""
    tiles, lengths = [-(-span.num_tokens * group // _TILE) for span in table.spans], [s.length for s in table.spans]
    work = num_kv_heads * sum(map(operator.mul, tiles, lengths))
    return max(tiles), max(1, min(-(-max(lengths) // (WARPS * _TILE)), num_multiprocessors() * max(lengths) // work))


def delta_rule(
    queries: mx.array, keys: mx.array, values: mx.array, decays: mx.array, rates: mx.array, state: mx.array
) -> tuple[mx.array, mx.array]:
    """Each token's output, and the state after the last. All is float32, and a key's width a multiple of 32."""
    (batch, length, key_heads, key_dim), (value_heads, value_dim) = keys.shape, values.shape[2:]
    num_warps = 1 if value_dim % 4 else 4
    output, state = launch(
        compiled("delta", KEY_HEADS=key_heads, KEY_DIM=key_dim, VALUE_HEADS=value_heads, VALUE_DIM=value_dim),
        inputs=[queries, keys, values, decays, rates, state],
        shapes=[values.shape, state.shape],
        dtypes=[mx.float32, mx.float32],
        scalars=[length],
        blocks=(batch * value_heads * value_dim // num_warps, 1, 1),
        num_threads=32 * num_warps,
    )
    return output, state


def addresses(arrays: list[mx.array]) -> mx.array:
    """Return where these contiguous arrays lie. That holds for as long as they live and the host does not read them."""
    padded = [*arrays, *arrays[:1] * (-len(arrays) % _NUM_ADDRESSES)]
    kernel = compiled("address", EACH_ARRAY=range(_NUM_ADDRESSES))
    pieces = (padded[start : start + _NUM_ADDRESSES] for start in range(0, len(padded), _NUM_ADDRESSES))
    return mx.concatenate([launch(kernel, each, [(len(each),)], [mx.uint64], [], (1, 1, 1), 1)[0] for each in pieces])


def on_card(numbers: np.ndarray[Any, Any]) -> mx.array:
    """An array that the host has filled lies in managed memory, whereas a sum lies on the card."""
    return mx.array(numbers) + 0


def launch(
    kernel: tuple[str, bytes],
    inputs: list[mx.array],
    shapes: list[tuple[int, ...]],
    dtypes: list[mx.Dtype],
    scalars: list[int],
    blocks: tuple[int, int, int],
    num_threads: int = 32 * WARPS,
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
        ensure_row_contiguous=True,
    )
