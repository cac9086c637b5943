"""An asyncio LLM inference engine that never computes the same prompt twice.

Each public name is imported when it is first used, so that `--help` and the mock server don't wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncllm.blocking.llm import LLM
    from asyncllm.config.engine_args import AsyncEngineArgs
    from asyncllm.config.kv_transfer import KVTransferConfig
    from asyncllm.engine.requests.request import RequestStream
    from asyncllm.llm import AsyncLLM, AsyncLLMEngine
    from asyncllm.types.errors import EngineDeadError, EngineGenerateError, StartupError, VLLMValidationError
    from asyncllm.types.inputs import TextPrompt, TokensPrompt
    from asyncllm.types.lora_request import LoRARequest
    from asyncllm.types.outputs import (
        CacheReset,
        CompletionOutput,
        Logprob,
        PoolingOutput,
        PoolingRequestOutput,
        RequestOutput,
    )
    from asyncllm.types.pooling_params import PoolingParams
    from asyncllm.types.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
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

# The modules that a public name is looked for in, in this order. The last two import torch.
_MODULES = (
    *(f"types.{name}" for name in ("errors", "outputs", "sampling_params", "pooling_params", "inputs", "lora_request")),
    *("config.kv_transfer", "config.engine_args", "llm", "blocking.llm"),
)


def __getattr__(name: str) -> object:
    if name in __all__:
        for module_name in _MODULES:
            if found := getattr(import_module(f"{__name__}.{module_name}"), name, None):
                return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
