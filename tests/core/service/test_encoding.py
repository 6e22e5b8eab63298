"""/v1/embeddings and /v1/rerank."""

import http.client
import json
import threading

import numpy as np
import openai
import pytest

from omlx.core.embeddings.encoder import load_encoder
from omlx.core.embeddings.tokenizer import EncoderTokenizer, load_encoder_tokenizer
from omlx.core.errors import OmlxError
from omlx.core.models.info import describe
from omlx.core.units import GB, MB
from omlx.server.client.http import Client
from support import encoders
from support.encoders import QUERY, TEXTS
from support.server import eventually, serving

OWN = {"own_token_ids": True}


@pytest.fixture(scope="module")
def served(models_folder):
    with serving(model_dir=(models_folder,), no_cache=True) as served:
        yield served


def embed(served, texts, model="embedder", **options):
    reply = served.openai.embeddings.create(model=model, input=texts, **options)
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return np.array([item.embedding for item in reply.data]), reply


def one_by_one(folder, inputs):
    encoder = load_encoder(describe(folder))
    return np.array([encoder.run([tokens])[0] for tokens in inputs])


def test_vectors_match_the_model_in_every_format(served, models_folder):
    inputs = list(load_encoder_tokenizer(describe(models_folder / "embedder")).inputs(TEXTS))
    expected = one_by_one(models_folder / "embedder", inputs)
    # The SDK asks for base64 unless it is told otherwise.
    for texts, options in ((TEXTS, {}), (TEXTS, {"encoding_format": "float"}), ([list(t.ids) for t in inputs], {})):
        vectors, reply = embed(served, texts, **options)
        assert np.allclose(vectors, expected, atol=1e-5)
        assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, inputs))
    assert np.allclose(embed(served, TEXTS * 8)[0], np.tile(expected, (8, 1)), atol=1e-5)
    assert np.allclose(embed(served, list(inputs[0].ids))[0], expected[:1], atol=1e-5)
    short, reply = embed(served, TEXTS[0], "text-embedding-3-small", dimensions=8)
    assert np.allclose(short[0], expected[0, :8] / np.linalg.norm(expected[0, :8]), atol=1e-5)
    assert reply.model == "embedder"
    for long in ("x" * 2000, [5] * 2000):
        assert embed(served, long, extra_body={"truncate": True, **OWN})[1].usage.prompt_tokens == 1024


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"texts": []}, "empty"),
        ({"texts": [[]]}, "Input 0 is empty"),
        ({"texts": ["a"] * 2049}, "2048 at a time"),
        ({"texts": ["a", "x" * 2000]}, "Input 1 has 2002 tokens"),
        ({"texts": [1, *[5] * 1998, 2]}, "Input 0 has 2000 tokens"),
        ({"texts": [[5], [259]], "extra_body": OWN}, "Input 1 .* ids are 0 to 258"),
        ({"texts": [1, -1, 2]}, "ids are 0 to 258"),
        ({"texts": [5], "model": "text-embedding-ada-002"}, "check_embedding_ctx_length=False"),
        ({"texts": [[1, 5, 2], [1, 5]]}, "check_embedding_ctx_length=False"),
        ({"texts": "a", "dimensions": 65}, "only 64"),
        ({"texts": "a", "model": "ant"}, "is a chat model, and this needs an embedding one"),
        ({"texts": "a", "model": "ranker"}, "is a reranking model"),
    ],
)
def test_bad_input_gets_a_400(served, options, words):
    with pytest.raises(openai.BadRequestError, match=words):
        embed(served, **options)


def test_chat_refuses_an_embedder(served):
    with pytest.raises(openai.BadRequestError, match="is an embedding model, and this needs a chat one"):
        served.openai.chat.completions.create(model="embedder", messages=[{"role": "user", "content": "Hi"}])


@pytest.mark.parametrize("route", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_documents_come_back_best_first(served, models_folder, route):
    def rerank(**body):
        return Client(served.url).post(route, {"model": "ranker", "query": QUERY, **body})["results"]

    scores = one_by_one(
        models_folder / "ranker", load_encoder_tokenizer(describe(models_folder / "ranker")).pairs(QUERY, TEXTS)
    )
    order = np.argsort(-scores).tolist()
    results = rerank(documents=TEXTS)
    assert [(each["index"], each["document"]["text"]) for each in results] == [(at, TEXTS[at]) for at in order]
    assert np.allclose([each["relevance_score"] for each in results], scores[order], atol=1e-5)
    objects = [{"text": text, "id": index} for index, text in enumerate(TEXTS)]
    assert [each["document"] for each in rerank(documents=objects, top_n=2)] == [objects[at] for at in order[:2]]
    [best] = rerank(documents=[{"a": text} for text in TEXTS], rank_fields=["a"], top_n=1, return_documents=False)
    assert best == {"index": order[0], "relevance_score": pytest.approx(scores.max(), abs=1e-5)}
    assert rerank(documents=[], model="rerank-v3.5") == []
    with pytest.raises(OmlxError, match=r"documents\[1\]: It has no string 'text'"):
        rerank(documents=["a", {"title": "b"}])


def test_a_long_request_does_not_block_chat_and_ends_on_disconnect(served):
    scheduler, jobs = served.server.service.engine._core.scheduler.queues, set()
    connection = http.client.HTTPConnection(served.url.removeprefix("http://"))
    connection.request("POST", "/v1/embeddings", json.dumps({"model": "embedder", "input": [[5] * 1024] * 1000, **OWN}))
    eventually(lambda: scheduler.jobs)
    reply = Client(served.url).post("/v1/completions", {"model": "thinker", "prompt": "Hi", "max_tokens": 3})
    assert reply["usage"]["completion_tokens"] == 3
    eventually(lambda: scheduler.jobs)
    connection.close()
    eventually(lambda: jobs.update(scheduler.jobs) or not scheduler.jobs)
    assert len(jobs) < 20


def test_under_a_tight_ceiling_batches_shrink_and_what_can_never_fit_is_refused(models_folder, tmp_path):
    encoders.bert(tmp_path / "models/second")
    with serving(model_dir=(models_folder, tmp_path / "models"), memory_guard_gb=4 * MB / GB) as served:
        window = served.openai.models.retrieve("embedder").context_length
        with pytest.raises(openai.BadRequestError, match=r"Input 1 .* Prefill context too large for available memory"):
            embed(served, [[5], [5] * (window + 1)], extra_body=OWN)
        assert not served.status()["models"]
        assert len(embed(served, [[5] * window, *[[5] * 20] * 40], extra_body=OWN)[0]) == 41
        # Being loaded does not make a model the default, or a later call could get another model's vectors.
        with pytest.raises(openai.NotFoundError, match="omlx alias text-embedding-3-small MODEL"):
            embed(served, "Hi", "text-embedding-3-small")


@pytest.fixture
def tokenised(monkeypatch):
    """The length of each text that is tokenised."""
    lengths, clean = [], EncoderTokenizer._clean
    monkeypatch.setattr(EncoderTokenizer, "_clean", lambda self, text: lengths.append(len(text)) or clean(self, text))
    return lengths


def test_an_enormous_input_is_never_tokenised_whole(served, tokenised, monkeypatch):
    text = "The sky is blue. " * 500_000
    with pytest.raises(openai.BadRequestError, match="Input 0 has 8,500,000 characters"):
        embed(served, text)
    cut, short = (embed(served, each, extra_body={"truncate": True})[0] for each in (text, text[:2000]))
    assert np.array_equal(cut, short) and max(tokenised) < 100_000
    monkeypatch.setattr("omlx.server.openai.embeddings.MAX_TOKENS", 100)
    with pytest.raises(openai.BadRequestError, match="100 tokens in all"):
        embed(served, ["a" * 40] * 2000)
    assert len(tokenised) < 10


def test_a_query_is_tokenised_once(served, tokenised):
    Client(served.url).post("/v1/rerank", {"model": "ranker", "query": "q" * 77, "documents": ["a"] * 20})
    assert sorted(tokenised) == [*[1] * 20, 77]


def test_tokenising_ends_when_the_client_disconnects(served, monkeypatch):
    seen, clean, gone = [], EncoderTokenizer._clean, threading.Event()
    monkeypatch.setattr(EncoderTokenizer, "_clean", lambda *args: (seen.append(1), gone.wait(60)) and clean(*args))
    connection = http.client.HTTPConnection(served.url.removeprefix("http://"))
    connection.request("POST", "/v1/rerank", json.dumps({"model": "ranker", "query": "q", "documents": ["a"] * 2000}))
    eventually(lambda: seen)
    connection.close()
    eventually(lambda: not served.server.lifecycle.num_active)
    gone.set()
    Client(served.url).post("/v1/rerank", {"model": "ranker", "query": "q", "documents": ["a"]})
    assert len(seen) <= 4
