"""The fields that the requests of several APIs have, their limits, and what they ask of the engine."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from asyncllm.server.api.structured import read_constraint
from asyncllm.server.api.unsupported import OF_GENERATION, Unsupported, refuse_unsupported
from asyncllm.server.http.body import RequestBody
from asyncllm.server.http.trace import MAX_REQUEST_ID_LENGTH
from asyncllm.types.sampling_params import MAX_COUNT, RequestOutputKind, SamplingParams, invalid

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 1024
MAX_BIASED_TOKENS = 4096
MAX_ALLOWED_TOKENS = 2**16
MAX_MESSAGES = 2**14
MAX_SALT_LENGTH = 1024

StopString = Annotated[str, msgspec.Meta(max_length=MAX_STOP_LENGTH)]
StopStrings = Annotated[list[StopString], msgspec.Meta(max_length=MAX_STOP_STRINGS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Json = dict[str, Any]


class ModelRequest(RequestBody, kw_only=True):
    model: str | None = None
    request_id: Annotated[str, msgspec.Meta(max_length=MAX_REQUEST_ID_LENGTH)] | None = None

    unsupported: ClassVar[Unsupported] = {}

    @classmethod
    def check_fields(cls, given: Mapping[str, Any]) -> None:
        """Refuses a body that has a field which this route lacks, and which would change the answer."""
        lacked = {name: harmless for name, harmless in cls.unsupported.items() if name not in cls.__struct_fields__}
        refuse_unsupported(given, lacked, fields=cls.__struct_fields__)

    def chosen_id(self) -> str | None:
        return self.request_id


class EngineRequest(ModelRequest, kw_only=True):
    priority: int = 0
    cache_salt: Annotated[str, msgspec.Meta(max_length=MAX_SALT_LENGTH)] | None = None
    truncate_prompt_tokens: Annotated[int, msgspec.Meta(ge=-1, le=MAX_COUNT)] | None = None
    truncation_side: Literal["left", "right"] = "left"
    add_special_tokens: bool = True
    skip_reading_prefix_cache: bool | None = None
    skip_writing_prefix_cache: bool | None = None

    def tokenization_kwargs(self, max_model_len: int) -> dict[str, Any]:
        """A `truncate_prompt_tokens` of -1 keeps as much of the prompt as leaves room for the answer."""
        options = {"add_special_tokens": self.add_special_tokens}
        if (keep := self.truncate_prompt_tokens) is None:
            return options
        if keep == -1:
            keep = max_model_len - self._answer_room()
        if keep < 1:
            rule = f"positive, or -1 with max_tokens below the context's {max_model_len}"
            raise invalid("truncate_prompt_tokens", rule, self.truncate_prompt_tokens)
        return options | {"truncation": True, "max_length": keep, "truncation_side": self.truncation_side}

    def answer_length(self) -> int | None:
        return None

    def _answer_room(self) -> int:
        return max(self.answer_length() or 1, 1)


class SamplingRequest(EngineRequest, kw_only=True):
    """The fields of every request that generates. Those that `SamplingParams` also has are checked by it."""

    stream: bool = False

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    logit_bias: Annotated[dict[int, float], msgspec.Meta(max_length=MAX_BIASED_TOKENS)] | None = None
    allowed_token_ids: Annotated[list[int], msgspec.Meta(max_length=MAX_ALLOWED_TOKENS)] | None = None
    bad_words: list[str] | None = None
    structured_outputs: Json | None = None
    min_tokens: int | None = None
    stop_token_ids: Annotated[list[int], msgspec.Meta(max_length=MAX_STOP_TOKENS)] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None

    unsupported = OF_GENERATION

    def json_format(self) -> Json | None:
        """The format that the answer must have, spelled as the `response_format` of OpenAI's chats."""
        return None

    def wants_json(self) -> bool:
        return (given := self.json_format()) is not None and given.get("type", "text") != "text"

    def sampling_params(self, defaults: Mapping[str, Any], **chosen: Any) -> SamplingParams:
        """Values that the route has `chosen` override the request's own, which override the model's `defaults`."""
        values = {name: getattr(self, name) for name in _SAMPLING_NAMES.intersection(self.__struct_fields__)}
        values["max_tokens"] = self.answer_length()
        values["structured_outputs"] = read_constraint(self.json_format(), self.structured_outputs)
        given = {name: value for name, value in [*values.items(), *chosen.items()] if value is not None}
        kind = RequestOutputKind.DELTA if self.stream else RequestOutputKind.FINAL_ONLY
        return SamplingParams(**{"max_tokens": None, **defaults, **given, "output_kind": kind})


# A request's `logprobs` is a count on one route and a switch on another, so each route passes its own.
_SAMPLING_NAMES = frozenset(field.name for field in fields(SamplingParams)) - {"logprobs"}
