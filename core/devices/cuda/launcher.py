"""Runs a model's program on CUDA, with one launch of csrc/program.cu for each short step."""

import functools
import math
import struct
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from omlx.core.devices.cuda import kernels, nvrtc
from omlx.core.devices.cuda.attention import HEAD_SIZES, SHORT, CudaCache, numbers_on_card
from omlx.core.devices.cuda.items import Items
from omlx.core.devices.decoder import KernelLauncher, KernelStep
from omlx.core.devices.program import NONE, Instruction, Program, Unsupported
from omlx.core.units import MB

# A longer step is done sooner by products that unpack each weight for more rows.
MAX_TOKENS = 64
# The program reads the KV once for every few tokens, and a layer's own kernel for long steps far less often.
_MAX_TOKENS_BY_CONTEXT = 2**20
# MLX may hand out a buffer that has become managed memory. A small one shares its page with arrays that the host reads,
# and the driver then keeps that page on the host, where a step's atomics take 100 ms. One this large has its own pages.
_COUNTER_BYTES = 2 * MB
# The sizes of the blocks that a model lacks.
_ABSENT = dict.fromkeys(("KEY_DIM", "WINDOW", "WINDOW_DIMS", "WINDOW_ROTARY_DIMS", "WINDOW_NUM_KV_HEADS"), 0)
_ABSENT |= {"ACTIVATION": 0, "NUM_LAYERS": 0, "NUM_EXPERTS": 1, "TOP_K": 1, "NORMALIZES_TOP_K": 1}
# This is `Instruction` in csrc/step.cuh.
_INSTRUCTION = struct.Struct("8i2f" + 2 * "4Q4i" + "4Q")


class CudaLauncher(KernelLauncher):
    dtype = mx.bfloat16
    kv_bits = CudaCache.kv_bits

    def __init__(self, program: Program) -> None:
        self._sizes = _ABSENT | program.sizes
        if not (_has_sizes(self._sizes) and all(map(_can_read, program.instructions))):
            raise Unsupported("The kernel lacks its sizes or its types.")
        super().__init__(program)
        # More warps hide more of the memory's delay, but leave each too few registers for wide heads.
        self._num_warps = 16 if max(self._sizes["DIMS"], self._sizes["WINDOW_DIMS"]) <= 128 else 8
        self._items = Items(program, self._sizes, self._num_warps)
        self._kernels: dict[int, tuple[str, bytes]] = {}

    def accepts(self, num_tokens: int, cache: list[Any] | None) -> bool:
        if not (cache and num_tokens <= MAX_TOKENS and super().accepts(num_tokens, cache)):
            return False
        packing = cache[self.program.cache_kinds.index("full")].packing
        return len(packing.starts) > 1 or num_tokens <= 16 or num_tokens * packing.offset <= _MAX_TOKENS_BY_CONTEXT

    def addresses(self, arrays: list[mx.array]) -> mx.array:
        return kernels.addresses(arrays)

    def launch(self, step: KernelStep) -> Sequence[mx.array]:
        x, sizes, table = step.x, self._sizes, step.full.table
        # The kernel reads nothing of a block that the model lacks, so any array can stand in for that.
        windows, counters = step.windows or step.full, mx.zeros(_COUNTER_BYTES, mx.uint8)
        history, state = map(mx.concatenate, step.states) if step.states else (x, x)
        layer_inputs = x if step.layer_inputs is None else step.layer_inputs.astype(self.dtype)
        kv_heads = sizes["NUM_KV_HEADS"], sizes["WINDOW_NUM_KV_HEADS"] or sizes["NUM_KV_HEADS"]
        tiling, kinds = SHORT._replace(num_warps=self._num_warps), (step.full, windows)
        cuts = [tiling.divide(kv.table, sizes["NUM_HEADS"] // n, n) for kv, n in zip(kinds, kv_heads, strict=True)]
        counts = [math.prod(cut) * len(kv.table.spans) * n for cut, kv, n in zip(cuts, kinds, kv_heads, strict=True)]
        num_slots = table.num_tokens * sizes["NUM_HEADS"] * max(table.depth * cuts[0][1], cuts[1][1])
        scratch = [(table.num_tokens, self.program.width), (num_slots, max(sizes["DIMS"], sizes["WINDOW_DIMS"]))]
        kv_inputs = [each for kv in kinds for each in (numbers_on_card(kv.table), kv.buffers)]
        numbers = self._items.numbers(tuple(counts), tuple(step.packing.bounds))
        output, *_, history, state = kernels.launch(
            self._kernel(table.bits or 16),
            inputs=[self._encoded, numbers, *kv_inputs, x, layer_inputs, history, state, counters],
            shapes=[x.shape, *scratch, (num_slots,), history.shape, state.shape],
            dtypes=[self.dtype, self.dtype, self.dtype, mx.float32, history.dtype, state.dtype],
            scalars=[table.num_tokens, len(step.packing.lengths), len(table.spans), table.depth, *cuts[0], *cuts[1]],
            blocks=(nvrtc.num_multiprocessors(), 1, 1),
            num_threads=32 * self._num_warps,
        )
        return (output, history, state) if step.states else (output,)

    def _kernel(self, kv_bits: int) -> tuple[str, bytes]:
        if kv_bits not in self._kernels:
            constants = kernels.formats(self.program.matrices) | self._sizes
            constants |= {"WARPS": self._num_warps, "NUM_INSTRUCTIONS": len(self.program.instructions)}
            self._kernels[kv_bits] = nvrtc.compiled("program", TYPE="bf16", KV_BITS=kv_bits, **constants)
        return self._kernels[kv_bits]

    @functools.cached_property
    def _encoded(self) -> mx.array:
        """The instructions, with the addresses of their weights. This evaluates those."""
        instructions = self.program.instructions
        data = b""
        for op, addresses in zip(instructions, self.locate([each.arrays for each in instructions]), strict=True):
            formats = [*map(kernels.format_of, op.matrices), *[(0, 0, 0, 0)] * 2]
            head = (op.kind, op.layer, op.is_window, op.x, op.y, *op.operands, *[NONE] * 3)[:8]
            matrices = (*addresses[:4], *formats[0], *addresses[4:8], *formats[1])
            data += _INSTRUCTION.pack(*head, op.eps, op.scale, *matrices, *addresses[8:])
        return kernels.on_card(memoryview(data).cast("i"))


def _has_sizes(sizes: dict[str, int]) -> bool:
    attends = sizes.get("DIMS") in HEAD_SIZES and sizes["WINDOW_DIMS"] in (0, *HEAD_SIZES)
    recurs = sizes["KEY_DIM"] in (0, 32, 64, 128) and sizes.get("VALUE_DIM", 32) in (32, 64, 128)
    return (
        attends
        and sizes["ROTARY_DIMS"] % 64 == sizes["WINDOW_ROTARY_DIMS"] % 64 == 0
        and recurs
        and sizes["TOP_K"] <= 32
    )


def _can_read(op: Instruction) -> bool:
    """A product's floats must all be bfloat16, and a gated one's two matrices must be stored alike."""
    is_alike = len(set(map(kernels.format_of, op.matrices))) <= 1
    has_type = not op.matrices or all(norm is None or norm.dtype == mx.bfloat16 for norm in op.vectors)
    return is_alike and has_type and all(kernels.can_multiply(matrix, mx.bfloat16) for matrix in op.matrices)
