"""POST /v1/load_lora_adapter and /v1/unload_lora_adapter."""

import asyncio
import reprlib
from collections.abc import Callable

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse

from asyncllm.async_llm import AsyncLLM
from asyncllm.lora.request import LoRARequest
from asyncllm.sampling_params import invalid
from asyncllm.server.protocol import LoadAdapterRequest, UnloadAdapterRequest, read_request


def add_adapter_routes(app: FastAPI, llm: AsyncLLM, authorize: Callable[[Request], None]) -> None:
    one_at_a_time = asyncio.Lock()  # or two loads could take the same name, or the same id

    @app.post("/v1/load_lora_adapter")
    async def load(request: Request) -> Response:
        authorize(request)
        body = await read_request(request, LoadAdapterRequest)
        async with one_at_a_time:
            known = llm.loras.get(body.lora_name)
            if known and not body.load_inplace:
                raise invalid("lora_name", "a new name, unless load_inplace is true", body.lora_name)
            lora_id = known.lora_int_id if known else max(await llm.list_loras(), default=0) + 1
            await llm.add_lora(LoRARequest(body.lora_name, lora_id, body.lora_path, load_inplace=body.load_inplace))
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    @app.post("/v1/unload_lora_adapter")
    async def unload(request: Request) -> Response:
        authorize(request)
        body = await read_request(request, UnloadAdapterRequest)
        async with one_at_a_time:
            if (known := llm.loras.get(body.lora_name)) is None:
                raise HTTPException(404, f"The adapter {reprlib.repr(body.lora_name)} does not exist")
            await llm.remove_lora(known.lora_int_id)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")
