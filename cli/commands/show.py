"""omlx show"""

import dataclasses
from typing import Any

import click

from omlx.cli.commands.ls import summary
from omlx.cli.options import json_option, with_settings
from omlx.cli.output import print_facts, print_json
from omlx.cli.resolve import find_model
from omlx.core.config.settings import Settings
from omlx.core.models.info import ModelInfo
from omlx.core.units import format_size


@click.command(short_help="Describe a model, and the longest context that fits.")
@click.argument("model")
@with_settings("model_dir", "memory_guard", "memory_guard_gb", "kv_bits", "trust_remote_code", "tool_parser")
@json_option
def show(model: str, settings: Settings, as_json: bool) -> None:
    """\b
    omlx show qwen
    omlx show qwen --memory-guard-gb 12 --json

    Describe MODEL without loading its weights. The window is what a server with these settings advertises.
    """
    facts = measure(find_model(model, settings), settings)
    if as_json:
        print_json(facts)
    else:
        print_facts({name: text for name, text in _in_words(facts).items() if text})


def measure(info: ModelInfo, settings: Settings) -> dict[str, Any]:
    """What a server with these settings would make of the model."""
    from omlx.core.service.service import Service

    service = Service(dataclasses.replace(settings, no_cache=True))
    try:
        handle = service.registry.describe(info)
        memory, capacity, is_chat = handle.model.memory, service.capacity, info.kind == "chat"
        return summary(info) | {
            "context_length": handle.info.context_length,
            "num_parameters": info.num_parameters,
            "loaded_bytes": memory.weights,
            "tool_format": handle.chat.tool_format if is_chat else None,
            "kv_bytes_per_token": memory.token_bytes if is_chat else None,
            "state_bytes": memory.state_bytes(info.context_length) if is_chat else None,
            "memory_ceiling": capacity,
            "context_window": handle.model.window,
            "settings": handle.settings.given,
        }
    finally:
        service.stop()


def _in_words(facts: dict[str, Any]) -> dict[str, str]:
    is_chat, state = facts["kind"] == "chat", facts["state_bytes"]
    kv = f"{format_size(facts['kv_bytes_per_token'])} per token" if is_chat else ""
    return {
        "Name": facts["name"],
        "Folder": facts["path"],
        "Kind": facts["kind"],
        "Architecture": facts["architecture"],
        "Parameters": f"{facts['num_parameters']:,}",
        "Quantisation": facts["quantization"] or "none",
        "Weights": f"{format_size(facts['weight_bytes'])} on disk, {format_size(facts['loaded_bytes'])} in memory",
        "Tool format": (facts["tool_format"] or "none") if is_chat else "",
        "KV": f"{kv}, and up to {format_size(state)} of window or recurrent state" if state else kv,
        "Trained context": f"{facts['context_length']:,} tokens",
        "Longest context": _window(facts),
        "Settings": ", ".join(f"{name} = {_typed(value)}" for name, value in facts["settings"].items()),
    }


def _window(facts: dict[str, Any]) -> str:
    window, ceiling = facts["context_window"], f"the memory ceiling ({format_size(facts['memory_ceiling'])})"
    if window < 2:
        return f"none: the model does not fit under {ceiling}"
    if window == facts["context_length"]:
        return f"{window:,} tokens: all of it fits under {ceiling}"
    cause = "context_limit" if window == facts["settings"].get("context_limit") else ceiling
    return f"{window:,} tokens, limited by {cause}"


def _typed(value: object) -> str:
    return " ".join(value) if isinstance(value, tuple) else str(value)
