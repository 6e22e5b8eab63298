"""How sequences can share a step, and the architectures that are known to allow it.

Nothing in a model shows whether it does. One that takes a position from the length of its buffer, as afm7 and
minimax_m3_vl do, runs in a batch without an error and gives wrong tokens. So the requests of a model that is not listed
take turns. To list one, compare a batch of unequal lengths with the same requests alone, past any window or sparse
budget.
"""

from enum import IntEnum


class Batching(IntEnum):
    """What a model's layers allow. Each level is better than the one before."""

    NONE = 0
    # The sequences' KV is copied into one buffer, padded to the longest.
    PADDED = 1
    # Each sequence keeps its own KV, and can share a prefix. In a batch, each runs one token.
    RAGGED = 2
    # Each sequence in a batch can also run its own number of tokens.
    PACKED = 3


# The modules of mlx_lm.models.
BATCHABLE = frozenset(
    """
    afmoe apertus baichuan_m1 bailing_hybrid bailing_moe bailing_moe_linear bailing_moe_v3 bitnet cohere cohere2 dbrx
    deepseek deepseek_v2 deepseek_v3 deepseek_v32 dots1 ernie4_5 ernie4_5_moe exaone exaone4 exaone_moe falcon_h1 gear
    gemma gemma2 gemma3 gemma3_text gemma3n gemma4 gemma4_text glm glm4 glm4_moe glm4_moe_lite glm_moe_dsa gpt2
    gpt_bigcode gpt_neox gpt_oss gptj granite granitemoe granitemoehybrid helium hunyuan hunyuan_v1_dense internlm2
    internlm3 iquestloopcoder jamba kimi_k25 kimi_k3 kimi_linear kimi_vl Klear laguna lfm2 lfm2-vl lfm2_moe lille-130m
    llama llama4 llama4_text longcat_flash mamba mamba2 mellum mimo mimo_v2_flash minicpm minicpm3 minimax ministral3
    mistral3 mistral4 mixtral muse_glimmer muse_spark nanbeige nanochat nemotron nemotron-nas nemotron_h olmo2 olmo3
    olmo_hybrid olmoe openelm phi phi3 phimoe phixtral pixtral plamo plamo2 plamo3 prism_hadamard_qwen35 qwen qwen2
    qwen2_moe qwen2_vl qwen3 qwen3_5 qwen3_5_moe qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe recurrent_gemma rwkv7
    seed_oss smollm3 spark2_5 stablelm starcoder2 step3p5 talkie telechat3 youtu_llm
    """.split()  # noqa: SIM905
)


def is_known_to_batch(model: object) -> bool:
    package, _, name = type(model).__module__.rpartition(".")
    return package == "mlx_lm.models" and name in BATCHABLE
