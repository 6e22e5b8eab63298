import pytest

from support import encoders
from support.models import random_model

TEMPLATE = (
    "{{ greeting | default('plain') }} {{ reasoning_effort | default('') }}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<think>\n{% if enable_thinking is false %}{{ '\\n' }}</think>\n\n{% endif %}"
)


@pytest.fixture(scope="session")
def models_folder(tmp_path_factory):
    """Three chat models of 8.3 MB, nearly all weights, a small reasoning model, an embedder and a reranker."""
    folder = tmp_path_factory.mktemp("models_folder")
    for seed, name in enumerate(("ant", "bee", "cat")):
        random_model(folder / name, seed=seed, vocab_size=16384)
    random_model(folder / "thinker", template=TEMPLATE)
    (folder / "thinker/generation_config.json").write_text('{"temperature": 0.3, "top_k": 7, "top_p": 0.5}')
    encoders.bert(folder / "embedder")
    encoders.bert(folder / "ranker", labels=1)
    return folder


@pytest.fixture
def configure(home):
    """Return a function that replaces config.toml."""

    def write(text):
        home.mkdir(exist_ok=True)
        (home / "new.toml").write_text(text)
        (home / "new.toml").replace(home / "config.toml")

    return write
