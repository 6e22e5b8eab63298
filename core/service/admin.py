"""Management of a running engine: its status, its requests, its loaded models and its cache."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from omlx.core.cache import maintenance, namespaces
from omlx.core.cache.maintenance import Freed
from omlx.core.cache.store import Store
from omlx.core.engine.engine import Engine
from omlx.core.engine.request import Job, Request
from omlx.core.engine.status import snapshot
from omlx.core.service.follow_up import FollowUp
from omlx.core.service.registry import ModelRegistry

if TYPE_CHECKING:
    from omlx.core.engine.core import EngineCore

T = TypeVar("T")

_RETRY_SECONDS = 0.01


class Admin:
    """The coroutines wait for the engine to finish its step, and hold no worker thread meanwhile."""

    def __init__(self, engine: Engine, registry: ModelRegistry, follow_up: FollowUp) -> None:
        self._engine = engine
        self._registry = registry
        self._follow_up = follow_up
        self._settings = engine.settings
        self._disk = engine.loop.disk

    def status(self) -> dict[str, Any]:
        return snapshot(self._engine)

    async def abort(self, request_id: str) -> bool:
        """Cancel a request. False if there is none with this id."""
        return await self._between_steps(lambda core: core.abort(lambda request: request.id == request_id))

    async def pin(self, name: str, allow_path: bool, pinned: bool) -> str:
        """Keep a loaded model loaded, or stop doing so. Either calls off a pending unload. Returns the model's name."""
        model = await asyncio.to_thread(self._registry.find_loaded, name, allow_path)
        await self._between_steps(lambda core: core.pool.pin(model, pinned))
        return model.info.name

    async def unload(self, name: str, allow_path: bool) -> tuple[str, int]:
        """Unload a model once its requests and jobs have ended. Returns its name, and how many it still has."""
        model = await asyncio.to_thread(self._registry.find_loaded, name, allow_path)
        return model.info.name, await self._between_steps(lambda core: core.unload(model))

    async def is_cached(self, request: Request) -> bool:
        """Whether the cache has the KV of the request's whole prompt. This loads its model."""
        check = Job(request.model, lambda runner: [runner.cache.holds(request.tokens)])
        self._engine.submit(check)
        return bool(await asyncio.wrap_future(check.result))

    async def flush_cache(self) -> None:
        await self._between_steps(lambda core: core.flush())

    async def clear_cache(self) -> tuple[int, Freed]:
        """Empty both tiers. Returns the bytes freed in RAM, and what was removed from the disk."""
        ram_bytes = await self._clear_ram(self._follow_up.forget, None)
        return ram_bytes, await self._maintain(maintenance.clear) if self._disk else Freed()

    async def forget(self, titles: list[str]) -> int:
        """Drop these conversations from RAM, and every excerpt of a prompt. Returns the bytes freed."""
        return await self._clear_ram(self._follow_up.erase_text, titles)

    async def prune_cache(self, dry_run: bool) -> Freed:
        """Enforce the disk's cap, and remove the KV that no model can use again."""
        is_obsolete = namespaces.Obsolescence(self._settings.model_dir)
        freed = await self._maintain(lambda store: maintenance.prune(store, is_obsolete=is_obsolete, dry_run=dry_run))
        if freed.files and not dry_run:
            await asyncio.to_thread(self._follow_up.erase_text)
        return freed

    async def _between_steps(self, function: Callable[["EngineCore"], T]) -> T:
        return await asyncio.wrap_future(self._engine.call(function))

    async def _clear_ram(self, forget_explanations: Callable[[], None], titles: list[str] | None) -> int:
        """Afterwards nothing of what was dropped is still on its way to the disk."""
        # A client hears of its request's end before the next turn is prefetched, which would fill the cache again.
        await self._between_steps(lambda core: None)
        await asyncio.to_thread(forget_explanations)
        while await self._between_steps(lambda core: core.abort(lambda request: request.background)):
            await asyncio.sleep(_RETRY_SECONDS)
        num_bytes = await self._between_steps(lambda core: core.clear(titles))
        if self._disk:
            await asyncio.to_thread(self._disk.drain)
        return num_bytes

    async def _maintain(self, change: Callable[[Store], Freed]) -> Freed:
        def run() -> Freed:
            with maintenance.opened(self._settings.cache_dir, self._settings.paged_ssd_cache_max_size) as store:
                return change(store)

        freed = await asyncio.to_thread(run)
        if self._disk:
            self._disk.refresh()
        return freed
