"""POST /v1/embeddings."""

import base64
import time
from collections.abc import Sequence
from functools import partial

import anyio

from asyncllm.llm import AsyncLLM
from asyncllm.server.http.budget import current_charge
from asyncllm.server.http.time_slices import pause
from asyncllm.server.openai.choices import Json
from asyncllm.server.openai.requests import EmbeddingRequest
from asyncllm.types.inputs import PromptType
from asyncllm.types.lora_request import LoRARequest
from asyncllm.types.outputs import PoolingRequestOutput

PROMPTS_A_TURN = 16  # each task tokenizes a short prompt on the loop, and many add up
INPUT_BYTES = 2**16  # its request in the engine, and its vector


async def embed(
    llm: AsyncLLM,
    request: EmbeddingRequest,
    prompts: Sequence[PromptType],
    model: str,
    lora_request: LoRARequest | None,
) -> Json:
    params, charge = request.pooling_params(), current_charge.get()
    charge.resize(charge.size + INPUT_BYTES * len(prompts))
    options = {"add_special_tokens": request.add_special_tokens} | request.truncation(llm.max_model_len)
    encode = partial(llm.encode, pooling_params=params, priority=request.priority, tokenization_kwargs=options)
    response_id = f"embd-{request.request_id}"
    outputs: dict[int, PoolingRequestOutput] = {}

    async def run(index: int, prompt: PromptType) -> None:
        async for output in encode(prompt, request_id=f"{response_id}-{index}", lora_request=lora_request):
            outputs[index] = output

    async with anyio.create_task_group() as group:
        for index, prompt in enumerate(prompts):
            group.start_soon(run, index, prompt)
            if index % PROMPTS_A_TURN == PROMPTS_A_TURN - 1:
                await pause()

    def written(output: PoolingRequestOutput) -> str | list[float]:
        vector = output.outputs.data.numpy()
        if request.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return list(vector.tolist())

    data = ({"object": "embedding", "index": index, "embedding": written(outputs[index])} for index in sorted(outputs))
    tokens = sum(len(output.prompt_token_ids) for output in outputs.values())
    cached = sum(output.num_cached_tokens for output in outputs.values())
    usage = {"prompt_tokens": tokens, "total_tokens": tokens, "prompt_tokens_details": {"cached_tokens": cached}}
    body = {"id": response_id, "object": "list", "created": int(time.time()), "model": model}
    return body | {"data": data, "usage": usage}
