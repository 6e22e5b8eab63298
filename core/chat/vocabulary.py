"""Text to tokens, and tokens to bytes."""

import re
from collections.abc import Iterable, Sequence

from tokenizers import Tokenizer

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# Byte-level vocabularies write printable bytes as themselves, and number the rest from U+0100.
_GLYPHS = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, end_tokens: Iterable[int]) -> None:
        self.tokenizer = tokenizer
        self.end_tokens = frozenset(end_tokens)
        self.size: int = tokenizer.get_vocab_size()
        self._added = {id: token.content for id, token in tokenizer.get_added_tokens_decoder().items()}
        self._byte_level = "ByteLevel" in repr(tokenizer.decoder)

    def encode(self, text: str, bos: bool) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=bos).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return b"".join(map(self.token_bytes, tokens)).decode(errors="replace")

    def token_bytes(self, token: int) -> bytes:
        if token in self._added:
            return str(self._added[token]).encode()
        word: str = self.tokenizer.id_to_token(token) or ""
        if self._byte_level:
            return bytes(_GLYPHS[glyph] for glyph in word)
        if re.fullmatch("<0x[0-9A-F]{2}>", word):
            return bytes.fromhex(word[3:5])
        return word.replace("▁", " ").encode()
