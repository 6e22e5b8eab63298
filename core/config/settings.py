"""Every setting, declared once. A value comes from a flag, then `OMLX_NAME`, then config.toml."""

import dataclasses
import difflib
import functools
import logging
import math
import os
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from omlx.core import paths, text
from omlx.core.config.parsers import (
    OneOf,
    duration_or_forever,
    host_name,
    model_name,
    number,
    origin,
    path,
    pattern,
    positive,
    secret,
    size_or_auto,
    switch,
    timeout,
)
from omlx.core.errors import OmlxError
from omlx.core.units import Size

CONFIG_VERSION = 1

T = TypeVar("T")


@dataclass(frozen=True)
class Declaration:
    """How a setting is read from text and described. A repeated one holds a tuple."""

    parse: Callable[[str], Any]
    metavar: str
    help: str
    repeated: bool


def setting(default: T, parse: Callable[[str], Any], metavar: str, help: str) -> T:
    declaration = Declaration(parse, metavar, help, repeated=isinstance(default, tuple))
    return dataclasses.field(default=default, repr=parse is not secret, metadata={"declaration": declaration})


@dataclass(frozen=True)
class Settings:
    host: str = setting("127.0.0.1", str, "HOST", "Address to listen on.")
    port: int = setting(8000, number(0, 65535, int), "PORT", "Port to listen on; 0 picks a free one.")
    api_key: str | None = setting(None, secret, "KEY", "The key that clients must send. Needed beyond loopback.")
    allow_host: tuple[str, ...] = setting((), host_name, "NAME", "Another name that clients may reach the server by.")
    allow_origin: tuple[str, ...] = setting((), origin, "URL", "The origin of web pages that may call the server.")
    hostfile: Path | None = setting(None, path, "FILE", "Split the model over the machines in this MLX hostfile.")
    hosts: str | None = setting(None, str, "A,B", "Split the model over these machines; this one comes first.")
    cluster_port: int = setting(
        32323, number(1, 65000, int), "PORT", "The first of the ports that link those machines."
    )
    pipeline: bool = setting(False, switch, "", "Give each machine whole layers, even if they could be sliced.")
    model_dir: tuple[Path, ...] = setting((), path, "DIR", "A folder of models, searched two levels deep.")
    hf_endpoint: str | None = setting(None, str, "URL", "Hugging Face mirror to download from.")
    trust_remote_code: bool = setting(False, switch, "", "Run the Python code that ships with a model.")
    tool_parser: str | None = setting(None, str, "FORMAT", "Read tool calls in this format, whatever the template.")
    volatile: tuple[str, ...] = setting(
        (), pattern, "REGEX", "Move system lines that match, such as a clock, to the end of the prompt."
    )
    max_tool_result_tokens: int | None = setting(
        None, number(100, 10**9, int), "N", "Cut the middle out of longer tool results."
    )
    max_concurrent_requests: int = setting(8, number(1, 1024, int), "N", "Requests that run at once.")
    memory_guard: str = setting(
        "balanced",
        OneOf("safe", "balanced", "aggressive", "off"),
        "TIER",
        "How much RAM to leave free: safe, balanced, aggressive or off.",
    )
    memory_guard_gb: float | None = setting(
        None, positive, "N", "A fixed memory ceiling in GB, in place of the tier's."
    )
    idle_timeout: float = setting(math.inf, timeout, "TIME", "Unload a model that has had no request for this long.")
    kv_bits: str | None = setting(None, OneOf("8", "4"), "BITS", "Quantise plain KV to 8 or 4 bits, to save memory.")
    draft_model: Path | str | None = setting(
        None, model_name, "MODEL", "A small model with the same tokenizer, which guesses tokens ahead."
    )
    no_speculation: bool = setting(False, switch, "", "Decode one token at a time, with no guessing ahead.")
    no_cache: bool = setting(False, switch, "", "Compute every prompt from scratch, and store nothing.")
    hot_cache_max_size: Size | None = setting(
        None, size_or_auto, "SIZE", "Cap on the cache in RAM. Default: a quarter of the memory ceiling."
    )
    paged_ssd_cache_dir: Path | None = setting(None, path, "DIR", "Folder of the cache on disk.")
    paged_ssd_cache_max_size: Size | None = setting(
        None, size_or_auto, "SIZE", "Cap on the cache on disk; 0 keeps it in RAM only. Default: 20% of the free space."
    )
    wire: bool = setting(False, switch, "", "On a Mac, wire as much memory as the loaded weights take.")
    no_wire: bool = setting(False, switch, "", "Wire no memory, even where wire is set.")
    keepalive: float = setting(
        300.0, duration_or_forever, "TIME", "How long the background engine outlives its last request, or 'forever'."
    )
    mcp_config: Path | None = setting(None, path, "FILE", "Offer the tools of the MCP servers in this file.")
    no_store: bool = setting(
        False, switch, "", "Keep the conversation of `omlx run` off the disk, and out of the cache there."
    )
    log_level: str = setting("info", OneOf("trace", "debug", "info", "warning", "error"), "LEVEL", "Detail of the log.")

    @property
    def cache_dir(self) -> Path:
        return self.paged_ssd_cache_dir or paths.cache_dir()


DECLARATIONS: dict[str, Declaration] = {f.name: f.metadata["declaration"] for f in dataclasses.fields(Settings)}


# Those that only `omlx serve` has a use for, and those that a command applies by itself.
OF_THE_CLUSTER = ("hostfile", "hosts", "cluster_port", "pipeline")
OF_THE_LISTENER = ("host", "port", "api_key", "allow_host", "allow_origin", *OF_THE_CLUSTER)
OF_THE_CONVERSATION = ("mcp_config", "no_store")
_OF_THE_COMMAND = ("model_dir", "hf_endpoint", "keepalive", *OF_THE_CONVERSATION)


def of_engine(settings: Settings) -> dict[str, str]:
    """The settings that an engine is bound to while it runs, in a form that can be compared."""
    names = (name for name in DECLARATIONS if name not in (*OF_THE_LISTENER, *_OF_THE_COMMAND))
    return {name: repr(getattr(settings, name)) for name in names}


@dataclass(frozen=True)
class RawSetting:
    """A setting as the user wrote it, and where."""

    texts: tuple[str, ...]
    source: str


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return f"OMLX_{name.upper()}"


def choices(flags: Mapping[str, tuple[str, ...]], config: Mapping[str, Any] | None = None) -> dict[str, RawSetting]:
    """Every setting that the user gave a value, from the source that wins. `config` stands in for the file."""
    chosen = from_config(read_config() if config is None else config)
    for name, declaration in DECLARATIONS.items():
        if flags.get(name):
            chosen[name] = RawSetting(flags[name], flag(name))
        elif value := os.environ.get(variable(name)):
            texts = value.splitlines() if declaration.parse is pattern else value.split(",")
            chosen[name] = RawSetting(tuple(texts) if declaration.repeated else (value,), variable(name))
    return chosen


def absolute_texts(name: str, choice: RawSetting) -> tuple[str, ...]:
    """A setting's texts as they must be for a process that runs in another folder."""
    if (parse := DECLARATIONS[name].parse) not in (path, model_name):
        return choice.texts
    return tuple(str(parse(each.strip())) for each in choice.texts)


def resolve(chosen: Mapping[str, RawSetting]) -> Settings:
    values: dict[str, Any] = {}
    for name, choice in chosen.items():
        declaration = DECLARATIONS[name]
        try:
            parsed = tuple(declaration.parse(t if declaration.parse is pattern else t.strip()) for t in choice.texts)
        except OmlxError as error:
            raise OmlxError(f"{choice.source}: {error}") from None
        values[name] = parsed if declaration.repeated else parsed[-1]
    return Settings(**values)


@functools.cache
def _warn_once(message: str) -> None:
    logging.getLogger(__name__).warning("%s", message)


def read_config() -> dict[str, Any]:
    file = paths.config_file()
    try:
        raw = file.read_bytes()
        # Every command reads this file, and the detector takes a tenth of a second to load.
        is_plain = raw.isascii() and b"\0" not in raw
        config = tomllib.loads(
            text.decode(raw, file.name, "ascii" if is_plain else None, _warn_once, "save it as UTF-8")
        )
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, OmlxError) as error:
        raise OmlxError(f"Cannot read {file}: {error}. Correct the file, or move it away.") from None
    if (version := config.pop("version", CONFIG_VERSION)) != CONFIG_VERSION:
        raise OmlxError(f"{file} has format version {version!r}, and this omlx reads {CONFIG_VERSION}. Upgrade omlx.")
    return config


def from_config(config: Mapping[str, Any]) -> dict[str, RawSetting]:
    file, chosen = paths.config_file(), {}
    for key, value in config.items():
        name = key.replace("-", "_")
        if name == "models":  # model_settings reads these tables.
            continue
        if name not in DECLARATIONS:
            nearest = difflib.get_close_matches(name, [*DECLARATIONS, "models"], n=1, cutoff=0)[0]
            raise OmlxError(f"{file} has an unknown setting {key!r}. Did you mean {nearest!r}?")
        values = value if isinstance(value, list) and DECLARATIONS[name].repeated else [value]
        chosen[name] = RawSetting(tuple(map(str, values)), f"{key} in {file}")
    return chosen
