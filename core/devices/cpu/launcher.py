"""Runs a model's program on the CPU, with one request to csrc/program.c for each step."""

import functools
import itertools
import math
import struct
from collections.abc import Sequence
from typing import Any, cast

import mlx.core as mx
import numpy as np

from omlx.core.devices.cpu import kernels
from omlx.core.devices.decoder import KernelLauncher, KernelStep
from omlx.core.devices.program import MATRIX_PARTS, NONE, Instruction, Kind, Program, Unsupported, shape_of
from omlx.core.devices.slices import Slices

# These three are `struct sizes`, `struct instruction` and `struct progress` in csrc/program.h.
_SIZES = """HIDDEN NUM_HEADS IS_GATED WINDOW ACTIVATION NUM_LAYERS KEY_HEADS KEY_DIM VALUE_HEADS VALUE_DIM TAPS
NUM_EXPERTS TOP_K NORMALIZES_TOP_K DIMS NUM_KV_HEADS ROTARY_DIMS WINDOW_DIMS WINDOW_NUM_KV_HEADS WINDOW_ROTARY_DIMS"""
_INSTRUCTION = struct.Struct("9q2d" + 2 * "12q" + "4q")
_PROGRESS = np.dtype([("deadline", np.float64), ("next", np.int64), ("out", np.int64)])
# The floats that may be skipped so that the scratch starts on a cache line.
_ALIGNMENT = 16


class CpuLauncher(KernelLauncher):
    dtype = mx.float32
    kv_bits = kernels.KV_BITS

    def __init__(self, program: Program) -> None:
        can_read = all("scales" not in matrix or kernels.Matrix.can_unpack(matrix) for matrix in program.matrices)
        if not can_read or program.sizes.get("KEY_DIM", 0) % 16:
            raise Unsupported("The kernels lack its sizes or its types.")
        super().__init__(program)
        self._arrays = list(map(_arrays, program.instructions))
        sizes = program.sizes
        self.kv_dtype = None if any(map(kernels.Matrix.is_exact, program.matrices)) else mx.bfloat16
        heads = sizes["NUM_HEADS"] * max(sizes["DIMS"], sizes.get("WINDOW_DIMS", 0))
        experts = sizes.get("TOP_K", 0) * sizes["HIDDEN"]
        self._spare_width = max(heads, experts)
        # The kernels allocate attention's parts, which are up to four for a span, or a copy of a product's input.
        allocated = max(4 * heads, experts, *(shape_of(matrix)[1] for matrix in program.matrices))
        # Beside those and the slots there are the embeddings, any layer inputs, and the output.
        others = allocated + 4 * (sizes["HIDDEN"] + sizes.get("NUM_LAYERS", 0) * sizes.get("LAYER_INPUT_DIMS", 0))
        self.token_scratch = 4 * (program.width + self._spare_width + others)

    def addresses(self, arrays: list[mx.array]) -> mx.array:
        return kernels.Buffers(arrays).addresses

    def launch(self, step: KernelStep) -> Sequence[mx.array]:
        x, kvs = mx.contiguous(step.x), (step.full, step.windows or step.full)
        layer_inputs = None if step.layer_inputs is None else mx.contiguous(step.layer_inputs.astype(self.dtype))
        full, windows = (kv.table for kv in kvs)
        shapes = [x.shape, *((sum(map(len, pieces)), *pieces[0].shape[1:]) for pieces in step.states)]
        ends = list(itertools.accumulate(map(math.prod, shapes)))
        # `mx.contiguous` would copy a piece that is a view of a larger buffer, as the last step's are.
        pieces = [kernels.Buffers([piece.flatten() for piece in each]) for each in step.states]
        # These are `struct step_shape` in csrc/kernels.h, and `struct inputs` in csrc/program.h.
        shape = full.num_tokens, len(step.packing.lengths), len(step.states[0][0]) if pieces else 0, *(ends * 3)[:3]
        tables = len(full.spans), len(windows.spans), full.depth, windows.depth
        formats = [kernels.FORMATS[self.dtype if kv.table.bits else self.kv_dtype or self.dtype] for kv in kvs]
        arguments = *shape, *tables, *formats, full.bits, full.group_size
        histories, states = [each.addresses for each in pieces] or (None, None)
        arrays = self._encoded, step.full.buffers, step.windows and kvs[1].buffers, x, layer_inputs, histories, states
        numbers = mx.concatenate([mx.array(step.packing.bounds, mx.int32), full.numbers, windows.numbers])
        size = ends[-1] + _ALIGNMENT + full.num_tokens * (self.program.width + self._spare_width)
        result = self._run(arguments, arrays, numbers, size, step.packing.slices)
        result = mx.depends(result, [piece for each in pieces for piece in each.arrays])
        output, *stacked = (part.reshape(shape) for part, shape in zip(mx.split(result, ends), shapes, strict=False))
        # This is a copy, or whoever keeps the hidden states would keep the scratch alive.
        return mx.contiguous(output), *stacked

    def _run(
        self,
        arguments: tuple[int, ...],
        arrays: Sequence[mx.array | None],
        numbers: mx.array,
        size: int,
        slices: Slices[Any] | None,
    ) -> mx.array:
        """Return the program's lazy result, or else compute it in slices."""
        if not slices:
            return kernels.run_program(arguments, (*arrays, None), numbers, size)
        buffer = mx.zeros(_PROGRESS.itemsize // 4)
        (progress,) = np.frombuffer(memoryview(cast(Any, buffer)), _PROGRESS)
        progress["deadline"] = slices.deadline
        mx.eval(result := kernels.run_program(arguments, (*arrays, buffer), numbers, size))
        while progress["next"] < len(self.program.instructions):
            slices.pause()
            progress["deadline"] = slices.deadline
            mx.eval(kernels.run_program(arguments, (*arrays, buffer), numbers, 2))
        return result

    @functools.cached_property
    def _encoded(self) -> mx.array:
        """The sizes and then the instructions, with the addresses of their weights. This evaluates those."""
        sizes = (self.program.sizes.get(name, 0) for name in _SIZES.split())
        data = np.array([len(self.program.instructions), self.program.width, *sizes], np.int64).tobytes()
        located = zip(self.program.instructions, self.program.stage_starts, self.locate(self._arrays), strict=True)
        for op, stage, addresses in located:
            formats = [(*kernels.Matrix.storage(each), *shape_of(each)) for each in op.matrices] + [(0,) * 8] * 2
            matrices = (addresses[3], *addresses[:3], *formats[0], addresses[7], *addresses[4:7], *formats[1])
            slots = (op.x, op.y, *op.operands, *[NONE] * 3)[:5]
            place = op.kind, stage, op.layer, op.is_window
            data += _INSTRUCTION.pack(*place, *slots, op.eps, op.scale, *matrices, *addresses[8:])
        return mx.array(np.frombuffer(data, np.float32))


def _arrays(op: Instruction) -> list[mx.array | None]:
    """Return an instruction's arrays, with its biases and vectors in float32, and a convolution as [taps, channels]."""
    arrays, is_stored = op.arrays, [name != "bias" for name in 2 * MATRIX_PARTS] + [False] * 4
    if op.kind == Kind.RECUR and (convolution := arrays[8]) is not None:
        arrays[8] = convolution.flatten(1).T
    pairs = zip(arrays, is_stored, strict=True)
    return [each if each is None or stays else mx.contiguous(each.astype(mx.float32)) for each, stays in pairs]
