"""Finding the model that a command names."""

from omlx.core.models.find import find
from omlx.core.models.info import ModelInfo
from omlx.core.settings import Settings


def ensure_model(name: str, settings: Settings) -> ModelInfo:
    return find(name, settings.model_dir, allow_path=True)
