"""Ragged attention in its portable form and with the CPU's kernel, on odd shapes."""

import mlx.core as mx
import pytest

from omlx.core.devices.attention import RaggedCache
from omlx.core.devices.cpu import kernels
from omlx.core.devices.cpu.attention import CpuCache
from support import ragged


@pytest.mark.parametrize("is_evaluated", [True, False])
@pytest.mark.parametrize(("dims", "value_dims"), [(64, 64), (24, 10)])
@pytest.mark.parametrize("case", ragged.CASES)
@pytest.mark.parametrize("cache_class", [RaggedCache, CpuCache])
def test_a_batchs_attention_equals_mlxs(cache_class, case, dims, value_dims, is_evaluated):
    if cache_class is CpuCache and not kernels.available():
        pytest.skip("The CPU's kernels are not in use.")
    mx.random.seed(0)
    options = {"dims": dims, "value_dims": value_dims, "is_evaluated": is_evaluated}
    ragged.check(cache_class, mx.float32, 1e-4, **options, **ragged.CASES[case])
