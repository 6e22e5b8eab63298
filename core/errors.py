"""The errors that a user can act on. Each message gives the cause and the fix."""

import errno


class OmlxError(Exception):
    """An error whose message is shown to the user without a traceback."""


class InvalidRequest(OmlxError):
    """The request is invalid.

    `field` names the faulty field, as Chat Completions spells it. `quoted` is a part of the message that may repeat the
    request's text, and is therefore kept out of the log.
    """

    def __init__(self, message: str, field: str | None = None, quoted: str = "") -> None:
        super().__init__(message)
        self.field = field
        self.quoted = quoted


class ContextOverflow(InvalidRequest):
    """The prompt leaves no room for a reply in the context window. `advice` says how to make room."""

    def __init__(
        self, num_tokens: int, limit: int, advice: str = "Shorten it, or use a model with a longer window."
    ) -> None:
        super().__init__(f"The prompt has {num_tokens} tokens and the context window is {limit}. {advice}", "messages")
        self.num_tokens = num_tokens
        self.limit = limit
        self.advice = advice


class UnknownToken(InvalidRequest):
    """A token id lies outside the model's vocabulary. `where` says which part of the request holds it."""

    def __init__(self, where: str, token: int, vocab_size: int, field: str, advice: str = "") -> None:
        problem = f"{where}: {token} is not a token of this model, whose ids are 0 to {vocab_size - 1}."
        super().__init__(f"{problem} {advice}".strip(), field)


class WrongKind(InvalidRequest):
    """The model is not of the kind that the command or the route needs."""

    def __init__(self, name: str, kind: str, needed: str) -> None:
        labels = {"chat": "a chat", "embedding": "an embedding", "reranker": "a reranking"}
        problem = f"{name!r} is {labels[kind]} model, and this needs {labels[needed]} one."
        super().__init__(f"{problem} `omlx ls` shows each model's kind.", "model")


class NotFound(OmlxError):
    """Nothing has the given name or id."""


class ModelNotFound(NotFound):
    """No model on disk has the given name."""


class ModelUnusable(OmlxError):
    """The model is on disk, but is incomplete, damaged or unsupported."""


class NotFinite(ModelUnusable):
    """The model's output contains NaN or infinity."""

    def __init__(self, name: str) -> None:
        cause = "Its weights are damaged or overflow float16: use another build."
        super().__init__(f"Model {name!r} computes NaN or infinity. {cause}")


class TooSlow(OmlxError):
    """The request would take too long to prepare."""


class ModelTooLarge(OmlxError):
    """The weights alone exceed the memory ceiling."""


class Unavailable(OmlxError):
    """The engine cannot take the request now, but a retry may succeed."""


class Fatal(BaseException):
    """The engine cannot continue. As a BaseException, this escapes the handlers that isolate each request's errors."""


def is_shortage(error: BaseException) -> bool:
    """Return whether the system ran out of file descriptors or memory, which is temporary and no fault of the file."""
    codes = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno in codes)


def short_message(error: BaseException) -> str:
    """Return the start of an exception's message, on one line."""
    return " ".join(str(error).split())[:200]
