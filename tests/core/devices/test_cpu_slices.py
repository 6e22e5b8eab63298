"""The CPU's program can pause after any stage."""

import mlx.core as mx
import pytest

from omlx.core.cache import batch
from omlx.core.cache.kv import KV
from omlx.core.cache.layers import KVLayout, arrays
from omlx.core.devices import attention, decoder, recurrent
from omlx.core.devices.cpu import kernels, tuning
from omlx.core.devices.cpu.attention import CpuCache
from omlx.core.devices.slices import Slices
from omlx.core.models.adapter import adapt
from omlx.core.units import GB
from support import programs
from support.models import random_model


@pytest.mark.parametrize("name", programs.MODELS)
def test_a_step_in_slices_gives_the_same_bits_whatever_runs_in_between(tmp_path, name):
    if not kernels.available():
        pytest.skip("This needs the CPU's kernels.")
    family, config, _ = programs.MODELS[name]
    module = programs.load(random_model(tmp_path, family, **config), name)
    tuning.tune(module, GB)
    attention.install(module)
    recurrent.install(module)
    batch.probe(model := adapt(module), layout := KVLayout(model), CpuCache)

    def run(kv, first, slices=None):
        packing = attention.Packing([kv.length], [20], slices=slices)
        return [batch.forward(model, [kv], mx.arange(20) + first, packing), *arrays(kv.layers)]

    whole, sliced = KV(layout), KV(layout)
    for first in (30, 50):
        expected, num_slices = run(whole, first), 1
        slices = Slices(lambda slices, first=first: run(sliced, first, slices))
        while (found := slices.run(0)) is None:
            mx.eval(run(KV(layout), num_slices))
            num_slices += 1
        assert num_slices == len(set(decoder.launcher_of(module).program.stage_starts))
        assert all(mx.array_equal(ours, theirs) for ours, theirs in zip(found, expected, strict=True))
