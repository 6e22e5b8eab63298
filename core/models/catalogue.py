"""The catalogue: short names for recommended chat models, with a size to suit the machine's memory."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from omlx.core.units import GB


@dataclass(frozen=True)
class CatalogueEntry:
    """One size of a model. `min_memory` leaves room for an agent's context and for the user's other programs.

    `head` is the hub id of the model's prediction head, if that is published apart.
    """

    hub_id: str
    min_memory: int = 0
    head: str | None = None

    def is_named(self, name: str) -> bool:
        """The publisher may be left out, since a local folder often has only the repository's name."""
        return name in (self.hub_id, self.hub_id.partition("/")[2])


# Each family lists its largest model first. The thresholds lie just under the usual RAM sizes, because Linux reports a
# little less than is installed.
CATALOGUE = {
    "qwen": (
        CatalogueEntry("mlx-community/Qwen3.6-35B-A3B-4bit", 44 * GB, "mlx-community/Qwen3.6-35B-A3B-MTP-4bit"),
        CatalogueEntry("mlx-community/Qwen3.5-9B-4bit", 22 * GB, "mlx-community/Qwen3.5-9B-MTP-4bit"),
        CatalogueEntry("mlx-community/Qwen3.5-4B-MLX-4bit", head="mlx-community/Qwen3.5-4B-MTP-4bit"),
    ),
    "llama": (CatalogueEntry("mlx-community/Llama-3.2-3B-Instruct-4bit"),),
    "gemma": (CatalogueEntry("mlx-community/gemma-4-e4b-it-4bit"),),
    "gpt-oss": (CatalogueEntry("mlx-community/gpt-oss-20b-MXFP4-Q8"),),
    "smollm": (CatalogueEntry("HuggingFaceTB/SmolLM2-135M-Instruct"),),
}


# The sampling that each model's maker recommends for general use. Qwen's reasoning loops without the penalty.
_SAMPLING: dict[str, Mapping[str, float | int]] = {
    "qwen": {"temperature": 1.0, "top_p": 0.95, "top_k": 20, "presence_penalty": 1.5},
    "llama": {"temperature": 0.6, "top_p": 0.9},
    "gemma": {"temperature": 1.0, "top_p": 0.95, "top_k": 64},
    "gpt-oss": {"temperature": 1.0, "top_p": 1.0},
    "smollm": {"temperature": 0.2, "top_p": 0.9},
}


def recommended_sampling(hub_id: str) -> Mapping[str, float | int]:
    """Return the maker's recommended sampling for a catalogue model, or nothing for any other model."""
    for family, entries in CATALOGUE.items():
        if any(entry.is_named(hub_id) for entry in entries):
            return _SAMPLING[family]
    return {}


def head_for(hub_id: str) -> str | None:
    """Return the hub id of a catalogue model's prediction head, or None if the catalogue lists none."""
    return next((entry.head for entries in CATALOGUE.values() for entry in entries if entry.is_named(hub_id)), None)


def choose(entries: Iterable[CatalogueEntry], memory: int) -> CatalogueEntry:
    """Return the largest entry that suits this much memory, or the smallest entry if none does."""
    return min(entries, key=lambda entry: max(0, entry.min_memory - memory))
