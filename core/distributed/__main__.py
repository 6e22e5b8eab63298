"""A rank that `launch.py` started. Its standard input gives it its place, then the word to join, and then its end."""

import logging
import os
import select
import sys
import threading
from pathlib import Path

import orjson

from omlx.core.config import settings
from omlx.core.distributed import launcher
from omlx.core.distributed.hostfile import RankConfig
from omlx.core.errors import OmlxError
from omlx.core.models.find import find
from omlx.core.models.info import ModelInfo

# If rank 0 loses its power or its cable, ssh leaves the input open for hours.
_SILENCE_SECONDS = 30


def main() -> None:
    given = orjson.loads(sys.stdin.buffer.readline())
    chosen = settings.resolve(settings.raw_settings({name: tuple(texts) for name, texts in given["flags"].items()}))
    info = _find(given["folder"], given["name"], chosen)
    comm = launcher.join(RankConfig(**given["config"]), _wait_for_start)
    threading.Thread(target=_await_end, daemon=True).start()
    launcher.follow(comm, info, chosen)


def _find(folder: str, name: str, chosen: settings.Settings) -> ModelInfo:
    try:
        return find(folder if Path(folder).is_dir() else name, chosen.model_dir, allow_path=True)
    except OmlxError as error:
        raise OmlxError(f"{error} Every machine needs the model, at {folder} or by the name {name!r}.") from None


def _wait_for_start() -> None:
    os.write(1, launcher.READY)
    if not sys.stdin.buffer.readline():
        sys.exit(1)


def _await_end() -> None:
    while select.select([0], [], [], _SILENCE_SECONDS)[0] and os.read(0, 4096):
        pass
    os._exit(1)


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING, format="%(levelname)s %(message)s")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        main()
    except OmlxError as error:
        sys.exit(" ".join(str(error).split()))
