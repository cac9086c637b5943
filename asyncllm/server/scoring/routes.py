"""The routes."""

import time
from collections.abc import Sequence
from functools import partial

from starlette.types import Send

from asyncllm.llm import AsyncLLM
from asyncllm.server.api.pooled import PoolingRequest, pool_all
from asyncllm.server.http.admission import Admission
from asyncllm.server.http.body import MAX_BODY_BYTES
from asyncllm.server.http.model_names import ServedModel, find_model
from asyncllm.server.http.routes import Routes
from asyncllm.server.openai.embeddings import pooled_usage
from asyncllm.server.openai.requests import read_prompts
from asyncllm.server.scoring.bodies import Classification, Classifications, RankedDocument, Ranking, Score, Scores
from asyncllm.server.scoring.requests import ClassifyRequest, RerankRequest, ScoreRequest
from asyncllm.types.errors import VLLMValidationError
from asyncllm.types.inputs import pair_texts
from asyncllm.types.outputs import PoolingRequestOutput

# Each pair is tokenized by itself, so a repeated query may cost no more than the largest body would.
MAX_PAIRED_CHARACTERS = MAX_BODY_BYTES


def add_scoring_routes(routes: Routes, llm: AsyncLLM, admission: Admission) -> None:
    async def score_all(
        id_prefix: str, body: PoolingRequest, model: ServedModel, pairs: Sequence[tuple[str, str]]
    ) -> tuple[str, dict[int, PoolingRequestOutput]]:
        if (size := sum(len(query) + len(document) for query, document in pairs)) > MAX_PAIRED_CHARACTERS:
            problem = f"With its query counted for each document, the request has {size} characters"
            raise VLLMValidationError(f"{problem}, and the limit is {MAX_PAIRED_CHARACTERS}", parameter="documents")
        params, options = body.pooling_params("classify"), body.tokenization_kwargs(llm.max_model_len)
        score = partial(
            llm.score,
            lora_request=model.adapter,
            priority=body.priority,
            cache_salt=body.cache_salt,
            tokenization_kwargs=options,
        )
        with admission.hold(len(pairs)):
            return await pool_all(id_prefix, pairs, lambda pair, name: score(*pair, params, name))

    async def rerank(body: RerankRequest, _: Send) -> Ranking:
        """Order documents by how well each answers a query. It needs a model with a score head."""
        llm.tasks.require("score")
        model, texts = find_model(llm, body.model), body.texts
        response_id, outputs = await score_all("rerank", body, model, pair_texts(body.query, texts))
        results = [RankedDocument(index=index, relevance_score=one.outputs.score) for index, one in outputs.items()]
        results = sorted(results, key=lambda result: -result["relevance_score"])[: body.top_n or None]
        for result in results if body.return_documents else ():
            result["document"] = {"text": texts[result["index"]]}
        return Ranking(id=response_id, model=model.name, usage=pooled_usage(outputs.values()), results=results)

    async def score(body: ScoreRequest, _: Send) -> Scores:
        """Score one query against each document, or two lists pair by pair. It needs a model with a score head."""
        llm.tasks.require("score")
        model = find_model(llm, body.model)
        response_id, outputs = await score_all("score", body, model, pair_texts(*body.sides()))
        data = [Score(index=index, object="score", score=one.outputs.score) for index, one in outputs.items()]
        usage, now = pooled_usage(outputs.values()), int(time.time())
        return Scores(id=response_id, object="list", created=now, model=model.name, data=data, usage=usage)

    for path in ("/v1/rerank", "/rerank", "/v2/rerank"):
        routes.post(path)(rerank)
    for path in ("/score", "/v1/score"):
        routes.post(path)(score)

    @routes.post("/classify")
    async def classify(body: ClassifyRequest, _: Send) -> Classifications:
        """Score each input for each of the model's labels. It needs a model with a score head."""
        model, prompts = find_model(llm, body.model), read_prompts("input", body.input, body.cache_salt)
        params, options = body.pooling_params("classify"), body.tokenization_kwargs(llm.max_model_len)
        encode = partial(llm.encode, lora_request=model.adapter, priority=body.priority, tokenization_kwargs=options)
        with admission.hold(len(prompts)):
            response_id, outputs = await pool_all(
                "classify", prompts, lambda prompt, name: encode(prompt, params, name)
            )

        def describe(index: int) -> Classification:
            probs = outputs[index].outputs.probs
            return Classification(
                index=index, label=llm.labels[probs.index(max(probs))], probs=probs, num_classes=len(probs)
            )

        data, usage, now = [*map(describe, outputs)], pooled_usage(outputs.values()), int(time.time())
        return Classifications(id=response_id, object="list", created=now, model=model.name, data=data, usage=usage)
