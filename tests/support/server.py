"""The real server on a real port, and the `omlx` command as a user runs it."""

import contextlib
import functools
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import anthropic
import openai
import psutil

from omlx.core.config.settings import Settings
from omlx.core.models.info import describe
from omlx.server.client import address
from omlx.server.client.http import Client
from omlx.server.lifecycle import Lifecycle
from omlx.server.port import listen_on
from omlx.server.runtime import Server

OMLX = str(Path(sys.executable).with_name("omlx"))


@dataclass
class Served:
    url: str
    server: Server
    socket: Path

    @property
    def owner(self):
        return Client(self.socket)

    @functools.cached_property
    def anthropic(self):
        return anthropic.Anthropic(base_url=self.url, api_key="unused", max_retries=0)

    @functools.cached_property
    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)

    def status(self):
        return self.owner.get("/omlx/status")


@contextlib.contextmanager
def serving(default=None, **settings):
    """Serve on a thread of this process. Give `model_dir` a tuple of folders to offer more models by name."""
    chosen = Settings(**settings)
    listener, url = listen_on("127.0.0.1", 0)
    server = Server(chosen, Lifecycle("serve", chosen, url))
    folder = tempfile.TemporaryDirectory(dir="/tmp")
    path = Path(folder.name, "engine.sock")
    thread = threading.Thread(target=server.run, args=([listener, address.listen(path)],))
    thread.start()
    try:
        if default:
            server.service.serve(describe(default), default.name)
        yield Served(url, server, path)
    finally:
        server.lifecycle.stop_now()
        thread.join()
        folder.cleanup()


def omlx(*args, stdin=b"", **options):
    """Run the installed command, and return its result with the output decoded."""
    done = subprocess.run([OMLX, *map(str, args)], input=stdin, capture_output=True, timeout=120, **options)
    return subprocess.CompletedProcess(done.args, done.returncode, done.stdout.decode(), done.stderr.decode())


def eventually(condition, seconds=60):
    """Wait for something that another thread or process is doing. The limit only ends a test that has failed."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "It never happened"
        time.sleep(0.01)
    return result


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def free_ports():
    """Return the first of two consecutive free ports, below the system's ephemeral range."""
    for port in range(20000 + os.getpid() % 500 * 20, 32000, 2):
        try:
            with socket.create_server(("127.0.0.1", port)), socket.create_server(("127.0.0.1", port + 1)):
                return port
        except OSError:
            continue
    raise AssertionError("No port is free")
