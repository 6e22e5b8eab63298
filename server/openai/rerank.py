"""POST /v1/rerank, in the form of Cohere and Jina."""

import secrets
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from omlx.core.embeddings.encoder_text import Tokens
from omlx.core.errors import InvalidRequest
from omlx.core.service.handle import ModelHandle
from omlx.server.openai.embeddings import MAX_INPUTS, EmbeddingBody, respond
from omlx.server.schema import read_body


class Rerank(EmbeddingBody):
    query: Annotated[str, Field(min_length=1)]
    documents: Annotated[list[str | dict[str, Any]], Field(max_length=MAX_INPUTS)]
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool | None = None
    rank_fields: list[str] | None = None
    max_tokens_per_doc: int | None = None
    max_chunks_per_doc: int | None = None

    def text(self, index: int) -> str:
        """An object is ranked by its `text`, or by its `rank_fields`, one to a line."""
        document, lines = self.documents[index], []
        if isinstance(document, str):
            return document
        for key in self.rank_fields or ["text"]:
            if not isinstance(value := document.get(key), str):
                field = f"documents[{index}]"
                raise InvalidRequest(f"{field}: It has no string {key!r}. Add one, or set rank_fields.", field)
            lines.append(value)
        return "\n".join(lines)

    def result(self, index: int, score: float) -> dict[str, Any]:
        document, result = self.documents[index], {"index": index, "relevance_score": score}
        if self.return_documents is False:
            return result
        return {**result, "document": {"text": document} if isinstance(document, str) else document}


async def create(http: Request) -> Response:
    body = await read_body(http, Rerank)

    def reply(scores: list[float]) -> dict[str, Any]:
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n]
        return {"id": f"rerank-{secrets.token_hex(6)}", "results": [body.result(at, scores[at]) for at in best]}

    return await respond(http, lambda: _prepare(http, body), "documents", float, reply)


def _prepare(http: Request, body: Rerank) -> tuple[ModelHandle, Iterable[Tokens]]:
    body.refuse("max_tokens_per_doc", "Set `truncate` to cut documents at the model's limit.")
    body.refuse("max_chunks_per_doc", "Split long documents, or set `truncate`.")
    texts, handle = [body.text(index) for index in range(len(body.documents))], body.open(http, "reranker")
    return handle, handle.text.pairs(body.query, texts, truncate=bool(body.truncate))
