"""Resolves the `model` field of a request."""

import reprlib
from typing import NamedTuple

from starlette.exceptions import HTTPException

from asyncllm.llm import AsyncLLM
from asyncllm.types.lora_request import LoRARequest


class ServedModel(NamedTuple):
    name: str  # for the response
    adapter: LoRARequest | None


def find_model(llm: AsyncLLM, asked: str | None) -> ServedModel:
    names = llm.served_model_names
    if not asked or asked in names:
        return ServedModel(asked or names[0], None)
    if adapter := llm.loras.get(asked):
        return ServedModel(asked, adapter)
    others = " and the adapters in /v1/models" if llm.loras else ""
    served = ", ".join(names) + others
    raise HTTPException(404, f"The model {reprlib.repr(asked)} does not exist; this server has {served}")
