"""The background engine. `background.py` starts it with a listening socket's descriptor and the settings."""

import socket
import sys

import orjson

from omlx.core import settings
from omlx.server import logs
from omlx.server.lifecycle import Lifecycle
from omlx.server.serve import Server

if __name__ == "__main__":
    chosen = settings.resolve(
        settings.choices({name: tuple(texts) for name, texts in orjson.loads(sys.argv[2]).items()})
    )
    logs.configure(chosen.log_level, to_file=True, to_terminal=False)
    Server(chosen, Lifecycle("background", chosen)).run([socket.socket(fileno=int(sys.argv[1]))])
