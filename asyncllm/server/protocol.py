"""The request bodies: their fields, their limits, and what they ask of the engine."""

import asyncio
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import fields
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from asyncllm.errors import VLLMValidationError
from asyncllm.inputs import PromptType, TextPrompt, TokensPrompt
from asyncllm.sampling_params import RequestOutputKind, SamplingParams, invalid

MAX_BODY_BYTES = 16 * 2**20
MAX_CHOICES = 1024  # prompts times n
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 1024
MAX_BAD_WORDS = 1024
MAX_REQUEST_ID_LENGTH = 256
PROMPTS_A_TURN = 16

# Fields of OpenAI's or vLLM's that would change the answer and that we lack, with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "audio": (),
    "best_of": (1,),
    "chat_template": (),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "kv_transfer_params": ({},),
    "logits_processors": ([],),
    "modalities": (["text"],),
    "prompt_embeds": (),
    "reasoning_effort": ("none",),
    "return_tokens_as_token_ids": (False,),
    "spaces_between_special_tokens": (True,),
    "suffix": ("",),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "web_search_options": (),
}

_StopString = Annotated[str, msgspec.Meta(max_length=MAX_STOP_LENGTH)]
_Count = Annotated[int, msgspec.Meta(ge=0)]


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ModelRequest(msgspec.Struct, kw_only=True):
    model: str | None = None
    request_id: Annotated[str, msgspec.Meta(max_length=MAX_REQUEST_ID_LENGTH)] | None = None
    priority: int = 0
    cache_salt: str | None = None


class EmbeddingRequest(ModelRequest, kw_only=True):
    input: str | list[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    pooling_type: Literal["LAST", "MEAN"] = "LAST"
    use_activation: bool = True
    add_special_tokens: bool = True


class GenerationRequest(ModelRequest, kw_only=True):
    """What completions and chats take. A field that `SamplingParams` also has goes to it, and is checked there."""

    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    return_token_ids: bool = False

    n: int = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: Annotated[list[_StopString], msgspec.Meta(max_length=MAX_BAD_WORDS)] | None = None
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None
    min_tokens: int | None = None
    stop: _StopString | Annotated[list[_StopString], msgspec.Meta(max_length=MAX_STOP_STRINGS)] | None = None
    stop_token_ids: Annotated[list[int], msgspec.Meta(max_length=MAX_STOP_TOKENS)] | None = None
    ignore_eos: bool | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_reading_prefix_cache: bool | None = None
    skip_writing_prefix_cache: bool | None = None

    def sampling_params(self, defaults: Mapping[str, Any], **chosen: Any) -> SamplingParams:
        """The request's own values, and those that its route has `chosen`, over the model's `defaults`."""
        if self.stream and self.prompt_logprobs is not None:
            raise invalid("prompt_logprobs", "left out when stream is true", self.prompt_logprobs)
        values = {name: getattr(self, name) for name in _SAMPLING_FIELDS}
        values["structured_outputs"] = None
        given = {name: value for name, value in [*values.items(), *chosen.items()] if value is not None}
        kind = RequestOutputKind.DELTA if self.stream else RequestOutputKind.FINAL_ONLY
        return SamplingParams(**{"max_tokens": None, **defaults, **given, "output_kind": kind})


_SAMPLING_FIELDS = {field.name for field in fields(SamplingParams)} & set(GenerationRequest.__struct_fields__)


class CompletionRequest(GenerationRequest, kw_only=True):
    prompt: str | list[Any]
    max_tokens: int | None = 16
    logprobs: _Count | None = None
    echo: bool = False
    add_special_tokens: bool = True


class ChatRequest(GenerationRequest, kw_only=True):
    messages: list[dict[str, Any]]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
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
    include_reasoning: bool = True


class UnloadAdapterRequest(msgspec.Struct, kw_only=True):
    lora_name: str


class LoadAdapterRequest(UnloadAdapterRequest, kw_only=True):
    lora_path: str
    load_inplace: bool = False


_Body = TypeVar("_Body", bound=msgspec.Struct)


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


async def in_turns(prompts: Sequence[PromptType]) -> AsyncIterator[tuple[int, PromptType]]:
    """`enumerate`, with pauses for other requests: short prompts are tokenized on the loop, and many add up."""
    for index, prompt in enumerate(prompts):
        if index and not index % PROMPTS_A_TURN:
            await asyncio.sleep(0)
        yield index, prompt


async def read_request(request: Request, kind: type[_Body]) -> _Body:
    try:
        body = msgspec.json.decode(await _read_body(request), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise VLLMValidationError(f"The body must be a JSON object: {error}") from None
    # Null means "the default", except that a null max_tokens fills the context.
    body = {name: value for name, value in body.items() if value is not None or name == "max_tokens"}
    for name in UNSUPPORTED:
        if name in body and body[name] not in UNSUPPORTED[name]:
            raise VLLMValidationError(f"{name} is not supported by this server", parameter=name)
    if header := request.headers.get("x-request-id"):
        body["request_id"] = header
    try:
        return msgspec.convert(body, kind, str_keys=True)
    except msgspec.ValidationError as error:
        field = re.search(r"(?:`\$\.|required field `)(\w+)", str(error))
        raise VLLMValidationError(str(error), parameter=field[1] if field else None) from None


async def _read_body(request: Request) -> bytearray:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise HTTPException(413, f"The body is over the limit of {MAX_BODY_BYTES} bytes")
    except ClientDisconnect:
        raise HTTPException(400, "The client left before it had sent the body") from None
    return body
