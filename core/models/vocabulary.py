"""Converts between text, token ids and the bytes of each token."""

import re
import threading
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

from tokenizers import Tokenizer, decoders

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# Byte-level vocabularies write printable bytes as themselves, and number the rest from U+0100.
_CHAR_TO_BYTE = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
_LONG_TEXT_CHARS = 2**16
_long_text_lock = threading.Lock()


def tokenizer_lock(num_chars: int) -> AbstractContextManager[object]:
    """Return the lock to hold while tokenising a text of this length.

    Tokenising takes over 100 bytes a character, which the memory ceiling does not count, so long texts take turns.
    """
    return _long_text_lock if num_chars > _LONG_TEXT_CHARS else nullcontext()


class Vocabulary:
    """Wraps a tokenizer, and gives the exact bytes of each token, even where those are part of a character."""

    def __init__(self, tokenizer: Tokenizer, end_tokens: Iterable[int]) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self.tokenizer = tokenizer
        self.end_tokens = frozenset(end_tokens)
        self.added = tokenizer.get_added_tokens_decoder()
        self.size: int = max(tokenizer.get_vocab_size(with_added_tokens=False), max(self.added, default=0) + 1)
        # A converted model often keeps another family's decoder, so the vocabulary itself is checked too.
        has_byte_chars = all(tokenizer.token_to_id(char) is not None for char in _CHAR_TO_BYTE)
        has_byte_chars = has_byte_chars and not self._has_ordinary_token("▁")
        self._byte_level = has_byte_chars or "ByteLevel" in repr((tokenizer.decoder, tokenizer.pre_tokenizer))
        if self._byte_level and "ByteLevel" not in repr(tokenizer.decoder):
            tokenizer.decoder = decoders.ByteLevel()
        self._bytes: dict[int, bytes] = {}
        # SentencePiece adds a space to the start of every text.
        self.adds_space = b"".join(map(self.token_bytes, self.encode("a"))).startswith(b" ")

    def encode(self, text: str, bos: bool = False) -> list[int]:
        # Unlike Tokenizer.encode, encode_batch_fast releases the GIL, which the engine thread needs.
        with tokenizer_lock(len(text)):
            return list(self.tokenizer.encode_batch_fast([text], add_special_tokens=bos)[0].ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode([each for each in tokens if 0 <= each < self.size], skip_special_tokens=False))

    def token_bytes(self, token: int) -> bytes:
        if token not in self._bytes:
            self._bytes[token] = self._decode_token(token) if 0 <= token < self.size else b""
        return self._bytes[token]

    def _has_ordinary_token(self, piece: str) -> bool:
        return (token := self.tokenizer.token_to_id(piece)) is not None and token not in self.added

    def _decode_token(self, token: int) -> bytes:
        piece: str = self.tokenizer.id_to_token(token) or ""
        if token in self.added:
            return (piece if piece.strip("▁") else piece.replace("▁", " ")).encode()
        if self._byte_level:
            return bytes(_CHAR_TO_BYTE[char] for char in piece) if _CHAR_TO_BYTE.keys() >= {*piece} else piece.encode()
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("▁", " ").encode()
