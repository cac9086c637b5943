"""POST /v1/embeddings."""

import base64
import time
from collections.abc import Collection, Sequence
from functools import partial

from asyncllm.llm import AsyncLLM
from asyncllm.server.api.pooled import pool_all
from asyncllm.server.http.model_names import ServedModel
from asyncllm.server.openai.bodies import Embedding, Embeddings, TokenUsage
from asyncllm.server.openai.requests import EmbeddingRequest
from asyncllm.types.inputs import PromptType
from asyncllm.types.outputs import PoolingRequestOutput


async def embed(
    llm: AsyncLLM, request: EmbeddingRequest, prompts: Sequence[PromptType], model: ServedModel
) -> Embeddings:
    params, options = request.pooling_params("embed"), request.tokenization_kwargs(llm.max_model_len)
    encode = partial(llm.encode, lora_request=model.adapter, priority=request.priority, tokenization_kwargs=options)
    response_id, outputs = await pool_all("embd", prompts, lambda prompt, name: encode(prompt, params, name))

    def embedding(index: int) -> Embedding:
        vector = outputs[index].outputs.data.numpy()
        as_base64 = request.encoding_format == "base64"
        encoded = base64.b64encode(vector.astype("<f4").tobytes()).decode() if as_base64 else vector.tolist()
        return {"object": "embedding", "index": index, "embedding": encoded}

    data, usage = map(embedding, outputs), pooled_usage(outputs.values())
    return Embeddings(id=response_id, object="list", created=int(time.time()), model=model.name, data=data, usage=usage)


def pooled_usage(outputs: Collection[PoolingRequestOutput]) -> TokenUsage:
    tokens = sum(len(output.prompt_token_ids) for output in outputs)
    cached = sum(output.num_cached_tokens for output in outputs)
    return TokenUsage(prompt_tokens=tokens, total_tokens=tokens, prompt_tokens_details={"cached_tokens": cached})
