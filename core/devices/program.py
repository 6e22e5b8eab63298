"""A model's layers as a program: a list of a few fused operations, which a device runs in one call for a step.

Building and launching a step's thousands of MLX operations takes the host several times longer than the device needs
to run them. families.py writes the programs, and mlx-lm's modules remain the reference for what they compute.

Instructions pass activations through slots, which are stretches of one scratch buffer with a row for each token.
"""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal, TypeVar

import mlx.core as mx
from mlx import nn

# LAYER_INPUTS are Gemma 4's further embeddings, [tokens, layers, LAYER_INPUT_DIMS].
NONE, INPUT, OUTPUT, LAYER_INPUTS = -1, -2, -3, -4
MATRIX_PARTS = ("weight", "scales", "biases", "bias")

CacheKind = Literal["full", "window", "recurrent"]
T = TypeVar("T")


class Activation(IntEnum):
    """How a gated product joins its `gate` and its `up`. A program's is its size ACTIVATION, or SILU without that."""

    # silu(gate) * up.
    SILU = 0
    # gelu(gate) * up, by the approximation with tanh.
    GELU = 1
    # gpt-oss's g * sigmoid(1.702 * g) * (u + 1), where g is the gate capped at 7, and u is `up` kept within 7 of zero.
    CLAMPED = 2


class Kind(IntEnum):
    """What an instruction computes from its slot `x` into its slot `y`. The kernels declare the same list."""

    # y = residual + sigmoid(gate) * matrix(norm(x)). With two matrices, their results go through the activation.
    # So does the result of one, with the layer inputs of `layer` for its `up`, if the third operand names those.
    # Operands: residual, gate, layer inputs. Vectors: norm.
    PRODUCT = 0
    # y = (residual + norm(x)) * factor. Operands: residual. Vectors: norm, factor (one number).
    NORM = 1
    # Normalises and rotates the queries from x into y, and any keys in place. Rotated pairs are multiplied by `scale`.
    # With raw values, which may be the keys as they were, the values become their norm, which has no weights.
    # Operands: keys, values, raw values. Vectors: the queries' norm, the keys' norm, the rotation's frequencies.
    ROTATE = 2
    # Appends to the KV of `layer`, and attends to it in parts. With no keys, it attends to an earlier layer's KV.
    # Operands: keys, values. Vectors: each head's sink.
    ATTEND = 3
    # Joins those parts. Operands: the queries' projection, if each query has a gate for its output. Vectors: the sinks.
    MERGE = 4
    # The convolution, delta rule and gated norm of the recurrent `layer`.
    # Operands: gates, times, rates. Vectors: the convolution, the decay's logarithm, the time's bias, the norm.
    RECUR = 5
    # Chooses each token's experts and their weights from the router's logits. Vectors: each expert's factor.
    ROUTE = 6
    # A product with two matrices for each chosen expert, and then the weighted sum of a product for each.
    # Operands: as for a product, and then the choices.
    EXPERTS_UP = 7
    EXPERTS_DOWN = 8


@dataclass(frozen=True)
class Instruction:
    """`layer` counts only the layers that have the same kind of cache. An operand or a vector may be left out.

    With `is_window`, the instructions of attention take their heads from the sizes whose names start with WINDOW_.
    """

    kind: Kind
    x: int
    y: int
    operands: tuple[int, ...] = ()
    matrices: tuple[nn.Module, ...] = ()
    vectors: tuple[mx.array | None, ...] = ()
    layer: int = 0
    eps: float = 0.0
    scale: float = 0.0
    is_window: bool = False

    @property
    def arrays(self) -> list[mx.array | None]:
        """The parts of each of two matrices, and then four vectors, with None for any that is absent."""
        parts = [matrix.get(name) for matrix in self.matrices for name in MATRIX_PARTS]
        return [*parts, *[None] * (8 - len(parts)), *self.vectors, *[None] * (4 - len(self.vectors))]


class Unsupported(Exception):
    """A model has something that no instruction computes, so it keeps running on its modules."""


@dataclass
class Program:
    """`sizes` are the same in all layers, so the kernels take them as constants. `width` is that of all slots.

    A stage is a run of instructions that do not depend on one another. `stage_starts` says where each one's begins.
    """

    instructions: list[Instruction] = field(default_factory=list)
    stage_starts: list[int] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)
    cache_kinds: list[CacheKind] = field(default_factory=list)
    width: int = 0
    _slots: dict[tuple[str, int], int] = field(default_factory=dict)

    def slot(self, name: str, width: int) -> int:
        """Return the slot of this name and width, which all layers use in turn."""
        if (name, width) not in self._slots:
            self._slots[name, width] = self.width
            self.width += -(-width // 64) * 64
        return self._slots[name, width]

    def require(self, **sizes: int) -> None:
        for name, size in sizes.items():
            if self.sizes.setdefault(name, int(size)) != size:
                raise Unsupported(f"Its layers differ in {name}.")

    def add_cache(self, kind: CacheKind) -> int:
        """Count the model's next layer that has a cache, and return its number among those of its kind."""
        self.cache_kinds.append(kind)
        return self.cache_kinds.count(kind) - 1

    def caches_of(self, kind: CacheKind, cache: list[T]) -> list[T]:
        """Return those of a model's caches that are of this kind."""
        return [layer for layer, own in zip(cache, self.cache_kinds, strict=True) if own == kind]

    def add(self, new: Instruction) -> int:
        """Append an instruction, and return the slot that it writes."""
        start = self.stage_starts[-1] if self.instructions else 0
        is_dependent = any(
            old.y in (new.x, new.y, *new.operands) or new.y in (old.x, *old.operands)
            for old in self.instructions[start:]
        )
        self.stage_starts.append(len(self.instructions) if is_dependent else start)
        self.instructions.append(new)
        return new.y

    @property
    def matrices(self) -> list[nn.Module]:
        return [matrix for each in self.instructions for matrix in each.matrices]


def shape_of(matrix: nn.Module) -> tuple[int, int]:
    """Return a matrix's numbers of outputs and of inputs, whether or not it is quantised or a stack of experts."""
    num_outputs, num_words = matrix["weight"].shape[-2:]
    return num_outputs, num_words * 32 // matrix.bits if "scales" in matrix else num_words
