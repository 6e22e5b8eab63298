"""Chooses what drafts for a model, besides n-gram lookup: a draft model, a prediction head or neither."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from omlx.core.engine.memory_model import MemoryModel
from omlx.core.engine.request import Model
from omlx.core.errors import ModelUnusable
from omlx.core.models import heads
from omlx.core.models.fingerprint import fingerprint
from omlx.core.models.heads import HeadInfo
from omlx.core.models.info import ModelInfo, share_vocabulary

log = logging.getLogger(__name__)


class Measurer(Protocol):
    def measure(self, info: ModelInfo) -> MemoryModel: ...

    def measure_head(self, head: HeadInfo, info: ModelInfo) -> MemoryModel: ...


@dataclass(frozen=True)
class DraftChooser:
    """Each method changes a model that has not been loaded yet, and adds to its `memory` what it chose."""

    measurer: Measurer
    model_dirs: Sequence[Path]
    capacity: int

    def choose(self, model: Model, given: ModelInfo | None, must_fit: bool = True) -> None:
        """`given` is what --draft-model names. With `must_fit`, a given head that cannot be used is an error."""
        if given and given.kind != "head" and self._use_draft_model(model, given):
            model.why_no_head = "The draft model takes its place."
        elif not (given and given.kind == "head" and self._use_given_head(model, given, must_fit)):
            self._use_own_head(model)

    def _use_draft_model(self, model: Model, draft: ModelInfo) -> bool:
        if draft.path.resolve() == model.info.path:
            return False
        memory = self.measurer.measure(draft)
        if memory.max_positions == 1 or not share_vocabulary(draft, model.info):
            names = draft.name, model.info.name
            log.warning("%s cannot draft for %s: it needs the same tokenizer and known layers.", *names)
            return False
        model.draft = Model(draft, fingerprint(draft), memory, draft.context_length)
        model.memory, model.uses_given_draft = model.memory.with_draft(memory), True
        return True

    def _use_given_head(self, model: Model, given: ModelInfo, must_fit: bool) -> bool:
        try:
            head = heads.stand_alone(given)
            model.memory, model.head, model.uses_given_draft = self._memory_with(head, model), head, True
        except ModelUnusable as error:
            if must_fit:
                raise ModelUnusable(f"{error} Or leave out --draft-model.") from error
            log.warning("--draft-model does not apply to %s. %s", model.info.name, error)
        return model.uses_given_draft

    def _use_own_head(self, model: Model) -> None:
        """Nobody asked for this head, so nothing about it may keep the model from running."""
        try:
            if not (head := heads.find_head(model.info, self.model_dirs)):
                model.why_no_head = heads.why_none(model.info)
                return
            memory = self._memory_with(head, model)
            if memory.longest_context(self.capacity, 2) < 2:
                raise ModelUnusable("The model and its head do not fit under the memory ceiling together.")
            model.memory, model.head = memory, head
        except ModelUnusable as error:
            model.why_no_head = str(error)
            log.warning("%s runs without its prediction head. %s", model.info.name, error)

    def _memory_with(self, head: HeadInfo, model: Model) -> MemoryModel:
        if cause := heads.why_unfit(head, model.info):
            raise ModelUnusable(
                f"The prediction head {head.name!r} does not fit {model.info.name!r}: {cause}. "
                "Use a head that was made for this model."
            )
        return model.memory.with_head(self.measurer.measure_head(head, model.info))
