"""`omlx-kv-v1` was written by the first release. It is never written again: later ones must go on reading it."""

import shutil
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models.cache import ArraysCache, KVCache, RotatingKVCache

from omlx.core.cache import maintenance
from omlx.core.cache.disk import DiskTier
from omlx.core.cache.keys import CacheNamespace, as_tokens
from omlx.core.cache.labels import ConversationLabel
from omlx.core.cache.layers import KVLayout
from omlx.core.cache.prefix_cache import PrefixCache
from omlx.core.cache.ram import RamTier
from omlx.core.cache.store import Store
from omlx.core.models.adapter import ModelAdapter
from omlx.core.types.conversation import Prompt

FIXTURE = Path(__file__).with_name("omlx-kv-v1")
ORIGIN = CacheNamespace("tally", "/models/tally", "0123456789abcdef", "0.32", "float16", stateful=True)
TOKENS = list(range(300))


class Tally(nn.Module):
    """A layer of each kind, holding whole numbers, which are the same on every device and with every mlx-lm."""

    def make_cache(self):
        return [KVCache(), RotatingKVCache(8), ArraysCache(1), KVCache()]

    def __call__(self, tokens, cache):
        keys = (tokens[:, None, :, None] + mx.array([[[0, 300]], [[600, 900]]])).astype(mx.float16)
        seen = [cache[number].update_and_fetch(keys + number, -keys) for number in (0, 1, 3)]
        cache[2][0] = tokens.sum(axis=1) + (0 if cache[2][0] is None else cache[2][0])
        return [cache[2][0], *seen[0], *(array[:, :, -8:] for array in seen[1]), *seen[2]]


class TallyAdapter(ModelAdapter):
    def forward(self, embeddings, tokens, cache):
        return self.module(tokens, cache)[1]


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize("length", [100, 300])
def test_format_1_is_still_read(tmp_path, has_index, length):
    folder = shutil.copytree(FIXTURE, tmp_path / FIXTURE.name)
    if not has_index:
        (folder / "index.sqlite").unlink()
    model, disk = Tally(), DiskTier(Store(tmp_path), lambda: None)
    cache = PrefixCache(ORIGIN, KVLayout(TallyAdapter(model)), RamTier(0, disk), disk)
    prompt = Prompt([*TOKENS[:length], 7, 8])
    sequence = cache.begin(as_tokens(prompt.tokens), length + 2, 0, ConversationLabel(), eager=False)
    list(cache.restore(sequence, cache.match_prefix(sequence.tokens)))
    disk.close()
    assert sequence.length == length
    restored, cold = model(mx.array([[7, 8]]), sequence.kv.layers), model(mx.array([prompt.tokens]), model.make_cache())
    assert [array.tolist() for array in restored] == [array.tolist() for array in cold]
    with maintenance.open_store(tmp_path, None) as store:
        (listed,) = maintenance.conversations(store)
    assert (listed["model"], listed["title"], listed["tokens"], listed["checkpoints"]) == ("tally", "Count", 300, 2)
