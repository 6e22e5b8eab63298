"""A reply, read one token at a time."""

import codecs
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from omlx.core.chat.deltas import Delta, Text
from omlx.core.chat.vocabulary import Vocabulary


class Reply:
    def __init__(self, vocabulary: Vocabulary, stop: Sequence[str]) -> None:
        self._vocabulary = vocabulary
        self._stops = [string for string in stop if string]
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.finish_reason: Literal["stop", "tool_calls"] | None = None
        self.stop_string: str | None = None
        self.constrained = False
        self.broken_call = False
        self.num_reasoning_tokens = 0

    def feed(self, token: int) -> list[Delta]:
        if token in self._vocabulary.end_tokens:
            self.finish_reason = "stop"
            return self.cut()
        text = self._held + self._utf8.decode(self._vocabulary.token_bytes(token))
        if found := [(text.find(stop), stop) for stop in self._stops if stop in text]:
            end, self.stop_string = min(found)
            self.finish_reason = "stop"
        else:
            starts = (n for stop in self._stops for n in range(len(stop)) if text.endswith(stop[:n]))
            end = len(text) - max(starts, default=0)
        self._held = text[end:]
        return [Text(text[:end])] if end else []

    def cut(self) -> list[Delta]:
        return [Text(self._held)] if self._held else []

    def allowed(self) -> NDArray[np.bool_] | None:
        return None
