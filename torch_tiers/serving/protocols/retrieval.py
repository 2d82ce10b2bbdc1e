"""OpenAI's `/v1/embeddings`, and `/v1/rerank` as Cohere, Jina and llama.cpp have it."""

from __future__ import annotations

import base64
import json
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from starlette.responses import Response, StreamingResponse
from torch import Tensor
from torch.nn.functional import normalize

from torch_tiers.errors import TiersError
from torch_tiers.integrations.huggingface.encoders import Encoder, Pooling, TextTooLong
from torch_tiers.serving import fields
from torch_tiers.serving.exchange import Exchange, json_response, new_id
from torch_tiers.serving.fields import Many
from torch_tiers.serving.refusal import Refusal
from torch_tiers.serving.service import check_name

MOST_TEXTS = 2048
# After so long, answers that are being written get a pass.
_TURN_S = 0.1


def _text_of(given: Any) -> Any:
    if isinstance(given, (int, list)):
        raise ValueError(
            "send text, since a client's tokens are seldom this model's. In LangChain, set "
            "check_embedding_ctx_length=False"
        )
    return given.get("text") if isinstance(given, dict) else given


_Texts = Annotated[
    Many[Annotated[str, BeforeValidator(_text_of)]],
    Field(min_length=1, max_length=MOST_TEXTS),
    BeforeValidator(fields.listed),
]


class _Embed(fields.Body):
    input: _Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: fields.Count | None = None
    truncate: bool = False


class _Rerank(fields.Body):
    query: str
    documents: _Texts
    top_n: fields.Count | None = None
    return_documents: bool = False
    truncate: bool = True


async def embed(exchange: Exchange) -> Response:
    request = _Embed.read(exchange.body)
    encoder = _named(exchange.service.embedder, request.model, "--embedding")
    inputs = [(text,) for text in request.input]
    vectors, tokens = await _run(exchange, encoder, inputs, request.truncate, "input")
    if (width := request.dimensions or len(vectors[0])) > len(vectors[0]):
        message = f"dimensions is {width}, and this model's vectors have {len(vectors[0])}."
        raise Refusal(400, message, param="dimensions")

    def spelled(vector: Tensor) -> Any:
        if width < len(vector) and isinstance(encoder.head, Pooling) and encoder.head.normalizes:
            vector = normalize(vector[:width], dim=0)
        values = vector[:width].numpy().astype("<f4")
        is_text = request.encoding_format == "base64"
        return base64.b64encode(values.tobytes()).decode() if is_text else values.tolist()

    async def parts() -> AsyncIterator[str]:
        """A vector at a time: all of them as Python's floats would take twelve times their size."""
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        head = json.dumps({"object": "list", "model": encoder.name, "usage": usage})
        yield f'{head.removesuffix("}")}, "data": ['
        for index, vector in enumerate(vectors):
            entry = {"object": "embedding", "index": index, "embedding": spelled(vector)}
            yield ", " * bool(index) + json.dumps(entry)
        yield "]}"

    return StreamingResponse(parts(), media_type="application/json")


async def rerank(exchange: Exchange) -> Response:
    request = _Rerank.read(exchange.body)
    encoder = _named(exchange.service.reranker, request.model, "--reranker")
    pairs = [(request.query, text) for text in request.documents]
    scores, tokens = await _run(exchange, encoder, pairs, request.truncate, "documents")
    ranked = sorted(enumerate(map(float, scores)), key=lambda pair: -pair[1])[: request.top_n]
    results = [
        {"index": index, "relevance_score": score}
        | ({"document": {"text": request.documents[index]}} if request.return_documents else {})
        for index, score in ranked
    ]
    head = {"id": new_id("rerank-"), "object": "list", "model": encoder.name}
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_response(head | {"results": results, "usage": usage})


def _named(encoder: Encoder | None, name: str | None, flag: str) -> Encoder:
    if encoder is None:
        message = f"This server has no model for such requests. Start it with {flag} MODEL."
        raise Refusal(404, message, code="model_not_found")
    check_name(name, encoder.name)
    return encoder


async def _run(
    exchange: Exchange, encoder: Encoder, inputs: list[Any], truncates: bool, param: str
) -> tuple[list[Tensor], int]:
    """The results, and the tokens that went in."""
    done: list[tuple[Tensor, int]] = []

    def take_turn() -> None:
        end_s = time.monotonic() + _TURN_S
        for texts in inputs[len(done) :]:
            try:
                given = encoder.encoding.inputs(*texts, truncates=truncates)
            except TiersError as error:
                code = "context_length_exceeded" if isinstance(error, TextTooLong) else None
                place = f"{param}.{len(done)}"
                raise Refusal(400, f"{place}: {error}", param=place, code=code) from None
            done.append((encoder.run(given), given["input_ids"].shape[1]))
            if time.monotonic() > end_s:
                return

    while len(done) < len(inputs):
        await exchange.service.worker.call(take_turn)
    return [result for result, _ in done], sum(count for _, count in done)
