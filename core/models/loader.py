"""A language model's modules, from its folder."""

import copy
import glob
import importlib
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, cast

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.utils import _get_classes, infer_quant_config, load_model

from omlx.core.errors import ModelUnusable, OmlxError, is_shortage, short_message
from omlx.core.models import files
from omlx.core.models.gguf.model import GgufModel
from omlx.core.models.info import ModelInfo, advice
from omlx.core.models.smolvlm import load_smolvlm
from omlx.core.models.vision import VISION_FAMILIES

# Takes a config, and returns the classes of its model and of that model's arguments.
GetClasses = Callable[[dict[str, Any]], tuple[Any, Any]]

_DTYPES = {"U8": mx.uint8, "U32": mx.uint32, "F16": mx.float16, "BF16": mx.bfloat16, "F32": mx.float32}


def load_lazily(info: ModelInfo, trust_remote_code: bool, classes: GetClasses = _get_classes) -> nn.Module:
    """Read the headers and build the model. No weight is read until it is evaluated."""
    if info.config.get("model_file") and not trust_remote_code:
        raise ModelUnusable(
            f"Model {info.name!r} needs its own Python code to run. If you trust it, pass --trust-remote-code."
        )
    with wrap_load_errors(info), globbable(info.path) as folder:
        if VISION_FAMILIES.get(info.architecture) == "smolvlm" and not info.config.get("model_file"):
            return load_smolvlm(folder)
        if info.gguf and files.total_size(files.shards(info.path)) != info.weight_bytes:
            model = _outline(info.gguf)
        else:
            model = load_model(folder, lazy=True, get_model_classes=classes, trust_remote_code=trust_remote_code)[0]
    # A GPU computes in the type of the weights, and the CPU in float32.
    if info.config.get("overflows_float16") and mx.default_device() == mx.gpu:
        model.set_dtype(mx.bfloat16, lambda dtype: dtype == mx.float16)
    return model


def _outline(gguf: GgufModel) -> nn.Module:
    """Build a GGUF model that is not converted yet, with zeros for weights, so that it can be measured.

    It never runs: `while_unchanged` refuses to load a model whose shards are not of their size.
    """
    code = importlib.import_module(f"mlx_lm.models.{gguf.config['model_type']}")
    model: nn.Module = code.Model(code.ModelArgs.from_dict(copy.deepcopy(gguf.config)))
    fill(model, model.sanitize({part.name: mx.zeros(part.shape, _DTYPES[part.dtype]) for part in gguf.parts}))
    return model


def read_tensors(shards: Iterable[Path]) -> dict[str, mx.array]:
    """Return the tensors of safetensors files, each of which is read when it is evaluated."""
    return {name: array for file in shards for name, array in cast(dict[str, mx.array], mx.load(str(file))).items()}


def fill(module: nn.Module, weights: Mapping[str, mx.array]) -> None:
    """Give a module exactly these weights. The shapes of a matrix and of its scales show how it is quantised."""

    def quantization(path: str, layer: nn.Module) -> Any:
        return f"{path}.scales" in weights and infer_quant_config(path, layer, weights)

    nn.quantize(module, class_predicate=quantization)
    module.eval()
    module.load_weights(list(weights.items()))


@contextmanager
def globbable(folder: Path) -> Iterator[Path]:
    """mlx-lm reads a folder's path as a pattern, so one with brackets is given to it through a link."""
    if glob.escape(str(folder)) == str(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "model").symlink_to(folder)
        yield Path(scratch, "model")


def wrap_load_errors(info: ModelInfo) -> AbstractContextManager[None]:
    """Turn what mlx-lm raises for weights that do not fit their architecture into a message."""
    return unusable_on_error(lambda cause: f"Model {info.name!r} does not load: {cause}. {advice(info.path)}")


@contextmanager
def unusable_on_error(describe: Callable[[str], str]) -> Iterator[None]:
    """Raise ModelUnusable in place of a library's error. `describe` makes the message from that error's."""
    try:
        yield
    except Exception as error:  # A model's code can raise anything for a config that it did not expect.
        if isinstance(error, OmlxError) or is_shortage(error):
            raise
        raise ModelUnusable(describe(short_message(error))) from error
