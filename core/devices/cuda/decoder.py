"""Runs a model's program on CUDA, with one launch of csrc/program.cu for each short step."""

# mlx.nn.Module has few annotations.
# mypy: disable-error-code="no-any-return"

import contextlib
import functools
import itertools
import struct
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn

from omlx.core.devices import families
from omlx.core.devices.cuda import kernels, nvrtc
from omlx.core.devices.cuda.attention import CudaCache
from omlx.core.devices.program import NONE, Instruction, Kind, Program, Unsupported, shape_of
from omlx.core.devices.recurrent import PackedState
from omlx.core.devices.spans import SpanTable

# A longer step is done sooner by products that unpack each weight for more rows.
MAX_TOKENS = 64
TUNING = {"PREFETCHES": 2, "TURN_REGISTERS": 112}

_PARTS = ("weight", "scales", "biases", "bias")
# The sizes of the blocks that a model lacks.
_ABSENT = {"KEY_DIM": 0, "NUM_EXPERTS": 1, "TOP_K": 1, "NORMALIZES_TOP_K": 1}
# This is `Instruction` in csrc/step.cuh.
_INSTRUCTION = struct.Struct("8i2f" + 2 * "4Q4i" + "4Q")


class FusedDecoder(nn.Module):
    """Mixed into a decoder's class. It runs the program where the step suits it, and the modules otherwise."""

    def __call__(self, inputs: mx.array, cache: Any = None, input_embeddings: mx.array | None = None) -> mx.array:
        attention = [layer for layer in cache or () if type(layer) is CudaCache]
        if not (attention and inputs.size <= MAX_TOKENS and attention[0].can_write_in_place):
            return super().__call__(inputs, cache, input_embeddings)
        others = (layer for layer in cache if type(layer) is not CudaCache)
        states = [layer.state if isinstance(layer, PackedState) else layer for layer in others]
        x = self.embed_tokens(inputs) if input_embeddings is None else input_embeddings
        return self._launcher.run(x.astype(mx.bfloat16), attention, states)


def install(model: nn.Module) -> None:
    """Give a model's decoder its program, if it can have one."""
    for module in model.modules():
        if type(module) in families.DECODERS:
            with contextlib.suppress(Unsupported):
                module._launcher = Launcher(families.write_program(module))
                module.__class__ = type(type(module).__name__, (FusedDecoder, type(module)), {})


class Launcher:
    """A program in the form that the kernel reads. Making one raises Unsupported if the kernel cannot run it."""

    def __init__(self, program: Program) -> None:
        self.program, self._sizes = program, _ABSENT | program.sizes
        matrices = [matrix for each in program.instructions for matrix in each.matrices]
        _check(self._sizes, matrices, [norm for each in program.instructions if each.matrices for norm in each.vectors])
        if any(len(set(map(_format, each.matrices))) > 1 for each in program.instructions):
            raise Unsupported("A SwiGLU's two matrices are stored differently.")
        for matrix in matrices:
            matrix.update({name: mx.contiguous(matrix[name]) for name in _PARTS if name in matrix})
        self._formats = kernels.formats(matrices)
        self._numbers: dict[tuple[int, ...], mx.array] = {}

    def run(self, x: mx.array, attention: list[CudaCache], states: list[Any]) -> mx.array:
        """Return the hidden states after the final norm, and advance each layer's cache."""
        first, sizes, packing = attention[0], self._sizes, attention[0].packing
        for layer in attention:
            layer.advance()
        table, packing.is_fused = first.table, True
        if "buffers" not in first.bound:
            buffers = [buffer for layer in attention for buffer in layer.buffers()]
            first.bound["buffers"] = buffers, kernels.addresses(buffers)
        buffers, addresses = first.bound["buffers"]
        num_tiles, num_parts = kernels.divide_attention(
            table, sizes["NUM_HEADS"] // sizes["NUM_KV_HEADS"], sizes["NUM_KV_HEADS"]
        )
        num_slots = table.num_tokens * sizes["NUM_HEADS"] * table.depth * num_parts
        history, state = self._stack(first, states, len(packing.lengths)) if states else (table.numbers, table.numbers)
        numbers = self._item_ends(table, num_tiles * num_parts, packing.bounds)
        output, *_, history, state = kernels.launch(
            self._kernel,
            inputs=[self._encoded, numbers, table.numbers, addresses, x, history, state, mx.zeros(128, mx.int32)],
            shapes=[
                x.shape,
                (table.num_tokens, self.program.width),
                (num_slots, sizes["DIMS"]),
                (num_slots,),
                history.shape,
                state.shape,
            ],
            dtypes=[mx.bfloat16, mx.bfloat16, mx.bfloat16, mx.float32, history.dtype, state.dtype],
            scalars=[
                table.num_tokens,
                len(packing.lengths),
                len(table.spans),
                table.depth,
                num_tiles,
                num_parts,
            ],
            blocks=(nvrtc.num_multiprocessors(), 1, 1),
        )
        if states:
            views = list(zip(mx.split(history, len(states)), mx.split(state, len(states)), strict=True))
            for layer, pair in zip(states, views, strict=True):
                layer.cache = list(pair)
            first.bound["states"] = views[0][1], history, state
        # MLX cannot see that the kernel uses the buffers, and might free them first.
        return mx.depends(output, buffers)

    def _stack(self, first: CudaCache, states: list[Any], num_sequences: int) -> Sequence[mx.array]:
        """Return the recurrent layers' histories as one array, and their states. A step leaves them so for the next."""
        view, *stacked = first.bound.get("states", (None,))
        if stacked and states[0][1] is view:
            return stacked
        if states[0][1] is not None:
            return mx.concatenate([each[0] for each in states]), mx.concatenate([each[1] for each in states])
        sizes, count = self._sizes, len(states) * num_sequences
        channels = 2 * sizes["KEY_HEADS"] * sizes["KEY_DIM"] + sizes["VALUE_HEADS"] * sizes["VALUE_DIM"]
        history = mx.zeros((count, sizes["TAPS"] - 1, channels), mx.bfloat16)
        return history, mx.zeros((count, sizes["VALUE_HEADS"], sizes["VALUE_DIM"], sizes["KEY_DIM"]))

    def _item_ends(self, table: SpanTable, per_head: int, bounds: list[int]) -> mx.array:
        """Return the end of each instruction's items of work, the start of its stage's, and the sequences' bounds."""
        sizes, num_tokens = self._sizes, table.num_tokens
        key = (num_attending := per_head * len(table.spans) * sizes["NUM_KV_HEADS"], *bounds)
        if key not in self._numbers:
            fixed = {
                Kind.NORM: num_tokens,
                Kind.ROTATE: -(-num_tokens * (sizes["NUM_HEADS"] + sizes["NUM_KV_HEADS"]) // kernels.WARPS),
                Kind.ATTEND: num_attending,
                Kind.MERGE: -(-num_tokens * sizes["NUM_HEADS"] // kernels.WARPS),
                Kind.RECUR: (len(bounds) - 1) * sizes.get("VALUE_HEADS", 0),
                Kind.ROUTE: -(-num_tokens // kernels.WARPS),
                # The rest are for each stretch of columns.
                Kind.PRODUCT: -(-num_tokens // 16),
                Kind.EXPERTS_UP: num_tokens * sizes["TOP_K"],
                Kind.EXPERTS_DOWN: num_tokens,
            }
            starts = [0, *itertools.accumulate(fixed[kind] * num_tiles for kind, num_tiles in self._tiles)]
            stage_starts = [starts[index] for index in self.program.stage_starts]
            self._numbers = {key: kernels.on_card(np.array([*starts[1:], *stage_starts, *bounds], np.int32))}
        return self._numbers[key]

    @functools.cached_property
    def _tiles(self) -> list[tuple[Kind, int]]:
        return [
            (op.kind, -(-shape_of(op.matrices[0])[0] // (32 // len(op.matrices))) if op.matrices else 1)
            for op in self.program.instructions
        ]

    @functools.cached_property
    def _kernel(self) -> tuple[str, bytes]:
        constants = {"NUM_INSTRUCTIONS": len(self.program.instructions), **self._formats, **self._sizes, **TUNING}
        return nvrtc.compiled("program", TYPE="bf16", **constants)

    @functools.cached_property
    def _encoded(self) -> mx.array:
        """The instructions, with the addresses of their weights. This evaluates those."""
        instructions = self.program.instructions
        arrays = [array for each in instructions for array in _arrays(each) if array is not None]
        found = iter(np.array(kernels.addresses(arrays)).tolist())
        data = b""
        for op in instructions:
            addresses = [0 if array is None else next(found) for array in _arrays(op)]
            formats = [_format(matrix) for matrix in op.matrices] + [(0, 0, 0, 0)] * 2
            slots = (op.x, op.y, *op.operands, *[NONE] * 4)[:6]
            matrices = (*addresses[:4], *formats[0], *addresses[4:8], *formats[1])
            data += _INSTRUCTION.pack(op.kind, op.layer, *slots, op.eps, op.scale, *matrices, *addresses[8:])
        return kernels.on_card(np.frombuffer(data, np.int32))


def _arrays(op: Instruction) -> list[mx.array | None]:
    """Return the four parts of each of two matrices, and then four vectors, with None for any that is absent."""
    parts = [matrix.get(name) for matrix in op.matrices for name in _PARTS]
    return [*parts, *[None] * (8 - len(parts)), *op.vectors, *[None] * (4 - len(op.vectors))]


def _format(matrix: nn.Module) -> tuple[int, ...]:
    return *((matrix.bits, matrix.group_size) if "scales" in matrix else (16, 0)), *shape_of(matrix)


def _check(sizes: dict[str, int], matrices: list[nn.Module], norms: list[Any]) -> None:
    fits = kernels.takes(mx.bfloat16) and sizes.get("DIMS") in (64, 128, 256) and sizes["ROTARY_DIMS"] % 64 == 0
    fits = fits and sizes["KEY_DIM"] in (0, 32, 64, 128) and sizes.get("VALUE_DIM", 32) in (32, 64, 128)
    for matrix in matrices:
        floats = [matrix[name] for name in _PARTS["scales" in matrix :] if name in matrix]
        fits = fits and all(array.dtype == mx.bfloat16 for array in floats) and shape_of(matrix)[1] % 32 == 0
    if not (fits and sizes["TOP_K"] <= 32 and all(norm.dtype == mx.bfloat16 for norm in norms)):
        raise Unsupported("The kernel lacks its sizes or its types.")
