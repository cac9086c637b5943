"""POST /v1/embeddings."""

import base64
import time
from collections.abc import Sequence
from functools import partial

import anyio

from asyncllm.llm import AsyncLLM
from asyncllm.server.http.budget import current_charge
from asyncllm.server.http.model_names import ServedModel
from asyncllm.server.http.time_slices import pause
from asyncllm.server.http.trace import current_trace
from asyncllm.server.openai.bodies import Embedding, Embeddings, TokenUsage
from asyncllm.server.openai.requests import EmbeddingRequest
from asyncllm.types.inputs import PromptType
from asyncllm.types.outputs import PoolingRequestOutput

PROMPTS_A_TURN = 16  # short prompts are tokenized on the loop, so other requests get a turn after this many
INPUT_BYTES = 2**16  # an estimate of one input's memory: its request in the engine, and its vector


async def embed(
    llm: AsyncLLM, request: EmbeddingRequest, prompts: Sequence[PromptType], model: ServedModel
) -> Embeddings:
    params, charge = request.pooling_params(), current_charge.get()
    charge.resize(charge.size + INPUT_BYTES * len(prompts))
    options = request.tokenization_kwargs(llm.max_model_len)
    encode = partial(llm.encode, pooling_params=params, priority=request.priority, tokenization_kwargs=options)
    response_id = f"embd-{current_trace.get().id}"
    outputs: dict[int, PoolingRequestOutput] = {}

    async def run(index: int, prompt: PromptType) -> None:
        async for output in encode(prompt, request_id=f"{response_id}-{index}", lora_request=model.adapter):
            outputs[index] = output

    async with anyio.create_task_group() as group:
        for index, prompt in enumerate(prompts):
            group.start_soon(run, index, prompt)
            if index % PROMPTS_A_TURN == PROMPTS_A_TURN - 1:
                await pause()

    def embedding(index: int) -> Embedding:
        vector = outputs[index].outputs.data.numpy()
        as_base64 = request.encoding_format == "base64"
        encoded = base64.b64encode(vector.astype("<f4").tobytes()).decode() if as_base64 else vector.tolist()
        return {"object": "embedding", "index": index, "embedding": encoded}

    tokens = sum(len(output.prompt_token_ids) for output in outputs.values())
    cached = sum(output.num_cached_tokens for output in outputs.values())
    usage = TokenUsage(prompt_tokens=tokens, total_tokens=tokens, prompt_tokens_details={"cached_tokens": cached})
    data = map(embedding, sorted(outputs))
    return Embeddings(id=response_id, object="list", created=int(time.time()), model=model.name, data=data, usage=usage)
