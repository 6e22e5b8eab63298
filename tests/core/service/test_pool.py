"""Loading and evicting models, as a client sees it."""

import logging
import re
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import openai
import pytest

from omlx.core.units import GB, MB
from omlx.server.client.http import Client
from support.models import random_model
from support.server import eventually, serving

# Room for two of the large test models and a request, but not for three.
TWO = 28 * MB / GB
HELLO = [{"role": "user", "content": "Hello"}]


def ask(served, model, **options):
    return served.openai.chat.completions.create(**{"model": model, "messages": HELLO, "max_tokens": 1, **options})


def loaded(served):
    return {model["name"] for model in served.status()["models"]}


def post(served, route, **body):
    return Client(served.url).post(f"/omlx/{route}", body)


def test_the_least_recently_used_model_is_evicted_first_unless_it_is_pinned(models_folder):
    with serving(model_dir=(models_folder,), memory_guard_gb=TWO) as served:
        for name in ("ant", "bee", "ant"):
            ask(served, name)
        assert loaded(served) == {"ant", "bee"}
        ask(served, "cat")
        assert loaded(served) == {"ant", "cat"}
        post(served, "pin", model="ant")
        ask(served, "bee")
        assert loaded(served) == {"ant", "bee"}


def test_an_idle_model_expires_unless_it_is_pinned_or_has_its_own_timeout(models_folder, configure):
    configure('[models.ant]\npin = true\n[models.bee]\nidle_timeout = "forever"')
    with serving(model_dir=(models_folder,), idle_timeout=0.05) as served:
        for name in ("ant", "bee", "cat"):
            ask(served, name)
        eventually(lambda: "cat" not in loaded(served))
        assert loaded(served) == {"ant", "bee"}


def test_a_model_in_use_survives_unload_expiry_and_memory_pressure(models_folder, caplog):
    caplog.set_level(logging.INFO, "omlx")
    with serving(model_dir=(models_folder,), memory_guard_gb=TWO, idle_timeout=0.001) as served:
        with ask(served, "ant", stream=True, max_tokens=None, temperature=0) as stream:
            eventually(lambda: "ant" in loaded(served))
            assert post(served, "unload", model="ant")["status"] == "unloading"
            ask(served, "bee")
            ask(served, "cat")
            assert next(stream).choices[0].finish_reason is None
            assert "Unloaded ant" not in caplog.text
        eventually(lambda: not loaded(served))
        assert caplog.text.count("Loaded ant") == 1


def test_concurrent_first_requests_by_any_name_load_one_copy(models_folder, tmp_path, configure, caplog):
    caplog.set_level(logging.INFO, "omlx")
    (tmp_path / "links").mkdir()
    (tmp_path / "links/emmet").symlink_to(models_folder / "ant")
    configure(f'[models.ant]\nalias = "worker"\n[models."{tmp_path}/links/emmet"]\nalias = "linked"')
    with serving(model_dir=(models_folder, tmp_path / "links")) as served, ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(lambda name: ask(served, name), ["ant", "emmet", "worker", "linked"] * 2))
        assert [reply.usage.completion_tokens for reply in replies] == [1] * 8
        assert len(served.status()["models"]) == caplog.text.count("Loaded ") == 1
        assert post(served, "unload", model="linked")["status"] == "unloaded"


def test_unloading_gives_the_memory_back(models_folder):
    with serving(model_dir=(models_folder,)) as served:
        ask(served, "thinker")
        post(served, "unload", model="thinker")
        before = mx.get_active_memory()
        ask(served, "ant")
        served.openai.embeddings.create(model="embedder", input="Hello")
        assert mx.get_active_memory() > before + 8 * MB
        for name in ("ant", "embedder"):
            post(served, "unload", model=name)
        eventually(lambda: mx.get_active_memory() <= before + 1024, seconds=10)


def test_an_oversized_model_is_refused_before_any_eviction_and_the_next_request_is_served(models_folder, tmp_path):
    random_model(tmp_path / "models/whale", vocab_size=65536)
    with serving(model_dir=(models_folder, tmp_path / "models"), memory_guard_gb=TWO) as served:
        ask(served, "ant")
        ask(served, "bee")
        with pytest.raises(openai.APIStatusError) as refusal:
            ask(served, "whale")
        assert refusal.value.status_code == 507
        words = r"Model 'whale' \(32\.\d MB\) does not fit under the memory ceiling \(28\.0 MB\)\..*--memory-guard"
        assert re.match(words, refusal.value.body["message"])

        window = served.openai.models.retrieve("cat").context_length
        assert window < 32768
        with pytest.raises(openai.BadRequestError, match="Prefill context too large for available memory") as refusal:
            ask(served, "cat", messages=[{"role": "user", "content": "x" * window}])
        assert refusal.value.code == "context_length_exceeded"
        assert loaded(served) == {"ant", "bee"}
        assert ask(served, "cat").usage.completion_tokens == 1
