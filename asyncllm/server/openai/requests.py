"""The request bodies of OpenAI's routes, and of vLLM's additions to them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from asyncllm.server.api.fields import (
    MAX_MESSAGES,
    Effort,
    Json,
    ModelRequest,
    SamplingRequest,
    StopString,
    StopStrings,
)
from asyncllm.server.api.pooled import PoolingRequest
from asyncllm.server.api.unsupported import OF_DETOKENIZING, OF_EMBEDDINGS, OF_PROMPTS
from asyncllm.server.http.body import RequestBody
from asyncllm.text.prompt_encoder import MAX_CHARACTERS
from asyncllm.types.inputs import TextPrompt, TokensPrompt
from asyncllm.types.pooling_params import PoolingType
from asyncllm.types.sampling_params import SamplingParams, invalid

MAX_CHOICES = 1024  # prompts times n
MAX_DETOKENIZE_TOKENS = 2**20

_Count = Annotated[int, msgspec.Meta(ge=0)]

# The engine checks the items of these lists, so msgspec need not. These schemas only describe them for OpenAPI.
_TEXT, _TOKENS = {"type": "string"}, {"type": "array", "items": {"type": "integer", "minimum": 0}}
_PROMPT_FORMS = [_TOKENS, {"items": {"anyOf": [_TEXT, _TOKENS]}}]
Prompts = str | Annotated[list[Any], msgspec.Meta(extra_json_schema={"anyOf": _PROMPT_FORMS})]
_Messages = Annotated[list[Json], msgspec.Meta(max_length=MAX_MESSAGES)]


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class EmbeddingRequest(PoolingRequest, kw_only=True):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    pooling_type: PoolingType | None = None
    normalize: bool | None = None  # other servers' name for `use_activation`

    unsupported = OF_EMBEDDINGS

    def __post_init__(self) -> None:
        if self.use_activation is None:
            self.use_activation = self.normalize

    def parameter_aliases(self) -> dict[str, str]:
        return {"prompt": "input"}


class GenerationRequest(SamplingRequest, kw_only=True):
    """The fields that completions and chats share."""

    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    return_token_ids: bool = False

    n: Annotated[int, msgspec.Meta(ge=1, le=MAX_CHOICES)] = 1
    response_format: Json | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: StopString | StopStrings | None = None
    prompt_logprobs: int | None = None
    include_stop_str_in_output: bool | None = None

    nullable = ("max_tokens",)  # null lets the answer fill the context

    def parameter_aliases(self) -> dict[str, str]:
        return {} if self.max_completion_tokens is None else {"max_tokens": "max_completion_tokens"}

    def answer_length(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def json_format(self) -> Json | None:
        return self.response_format

    def sampling_params(self, defaults: Mapping[str, Any], **chosen: Any) -> SamplingParams:
        if self.stream and self.prompt_logprobs is not None:
            raise invalid("prompt_logprobs", "left out when stream is true", self.prompt_logprobs)
        if self.n > 1 and defaults.get("temperature") == 0:  # a greedy default would make all the answers the same
            defaults = {**defaults, "temperature": SamplingParams.temperature}
        return super().sampling_params(defaults, **chosen)


class CompletionRequest(GenerationRequest, kw_only=True):
    prompt: Prompts
    max_tokens: int | None = 16
    logprobs: _Count | None = None
    return_tokens_as_token_ids: bool = False
    echo: bool = False


class ChatRequest(GenerationRequest, kw_only=True):
    messages: _Messages
    logprobs: bool = False
    top_logprobs: _Count = 0
    echo: bool = False
    add_special_tokens: bool = False
    add_generation_prompt: bool | None = None  # true, unless continue_final_message is
    continue_final_message: bool = False
    documents: list[dict[str, str]] | None = None
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    include_reasoning: bool = True

    def parameter_aliases(self) -> dict[str, str]:
        names = super().parameter_aliases() | {"prompt": "messages"}
        if self.logprobs:
            names["logprobs"] = "top_logprobs"
        return names


class TokenizeRequest(ModelRequest, kw_only=True):
    """Either `prompt`, or `messages` and the fields that shape a chat's prompt."""

    prompt: Annotated[str, msgspec.Meta(max_length=MAX_CHARACTERS)] | None = None
    messages: _Messages | None = None
    return_token_strs: bool = False
    add_special_tokens: bool | None = None  # true for a prompt, false for messages
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    documents: list[dict[str, str]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    reasoning_effort: Effort | None = None

    unsupported = OF_PROMPTS

    def parameter_aliases(self) -> dict[str, str]:
        return {"prompt": "messages"} if self.prompt is None and self.messages is not None else {}

    def as_chat(self) -> ChatRequest:
        shared = {name: getattr(self, name, None) for name in ChatRequest.__struct_fields__}
        return ChatRequest(**{name: value for name, value in shared.items() if value is not None})


class DetokenizeRequest(ModelRequest, kw_only=True):
    tokens: Annotated[list[int], msgspec.Meta(max_length=MAX_DETOKENIZE_TOKENS)]

    unsupported = OF_DETOKENIZING


class UnloadAdapterRequest(RequestBody, kw_only=True):
    lora_name: str


class LoadAdapterRequest(UnloadAdapterRequest, kw_only=True):
    lora_path: str
    load_inplace: bool = False


def read_prompts(field: str, given: str | list[Any], cache_salt: str | None) -> list[TextPrompt | TokensPrompt]:
    """`given` is a text, a list of token ids, or a list of either."""
    several = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
    if len(several) > MAX_CHOICES:
        raise invalid(field, f"at most {MAX_CHOICES} prompts", len(several))
    prompts: list[TextPrompt | TokensPrompt] = [
        TextPrompt(prompt=one) if isinstance(one, str) else TokensPrompt(prompt_token_ids=one) for one in several
    ]
    if cache_salt is not None:
        for prompt in prompts:
            prompt["cache_salt"] = cache_salt
    return prompts
