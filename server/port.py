"""Opens the server's TCP port."""

import contextlib
import errno
import os
import socket

from omlx.core.errors import OmlxError

_LOOPBACK = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}
_PROBE_SECONDS = 0.5


def listen_on(host: str, port: int) -> tuple[socket.socket, str]:
    """A listening socket and its URL."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        if port and _is_listening(_LOOPBACK.get(host, host), port, family):
            raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))
        listener = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        fix = "Stop what is using it, or pass another --port." if error.errno == errno.EADDRINUSE else "Check --host."
        raise OmlxError(f"Cannot listen on {host}:{port}: {str(error.strerror).partition(' (')[0]}. {fix}") from None
    # Accepted sockets inherit this. Without it, a token can sit for 40 ms behind the one before.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener, f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"


def _is_listening(host: str, port: int, family: socket.AddressFamily) -> bool:
    """macOS lets a server bind 127.0.0.1 beside another on 0.0.0.0, whose clients it then takes."""
    with contextlib.suppress(OSError), socket.socket(family) as probe:
        # This fails for an address that is not this machine's, so no other is contacted.
        probe.bind((host, 0))
        probe.settimeout(_PROBE_SECONDS)
        probe.connect((host, port))
        return True
    return False
