"""The background engine: `python -m omlx.server SOCKET_FD SETTINGS_JSON [AGENT_PID]`.

`client/daemon.py` starts this process. With AGENT_PID, the engine also listens on a free loopback port, and runs until
all its agents have exited.
"""

import socket
import sys

import orjson

from omlx.core.config import settings
from omlx.server import logs
from omlx.server.lifecycle import Lifecycle
from omlx.server.port import listen_on
from omlx.server.runtime import Server

if __name__ == "__main__":
    resolved = settings.resolve(
        settings.raw_settings({name: tuple(texts) for name, texts in orjson.loads(sys.argv[2]).items()})
    )
    logs.configure(resolved.log_level, to_file=True, to_terminal=False)
    listeners, lifecycle = [socket.socket(fileno=int(sys.argv[1]))], Lifecycle("background", resolved)
    if sys.argv[3:]:
        listener, url = listen_on("127.0.0.1", 0)
        listeners.append(listener)
        lifecycle = Lifecycle("launch", resolved, url)
        lifecycle.hold(int(sys.argv[3]))
    sys.exit(Server(resolved, lifecycle).run(listeners))
