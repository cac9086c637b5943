"""What a request yields. The fields, and their order, are vLLM's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from asyncllm.types.lora_request import LoRARequest

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(slots=True)
class Logprob:
    """A token's log probability before any penalty, bias, temperature or filter. Ranks count from 1."""

    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


@dataclass(slots=True)
class CompletionOutput:
    """One of a request's `n` answers."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None
    logprobs: Sequence[dict[int, Logprob]] | None = None  # at each position: the chosen token, then the likeliest
    routed_experts: None = None
    finish_reason: str | None = None  # stop, length, abort or error
    stop_reason: int | str | None = None  # the stop string or stop token; None for the model's end-of-sequence token
    lora_request: LoRARequest | None = None
    # In a chat: `text` parsed as OpenAI's message, with `content`, `reasoning` and `tool_calls`. A delta if `text` is.
    message: Mapping[str, Any] | None = field(default=None, kw_only=True)

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: Sequence[dict[int, Logprob] | None] | None  # the first token has none
    outputs: list[CompletionOutput]
    finished: bool
    metrics: Any = None
    lora_request: LoRARequest | None = None
    encoder_prompt: None = None
    encoder_prompt_token_ids: None = None
    num_cached_tokens: int | None = None  # prompt tokens that came from the local cache or the store
    kv_transfer_params: dict[str, Any] | None = field(default=None, kw_only=True)
    # The cached tokens by where they were found: "local", or a store's URL without its secrets.
    cached_tokens_by_tier: dict[str, int] = field(default_factory=dict, kw_only=True)


@dataclass(slots=True)
class PoolingOutput:
    data: "Tensor"  # float32, on the CPU

    @property
    def embedding(self) -> list[float]:
        return self.data.tolist()

    @property
    def probs(self) -> list[float]:
        """A classifier's score for each of its labels."""
        return self.data.tolist()

    @property
    def score(self) -> float:
        """That of a classifier with one label."""
        return float(self.data.item())


@dataclass(slots=True)
class PoolingRequestOutput:
    request_id: str
    outputs: PoolingOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool


@dataclass(frozen=True, slots=True)
class CacheReset:
    """The tiers that a reset emptied and those that it left. Each is "local", or a store's URL without its secrets."""

    success: bool  # whether it emptied all that it was asked to
    cleared: tuple[str, ...]
    kept: tuple[str, ...]

    def __bool__(self) -> bool:
        return self.success
