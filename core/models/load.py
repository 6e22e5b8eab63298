"""A language model's modules, from its folder."""

from collections.abc import Iterator
from contextlib import contextmanager

import mlx.nn as nn
from mlx_lm.utils import load_model

from omlx.core.errors import ModelUnusable
from omlx.core.models.info import ModelInfo


def load_lazily(info: ModelInfo, trust_remote_code: bool) -> nn.Module:
    """Read the headers and build the model. No weight is read until it is evaluated."""
    if info.config.get("model_file") and not trust_remote_code:
        raise ModelUnusable(
            f"Model {info.name!r} needs its own Python code to run. If you trust it, pass --trust-remote-code."
        )
    with blaming(info):
        model: nn.Module = load_model(info.path, lazy=True, trust_remote_code=trust_remote_code)[0]
    return model


@contextmanager
def blaming(info: ModelInfo) -> Iterator[None]:
    """Turns what mlx-lm raises for weights that do not fit their architecture into a message."""
    try:
        yield
    except (ValueError, TypeError, LookupError, RuntimeError, OSError, ArithmeticError) as error:
        cause = " ".join(str(error).split())[:200]
        raise ModelUnusable(
            f"Model {info.name!r} does not load: {cause}. Its files may not match its config.json: download it again."
        ) from error
