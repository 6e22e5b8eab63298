"""From a name in a request to a model that is ready to be given work. Called from worker threads."""

import contextlib
import functools
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from omlx.core.engine.devices import host
from omlx.core.engine.engine import Engine
from omlx.core.engine.request import Model
from omlx.core.errors import InvalidRequest, ModelNotFound, ModelTooLarge, OmlxError
from omlx.core.models.architectures import Kind
from omlx.core.models.find import discover, find
from omlx.core.models.fingerprint import fingerprint
from omlx.core.models.info import ModelInfo
from omlx.core.settings import Settings
from omlx.core.units import format_size

if TYPE_CHECKING:
    from omlx.core.chat.model import ChatModel

# Agents send these whatever the server is, and for side tasks even when told another name.
_VENDOR_NAME = re.compile(r"|default|(claude|chatgpt|codex)-.*|gpt-(?!oss).*|o\d(-.*)?", re.IGNORECASE)


@dataclass(eq=False)
class Opened:
    """A model's files as they were at one time. What is dear to make is made once, on first use."""

    info: ModelInfo
    stamp: object
    model: Model
    load_chat: Callable[[], "ChatModel"]

    def __post_init__(self) -> None:
        self._lock = threading.Lock()
        self._chat: ChatModel | None = None

    @property
    def chat(self) -> "ChatModel":
        with self._lock:
            if self._chat is None:
                self._chat = self.load_chat()
            return self._chat


class Library:
    def __init__(self, settings: Settings, engine: Engine) -> None:
        self.default: ModelInfo | None = None
        self._settings = settings
        self._engine = engine
        # Models that the owner named by path, which other clients may then ask for by name.
        self._introduced: dict[str, Path] = {}
        self._opened: dict[Path, Opened] = {}
        self._locks: dict[Path, threading.Lock] = {}

    def serve(self, info: ModelInfo, typed: str) -> None:
        """Make this the default model, known also by what the user typed."""
        self.default = info
        self._introduced |= {typed: info.path, info.name: info.path}

    def open(self, name: str, allow_path: bool, kind: Kind = "chat") -> Opened:
        """Raises if the model is unknown, unusable, of another kind, or too large ever to be loaded."""
        info = self.find(name, allow_path, kind)
        if info.kind != kind:
            raise InvalidRequest(f"{info.name!r} is {_A[info.kind]} model, and this needs {_A[kind]} one.", "model")
        opened = self.describe(info)
        device, weights = self._engine.loop.device, opened.model.footprint.weights
        if opened.model.window < 2:
            raise ModelTooLarge(
                f"Model {info.name!r} ({format_size(weights)}) does not fit under the memory ceiling "
                f"({format_size(device.capacity)}). Use a smaller or more quantised model, or {device.how_to_raise}."
            )
        if kind == "chat" and not opened.model.weights:
            opened.model.weights = fingerprint(info)
        return opened

    def find(self, name: str, allow_path: bool, kind: Kind = "chat") -> ModelInfo:
        look = functools.partial(find, model_dirs=self._settings.model_dir, kind=kind, memory=host.total_memory)
        if name in self._introduced:
            return look(str(self._introduced[name]), allow_path=True)
        is_vendors = kind == "chat" and _VENDOR_NAME.fullmatch(name)
        try:
            info = look(name, allow_path=allow_path and not is_vendors)
        except OmlxError as error:
            if is_vendors:
                return self._default(name)
            if isinstance(error, ModelNotFound) and self._introduced:
                served = ", ".join(sorted({path.name for path in self._introduced.values()}))
                raise ModelNotFound(f"{error} Served: {self.default.name if self.default else served}.") from None
            raise
        if is_vendors and info.name.rpartition("/")[2].lower() != name.lower():
            return self._default(name)
        if allow_path:
            self._introduced.setdefault(info.name, info.path)
        return info

    def describe(self, info: ModelInfo) -> Opened:
        """Measures the model, without reading its weights."""
        with self._locks.setdefault(info.path, threading.Lock()):
            stamp, stale = _stamp(info.path), self._opened.get(info.path)
            if stale and stale.stamp == stamp:
                return stale
            footprint = self._engine.call(lambda loop: loop.pool.measure(info)).result()
            window = footprint.longest(self._engine.loop.device.capacity, info.context_length)
            model = Model(info, "", footprint, window)
            if stale:
                stale.model.pinned, stale.model.idle_timeout = False, 0
            self._opened[info.path] = Opened(info, stamp, model, functools.partial(self._load_chat, info))
            return self._opened[info.path]

    def usable(self) -> list[ModelInfo]:
        """The models that a request can name, the default first."""
        found = {info.name: info for info in discover(self._settings.model_dir) if not info.problem}
        for name in list(self._introduced):
            with contextlib.suppress(OmlxError):
                info = self.find(name, allow_path=False)
                found[info.name] = info
        return sorted(found.values(), key=lambda info: (not self.default or info.path != self.default.path, info.name))

    def _default(self, name: str) -> ModelInfo:
        if self.default:
            return self.find(self.default.name, allow_path=False)
        loaded = dict(self._engine.loop.pool.loaded)
        if in_memory := [model for model in loaded if model.info.kind == "chat"]:
            return max(in_memory, key=lambda model: loaded[model].used).info
        on_disk = [info for info in self.usable() if info.kind == "chat"]
        if len(on_disk) == 1:
            return on_disk[0]
        raise ModelNotFound(
            f"{name or 'default'!r} stands for the default model, and there is none. Start `omlx serve MODEL`, "
            f"or name one of these: {', '.join(info.name for info in on_disk) or 'none is on disk'}."
        )

    def _load_chat(self, info: ModelInfo) -> "ChatModel":
        from omlx.core.models.tokenizer import load_chat

        settings = self._settings
        return load_chat(info.path, trust_remote_code=settings.trust_remote_code, tool_parser=settings.tool_parser)


_A = {"chat": "a chat", "embedding": "an embedding", "reranker": "a reranking"}


def _stamp(folder: Path) -> object:
    """Changes when any of the model's files does."""
    stats = ((path.name, path.stat()) for path in sorted(folder.glob("[!.]*.*")) if path.is_file())
    return [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]
