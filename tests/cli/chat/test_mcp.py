import functools
import json
import shutil
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import openai
import psutil
import pytest
from click.testing import CliRunner

import support
from omlx.cli.chat import conversations
from omlx.cli.main import main
from omlx.core.errors import OmlxError
from omlx.server.client import daemon
from omlx.server.client.http import Client
from omlx.server.mcp.client import _qualified_name
from omlx.server.mcp.tool_loop import MAX_ROUNDS
from support.server import eventually, has_ended, omlx, serving
from support.terminal import on_terminal

SCRIPT = Path(support.__file__).with_name("mcp_server.py")
QUESTION = [{"role": "user", "content": "2 + 3?"}]


def results():
    return [message["content"] for message in conversations.last().messages if message["role"] == "tool"]


@pytest.fixture(scope="module")
def remote():
    """The URL of the test server, over HTTP."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, SCRIPT, str(listener.fileno())]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as process:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            process.kill()


@pytest.fixture(scope="module")
def served(models, mcp_config, remote):
    config = mcp_config(
        calc={"env": {"UNIT": "${NO_SUCH_UNIT:- apples}"}},
        web={"url": f"{remote}/mcp", "headers": {"X-User": "Ada"}},
        old={"url": f"{remote}/legacy/sse", "type": "sse"},
        lost={"url": f"{remote}/nowhere"},
        absent={"command": "no-such-program"},
        broken={"command": "sh", "args": ["-c", "echo No token. >&2"]},
        mute={"command": "sh", "args": ["-c", "cat >&2"], "timeout": 0.2},
        off={"disabled": True},
    )
    with serving(model_dir=(models,), mcp_config=config, api_key="unused") as server:
        yield server


def execute(served, name, **arguments):
    result = Client(served.url, "unused").post("/v1/mcp/execute", {"name": name, "arguments": arguments})
    return result["content"], result["is_error"]


def test_servers_that_fail_are_reported_and_the_rest_are_listed(served):
    tools = {tool["name"]: tool for tool in served.owner.get("/v1/mcp/tools")["tools"]}
    assert (tools["web__add"]["server"], tools["web__add"]["description"]) == ("web", "Add two numbers.")
    assert tools["calc__add"]["parameters"]["required"] == ["a", "b"]
    servers = {server["name"]: server for server in served.owner.get("/v1/mcp/servers")["servers"]}
    states = {name: server["state"] for name, server in servers.items()}
    assert states == dict.fromkeys(("calc", "web", "old"), "connected") | dict.fromkeys(
        ("lost", "absent", "broken", "mute"), "failed"
    )
    assert "Cannot run no-such-program" in servers["absent"]["error"]
    assert "No token." in servers["broken"]["error"]
    assert "no answer in 0.2 s" in servers["mute"]["error"]


def test_tools_run_over_every_transport(served):
    sums = [execute(served, f"{server}__add", a=2, b=3) for server in ("calc", "web", "old")]
    assert sums == [("5 apples", False), ("5", False), ("5", False)]
    assert execute(served, _qualified_name("web", "who.am/i")) == ("Ada", False)
    assert "image/png content" in execute(served, "calc__picture")[0]
    assert execute(served, "calc__add", a="two")[1]
    with pytest.raises(OmlxError, match="no tool 'add'"):
        execute(served, "add")


def test_a_hang_or_a_crash_fails_one_call_and_leaves_no_process(served, monkeypatch):
    grandchild = psutil.Process(int(execute(served, "calc__spawn")[0]))
    with monkeypatch.context() as patch:
        for connection in served.server._mcp_client.connections[:2]:
            patch.setattr(connection.config, "timeout", 0.1)
            assert "no answer in 0.1 s" in execute(served, f"{connection.name}__hang")[0]
    assert execute(served, "calc__crash") == ("The MCP server 'calc' failed: Connection closed.", True)
    eventually(lambda: has_ended(grandchild))
    assert [execute(served, f"{server}__add", a=1, b=1)[0] for server in ("calc", "web")] == ["2 apples", "2"]


def test_a_request_that_opts_in_gets_the_same_answer_plain_and_streamed(served):
    request = {"model": "caller", "messages": QUESTION, "extra_body": {"mcp": True}}
    plain = served.openai.chat.completions.create(**request)
    with served.openai.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    for reply in (plain, streamed):
        choice = reply.choices[0]
        assert (choice.message.content, choice.finish_reason) == ("~Done.\n\nDone.", "stop")
        assert not choice.message.tool_calls
        (call,) = choice.message.mcp_calls
        assert (call["name"], json.loads(call["arguments"]), call["content"]) == (
            "calc__add",
            {"a": 2, "b": 3},
            "5 apples",
        )
    assert plain.usage.total_tokens == streamed.usage.total_tokens
    unasked = served.openai.chat.completions.create(model="caller", messages=QUESTION)
    assert "mcp_calls" not in unasked.choices[0].message.model_extra
    assert unasked.usage.prompt_tokens < 50 < plain.usage.prompt_tokens


def test_the_loop_is_bounded_in_rounds_and_tokens(served):
    def ask(**fields):
        return served.openai.chat.completions.create(
            model="looper", messages=QUESTION, extra_body={"mcp": True}, **fields
        )

    assert len(ask().choices[0].message.mcp_calls) == MAX_ROUNDS
    cut = ask(max_tokens=40)
    assert (cut.usage.completion_tokens, cut.choices[0].finish_reason) == (40, "length")
    assert len(cut.choices[0].message.mcp_calls) == 1
    with pytest.raises(openai.BadRequestError, match="n cannot be combined with mcp"):
        ask(n=2)


def test_an_overflow_in_a_later_round_is_reported_plain_and_streamed(served, models):
    create = functools.partial(served.openai.chat.completions.create, messages=QUESTION, extra_body={"mcp": True})
    config = shutil.copytree(models / "looper", models / "narrow") / "config.json"
    window = create(model="looper", max_tokens=1).usage.prompt_tokens + 60
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": window}))
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        create(model="narrow")
    stream = create(model="narrow", stream=True)
    with pytest.raises(openai.APIError, match="maximum context length"):
        list(stream)


def test_without_a_key_only_the_owner_may_run_tools(models, mcp_config, remote):
    with serving(model_dir=(models,), mcp_config=mcp_config(calc={"url": f"{remote}/mcp"})) as served:
        call = {"name": "calc__add", "arguments": {"a": 2, "b": 3}}
        with pytest.raises(OmlxError, match="OMLX_API_KEY"):
            Client(served.url).post("/v1/mcp/execute", call)
        with pytest.raises(openai.PermissionDeniedError):
            served.openai.chat.completions.create(model="caller", messages=QUESTION, extra_body={"mcp": True})
        assert served.owner.post("/v1/mcp/execute", call)["content"].startswith("5")


def test_a_server_without_a_config_says_so():
    with serving() as server, pytest.raises(OmlxError, match="--mcp-config"):
        Client(server.url).post("/v1/chat/completions", {"messages": QUESTION, "mcp": True})


def test_run_with_yes_is_bounded_and_keeps_the_engine(models, mcp_config, remote):
    CliRunner().invoke(main, ["run", str(models / "looper"), "Hi"])
    engine = daemon.running()[1]["pid"]
    config = mcp_config(calc={"url": f"{remote}/mcp"}, absent={"command": "no-such-program"})
    done = CliRunner().invoke(main, ["run", str(models / "looper"), "2 + 3?", "--mcp-config", str(config), "--yes"])
    assert (done.exit_code, results()) == (0, ["5"] * MAX_ROUNDS)
    assert "'absent' failed" in done.stderr
    assert "must now answer" in done.stderr
    assert daemon.running()[1]["pid"] == engine


def test_run_refuses_a_call_when_it_cannot_ask(models, mcp_config, remote):
    config = mcp_config(calc={"url": f"{remote}/mcp"})
    done = omlx("run", models / "caller", "2 + 3?", "--mcp-config", config, start_new_session=True)
    assert done.returncode == 1
    assert done.stderr.endswith("there is no terminal to ask on. Add --yes to run tools without asking.\n")


def test_run_asks_on_the_terminal_when_stdin_is_piped_and_a_kill_leaves_no_process(models, mcp_config):
    stubborn = "trap '' TERM; sleep 600 & exec \"$@\""
    config = mcp_config(calc={"command": "sh", "args": ["-c", stubborn, "sh", sys.executable, str(SCRIPT)]})
    with on_terminal("run", models / "looper", "--mcp-config", config, stdin=subprocess.PIPE) as run:
        run.process.stdin.write(b"y\ny\n")
        run.process.stdin.close()
        assert 'calc__add {"a": 2, "b": 3}' in run.until("[y/N]")
        run.type("\r")
        assert "  5" not in run.until("[y/N]")
        run.type("y\r")
        assert "  5" in run.until("[y/N]")
        children = psutil.Process(run.process.pid).children(recursive=True)
        servers = [child for child in children if "omlx.server" not in child.cmdline()]
        assert "sleep" in [child.name() for child in servers]
        run.process.send_signal(signal.SIGKILL)
        eventually(lambda: all(map(has_ended, servers)))


def test_an_interrupted_call_leaves_a_chat_that_goes_on(models, mcp_config, remote):
    with on_terminal("run", models / "caller", "--mcp-config", mcp_config(calc={"url": f"{remote}/mcp"})) as chat:
        assert "calc__add" in chat.prompt()
        for answer in ("\x03", "n\r", "y\r"):
            chat.type("2 + 3?\r")
            chat.until("[y/N]")
            chat.type(answer)
            chat.prompt()
    assert results() == ["Interrupted.", "The user declined this call.", "5"]


def test_names_stay_distinct_and_callable():
    pairs = [("a", "b__c"), ("a__b", "c"), ("a_", "b"), ("a", "_b"), ("a", "x.y"), ("a", "x_y"), ("é", "x"), ("è", "x")]
    names = {_qualified_name(*pair) for pair in [*pairs, ("a", "x" * 70), ("a", "x" * 71)]}
    assert len(names) == len(pairs) + 2
    assert all(name.isascii() and name.isidentifier() and len(name) <= 64 for name in names)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{", "is not JSON"),
        ('{"tools": {}}', "must have the form"),
        ('{"mcpServers": {"a": {}}}', 'mcpServers.a in .*: Give either "command" or "url"'),
        ('{"mcpServers": {"a": {"command": "x", "args": "y"}}}', r"mcpServers\.a\.args"),
        ('{"mcpServers": {"a": {"url": "http://${NO_SUCH_HOST}"}}}', "NO_SUCH_HOST is not set"),
    ],
)
def test_a_bad_config_names_its_fault(tmp_path, text, words):
    (tmp_path / "mcp.json").write_text(text, encoding="utf-16")
    threads = set(threading.enumerate())
    with pytest.raises(OmlxError, match=words), serving(mcp_config=tmp_path / "mcp.json"):
        pass
    assert set(threading.enumerate()) <= threads
