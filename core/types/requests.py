"""A client's request to the service, in the same form for every protocol."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from omlx.core.types.conversation import Conversation


@dataclass(frozen=True)
class GenerateRequest:
    """A request for text. `source` is a conversation, raw text or token ids.

    `sampling` holds fields of SamplingParams, `ignore_eos` and `min_tokens`. A field that is absent or None takes
    its default. With `no_store`, nothing of the request is written to disk.
    """

    model: str
    source: Conversation | str | list[int]
    max_tokens: int | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)
    stop: tuple[str, ...] = ()
    num_choices: int = 1
    no_store: bool = False


@dataclass(frozen=True)
class Caller:
    """Who sent a request, and when. Only the owner, on the Unix socket, may name a model by its path."""

    client: str = ""
    is_owner: bool = False
    arrived: float = field(default_factory=time.monotonic)
