"""The server outlasts clients that stall, and a shortage of file descriptors."""

import contextlib
import errno
import resource
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import psutil
import pytest

from omlx.core import devices
from omlx.core.cache import files
from omlx.core.errors import OmlxError
from omlx.server import connections, middleware
from omlx.server.client import daemon
from omlx.server.client.http import Client
from support.engine import words
from support.models import SPECIAL, custom_model
from support.server import OMLX, eventually

# SystemExit passes every handler of a request's failure, as the thread's death would.
FATAL = f"""
class Model(llama.Model):
    def __call__(self, inputs, cache):
        if (inputs == {len(SPECIAL) + ord("~")}).any().item():
            raise SystemExit
        return super().__call__(inputs, cache)
"""
HEAD = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\n"


def connect(url):
    return socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=60)


def complete(url, prompt="Hi"):
    return Client(url, timeout=60).post("/v1/completions", {"prompt": prompt, "max_tokens": 2})


def shortage(*args):
    raise OSError(errno.EMFILE, "Too many open files")


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux can limit another process")
def test_idle_connections_leave_a_server_running_and_a_dead_engine_ends_it_with_an_error(tmp_path):
    command = [OMLX, "serve", custom_model(tmp_path / "fatal", FATAL), "--trust-remote-code", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server, contextlib.ExitStack() as stack:
        stack.callback(server.kill)
        url = eventually(daemon.running)[1]["url"]
        psutil.Process(server.pid).rlimit(resource.RLIMIT_NOFILE, (128, 128))
        for _ in range(300):
            stack.enter_context(connect(url))
        assert complete(url)["usage"]["completion_tokens"] == 2
        with pytest.raises(Exception, match="The engine stopped"):
            complete(url, "~")
        assert server.wait(60) == 1


def test_a_reading_or_a_turn_that_finds_no_descriptor_does_not_end_the_engine(served, monkeypatch):
    core, turns = served.server.service.engine._core, []
    with monkeypatch.context() as patch:
        patch.setattr(psutil, "virtual_memory", shortage)
        assert core.worker.device.ceiling() > 0
        patch.setattr(core, "step", lambda: turns.append(1) or shortage())
        eventually(lambda: len(turns) > 2)
    assert complete(served.url)["usage"]["completion_tokens"] == 2


def test_a_cache_file_that_cannot_be_opened_just_now_is_kept(tiny, rigs, home, monkeypatch):
    rig = rigs(tiny())
    cold = rig.ask(words(600))
    rig.restart()
    before = {file: file.stat().st_ino for file in home.rglob("*.safetensors")}
    monkeypatch.setattr(files, "read", shortage)
    assert rig.ask(words(600)).tokens == cold.tokens
    rig.restart()
    assert {file: file.stat().st_ino for file in home.rglob("*.safetensors")} == before


@pytest.mark.parametrize("rest", [b"Content-Length: 99\r\n\r\n{", b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n"])
def test_a_body_that_stalls_gets_a_408_and_frees_its_queue_slot(served, monkeypatch, rest):
    monkeypatch.setattr(middleware, "BODY_SECONDS", 0.2)
    with contextlib.ExitStack() as stack:
        stalled = [stack.enter_context(connect(served.url)) for _ in range(8 + middleware.MAX_WAITING)]
        for each in stalled:
            each.sendall(HEAD + rest)
        assert {each.recv(12) for each in stalled} == {b"HTTP/1.1 408"}
        monkeypatch.undo()
        assert complete(served.url)["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize("sent", [b"", HEAD])
def test_a_connection_that_never_finishes_its_headers_is_closed(served, monkeypatch, sent):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.2)
    with connect(served.url) as silent, contextlib.suppress(ConnectionResetError):
        silent.sendall(sent)
        assert silent.recv(1) == b""


def test_a_limit_on_open_files_that_mlx_lm_cannot_start_under_is_named(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 1024))
    monkeypatch.setattr(resource, "setrlimit", shortage)
    with pytest.raises(OmlxError, match="hard limit here is 1,024"):
        devices.prepare()
