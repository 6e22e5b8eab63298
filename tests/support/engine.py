"""The real step loop, run by hand, so that a test decides what happens between two steps."""

import contextlib
import dataclasses
import functools
import threading
import time

import mlx.core as mx
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.utils import load_model

from omlx.core.config.settings import Settings
from omlx.core.devices.attention import RaggedCache
from omlx.core.engine import speculation
from omlx.core.engine.core import EngineCore
from omlx.core.engine.request import Model, Request
from omlx.core.engine.worker import Worker
from omlx.core.models.fingerprint import fingerprint
from omlx.core.models.info import describe
from omlx.core.service.drafting import DraftChooser
from omlx.core.tokenization.tokenizer import load_chat
from omlx.core.types.conversation import Conversation, Message, Prompt
from omlx.core.types.events import Failed, Finished, Text, Token
from omlx.core.types.sampling import SamplingParams

chat_of = functools.cache(load_chat)


def force_speculation(monkeypatch):
    """Verify every draft. The controller goes by the clock, and tests must not."""
    monkeypatch.setattr(speculation.SpeculationController, "allows", True)
    monkeypatch.setattr(speculation.SpeculationController, "ngram_lengths", speculation._NGRAM_LENGTHS)


def conversation(*texts, system=None):
    """The user and the assistant take turns."""
    turns = [Message(("user", "assistant")[number % 2], text) for number, text in enumerate(texts)]
    return Conversation((*([Message("system", system)] if system else []), *turns))


def words(count, salt=0):
    """Text that is `count` tokens long for the byte tokenizer, and differs from its first character with `salt`."""
    return (chr(65 + salt % 26) + "".join(f" {(salt + 7) * number % 1009}" for number in range(count)))[:count]


def portable(rig):
    """Make a rig run the program and the attention that Metal runs."""
    rig.worker.device.is_portable, rig.worker.device.attention = True, RaggedCache
    return rig


def in_slices(rig):
    """Make a rig run its chunks in the shortest slices: a layer, or a stage of the CPU's program."""
    rig.worker.device.traits = dataclasses.replace(rig.worker.device.traits, slices_chunks=True, paces_layers=True)
    share = rig.scheduler.time_share
    share._pause_seconds = share._decode_seconds = share._plain_seconds = 0
    share.record_decode = lambda *_: None
    return rig


@contextlib.contextmanager
def stalled(monkeypatch, owner, name):
    """Hold every call of a function until the block ends."""
    gate, usual = threading.Event(), getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: gate.wait() and usual(*args))
    try:
        yield
    finally:
        gate.set()


def step_until(rig, is_done):
    """Unlike the rig's own method, this never waits for the disk."""
    while not is_done():
        if not rig.core.step():
            time.sleep(0.001)


def reference(folder, tokens, max_tokens):
    """mlx-lm's greedy tokens and their log-probabilities, on its own unmodified modules."""
    steps = generate_step(mx.array(tokens), load_model(folder)[0], max_tokens=max_tokens)
    pairs = [(token, logprobs[token].item()) for token, logprobs in steps]
    return [token for token, _ in pairs], [logprob for _, logprob in pairs]


@dataclasses.dataclass
class Run:
    request: Request
    events: list

    @property
    def tokens(self):
        return list(self.request.tokens[self.request.num_prompt :])

    @property
    def text(self):
        deltas = [delta for event in self.events if isinstance(event, Token) for delta in event.deltas]
        return "".join(delta.text for delta in deltas if isinstance(delta, Text))

    @property
    def logprobs(self):
        return [event.logprob.value for event in self.events if isinstance(event, Token) and event.logprob]

    @property
    def final(self):
        (final,) = (event for event in self.events if isinstance(event, Finished | Failed))
        assert final is self.events[-1]
        return final

    @property
    def cached(self):
        return self.final.usage.cached_tokens

    @property
    def computed(self):
        return self.request.num_prefilled


class Rig:
    def __init__(self, folder, chunk=None, wake=None, **settings):
        """Without `wake`, loading and the disk block the loop, so that each step does the same on every run."""
        self.folder, self.chunk, self.wake, self.settings = folder, chunk, wake, Settings(**settings)
        self.start()

    def start(self):
        self.worker, self._models = Worker(self.settings, self.wake), {}
        self.core = EngineCore(self.worker, self.settings.max_concurrent_requests)
        self.scheduler, self.queues, self.memory = (
            self.core.scheduler,
            self.core.scheduler.queues,
            self.core.scheduler.memory,
        )
        # A busy machine would otherwise pause chunks and put decoding first, at different steps on each run.
        self.scheduler.time_share._pause_seconds = 3600
        if self.chunk:
            self.scheduler.time_share.max_chunk = self.chunk

    def restart(self):
        self.core.close()
        self.start()

    def crash(self):
        """Lose everything in memory, once the write backlog has drained."""
        self.core.flush()
        self.worker.ram.clear()
        self.restart()

    def model(self, folder=None):
        folder = folder or self.folder
        if folder not in self._models:
            info = describe(folder)
            self._models[folder] = Model(info, fingerprint(info), self.worker.loader.measure(info), info.context_length)
            draft = describe(path) if (path := self.settings.draft_model) and folder == self.folder else None
            if draft and draft.kind == "chat":
                self._models[folder].draft = self.model(path)
            elif not self.settings.no_speculation:
                DraftChooser(self.worker.loader, [], self.worker.device.capacity).choose(self._models[folder], draft)
        return self._models[folder]

    def submit(self, source, max_tokens=6, folder=None, stop=(), background=False, **sampling):
        """Greedy, with log-probabilities, unless told otherwise. `source` is a conversation, text or tokens."""
        chat = chat_of(folder or self.folder)
        if isinstance(source, Conversation):
            prompt = chat.prompt(source)
        else:
            prompt, source = Prompt(chat.encode(source) if isinstance(source, str) else source), None
        settings, events = SamplingParams(**{"temperature": 0, "logprobs": 0, **sampling}), []
        reply = chat.output_parser(source, prompt, stop)
        request = Request(self.model(folder), prompt, reply, settings, max_tokens, background=background)
        self.scheduler.add(request, events.append)
        return Run(request, events)

    def abort(self, run):
        self.scheduler.abort(run.request)

    def preempt(self):
        """Do what the scheduler does when a batch has no memory to grow in."""
        self.core._run(None)
        self.core.clean_up()
        if self.queues.running:
            newest = self.queues.running[-1]
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(self.queues, "must_leave", lambda request: request is newest)
                self.core._run(self.scheduler.schedule())

    def step_until(self, is_done):
        for _ in range(20_000):
            if is_done():
                return
            if not self.core.step():
                self.core.flush()
        raise AssertionError("The loop makes no progress")

    def finish(self):
        self.step_until(lambda: not self.queues.requests)

    def ask(self, *args, **kwargs):
        run = self.submit(*args, **kwargs)
        self.finish()
        if isinstance(run.final, Failed):
            raise run.final.error
        return run
