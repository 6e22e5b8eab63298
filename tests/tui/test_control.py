import openai
import pytest

from omlx.core.errors import OmlxError
from omlx.server.client.http import Client
from support.server import eventually


def loaded(served):
    return {model["name"]: model for model in served.status()["models"]}


def test_cancel_ends_that_request_alone(served, endless):
    with endless(served) as (first, stream), endless(served) as (second, _):
        Client(served.url).post("/omlx/cancel", {"id": first})
        with pytest.raises(openai.APIError, match="cancelled"):
            list(stream)
        [ended] = eventually(lambda: served.status()["recent"])
        assert (ended["id"], ended["phase"]) == (first, "cancelled")
        assert [request["id"] for request in served.status()["requests"]] == [second]


def test_unload_waits_for_its_own_models_requests_and_no_others(served, endless, ask):
    client = Client(served.url)
    with endless(served, "beta"):
        with endless(served, "alpha") as (running, _):
            client.post("/omlx/pin", {"model": "alpha", "pinned": True})
            for _ in range(2):
                reply = client.post("/omlx/unload", {"model": "alpha"})
                assert reply == {"model": "alpha", "status": "unloading", "num_requests": 1}
            assert loaded(served)["alpha"]["unloading"]
            assert running in [request["id"] for request in served.status()["requests"]]
        eventually(lambda: list(loaded(served)) == ["beta"])
    eventually(lambda: not served.status()["requests"])
    ask(served, model="alpha")
    assert not loaded(served)["alpha"]["unloading"]
    assert client.post("/omlx/unload", {"model": "alpha"})["status"] == "unloaded"
    assert list(loaded(served)) == ["beta"]


def test_pinning_cancels_a_pending_unload(served, endless):
    client = Client(served.url)
    with endless(served):
        client.post("/omlx/unload", {"model": "alpha"})
        client.post("/omlx/pin", {"model": "alpha", "pinned": True})
    eventually(lambda: not served.server.lifecycle.num_active and not served.status()["requests"])
    client.post("/omlx/pin", {"model": "alpha", "pinned": False})
    assert not loaded(served)["alpha"]["unloading"]


def test_errors_name_the_missing_request_or_model(served):
    for route, body, message in (
        ("cancel", {"id": "abc"}, "No request 'abc' is running"),
        ("pin", {"model": "beta"}, "No model named 'beta' is loaded. Loaded: alpha."),
        ("unload", {"model": "beta"}, "No model named 'beta' is loaded"),
        ("cache/prune", {"dry_run": "yes"}, "dry_run"),
    ):
        with pytest.raises(OmlxError, match=message):
            Client(served.url).post(f"/omlx/{route}", body)
