"""Load a model folder's tokenizer and chat template."""

import importlib
import inspect
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from omlx.core.chat.model import ChatModel
from omlx.core.chat.normalise import Template
from omlx.core.chat.vocabulary import Vocabulary
from omlx.core.errors import InvalidRequest, ModelUnusable


def load_chat(folder: Path, *, trust_remote_code: bool = False, tool_parser: str | None = None) -> ChatModel:
    """`tool_parser` names a row of the format table, in place of the one that the template shows."""
    # Or it warns on every start that PyTorch is missing.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    from transformers import AutoTokenizer

    try:
        config, generation = _read(folder / "config.json"), _read(folder / "generation_config.json")
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, local_files_only=True)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError("it has no tokenizer.json")
        defaults = {} if tokenizer.chat_template else _defaults(config)
        ends = _end_tokens(config, config.get("text_config") or {}, generation, defaults, tokenizer.eos_token_id)
        vocabulary = Vocabulary(tokenizer.backend_tokenizer, ends)
        template = _template(tokenizer, defaults)
    except Exception as error:  # The tokenizers library raises the bare class.
        if "trust_remote_code" in str(error):
            raise ModelUnusable(
                f"The tokenizer in {folder} needs code from that folder. If you trust it, pass --trust-remote-code."
            ) from error
        reason = str(error).strip().partition("\n")[0]
        raise ModelUnusable(f"The tokenizer in {folder} cannot be loaded ({reason}). Pull the model again.") from error
    return ChatModel(vocabulary, template, tool_parser)


def _read(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def _end_tokens(*sources: Any) -> Iterator[int]:
    for source in sources:
        if isinstance(source, Mapping):
            yield from _end_tokens(source.get("eos_token_id"), source.get("eos_token_ids"))
        elif isinstance(source, list):
            yield from _end_tokens(*source)
        elif isinstance(source, int) and source >= 0:
            yield source


def _defaults(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """What mlx-lm knows of checkpoints of this kind that ship no template."""
    from mlx_lm.utils import MODEL_REMAPPING

    kind = str(config.get("model_type"))
    try:
        return dict(_module("models", MODEL_REMAPPING.get(kind, kind)).TOKENIZER_DEFAULTS)
    except (ImportError, AttributeError):
        return {}


def _module(package: str, name: str) -> Any:
    if not re.fullmatch(r"[\w-]+", name):
        raise ImportError(f"mlx-lm has no {package}.{name}")
    return importlib.import_module(f"mlx_lm.{package}.{name}")


def _template(tokenizer: Any, defaults: Mapping[str, Any]) -> Template | None:
    name = tokenizer.init_kwargs.get("chat_template_type")
    if name or (not tokenizer.chat_template and (name := defaults.get("chat_template_type"))):
        module = _module("chat_templates", name)
        return Template(partial(_render, module.apply_chat_template, {}), inspect.getsource(module))
    if not (source := tokenizer.chat_template):
        return None
    fixed = {"tokenize": False, "sanitize_control_tokens": False}
    text = "".join(source.values()) if isinstance(source, dict) else source
    return Template(partial(_render, tokenizer.apply_chat_template, fixed), text)


def _render(
    apply: Callable[..., str], fixed: dict[str, Any], messages: list[Any], tools: Any, options: dict[str, Any]
) -> str:
    # Among these is chat_template, with which a request could run a template of its own.
    if options and (reserved := options.keys() & {"messages", "tools", *inspect.signature(apply).parameters}):
        raise InvalidRequest(
            f"{min(reserved)!r} is not an option of the template. Leave it out.", "chat_template_kwargs"
        )
    declared = {} if tools is None else {"tools": tools}
    try:
        return apply(messages, add_generation_prompt=True, **fixed, **declared, **options)
    except Exception as error:  # A template is a program, and can raise anything.
        raise InvalidRequest(f"The model's chat template refused the conversation: {error}", "messages") from error
