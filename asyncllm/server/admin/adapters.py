"""POST /v1/load_lora_adapter and /v1/unload_lora_adapter."""

import asyncio
import reprlib

from starlette.exceptions import HTTPException
from starlette.types import Send

from asyncllm.llm import AsyncLLM
from asyncllm.server.http.routes import Routes
from asyncllm.server.openai.requests import LoadAdapterRequest, UnloadAdapterRequest
from asyncllm.types.lora_request import LoRARequest
from asyncllm.types.sampling_params import invalid


def add_adapter_routes(routes: Routes, llm: AsyncLLM) -> None:
    one_at_a_time = asyncio.Lock()  # keeps two loads from taking the same name or id

    @routes.post("/v1/load_lora_adapter")
    async def load(body: LoadAdapterRequest, _: Send) -> str:
        """Serve a LoRA adapter from a folder or from the hub."""
        async with one_at_a_time:
            known = llm.loras.get(body.lora_name)
            if known and not body.load_inplace:
                raise invalid("lora_name", "a new name, unless load_inplace is true", body.lora_name)
            lora_id = known.lora_int_id if known else max(await llm.list_loras(), default=0) + 1
            await llm.add_lora(LoRARequest(body.lora_name, lora_id, body.lora_path, load_inplace=body.load_inplace))
        return f"Success: LoRA adapter '{body.lora_name}' added successfully."

    @routes.post("/v1/unload_lora_adapter")
    async def unload(body: UnloadAdapterRequest, _: Send) -> str:
        """Stop serving an adapter. Its open requests go on."""
        async with one_at_a_time:
            if (known := llm.loras.get(body.lora_name)) is None:
                raise HTTPException(404, f"The adapter {reprlib.repr(body.lora_name)} does not exist")
            await llm.remove_lora(known.lora_int_id)
        return f"Success: LoRA adapter '{body.lora_name}' removed successfully."
