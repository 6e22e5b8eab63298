"""The steps that the scheduler hands to the worker, and what comes back.

A step is plain data. It names requests and models by id, so a cluster can send it to its other ranks as JSON.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from omlx.core.cache.checkpoints import CheckpointPlan
from omlx.core.cache.counts import Counts, Restored
from omlx.core.cache.keys import Tokens
from omlx.core.cache.labels import ConversationLabel
from omlx.core.parsing.constraint import Mask
from omlx.core.types.conversation import Prompt
from omlx.core.types.events import Logprob
from omlx.core.types.images import ImageSpan
from omlx.core.types.sampling import SamplingParams


@dataclass(frozen=True)
class Load:
    """Start loading a model, or finish if it has been read. The output is 0, and then the seconds that it took."""

    model: str


@dataclass(frozen=True)
class Unload:
    model: str


@dataclass(frozen=True)
class NewRequest:
    """What the worker needs to know of a request. After a preemption, `output` holds the tokens sampled so far."""

    prompt: Prompt
    output: list[int]
    sampling: SamplingParams
    label: ConversationLabel
    background: bool
    allow_truncate: bool
    is_scoring: bool = False


@dataclass(frozen=True)
class Restore:
    """Restore one more piece of a request's cached prefix. The output is a RestoreOutput after the last piece."""

    model: str
    request_id: str
    new: NewRequest | None = None


@dataclass(frozen=True)
class Encode:
    """Run some more of the vision tower on a request's next image. The output is True once its features are ready."""

    model: str
    request_id: str
    image: ImageSpan


@dataclass(frozen=True)
class Row:
    """One request's share of a forward pass: `num_tokens` of its tokens from `start`, and then its draft tokens.

    `new_tokens` are those that were sampled since the request's last row. If the row's token is not among them yet, it
    is the one that the previous step is still sampling. Any KV from `start` on belongs to rejected draft tokens.
    """

    request_id: str
    start: int
    num_tokens: int
    new_tokens: list[int] = field(default_factory=list)
    draft_tokens: list[int] = field(default_factory=list)
    checkpoint: CheckpointPlan | None = None
    # Whether sampling must wait for a mask, which depends on the token before.
    is_constrained: bool = False

    @property
    def num_positions(self) -> int:
        return self.num_tokens + len(self.draft_tokens)


@dataclass(frozen=True)
class Forward:
    """Run the model once. Prefill is one long row, and decode is a token for each row with any draft tokens.

    If the step `samples`, its output has a token after each row and after each draft token. A chunk of prefill may be
    cut into slices, each a step of its own that runs layers for about `slice_seconds`.
    """

    model: str
    rows: list[Row]
    is_prefill: bool = False
    samples: bool = True
    force_fused: bool = False
    # The most KV that a row may copy within the step in order to grow. More is copied first, in pieces.
    at_once_bytes: int = 0
    slice_seconds: float | None = None
    # Whether the chunk holds image tokens that the model's modules must run, although the device has a program.
    on_modules: bool = False
    # If the chunk's tokens are to be scored, how many of them the head may run at a time.
    score_rows: int = 0

    @property
    def can_overlap(self) -> bool:
        """Whether the next step can be scheduled without this one's output."""
        return self.samples and not self.is_prefill and all(row.num_positions == 1 for row in self.rows)


@dataclass(frozen=True)
class DraftRequest:
    request_id: str
    tokens: Tokens
    limit: int


@dataclass(frozen=True)
class Propose:
    """Draft up to `limit` tokens for each request. The output is a Draft for each. In a cluster, only rank 0 drafts."""

    model: str
    requests: list[DraftRequest]


@dataclass(frozen=True)
class Release:
    """Move a request's KV into the cache, up to `num_computed` at least, or discard it if it is not to be kept.

    `counts` is the request's use of the cache, if that is to be recorded.
    """

    model: str
    request_id: str
    new_tokens: list[int]
    num_computed: int
    keep: bool
    counts: Counts | None


@dataclass(frozen=True)
class RunJob:
    """Run one more piece of a job. The output is True after the last piece. Jobs run on rank 0 alone."""

    model: str
    job_id: str


Step = Load | Unload | Restore | Encode | Forward | Propose | Release | RunJob


@dataclass(frozen=True)
class RestoreOutput:
    """What the cache had, the checkpoints that the rest of the prompt should get, and the root of the cache's keys."""

    restored: Restored
    checkpoints: dict[int, CheckpointPlan]
    cache_root: str


@dataclass(frozen=True)
class Draft:
    """Draft tokens, and what drafting each one is expected to cost, as a share of a plain step."""

    tokens: list[int]
    token_cost: float = 0.0


class ForwardOutput(Protocol):
    """The tokens of a step, which the device may still be computing."""

    # The requests for which a draft model or a prediction head is ready to propose.
    can_draft: set[str]
    # Whether the chunk needs another slice.
    is_mid_chunk: bool

    def sample(self, masks: Mapping[str, Mask]) -> None:
        """Start sampling, unless that has begun. `masks` gives the allowed tokens of the constrained requests."""

    def read_scores(self) -> Sequence[Logprob]:
        """Return the score of the prompt's next token, for each token of a scored chunk."""

    def read(self, request_id: str, num_accepted: int, mask: Mask | None) -> tuple[int, Logprob | None]:
        """Wait for the token that follows a request's row and its first `num_accepted` draft tokens."""
