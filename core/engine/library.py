"""From a name in a request to a model that is ready to be given work. Called from worker threads."""

import contextlib
import dataclasses
import functools
import logging
import re
import threading
from pathlib import Path

from omlx.core.engine.devices import host
from omlx.core.engine.encoding import longest_input
from omlx.core.engine.engine import Engine
from omlx.core.engine.opened import Opened
from omlx.core.engine.request import Model
from omlx.core.errors import InvalidRequest, ModelNotFound, ModelTooLarge, OmlxError
from omlx.core.model_settings import ModelSettings, Tables, Watched
from omlx.core.models.architectures import Kind
from omlx.core.models.find import discover, find
from omlx.core.models.fingerprint import fingerprint
from omlx.core.models.info import ModelInfo, share_vocabulary
from omlx.core.settings import Settings
from omlx.core.units import format_size

log = logging.getLogger(__name__)

# Clients send these whatever the server is, and agents for side tasks even when told another name.
_VENDOR_NAMES = {
    "chat": r"|default|(claude|chatgpt|codex)-.*|gpt-(?!oss).*|o\d(-.*)?",
    "embedding": r"|default|text-embedding-.*",
    "reranker": r"|default|rerank-.*",
}
_A = {"chat": "a chat", "embedding": "an embedding", "reranker": "a reranking"}


class Library:
    def __init__(self, settings: Settings, engine: Engine, config: Watched) -> None:
        self.default: ModelInfo | None = None
        self._settings = settings
        self._engine = engine
        self._config = config
        # If these differ, the timeout came from a flag or a variable, which outranks the file.
        self._file_sets_timeout = config.tables.idle_timeout == settings.idle_timeout
        # Models that the owner named by path, which other clients may then ask for by name.
        self._introduced: dict[str, Path] = {}
        self._opened: dict[tuple[Path, Kind], Opened] = {}
        self._locks: dict[Path, threading.Lock] = {}
        self._configuring = threading.Lock()

    def serve(self, info: ModelInfo, typed: str) -> None:
        """Make this the default model, known also by what the user typed."""
        self.default = info
        self._introduced |= dict.fromkeys([info.name, *[typed] * (not self.tables().target(typed))], info.path)

    def tables(self) -> Tables:
        """What config.toml now says of the models. Any change to it is applied first."""
        with self._configuring:
            if self._config.reread():
                self._configure(list(self._opened.values()))
            return self._config.tables

    def open(self, name: str, allow_path: bool, kind: Kind = "chat") -> Opened:
        """Raises if the model is unknown, unusable, of another kind, or too large ever to be loaded."""
        info = self.find(name, allow_path, kind)
        if info.kind != kind:
            problem = f"{info.name!r} is {_A[info.kind]} model, and this needs {_A[kind]} one."
            raise InvalidRequest(f"{problem} `omlx ls` shows each model's kind.", "model")
        opened = self.describe(info)
        device, model = self._engine.loop.device, opened.model
        if model.window < 2:
            least = model.footprint.weights + (model.footprint.alone(2) if kind == "chat" else 0)
            raise ModelTooLarge(
                f"Model {info.name!r} ({format_size(model.footprint.weights)}) does not fit under the memory ceiling "
                f"({format_size(device.capacity)}). With the shortest prompt it needs {format_size(least)}. "
                f"Use a smaller or more quantised model, or {device.how_to_raise}."
            )
        if kind == "chat" and not model.weights:
            model.weights = fingerprint(info)
        # Unloading takes a pin away, and the one in the file comes back with the next load.
        if opened.settings.pin and model not in self._engine.loop.pool.loaded:
            model.pinned = True
        return opened

    def find(self, name: str, allow_path: bool, kind: Kind = "chat") -> ModelInfo:
        if target := self.tables().target(name or "default"):
            return self.find_configured(target)
        if name in self._introduced:
            return self._look(str(self._introduced[name]), True, kind)
        is_vendors = re.fullmatch(_VENDOR_NAMES[kind], name, re.IGNORECASE)
        try:
            info = self._look(name, allow_path and not is_vendors, kind)
        except OmlxError as error:
            if is_vendors:
                return self._default(name, kind)
            if isinstance(error, ModelNotFound) and self._introduced:
                served = ", ".join(sorted({path.name for path in list(self._introduced.values())}))
                raise ModelNotFound(f"{error} Served: {self.default.name if self.default else served}.") from None
            raise
        if is_vendors and info.name.rpartition("/")[2].lower() != name.lower():
            return self._default(name, kind)
        if allow_path:
            self._introduced.setdefault(info.name, info.path)
        return info

    def find_configured(self, name: str) -> ModelInfo:
        """The model that a table of config.toml is for. A relative path would depend on where the engine runs."""
        if name in self._introduced:
            return self._look(str(self._introduced[name]), True)
        return self._look(name, name.startswith(("/", "~")))

    def find_loaded(self, name: str, allow_path: bool) -> Model:
        """Of two with one name, the later: the other's files have changed, and it is on its way out."""
        loaded = list(self._engine.loop.pool.loaded)
        matches = [model for model in loaded if model.info.name == name]
        if name and not matches:
            with contextlib.suppress(ModelNotFound):
                folder = self.find(name, allow_path).path.resolve()
                matches = [model for model in loaded if model.info.path == folder]
        if not matches:
            names = ", ".join(model.info.name for model in loaded) or "none"
            raise ModelNotFound(f"No model named {name!r} is loaded. Loaded: {names}.")
        return matches[-1]

    def describe(self, info: ModelInfo) -> Opened:
        """Measures the model, without reading its weights. A folder is one model, by whatever name or link."""
        info = dataclasses.replace(info, path=info.path.resolve())
        with self._locks.setdefault(info.path, threading.Lock()):
            stamp, stale = _stamp(info.path), self._opened.get((info.path, info.kind))
            # Every rank checked its copy of a split model at the start, and none can follow a change.
            if stale and (stale.stamp == stamp or self._engine.loop.pool.is_split(info)):
                return stale
            opened = Opened(self._measure(info), stamp, self._settings)
            with self._configuring:
                self._configure([opened])
                self._opened[info.path, info.kind] = opened
            if stale:
                opened.model.pinned |= stale.model.pinned
                stale.model.pinned, stale.model.idle_timeout = False, 0
            return opened

    def usable(self) -> list[ModelInfo]:
        """The models that a request can name, each once, and the default first."""
        found = {info.name: info for info in discover(self._settings.model_dir) if not info.problem}
        for path in list(self._introduced.values()):
            with contextlib.suppress(OmlxError):
                info = self._look(str(path), True)
                if all(other.path.resolve() != path.resolve() for other in found.values()):
                    found[info.name] = info
        first = self.default.path.resolve() if self.default else None
        return sorted(found.values(), key=lambda info: (info.path.resolve() != first, info.name))

    def _look(self, name: str, allow_path: bool, kind: Kind = "chat") -> ModelInfo:
        return find(name, self._settings.model_dir, allow_path=allow_path, kind=kind, memory=host.total_memory)

    def _measure(self, info: ModelInfo) -> Model:
        footprint = self._engine.call(lambda loop: loop.pool.measure(info)).result()
        capacity = self._engine.loop.device.capacity
        if info.kind != "chat":
            return Model(info, "", footprint, longest_input(info, capacity - footprint.weights))
        draft = self._draft_for(info) if footprint.max_positions > 1 else None
        footprint = footprint.with_draft(draft.footprint) if draft else footprint
        return Model(info, "", footprint, footprint.longest(capacity, info.context_length), draft)

    def _draft_for(self, target: ModelInfo) -> Model | None:
        if not (name := self._settings.draft_model):
            return None
        info = self._look(self.tables().target(str(name)) or str(name), True)
        if info.path.resolve() == target.path:
            return None
        footprint = self._engine.call(lambda loop: loop.pool.measure(info)).result()
        if footprint.max_positions == 1 or not share_vocabulary(info, target):
            log.warning("%s cannot draft for %s: it needs the same tokenizer and known layers.", info.name, target.name)
            return None
        return Model(info, fingerprint(info), footprint, info.context_length)

    def _configure(self, models: list[Opened]) -> None:
        tables, folders = self._config.tables, {}
        for name in tables.by_name:
            with contextlib.suppress(OmlxError):
                folders[name] = self.find_configured(name).path.resolve()
        idle_timeout = tables.idle_timeout if self._file_sets_timeout else self._settings.idle_timeout
        for opened in models:
            own = (tables.by_name[name] for name, folder in folders.items() if folder == opened.info.path)
            opened.configure(functools.reduce(ModelSettings.then, own, ModelSettings()), idle_timeout)

    def _default(self, name: str, kind: Kind) -> ModelInfo:
        if self.default and self.default.kind == kind:
            return self._look(str(self.default.path), True, kind)
        loaded = dict(self._engine.loop.pool.loaded)
        # Any chat model can answer, but vectors of two models do not compare: theirs must not depend on what is loaded.
        if kind == "chat" and (in_memory := [model for model in loaded if model.info.kind == kind]):
            return max(in_memory, key=lambda model: loaded[model].used).info
        on_disk = [info for info in self.usable() if info.kind == kind]
        if len(on_disk) == 1:
            return on_disk[0]
        raise ModelNotFound(
            f"{name or 'default'!r} stands for the default model, and there is none. Start `omlx serve MODEL`, "
            f"run `omlx alias {name[:100] or 'default'} MODEL`, "
            f"or name one of these: {', '.join(info.name for info in on_disk) or 'none is on disk'}."
        )


def _stamp(folder: Path) -> object:
    """Changes when any of the model's files does."""
    stats = ((path.name, path.stat()) for path in sorted(folder.glob("[!.]*.*")) if path.is_file())
    return [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]
