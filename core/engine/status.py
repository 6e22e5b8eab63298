"""One snapshot of the engine, as JSON. It only reads, so it never waits for a step."""

import time
from pathlib import Path
from typing import Any

from omlx.core.cache import counts
from omlx.core.engine.engine import Engine
from omlx.core.engine.history import summarise
from omlx.core.engine.request import Job, Request


def snapshot(engine: Engine) -> dict[str, Any]:
    loop, settings = engine.loop, engine.settings
    scheduler, history, ram, disk = loop.scheduler, loop.history, loop.ram, loop.disk
    requests = [request for request in scheduler.requests if not request.background]
    waiting: list[Request | Job] = [*requests, *scheduler.jobs]
    is_guessing = not settings.no_speculation
    drafts = [model.draft for model in list(loop.pool.loaded) if model.info.kind == "chat"]
    is_drafting = is_guessing and (any(drafts) or not drafts)
    return {
        "problem": engine.problem,
        "device": {"kind": loop.device.kind, "name": loop.device.name},
        "decoding": {
            "speculation": is_guessing,
            "draft_model": Path(settings.draft_model).name if settings.draft_model and is_drafting else None,
            "kv_bits": int(settings.kv_bits) if settings.kv_bits else None,
        },
        # For each machine of a cluster: rank, host, device, ceiling, held and weight_bytes.
        "ranks": loop.ranks,
        "memory": {
            "capacity": loop.device.capacity,
            "ceiling": loop.memory_manager.ceiling,
            **loop.memory_manager.shares(),
            "predicted_peak": loop.memory_manager.peak,
            "measured_peak": loop.device.peak,
        },
        "models": [
            {
                "name": model.info.name,
                "kind": model.info.kind,
                "weight_bytes": model.memory.weights,
                "context_window": model.window,
                "pinned": model.pinned,
                "unloading": not model.pinned and (loaded.is_leaving or not model.idle_timeout),
                "idle_seconds": time.monotonic() - loaded.used,
                "num_requests": sum(request.model is model for request in requests),
            }
            for model, loaded in dict(loop.pool.loaded).items()
        ],
        "batch": {
            "running": sum(request.phase != "queue" for request in requests),
            "waiting": sum(request.phase == "queue" for request in requests),
            "waits_for_memory": any(work.blocked_since is not None for work in waiting),
            "limit": scheduler.max_running,
        },
        "cache": {
            "ram_bytes": ram.nbytes if ram else 0,
            "ram_cap": ram.cap if ram else 0,
            "disk_bytes": disk.used_bytes if disk else 0,
            "disk_cap": disk.cap_bytes if disk else 0,
            "write_backlog": ram.unsaved_bytes + disk.queued_bytes if ram and disk else 0,
            **counts.summarise(dict(history.counts), disk.counts if disk else {}),
        },
        "totals": {
            "prefilled_tokens": history.num_prefilled,
            "decoded_tokens": history.num_decoded,
            "drafted_tokens": history.num_drafted,
            "accepted_tokens": history.num_accepted,
            "outcomes": dict(history.outcomes),
        },
        "time_to_first_token": history.time_to_first_token,
        "requests": [summarise(request) for request in requests],
        "recent": list(history.recent),
    }
