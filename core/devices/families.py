"""The programs of Llama, Qwen2, Qwen3, Qwen3.5 and their mixtures of experts, written from a model's modules."""

from typing import Any

import mlx.core as mx
from mlx import nn
from mlx_lm.models import llama, qwen2, qwen3, qwen3_5, qwen3_moe, rope_utils, switch_layers

from omlx.core.devices.program import INPUT, NONE, OUTPUT, Instruction, Kind, Program, Unsupported, shape_of

# By exact class, since a subclass may compute something else.
DECODERS = (llama.LlamaModel, qwen2.Qwen2Model, qwen3.Qwen3Model, qwen3_moe.Qwen3MoeModel, qwen3_5.Qwen3_5TextModel)
_MATRICES = (nn.Linear, nn.QuantizedLinear, switch_layers.SwitchLinear, switch_layers.QuantizedSwitchLinear)


def write_program(decoder: Any) -> Program:
    """Return the program from a decoder's embeddings to its final norm. Raises Unsupported."""
    if any(layer is None or getattr(layer, "use_sliding", False) for layer in decoder.layers):
        raise Unsupported("It has a sliding window, or is a stage of a pipeline.")
    writer, hidden = _Writer(decoder.norm.weight.size), INPUT
    for layer in decoder.layers:
        if "linear_attn" in layer:
            hidden = writer.recurrent(layer.linear_attn, layer.input_layernorm, hidden)
        else:
            hidden = writer.attention(layer.self_attn, layer.input_layernorm, hidden)
        mlp = writer.mixture if "switch_mlp" in layer.mlp else writer.mlp
        hidden = mlp(layer.mlp, layer.post_attention_layernorm, hidden)
    writer.program.add(
        Instruction(Kind.NORM, hidden, OUTPUT, vectors=_floats(decoder.norm.weight), eps=decoder.norm.eps)
    )
    return writer.program


class _Writer:
    """Each method adds one block with its norm, and returns the slot that has the residual stream after it."""

    def __init__(self, hidden_size: int) -> None:
        self.program = Program()
        self.program.require(HIDDEN=hidden_size)

    def attention(self, block: Any, norm: nn.Module, hidden: int) -> int:
        program, dims = self.program, round(block.scale**-2)
        width, frequencies = shape_of(block.o_proj)[1], _frequencies(block.rope)
        program.require(
            DIMS=dims,
            NUM_HEADS=width // dims,
            NUM_KV_HEADS=shape_of(block.k_proj)[0] // dims,
            ROTARY_DIMS=2 * frequencies.size,
            IS_GATED=shape_of(block.q_proj)[0] > width,
        )
        projected, keys, values = (self._product(f"{n}_proj", hidden, block[f"{n}_proj"], norm=norm) for n in "qkv")
        norms, eps = (
            (_floats(block.q_norm.weight, block.k_norm.weight), block.q_norm.eps)
            if "q_norm" in block
            else ((None, None), 0)
        )
        queries, parts, mixed = program.slot("queries", width), program.slot("parts", 1), program.slot("mixed", width)
        program.add(Instruction(Kind.ROTATE, projected, queries, (keys,), vectors=(*norms, frequencies), eps=eps))
        layer = program.count(Kind.ATTEND)
        program.add(Instruction(Kind.ATTEND, queries, parts, (keys, values), layer=layer, scale=block.scale))
        program.add(Instruction(Kind.MERGE, parts, mixed, (projected,)))
        return self._product("hidden", mixed, block.o_proj, residual=hidden)

    def recurrent(self, block: Any, norm: nn.Module, hidden: int) -> int:
        program = self.program
        program.require(
            KEY_HEADS=block.num_k_heads,
            KEY_DIM=block.head_k_dim,
            VALUE_HEADS=block.num_v_heads,
            VALUE_DIM=block.head_v_dim,
            TAPS=block.conv_kernel_size,
        )
        x, *operands = (self._product(n, hidden, block[f"in_proj_{n}"], norm=norm) for n in ("qkv", "z", "a", "b"))
        vectors = _floats(block.conv1d.weight, block.A_log, block.dt_bias, block.norm.weight)
        mixed, layer = program.slot("mixed", block.value_dim), program.count(Kind.RECUR)
        program.add(Instruction(Kind.RECUR, x, mixed, tuple(operands), (), vectors, layer, block.norm.eps))
        return self._product("hidden", mixed, block.out_proj, residual=hidden)

    def mlp(self, block: Any, norm: nn.Module, hidden: int) -> int:
        inner = self._product("inner", hidden, block.gate_proj, block.up_proj, norm=norm)
        return self._product("hidden", inner, block.down_proj, residual=hidden)

    def mixture(self, block: Any, norm: nn.Module, hidden: int) -> int:
        program, experts, top_k = self.program, block.switch_mlp, block.top_k
        if getattr(block, "sharding_group", None):
            raise Unsupported("Its experts are split over a cluster.")
        program.require(NUM_EXPERTS=block.num_experts, TOP_K=top_k, NORMALIZES_TOP_K=block.norm_topk_prob)
        logits, residual = self._product("router", hidden, block.gate, norm=norm), hidden
        if shared := block.get("shared_expert"):
            gate = self._product("shared gate", hidden, block.shared_expert_gate, norm=norm)
            inner = self._product("inner", hidden, shared.gate_proj, shared.up_proj, norm=norm)
            residual = self._product("with shared", inner, shared.down_proj, residual=hidden, gate=gate)
        choices = program.add(Instruction(Kind.ROUTE, logits, program.slot("choices", 4 * top_k)))
        up, down = _checked(experts.gate_proj, experts.up_proj), _checked(experts.down_proj)
        inner = program.slot("experts", top_k * shape_of(up[0])[0])
        program.add(
            Instruction(Kind.EXPERTS_UP, hidden, inner, (NONE, NONE, choices), up, (norm.weight,), eps=norm.eps)
        )
        return program.add(Instruction(Kind.EXPERTS_DOWN, inner, hidden, (residual, NONE, choices), down))

    def _product(
        self, name: str, x: int, *matrices: nn.Module, norm: Any = None, residual: int = NONE, gate: int = NONE
    ) -> int:
        y, vectors = self.program.slot(name, shape_of(matrices[0])[0]), (norm.weight,) if norm else ()
        eps = norm.eps if norm else 0
        return self.program.add(
            Instruction(Kind.PRODUCT, x, y, (residual, gate), _checked(*matrices), vectors, eps=eps)
        )


def _checked(*matrices: nn.Module) -> tuple[nn.Module, ...]:
    if not all(type(matrix) in _MATRICES for matrix in matrices):
        raise Unsupported("It has a matrix of another class, such as one that is split over a cluster.")
    return matrices


def _floats(*vectors: mx.array) -> tuple[mx.array, ...]:
    return tuple(mx.contiguous(vector.astype(mx.float32)) for vector in vectors)


def _frequencies(rope: Any) -> mx.array:
    """Return the angle by which each pair turns for each position."""
    if type(rope) not in (nn.RoPE, rope_utils.Llama3RoPE) or rope.traditional:
        raise Unsupported("It has another kind of rotation.")
    if "_freqs" in rope:
        return mx.reciprocal(rope["_freqs"].astype(mx.float32))
    return mx.array([rope.scale * rope.base ** (-2 * pair / rope.dims) for pair in range(rope.dims // 2)])
