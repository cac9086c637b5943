"""The bodies of the responses. The routes build these types, and OpenAPI is made from them."""

from typing import Literal, NotRequired, TypedDict

from asyncllm.chat.events import FinishReason
from asyncllm.chat.message import AssistantMessage
from asyncllm.server.http.json_writer import Lazy, LazyList
from asyncllm.types.outputs import Logprob

PromptLogprobs = LazyList[dict[int, Logprob] | None]


class PromptDetails(TypedDict):
    cached_tokens: int
    cached_tokens_by_tier: NotRequired[dict[str, int]]


class TokenUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: NotRequired[int]
    total_tokens: int
    prompt_tokens_details: PromptDetails


class Envelope(TypedDict):
    id: str
    object: str
    created: int
    model: str
    usage: NotRequired[TokenUsage]


class Choice(TypedDict):
    index: int
    finish_reason: FinishReason | None
    stop_reason: NotRequired[int | str | None]
    token_ids: NotRequired[list[int]]


class CompletionLogprobs(TypedDict):
    tokens: LazyList[str]
    token_logprobs: LazyList[float | None]
    top_logprobs: LazyList[dict[str, float] | None]
    text_offset: LazyList[int]


class CompletionChoice(Choice):
    text: Lazy[str]
    logprobs: Lazy[CompletionLogprobs] | None
    prompt_token_ids: NotRequired[list[int]]
    prompt_logprobs: NotRequired[PromptLogprobs]


class Completion(Envelope):
    choices: LazyList[CompletionChoice]


class ChatLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class ChatTokenLogprobs(ChatLogprob):
    top_logprobs: list[ChatLogprob]


class ChatLogprobs(TypedDict):
    content: LazyList[ChatTokenLogprobs]


class ChatChoice(Choice):
    message: AssistantMessage
    logprobs: ChatLogprobs | None


class ChatCompletion(Envelope):
    choices: LazyList[ChatChoice]
    prompt_token_ids: NotRequired[list[int]]
    prompt_logprobs: NotRequired[PromptLogprobs]


class ChatChunkChoice(Choice):
    delta: AssistantMessage
    logprobs: ChatLogprobs | None


class ChatChunk(Envelope):
    choices: list[ChatChunkChoice]
    prompt_token_ids: NotRequired[list[int]]


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Embeddings(Envelope):
    data: LazyList[Embedding]


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    root: str
    parent: str | None


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]
