"""The server's own tool loop. tests/terminal/test_mcp.py runs it against real MCP servers."""

import json
import socket
from urllib.parse import urlsplit

import pytest

from support.protocols import CHAT
from support.server import eventually, serving


@pytest.fixture(scope="module")
def served(cast, tmp_path_factory):
    config = tmp_path_factory.mktemp("mcp") / "mcp.json"
    config.write_text('{"mcpServers": {}}')
    with serving(model_dir=(cast,), mcp_config=config) as served:
        yield served


def test_a_disconnect_cancels_the_round_and_is_no_failure(served, stream, submitted, caplog):
    body = json.dumps(CHAT.body("babbler", max_tokens=30000) | {"stream": stream, "mcp": True})
    with socket.create_connection(("127.0.0.1", urlsplit(served.url).port)) as client:
        head = f"POST {CHAT.path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        client.sendall((head + body).encode())
        eventually(lambda: submitted and submitted[0].num_output)
    eventually(lambda: submitted[0].ended and not served.server.lifecycle.num_active)
    # The event loop logs a failure before it answers anything else.
    served.status()
    assert submitted[0].outcome == "cancelled" and not [record for record in caplog.records if record.exc_info]
