"""Real ranks on the ring back end, over loopback."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import mlx.core as mx
import openai
import psutil
import pytest

from omlx.server.client.http import Client
from support.models import random_model
from support.server import OMLX, eventually, free_ports

TWO = "127.0.0.1,127.0.0.1"


class Cluster:
    def __init__(self, command, log, **options):
        self._log = log
        with log.open("wb") as stream:
            self.process = subprocess.Popen(command, stdout=stream, stderr=stream, **options)
        found = eventually(
            lambda: re.search(r"Serving .*at (\S+)", self.output) or self.process.poll() is not None, 120
        )
        self.url = None if found is True else found[1]
        self.others = psutil.Process(self.process.pid).children(recursive=True) if self.url else []

    @property
    def output(self):
        return self._log.read_text()

    @property
    def openai(self):
        assert self.url, self.output
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0, timeout=120)

    @property
    def client(self):
        return Client(self.url)

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        return self.process.wait(60)

    def kill(self):
        for process in self.others:
            if process.is_running():
                process.kill()
        self.process.kill()
        self.process.wait()


@pytest.fixture
def clusters(tmp_path):
    """Runs `omlx serve` until it serves or exits."""
    made = []

    def start(folder, *flags, hosts=("--hosts", TWO), launcher=(), **options):
        command = [*launcher, OMLX, "serve", folder, "--port", 0, "--cluster-port", free_ports(), *hosts, *flags]
        made.append(Cluster(list(map(str, command)), tmp_path / f"{len(made)}.log", **options))
        return made[-1]

    yield start
    for cluster in made:
        cluster.kill()


@pytest.fixture
def patched(tmp_path):
    """Makes a launcher that runs some Python in the process of `omlx serve`, before the command itself."""

    def make(code):
        script = tmp_path / "patched.py"
        script.write_text(
            f"import runpy, sys\n{code}\ndel sys.argv[0]\nrunpy.run_path(sys.argv[0], None, '__main__')\n"
        )
        return sys.executable, script

    return make


@pytest.fixture(scope="session")
def divisible(tmp_path_factory):
    """A model of a family, whose vocabulary halves, and with the index that a pipeline needs."""
    parent = tmp_path_factory.mktemp("divisible")

    def make(family):
        if not (parent / family).exists():
            folder = random_model(parent / family, family, vocab_size=260)
            index = {"weight_map": dict.fromkeys(mx.load(str(folder / "model.safetensors")), "model.safetensors")}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        return parent / family

    return make


@pytest.fixture
def ssh(tmp_path):
    """An environment whose `ssh` runs its command here, in another home, as a child of its own."""
    (tmp_path / "bin").mkdir()
    script = f'for last; do :; done\necho "A login banner"\nOMLX_HOME={tmp_path}/far {shutil.which("sh")} -c "$last"\n'
    (tmp_path / "bin/ssh").write_text(f"#!/bin/sh\n{script}")
    (tmp_path / "bin/ssh").chmod(0o755)
    hosts = [{"ssh": "127.0.0.1", "ips": ["127.0.0.1"]}, {"ssh": "far", "ips": ["127.0.0.1"]}]
    (tmp_path / "hosts.json").write_text(json.dumps(hosts))
    env = os.environ | {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    return {"hosts": ("--hostfile", tmp_path / "hosts.json"), "env": env}
