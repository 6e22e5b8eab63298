"""Chat models with a tokenizer and no weights, and helpers that parse their replies."""

import itertools
import json
import tempfile
from functools import cache
from pathlib import Path

from omlx.core.parsing.scanner import Scanner, merge_deltas
from omlx.core.tokenization.tokenizer import load_chat
from omlx.core.types.conversation import Tool
from omlx.core.types.events import CallStart, Reasoning, Text
from support.models import END, SPECIAL, byte_tokenizer


def save_tokenizer(folder, tokenizer, template, **about):
    tokenizer.save(str(folder / "tokenizer.json"))
    about = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": SPECIAL[END],
        "chat_template": template,
        **about,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(about))
    return folder


@cache
def chat_model(template, markers=(), tool_parser=None, pieces=()):
    with tempfile.TemporaryDirectory() as folder:
        save_tokenizer(Path(folder), byte_tokenizer(pieces, markers), template, bos_token=SPECIAL[0])
        return load_chat(Path(folder), tool_parser=tool_parser)


def tool(name, strict=False, **properties):
    """Return a tool whose properties are all required. A property given as a string has that type."""
    properties = {key: {"type": kind} if isinstance(kind, str) else kind for key, kind in properties.items()}
    return Tool(name, f"Runs {name}.", {"type": "object", "properties": properties, "required": [*properties]}, strict)


def spelled(text):
    """Tokenize text as one token for each byte, so that no marker is a single token."""
    return [byte + len(SPECIAL) for byte in text.encode()]


def play(reply, tokens):
    """Feed the tokens and an end token to a parser until it finishes, and check that its mask allows each."""
    deltas = []
    for count, token in enumerate([*tokens, END]):
        if not reply.finish_reason:
            mask = reply.token_mask()
            assert mask is None or mask[token], f"token {count} is not allowed, after {merge_deltas(deltas)}"
            deltas += reply.feed(token)
    return merge_deltas(deltas)


def scan(syntax, pieces, truncated=False):
    scanner = Scanner(syntax)
    return merge_deltas([delta for piece in pieces for delta in scanner.feed(piece)] + scanner.end(truncated))


def collected(deltas):
    """Return the reasoning, the answer, and each call's name and arguments."""
    reasoning, text = ("".join(delta.text for delta in deltas if type(delta) is kind) for kind in (Reasoning, Text))
    calls = [(a.name, json.loads(b.text)) for a, b in itertools.pairwise(deltas) if isinstance(a, CallStart)]
    return reasoning, text, calls
