"""A name refers to one model, and KV is stored under the fingerprint of the weights that computed it."""

import dataclasses
import json
import shutil
import threading

import mlx.core as mx
import pytest

from omlx.core.cache import keys
from omlx.core.cache.keys import CacheNamespace
from omlx.core.cache.namespaces import StalenessCheck
from omlx.core.errors import ModelUnusable, OmlxError, Unavailable
from omlx.core.models.fingerprint import fingerprint
from omlx.core.models.info import describe
from omlx.server.client.http import Client, ResponseError
from support import encoders
from support.engine import portable, words
from support.models import puppet, random_model
from support.server import eventually, serving


def reply(served, model):
    return Client(served.url).post("/v1/completions", {"model": model, "prompt": "Hi"})["choices"][0]["text"]


def test_a_folder_that_the_owner_runs_takes_no_name_from_another_model(tmp_path):
    puppet(tmp_path / "models/coder", "The served one.")
    puppet(tmp_path / "models/acme/big-chat-8b", "The abbreviated one.")
    names = ["experiments/coder", "experiments/chat", "experiments/default", "a/fused", "b/fused", "x/b/fused"]
    folders = [puppet(tmp_path / name, f"I am {name}.") for name in names]
    with serving(tmp_path / "models/coder", model_dir=(tmp_path / "models",)) as served:
        given = [served.owner.post("/omlx/load", {"model": str(folder)})["model"] for folder in folders]
        assert given[:5] == [*names[:3], "fused", "b/fused"] and given[5].startswith("fused@")
        assert [reply(served, name) for name in given] == [f"I am {name}." for name in names]
        assert [reply(served, name) for name in ("coder", "default")] == ["The served one."] * 2
        assert reply(served, "chat") == "The abbreviated one."
        by_path = served.owner.post("/omlx/load", {"model": str(tmp_path / "models/acme/big-chat-8b")})
        listed = [model.id for model in served.openai.models.list()]
        assert sorted(listed) == sorted([*given, "coder", by_path["model"]]) and "acme/big-chat-8b" in listed


def test_weights_replaced_while_a_request_is_queued_use_their_own_namespace(tmp_path, rigs):
    folder, other = (random_model(tmp_path / str(seed), seed=seed) for seed in (1, 2))
    original, rig = shutil.copytree(folder, tmp_path / "original"), rigs(folder)
    queued = rig.submit(words(300))
    shutil.copy(other / "model.safetensors", folder)
    rig.finish()
    assert queued.request.model.fingerprint == fingerprint(describe(other))
    assert (rig.ask(words(300), folder=original).cached, rig.ask(words(300), folder=other).cached) == (0, 299)


def test_a_model_that_changes_shape_or_is_written_while_it_loads_is_not_run(tmp_path, rigs, monkeypatch):
    rig = rigs(folder := random_model(tmp_path / "model"))
    rig.model()
    random_model(folder, num_hidden_layers=3)
    with pytest.raises(Unavailable, match="changed while the request waited"):
        rig.ask("Hi")
    rig.restart()
    rig.model()
    monkeypatch.setattr(rig.worker.device, "tune", lambda module: (folder / "model.safetensors").touch() or "cpu")
    with pytest.raises(Unavailable, match="changed while the request waited"):
        rig.ask("Hi")


def test_a_new_numerics_revision_makes_older_kv_a_miss(tiny, rigs, monkeypatch):
    rig = rigs(tiny())
    rig.ask(words(300))
    origin = rig.worker.pool.runner(rig.model()).cache.namespace
    assert StalenessCheck(())(dataclasses.replace(origin, numerics="cpu float32 mlx.core.float32")), "As format 1 began"
    assert not StalenessCheck(())(origin)
    monkeypatch.setattr(keys, "REVISIONS", dict.fromkeys(keys.REVISIONS, 99))
    rig.restart()
    assert rig.ask(words(300)).cached == 0
    assert StalenessCheck(())(origin) and not StalenessCheck(())(rig.worker.pool.runner(rig.model()).cache.namespace)


@pytest.mark.parametrize(("family", "has_program"), [("recurrent", False), ("listed", False), ("dense", True)])
def test_mlx_lms_own_arithmetic_keeps_the_first_releases_key(tiny, rigs, family, has_program):
    rig = portable(rigs(tiny(family)))
    rig.ask("Hi")
    origin = rig.worker.pool.runner(rig.model()).cache.namespace
    device = {"cpu": "cpu stock", "metal": "metal"}.get(rig.worker.device.kind) or pytest.skip("CUDA has kernels")
    released = CacheNamespace("", "", origin.weights, origin.runtime, f"{device} mlx.core.float32", origin.stateful)
    assert (released.root == origin.root) != has_program
    assert not origin.is_superseded


def test_a_model_that_computes_nan_gives_an_error(tmp_path, rigs):
    folder = random_model(tmp_path / "model")
    weights = {name: w.astype(mx.float16) for name, w in mx.load(str(folder / "model.safetensors")).items()}
    weights["model.layers.0.mlp.up_proj.weight"][0, 0] = float("nan")
    mx.eval(weights)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    with pytest.raises(ModelUnusable, match="computes NaN"):
        rigs(folder).ask("Hi")


def test_an_embedder_that_computes_nan_gives_no_vector(tmp_path):
    encoders.bert(folder := tmp_path / "model")
    weights = {name: w * float("nan") for name, w in mx.load(str(folder / "model.safetensors")).items()}
    mx.eval(weights)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    with serving(folder) as served, pytest.raises(OmlxError, match="computes NaN"):
        served.owner.post("/v1/embeddings", {"model": "model", "input": "Hi"})


def test_a_listing_skips_a_bad_folder_and_does_not_wait_for_the_engine_thread(tmp_path):
    random_model(tmp_path / "good")
    config = random_model(tmp_path / "bad") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rope_scaling": "linear"}))
    with serving(model_dir=(tmp_path,)) as served:
        released = threading.Event()
        eventually(served.server.service.engine._call(lambda core: released.wait()).running)
        try:
            assert [card["id"] for card in Client(served.url, timeout=60).get("/v1/models")["data"]] == ["good"]
        finally:
            released.set()
        with pytest.raises(ResponseError, match="'bad' does not load"):
            reply(served, "bad")
