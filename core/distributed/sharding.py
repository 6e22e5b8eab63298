"""How a model is divided among the ranks."""

from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.utils import sharded_load

from omlx.core.cache.layers import KVLayout
from omlx.core.config.settings import Settings
from omlx.core.errors import ModelUnusable, short_message
from omlx.core.models.adapter import adapt
from omlx.core.models.files import INDEX
from omlx.core.models.info import ModelInfo
from omlx.core.models.loader import globbable, load_lazily, wrap_load_errors

_HEADS = ("num_attention_heads", "linear_num_key_heads", "linear_num_value_heads")


class _Unfit(Exception):
    """The message completes "since"."""


@dataclass(frozen=True)
class Split:
    """Tensor parallel gives each rank a slice of every layer, and a pipeline some whole layers."""

    info: ModelInfo
    group: mx.distributed.Group
    is_pipeline: bool
    settings: Settings

    @property
    def name(self) -> str:
        return "pipeline" if self.is_pipeline else "tensor parallel"

    def build(self) -> nn.Module:
        """This rank's shard, with no weight read."""
        model = load_lazily(self.info, self.settings.trust_remote_code)
        try:
            self._stage(model) if self.is_pipeline else self._slice(model)
            KVLayout(adapt(model))
        except (ValueError, AssertionError, ArithmeticError, AttributeError, TypeError) as error:
            raise _Unfit(f"its layers do not divide that way ({short_message(error)})") from error
        return model

    def load(self) -> nn.Module:
        """All ranks must call this together."""
        groups = (self.group, None) if self.is_pipeline else (None, self.group)
        trust = {"trust_remote_code": self.settings.trust_remote_code}
        with wrap_load_errors(self.info), globbable(self.info.path) as folder:
            # Left to itself, it trusts a tokenizer's code.
            model: nn.Module = sharded_load(str(folder), *groups, tokenizer_config=trust, **trust)[0]
        return model

    def _slice(self, model: nn.Module) -> None:
        size, config = self.group.size(), self.info.text_config
        if not hasattr(model, "shard"):
            raise _Unfit("mlx-lm has none for its architecture")
        # mlx-lm rounds these down, and may then compute nonsense without an error.
        for key in _HEADS:
            if (config.get(key) or 0) % size:
                raise _Unfit(f"its {config[key]} heads do not divide by {size}")
        if (num_kv_heads := config.get("num_key_value_heads") or size) % size and size % num_kv_heads:
            raise _Unfit(f"its {num_kv_heads} KV heads do not divide by {size}")
        model.shard(self.group)

    def _stage(self, model: nn.Module) -> None:
        if not hasattr(getattr(model, "model", None), "pipeline"):
            raise _Unfit("mlx-lm has none for its architecture")
        if self.settings.kv_bits:
            raise _Unfit("mlx-lm's stages cannot hold quantised KV (--kv-bits)")
        if len(model.layers) < self.group.size():
            raise _Unfit(f"it has only {len(model.layers)} layers")
        if not (self.info.path / INDEX).exists():
            raise _Unfit(f"it has no {INDEX}, which `mlx_lm.convert` writes")
        model.model.pipeline(self.group)


def choose(info: ModelInfo, group: mx.distributed.Group, settings: Settings) -> tuple[Split, nn.Module]:
    """Tensor parallel if the model allows it, and else a pipeline; and the shard that it built to tell."""
    reasons = []
    for is_pipeline in (True,) if settings.pipeline else (False, True):
        split = Split(info, group, is_pipeline, settings)
        try:
            return split, split.build()
        except _Unfit as reason:
            reasons.append(f"No {split.name}, since {reason}.")
    fix = "Use another model or " + ("leave out --pipeline." if settings.pipeline else "another number of hosts.")
    raise ModelUnusable(f"Model {info.name!r} cannot be split over {group.size()} ranks. {' '.join(reasons)} {fix}")
