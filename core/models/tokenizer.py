"""Load a model folder's tokenizer and chat template."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from omlx.core.chat.model import ChatModel
from omlx.core.chat.vocabulary import Vocabulary
from omlx.core.errors import ModelUnusable


def load_chat(folder: Path, *, trust_remote_code: bool = False, tool_parser: str | None = None) -> ChatModel:
    """`tool_parser` names a row of the format table, in place of the one that the template shows."""
    from transformers import AutoTokenizer

    try:
        config, generation = _read(folder / "config.json"), _read(folder / "generation_config.json")
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, local_files_only=True)
        ends = {*_end_tokens(config, config.get("text_config") or {}, generation), tokenizer.eos_token_id} - {None}
        vocabulary = Vocabulary(tokenizer.backend_tokenizer, ends)
    except Exception as error:  # tokenizers raises the bare class
        raise ModelUnusable(f"The tokenizer in {folder} cannot be loaded ({error}). Pull the model again.") from error
    render = partial(tokenizer.apply_chat_template, tokenize=False) if tokenizer.chat_template else None
    return ChatModel(vocabulary, render, tool_parser)


def _read(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def _end_tokens(*configs: Mapping[str, Any]) -> Iterator[int]:
    for config in configs:
        ends = config.get("eos_token_id")
        yield from ends if isinstance(ends, list) else [ends]
