"""The loop of every rank but 0. It schedules nothing, and does what `leader.py` orders."""

import functools
import logging
import time
from typing import Any, cast

from omlx.core.cache import maintenance
from omlx.core.cache.checkpoints import CheckpointPlan
from omlx.core.cache.counts import Counts
from omlx.core.cache.labels import ConversationLabel
from omlx.core.config.settings import Settings
from omlx.core.distributed.communicator import Communicator
from omlx.core.distributed.rank import Rank, ShardPool
from omlx.core.engine.memory_model import NUM_CHECKPOINTS
from omlx.core.engine.model_runner import ModelRunner
from omlx.core.engine.request import Model, Request
from omlx.core.engine.scheduler import Batch
from omlx.core.errors import OmlxError
from omlx.core.models.info import ModelInfo
from omlx.core.parsing.output_parser import OutputParser
from omlx.core.types.events import Logprob
from omlx.core.types.prompt import Prompt
from omlx.core.types.sampling import SamplingParams

log = logging.getLogger(__name__)


class _Mirror(Request):
    """Its tokens come from rank 0. It still draws one, which runs the same collectives as rank 0's draw."""

    batch: Batch | None = None

    @property
    def is_constrained(self) -> bool:
        return False

    def accept(self, token: int, logprob: Logprob | None) -> None:
        pass


class Follower(Rank):
    def __init__(self, link: Communicator, info: ModelInfo, settings: Settings) -> None:
        super().__init__(settings, link, functools.partial(ShardPool, link=link, info=info))
        self._settings = settings
        self._model = Model(self.pool.info, self.pool.weights, self.pool.memory, info.context_length)
        self._mirrors: dict[str, _Mirror] = {}

    def follow(self) -> None:
        """Returns once rank 0 has stopped and the cache is saved. Raises Fatal."""
        while True:
            report = self.report()
            verb, news, (ram_bytes, room), arguments = self.link.gather([report, None])[0][1]
            if verb == "stop":
                return self.close()
            self._keep_under(ram_bytes + room)
            self.device.set_limits(report["ceiling"], room, 0)
            if verb == "begin":
                self._begin(*news[0], *arguments)
            elif news:
                self._step(self.pool.runner(self._model), verb, [self._mirror(*each) for each in news], arguments)
            else:
                self._attend(verb, arguments)
            if self.ram and self.ram.has_work:
                self.ram.write_back(room)

    def _keep_under(self, budget: int) -> None:
        """Rank 0's ledger counts for all, and has left this much for the RAM cache."""
        if self.ram and self.ram.nbytes > budget:
            self.ram.spill(self.ram.nbytes - budget)
            if self.ram.is_spilling:
                self.flush()
            self.ram.drop_checkpoints(self.ram.nbytes - budget, NUM_CHECKPOINTS - 1)

    def _mirror(self, request_id: str, tokens: list[int]) -> _Mirror:
        self._mirrors[request_id].tokens.extend(tokens)
        return self._mirrors[request_id]

    def _begin(
        self,
        request_id: str,
        tokens: list[int],
        num_prompt: int,
        history_end: int,
        max_tokens: int,
        topic: dict[str, str],
        background: bool,
    ) -> None:
        prompt, reply = Prompt(tokens[:num_prompt], history_end=history_end), cast(OutputParser, None)
        self._mirrors[request_id] = _Mirror(
            self._model,
            prompt,
            reply,
            SamplingParams(temperature=0),
            max_tokens,
            topic=ConversationLabel(**topic),
            background=background,
        )
        request, runner = self._mirror(request_id, tokens[num_prompt:]), self.pool.runner(self._model)
        request.id = request_id
        runner.begin(request, runner.cache.plan(request.tokens, allow_truncate=background))

    def _step(self, runner: ModelRunner, verb: str, requests: list[_Mirror], arguments: list[Any]) -> None:
        request, batch = requests[-1], requests[0].batch or Batch(self._model)
        batch.requests = list(requests)
        match verb, arguments:
            case "restore", []:
                runner.restore(request)
            case "prefill", [num_tokens, mark]:
                runner.marks(request).clear()
                runner.marks(request).update(
                    {request.num_computed + num_tokens: CheckpointPlan(**mark)} if mark else {}
                )
                runner.prefill(request, num_tokens)
            case "join", []:
                batch.requests.pop()
                runner.join(request, batch)
                request.batch = batch
            case "decode", []:
                runner.decode(batch)
                runner.sync(batch)
            case "leave", [rows]:
                runner.leave(batch, [requests[row] for row in rows])
            case "release", []:
                runner.release(self._mirrors.pop(request.id))
                runner.cache.record(request.tokens, Counts())
            case "drop", [with_batch]:
                runner.drop(self._mirrors.pop(request.id), batch if with_batch else None)

    def _attend(self, verb: str, arguments: list[Any]) -> None:
        match verb, arguments:
            case "rest", [seconds]:
                time.sleep(seconds)
            case "load", []:
                self.pool.worker(self._model)
            case "unload", []:
                self.pool.unload(self._model)
            case "clear", [titles]:
                self._clear_both_tiers(titles)

    def _clear_both_tiers(self, titles: list[str] | None) -> None:
        self.clear(titles)
        if self.disk:
            self.disk.drain()
            try:
                with maintenance.opened(self._settings.cache_dir, None) as store:
                    if titles is None:
                        maintenance.clear(store)
                    else:
                        maintenance.forget(store, titles)
            except OmlxError as error:
                log.warning("%s", error)
