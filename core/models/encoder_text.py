"""The half of an embedding or reranking model that needs no MLX: text to tokens, and tokens to batches."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from omlx.core.errors import InvalidRequest
from omlx.core.models import files
from omlx.core.models.info import ModelInfo
from omlx.core.models.pipeline import default_prompt, unusable
from omlx.core.units import MB

CHUNK = 512  # Positions that pass through a layer at once. It keeps attention's scores linear in the length.

# Qwen3's rerankers were trained to answer this prompt with "yes" or "no".
_JUDGE_OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
_JUDGE_BODY = (
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    "<Query>: {query}\n<Document>: {document}"
)
_JUDGE_CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"


@dataclass(frozen=True)
class Tokens:
    """One input. `segments` tells a query's tokens from its document's; `num_cut` counts those that did not fit."""

    ids: tuple[int, ...]
    segments: tuple[int, ...]
    num_cut: int = 0

    def __len__(self) -> int:
        return len(self.ids)


class EncoderText:
    """Safe to share between threads. An input over `max_length` is refused, unless `truncate` cuts its end."""

    def __init__(self, info: ModelInfo, tokenizer: Any, lower_case: bool) -> None:
        self.max_length = info.context_length
        self._info, self._tokenizer, self._lower_case = info, tokenizer, lower_case
        self._prompt = default_prompt(info)
        self._frame: tuple[list[int], list[int]] | None = None
        if info.kind == "reranker" and info.architecture == "qwen3":
            opening, closing = tokenizer.encode_batch([_JUDGE_OPENING, _JUDGE_CLOSING], add_special_tokens=False)
            self._frame = opening.ids, closing.ids
            tokenizer.encode_special_tokens = True  # From here on, a document cannot end the turn and answer.

    def inputs(self, texts: Sequence[str], *, truncate: bool = False) -> list[Tokens]:
        self._expect("embedding", "compute embeddings")
        encoded = (self._encode(self._clean(self._prompt + text)) for text in texts)
        return [self._checked(tokens, f"Input {index}", "input", truncate) for index, tokens in enumerate(encoded)]

    def pairs(self, query: str, documents: Sequence[str], *, truncate: bool = False) -> list[Tokens]:
        self._expect("reranker", "rerank")
        encoded = (self._pair(query, document) for document in documents)
        return [
            self._checked(tokens, f"Document {index} with the query", "documents", truncate)
            for index, tokens in enumerate(encoded)
        ]

    def _expect(self, kind: str, job: str) -> None:
        if self._info.kind != kind:
            raise InvalidRequest(f"Model {self._info.name!r} cannot {job}. `omlx ls` shows each model's kind.", "model")

    def _clean(self, text: str) -> str:
        # The tokenizer rejects lone surrogates.
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return text.lower() if self._lower_case else text

    def _pair(self, query: str, document: str) -> Tokens:
        if self._frame is None:
            return self._encode((self._clean(self._prompt + query), self._clean(document)))
        opening, closing = self._frame
        text = self._clean(_JUDGE_BODY.format(query=query, document=document))
        [body] = self._tokenizer.encode_batch([text], add_special_tokens=False)
        kept = body.ids[: max(0, self.max_length - len(opening) - len(closing))]
        if len(kept) < len(body) and body.offsets[len(kept)][0] <= len(text) - len(self._clean(document)):
            raise InvalidRequest(f"The query leaves a document none of the model's {self.max_length} tokens.", "query")
        ids = (*opening, *kept, *closing)
        return Tokens(ids, (0,) * len(ids), len(body) - len(kept))

    def _encode(self, item: str | tuple[str, str]) -> Tokens:
        [encoding] = self._tokenizer.encode_batch([item])  # Unlike `encode`, it lets other threads run.
        ids, segments, owners = encoding.ids, encoding.type_ids, encoding.sequence_ids
        if len(ids) <= self.max_length:
            return Tokens(tuple(ids), tuple(segments))
        # The tokenizer's own truncation is a setting, which threads could not share.
        counts = Counter(owners)
        first, second = _share(self.max_length - counts[None], counts[0], counts[1])
        room, kept = {0: first, 1: second, None: counts[None]}, []
        for index, owner in enumerate(owners):
            if room[owner] > 0:
                room[owner] -= 1
                kept.append(index)
        return Tokens(tuple(ids[i] for i in kept), tuple(segments[i] for i in kept), len(ids) - len(kept))

    def _checked(self, tokens: Tokens, subject: str, field: str, truncate: bool) -> Tokens:
        if tokens.num_cut and not truncate:
            raise InvalidRequest(
                f"{subject} has {len(tokens) + tokens.num_cut} tokens, and {self._info.name} reads at most "
                f"{self.max_length}. Split the text, or set `truncate` to drop its end.",
                field,
            )
        if not tokens.ids:
            raise InvalidRequest(f"{subject} is empty.", field)
        return tokens


def load_encoder_text(info: ModelInfo) -> EncoderText:
    tokenizer = load_tokenizer(info)
    tokenizer.no_truncation()  # tokenizer.json often has both switched on.
    tokenizer.no_padding()
    lower_case = files.read_object(info.path / "sentence_bert_config.json").get("do_lower_case") is True
    return EncoderText(info, tokenizer, lower_case)


def load_tokenizer(info: ModelInfo) -> Any:
    from transformers import AutoTokenizer  # Takes a second or two.

    try:
        loaded = AutoTokenizer.from_pretrained(info.path, trust_remote_code=False, local_files_only=True)
        return loaded.backend_tokenizer
    except Exception as error:  # tokenizers raises the bare class.
        raise unusable(info, f"its tokenizer does not load ({error})") from error


def batches(inputs: Sequence[Tokens], max_tokens: int) -> list[list[int]]:
    """The inputs' indices, in groups of like length that hold `max_tokens` with their padding, or else one input."""
    groups: list[list[int]] = []
    for index in sorted(range(len(inputs)), key=lambda index: len(inputs[index])):
        length, group = len(inputs[index]), groups[-1] if groups else []
        if group and (len(group) + 1) * length <= max_tokens and length <= 1.25 * len(inputs[group[0]]) + 8:
            group.append(index)
        else:
            groups.append([index])
    return groups


def scratch_bytes(info: ModelInfo, rows: int, length: int) -> int:
    """An upper bound on what a batch needs beyond the weights, if all is float32 and no kernel is fused."""
    config = info.config
    hidden, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    width = max(hidden, heads * (config.get("head_dim") or 0))
    whole = rows * (length * 6 * hidden + (length + 256) * 4 * width)  # States; keys and values, which grow by 256.
    chunk = rows * min(length, CHUNK) * (5 * inner + 8 * width + (3 * heads + 1) * length)
    widened = 3 * hidden * max(inner, width)  # Quantised or 16-bit matrices, unpacked for one product.
    return int(4 * (whole + chunk + widened) + MB)


def _share(room: int, first: int, second: int) -> tuple[int, int]:
    """How many tokens each of two texts keeps: the longer one gives way, until both are as long."""
    shorter = min(first, second, room // 2)
    return (shorter, room - shorter) if first <= second else (room - shorter, shorter)
