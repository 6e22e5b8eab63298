"""The server's tool loop. tests/cli/chat/test_mcp.py covers its answers and the failures of MCP servers."""

import json
import socket
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import support
from support.protocols import CHAT
from support.server import eventually, serving

PICTURE = {"type": "function", "function": {"name": "calc__picture"}}


@pytest.fixture(scope="module")
def served(cast, tmp_path_factory):
    config = tmp_path_factory.mktemp("mcp") / "mcp.json"
    script = Path(support.__file__).with_name("mcp_server.py")
    config.write_text(json.dumps({"mcpServers": {"calc": {"command": sys.executable, "args": [str(script)]}}}))
    with serving(model_dir=(cast,), mcp_config=config, api_key="unused") as served:
        yield served


def test_a_disconnect_cancels_the_round_and_is_no_failure(served, stream, submitted, caplog):
    body = json.dumps(CHAT.body("babbler", max_tokens=30000) | {"stream": stream, "mcp": True})
    with socket.create_connection(("127.0.0.1", urlsplit(served.url).port)) as client:
        head = (
            f"POST {CHAT.path} HTTP/1.1\r\nHost: localhost\r\nX-Api-Key: unused\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        client.sendall((head + body).encode())
        eventually(lambda: submitted and submitted[0].num_output)
    eventually(lambda: submitted[0].outcome and not served.server.lifecycle.num_active)
    # The event loop logs a failure before it answers anything else.
    served.status()
    assert submitted[0].outcome == "cancelled" and not [record for record in caplog.records if record.exc_info]


def test_tools_that_are_not_allowed_stay_barred_in_later_rounds(served, submitted):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [PICTURE]}}
    body = CHAT.body("plain", max_tokens=2000) | {"tool_choice": choice, "parallel_tool_calls": False}
    said = CHAT.ask(served, body | {"temperature": 0, "extra_body": {"mcp": True}})
    assert [call["name"] for call in said.raw.choices[0].message.mcp_calls] == ["calc__picture"]
    assert said.text == "Hello there." and [request.parser.constrained for request in submitted] == [True, True]
