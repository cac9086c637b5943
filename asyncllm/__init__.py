"""An asyncio LLM inference engine that never computes the same prompt twice.

Names load on first use, so that `--help` and the mock server don't wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncllm.args import AsyncEngineArgs
    from asyncllm.async_llm import AsyncLLM, AsyncLLMEngine
    from asyncllm.engine.request import RequestStream
    from asyncllm.errors import EngineDeadError, EngineGenerateError, StartupError, VLLMValidationError
    from asyncllm.inputs import TextPrompt, TokensPrompt
    from asyncllm.kv_transfer import KVTransferConfig
    from asyncllm.lora.request import LoRARequest
    from asyncllm.outputs import (
        CacheReset,
        CompletionOutput,
        Logprob,
        PoolingOutput,
        PoolingRequestOutput,
        RequestOutput,
    )
    from asyncllm.pooling import PoolingParams
    from asyncllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

__all__ = [
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "CacheReset",
    "CompletionOutput",
    "EngineDeadError",
    "EngineGenerateError",
    "KVTransferConfig",
    "LoRARequest",
    "Logprob",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestOutput",
    "RequestOutputKind",
    "RequestStream",
    "SamplingParams",
    "StartupError",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "VLLMValidationError",
]

_MODULES = ("errors", "outputs", "sampling_params", "pooling", "args", "inputs", "async_llm")  # the lightest first


def __getattr__(name: str) -> object:
    if name in __all__:
        for module_name in _MODULES:
            if found := getattr(import_module(f"{__name__}.{module_name}"), name, None):
                return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
