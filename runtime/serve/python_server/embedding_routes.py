"""The routes that give embeddings and rank documents."""

import base64

import numpy as np
from fastapi import APIRouter, Request
from starlette.responses import JSONResponse

from gguf_tools.errors import InputError
from runtime.python_engine.embedder import PlannedEmbedder
from runtime.serve.python_server import bodies
from runtime.serve.python_server.engine_thread import EngineThread
from runtime.serve.python_server.tasks import tokens_of

EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"


def embedding_routes(llama: PlannedEmbedder, engine: EngineThread, alias: str) -> APIRouter:
    router = APIRouter()

    def reply(body: bodies.ForModel, inputs: list[list[int]], **content: object) -> JSONResponse:
        tokens = sum(map(len, inputs))
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return JSONResponse({"object": "list", "model": body.model or alias, "usage": usage, **content})

    def embed(body: bodies.Embeddings) -> JSONResponse:
        inputs = [tokens_of(llama, prompt) for prompt in body.input]
        data = []
        for index, tokens in enumerate(inputs):
            vector = llama.embed_tokens(tokens, normalize=True)
            embedding = vector.tolist()
            if body.encoding_format == "base64":
                embedding = base64.b64encode(vector.astype(np.dtype("<f4")).tobytes()).decode()
            data.append({"object": "embedding", "index": index, "embedding": embedding})
        return reply(body, inputs, data=data)

    def rank(body: bodies.Rerank) -> JSONResponse:
        inputs = [llama.pair_tokens(body.query, document) for document in body.documents]
        scores = [float(llama.embed_tokens(tokens)[0]) for tokens in inputs]
        order = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n]
        return reply(body, inputs, results=[{"index": index, "relevance_score": scores[index]} for index in order])

    @router.post(EMBEDDINGS)
    async def embeddings(request: Request, body: bodies.Embeddings) -> JSONResponse:
        if not llama.pools:
            raise InputError("This model has no pooling, so it gives one vector for each token. Ask /embeddings.")
        return await engine.result(request, lambda: embed(body))

    @router.post("/embeddings")
    async def embeddings_of_any_pooling(request: Request, body: bodies.Embeddings) -> JSONResponse:
        def rows() -> list[dict[str, object]]:
            vectors = (llama.embed_tokens(tokens_of(llama, prompt), normalize=llama.pools) for prompt in body.input)
            return [{"index": index, "embedding": np.atleast_2d(one).tolist()} for index, one in enumerate(vectors)]

        return JSONResponse(await engine.result(request, rows))

    if llama.ranks:

        @router.post(RERANK)
        @router.post("/v1/reranking")
        @router.post("/rerank")
        async def rerank(request: Request, body: bodies.Rerank) -> JSONResponse:
            return await engine.result(request, lambda: rank(body))

    return router
