"""The shapes of the responses, for OpenAPI. The routes write plain dicts, and tests hold those to these."""

from typing import Literal, NotRequired, TypedDict

from asyncllm.types.outputs import Logprob

FinishReason = Literal["stop", "length", "tool_calls", "abort"]
PromptLogprobs = list[dict[int, Logprob] | None]


class Error(TypedDict):
    message: str
    type: str
    param: str | None
    code: int


class Failure(TypedDict):
    error: Error


class PromptDetails(TypedDict):
    cached_tokens: int
    cached_tokens_by_tier: NotRequired[dict[str, int]]


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: NotRequired[int]
    total_tokens: int
    prompt_tokens_details: PromptDetails


class Envelope(TypedDict):
    id: str
    object: str
    created: int
    model: str
    usage: NotRequired[Usage]


class Choice(TypedDict):
    index: int
    finish_reason: FinishReason | None
    stop_reason: NotRequired[int | str | None]
    token_ids: NotRequired[list[int]]


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Choice):
    text: str
    logprobs: CompletionLogprobs | None
    prompt_token_ids: NotRequired[list[int]]
    prompt_logprobs: NotRequired[PromptLogprobs]


class Completion(Envelope):
    choices: list[CompletionChoice]


class Candidate(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class ChatToken(Candidate):
    top_logprobs: list[Candidate]


class ChatLogprobs(TypedDict):
    content: list[ChatToken]


class Function(TypedDict, total=False):
    name: str
    arguments: str


class ToolCall(TypedDict, total=False):
    index: int
    id: str
    type: Literal["function"]
    function: Function


class Message(TypedDict, total=False):
    role: Literal["assistant"]
    content: str | None
    reasoning: str | None
    tool_calls: list[ToolCall]


class ChatChoice(Choice):
    message: Message
    logprobs: ChatLogprobs | None


class Chat(Envelope):
    choices: list[ChatChoice]
    prompt_token_ids: NotRequired[list[int]]
    prompt_logprobs: NotRequired[PromptLogprobs]


class ChatChunkChoice(Choice):
    delta: Message
    logprobs: ChatLogprobs | None


class ChatChunk(Envelope):
    choices: list[ChatChunkChoice]
    prompt_token_ids: NotRequired[list[int]]


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Embeddings(Envelope):
    data: list[Embedding]


class Model(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    root: str
    parent: str | None


class Models(TypedDict):
    object: Literal["list"]
    data: list[Model]


class Tokens(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Text(TypedDict):
    prompt: str


class Version(TypedDict):
    version: str


class Load(TypedDict):
    server_load: int
