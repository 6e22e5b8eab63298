import contextlib

import pytest

from support.models import END, random_model
from support.server import eventually, serving


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def two_models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("top")
    return random_model(folder / "alpha"), random_model(folder / "beta", seed=1)


@pytest.fixture
def served(two_models):
    with serving(two_models[0], model_dir=(two_models[0].parent,), max_concurrent_requests=2) as served:
        yield served


@pytest.fixture
def ask():
    """Has a short answer made, and returns the request as the status shows it."""

    def ask(served, system="Be brief.", model="default", client="probe/1.0"):
        num_before = len(served.status()["recent"])
        messages = [{"role": "system", "content": system}, {"role": "user", "content": "Hello"}]
        headers = {"User-Agent": client}
        served.openai.chat.completions.create(model=model, messages=messages, max_tokens=4, extra_headers=headers)
        return eventually(lambda: served.status()["recent"][num_before:])[0]

    return ask


@pytest.fixture
def endless():
    """Keeps a request open for the length of a `with`, which gives its id and its stream."""

    @contextlib.contextmanager
    def endless(served, model="alpha"):
        def ids():
            return {request["id"] for request in served.status()["requests"]}

        before, messages = ids(), [{"role": "user", "content": "Go on"}]
        stream = served.openai.chat.completions.create(
            model=model, messages=messages, stream=True, logit_bias={END: -100}
        )
        with stream:
            yield eventually(lambda: ids() - before).pop(), stream

    return endless
