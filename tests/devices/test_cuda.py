import mlx.core as mx
import pytest
from mlx import nn
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model

from omlx.core.engine.devices import cuda


@pytest.mark.parametrize("num_rows", [1, 5, 8])
def test_the_stand_ins_compute_what_mlx_lm_does(tiny, num_rows):
    """They use only operations that every device has."""
    results = []
    for tune in (cuda.tune, id):
        model = load_model(tiny("window"))[0]
        nn.quantize(model, group_size=32)
        tune(model)
        cache, tokens = make_prompt_cache(model), mx.arange(num_rows * 60).reshape(num_rows, 60) % 250
        results.append([model(tokens[:, :length], cache=cache) for length in (7, 60, 1, 5, 32)])
    for ours, theirs in zip(*results, strict=True):
        assert mx.allclose(ours, theirs, atol=1e-3)
