"""Opens the server's TCP port."""

import contextlib
import errno
import os
import socket

from omlx.core.errors import OmlxError

_LOOPBACK = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}
_PROBE_SECONDS = 0.5


class CannotListen(OmlxError):
    """The port cannot be opened. `cause` is the message without its fix, for callers that have their own advice."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(f"{cause} {fix}")
        self.cause = cause


def listen_on(host: str, port: int) -> tuple[socket.socket, str]:
    """Return a listening socket and its URL. Port 0 picks a free port."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        if port and _is_listening(_LOOPBACK.get(host, host), port, family):
            raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))
        listener = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        fix = "Stop what is using it, or pass another --port." if error.errno == errno.EADDRINUSE else "Check --host."
        # create_server appends the address to the system's message, in brackets.
        reason = str(error.strerror).partition(" (")[0]
        raise CannotListen(f"Cannot listen on {host}:{port}: {reason}.", fix) from None
    # Accepted sockets inherit this option. Without it, Nagle's algorithm can delay a token by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener, f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"


def _is_listening(host: str, port: int, family: socket.AddressFamily) -> bool:
    """Whether a server answers on the port. macOS would let us bind 127.0.0.1 over its 0.0.0.0 and take its clients."""
    with contextlib.suppress(OSError), socket.socket(family) as probe:
        # Binding fails for another machine's address, so the probe never leaves this machine.
        probe.bind((host, 0))
        probe.settimeout(_PROBE_SECONDS)
        probe.connect((host, port))
        return True
    return False
