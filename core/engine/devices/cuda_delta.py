"""The gated delta rule as one CUDA kernel."""

import functools
from typing import Any

import mlx.core as mx

_WARP = 32

# A warp owns one row of one head's state, which stays in its registers for the whole chunk.
_SOURCE = """
constexpr int SHARE = KEY_DIM / 32;
const size_t warp = (size_t(blockIdx.x) * blockDim.x + threadIdx.x) / 32;
const int first = threadIdx.x % 32 * SHARE, length = lengths[0];
const int column = warp % VALUE_DIM, head = warp / VALUE_DIM % VALUE_HEADS, key_head = head / (VALUE_HEADS / KEY_HEADS);
const size_t start = warp / VALUE_DIM / VALUE_HEADS * length;
float row[SHARE], key[SHARE];
for (int i = 0; i < SHARE; i++) row[i] = state[warp * KEY_DIM + first + i];
for (size_t token = start; token < start + length; token++) {
    const size_t keys_at = (token * KEY_HEADS + key_head) * KEY_DIM + first, head_at = token * VALUE_HEADS + head;
    const float decay = decays[head_at];
    float recalled = 0, read = 0;
    for (int i = 0; i < SHARE; i++) {
        key[i] = keys[keys_at + i];
        row[i] *= decay;
        recalled += row[i] * key[i];
    }
    for (int gap = 16; gap; gap /= 2) recalled += __shfl_xor_sync(0xffffffff, recalled, gap);
    const float value = values[head_at * VALUE_DIM + column];
    const float change = (value - recalled) * rates[head_at];
    for (int i = 0; i < SHARE; i++) {
        row[i] += key[i] * change;
        read += row[i] * queries[keys_at + i];
    }
    for (int gap = 16; gap; gap /= 2) read += __shfl_xor_sync(0xffffffff, read, gap);
    if (first == 0) output[head_at * VALUE_DIM + column] = read;
}
for (int i = 0; i < SHARE; i++) next_state[warp * KEY_DIM + first + i] = row[i];
"""


def delta_rule(
    queries: mx.array, keys: mx.array, values: mx.array, decays: mx.array, rates: mx.array, state: mx.array
) -> tuple[mx.array, mx.array]:
    """Each token's output, and the state after the last. All is float32, and a key's width a multiple of 32."""
    (batch, length, key_heads, key_dim), (value_heads, value_dim) = keys.shape, values.shape[2:]
    sizes = {"KEY_HEADS": key_heads, "KEY_DIM": key_dim, "VALUE_HEADS": value_heads, "VALUE_DIM": value_dim}
    output, state = _kernel()(
        inputs=[queries, keys, values, decays, rates, state, mx.array([length], mx.int32)],
        template=list(sizes.items()),
        grid=(batch * value_heads * value_dim * _WARP, 1, 1),
        threadgroup=(_WARP * (1 if value_dim % 4 else 4), 1, 1),
        output_shapes=[values.shape, state.shape],
        output_dtypes=[mx.float32, mx.float32],
    )
    return output, state


@functools.cache
def _kernel() -> Any:
    inputs = ["queries", "keys", "values", "decays", "rates", "state", "lengths"]
    return mx.fast.cuda_kernel("delta_rule", inputs, ["output", "next_state"], _SOURCE)
