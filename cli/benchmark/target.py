"""The servers that a benchmark measures, and prompts of a given length for each of them."""

import contextlib
import os
import random
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tomlkit

from omlx.cli.benchmark.timer import Messages, RequestRefused, Timer
from omlx.core.config.settings import Settings, read_config
from omlx.core.errors import OmlxError
from omlx.core.text import last_line
from omlx.server.client import address
from omlx.server.client.http import Client, Unreachable

SAMPLING = {"temperature": 0, "ignore_eos": True}
# The decoding settings in an omlx server's status. Other servers do not report them.
DECODING = ("speculation", "draft_model", "kv_bits")

# Each word has four letters and is one token in common vocabularies, so the word count sets a prompt's length.
_WORDS = (
    "time year work life hand part case week home room area book word side kind head game line city name team idea "
    "body face door girl food land road tree fire rain wind ship star gold wall fish bird song lake hill moon snow"
)
_TASK = "\nNow write a very long story in ten chapters, with much detail."
_NUM_UNIQUE_WORDS = 8
_NUM_PROBE_WORDS = 100
_WARM_UP_TOKENS = 8
_STOP_SECONDS = 120


class TemporaryServer:
    """An `omlx serve` process with the user's settings, but with its own home, cache and port."""

    def __init__(self, home: Path, model: str, flags: list[str], speculation: bool) -> None:
        self.key = secrets.token_hex(16)
        self._home = home
        self._variables = {
            "OMLX_HOME": str(home),
            "OMLX_API_KEY": self.key,
            "OMLX_MCP_CONFIG": "",
            "OMLX_NO_SPECULATION": "false" if speculation else "true",
        }
        own = ["--host=127.0.0.1", "--port=0", f"--paged-ssd-cache-dir={home / 'cache'}"]
        self._command = [sys.executable, "-P", "-m", "omlx.cli", "serve", *flags, *own, "--", model]
        self._process: subprocess.Popen[bytes] | None = None

    def restart(self, keep_cache: bool) -> str:
        """Start a new process, and return its URL once it answers."""
        self.stop()
        if not keep_cache:
            shutil.rmtree(self._home / "cache", ignore_errors=True)
        output = self._home / "output"
        with output.open("wb") as file:
            self._process = subprocess.Popen(
                self._command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=os.environ | self._variables
            )
        while self._process.poll() is None:
            with contextlib.suppress(Unreachable):
                return str(Client(address.socket_path(self._home / "state")).get("/omlx/identity")["url"])
            time.sleep(0.05)
        reason = last_line(output.read_text(errors="replace")).removeprefix("Error: ")
        raise OmlxError(f"The server to be measured did not start: {reason or 'it gave no reason.'}")

    def stop(self, seconds: float = _STOP_SECONDS) -> None:
        if self._process:
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(seconds)
            self._process.kill()
            self._process.wait()


@contextlib.contextmanager
def temporary_server(model: str, flags: list[str], speculation: bool, settings: Settings) -> Iterator[TemporaryServer]:
    # The home is next to the user's cache, so that the same disk is measured. /tmp is often in RAM.
    parent = next(folder for folder in settings.cache_dir.parents if folder.is_dir())
    with tempfile.TemporaryDirectory(prefix="omlx-bench-", dir=parent if os.access(parent, os.W_OK) else None) as home:
        # MCP servers would be started for nothing, and a pinned model would be loaded and counted in the peak.
        config = {key: value for key, value in read_config().items() if key.replace("-", "_") != "mcp_config"}
        for table in config.get("models", {}).values():
            table.pop("pin", None)
        Path(home, "config.toml").write_text(tomlkit.dumps(config), encoding="utf-8")
        server = TemporaryServer(Path(home), model, flags, speculation)
        try:
            yield server
        finally:
            server.stop(seconds=0)


class Target:
    """A server to measure. `server` is set if the benchmark started it, and so can restart it."""

    def __init__(self, timer: Timer, server: TemporaryServer | None = None) -> None:
        self.timer = timer
        self.server = server
        self.name = "omlx" if server else timer.url.partition("://")[2]
        self.window: int | None = None
        self.min_tokens = _NUM_UNIQUE_WORDS + len(_TASK.split())
        self._tokens_per_word = 1.0

    def prepare(self) -> dict[str, Any]:
        """Choose the model, warm the server up, calibrate the prompt length, and return the server's description."""
        self._read_model_card()
        try:
            self.warm_up()
        except RequestRefused:
            # The server may have refused this non-standard field.
            del self.timer.options["ignore_eos"]
        short, long = (
            self.timer.time(_prompt(count), _WARM_UP_TOKENS).prompt_tokens for count in (0, _NUM_PROBE_WORDS)
        )
        if short and long and long > short:
            self.min_tokens, self._tokens_per_word = short, (long - short) / _NUM_PROBE_WORDS
        return self._describe()

    def warm_up(self) -> None:
        self.timer.time(_prompt(0), _WARM_UP_TOKENS)

    def prompt(self, num_tokens: int) -> Messages:
        """Return a prompt of about `num_tokens` tokens, whose random first line keeps it out of any cache."""
        return _prompt(max(0, round((num_tokens - self.min_tokens) / self._tokens_per_word)))

    def restart(self, keep_cache: bool) -> None:
        if self.server:
            url = self.server.restart(keep_cache)
            self.timer = Timer(url, self.timer.model, self.server.key, **self.timer.options)
            self.warm_up()

    def peak_memory(self) -> int | None:
        """Return the peak memory since the last restart. An external server's lifetime peak would mean nothing."""
        return self.timer.get("/omlx/status")["memory"]["measured_peak"] if self.server else None

    def _describe(self) -> dict[str, Any]:
        about = {"name": self.name, "model": self.timer.model, "sampling": self.timer.options}
        with contextlib.suppress(RequestRefused, LookupError, TypeError):
            status = self.timer.get("/omlx/status")
            return about | {"omlx": status["version"], "device": status["device"]["name"], **status["decoding"]}
        return about | dict.fromkeys(("omlx", "device", *DECODING))

    def _read_model_card(self) -> None:
        cards, why = {}, "it lists none"
        try:
            cards = {card["id"]: card for card in self.timer.get("/v1/models")["data"]}
        except (RequestRefused, LookupError, TypeError) as error:
            why = str(error).rstrip(".")
        chat_models = (name for name, card in cards.items() if card.get("kind", "chat") == "chat")
        self.timer.model = self.timer.model or next(chat_models, "")
        if not self.timer.model:
            raise OmlxError(f"Cannot tell which model to ask {self.name} for ({why}). Name one: omlx bench MODEL.")
        card = cards.get(self.timer.model, {})
        self.window = card.get("context_length") or card.get("max_model_len")


def _prompt(num_words: int) -> Messages:
    unique, filler = (
        "".join(f" {word}" for word in random.choices(_WORDS.split(), k=k)) for k in (_NUM_UNIQUE_WORDS, num_words)
    )
    return [{"role": "user", "content": f"Key:{unique}\nWords:{filler}{_TASK}"}]
