"""The request bodies."""

from typing import Annotated

import msgspec

from asyncllm.server.api.pooled import PoolingRequest
from asyncllm.server.api.unsupported import OF_CLASSIFYING
from asyncllm.server.openai.requests import MAX_CHOICES, Prompts
from asyncllm.types.errors import VLLMValidationError

_Texts = str | Annotated[list[str], msgspec.Meta(max_length=MAX_CHOICES)]


class Document(msgspec.Struct, forbid_unknown_fields=True):
    text: str


class ClassifyRequest(PoolingRequest, kw_only=True):
    input: Prompts

    unsupported = OF_CLASSIFYING

    def parameter_aliases(self) -> dict[str, str]:
        return {"prompt": "input"}


class RerankRequest(PoolingRequest, kw_only=True):
    query: str
    documents: str | Annotated[list[str | Document], msgspec.Meta(max_length=MAX_CHOICES)]
    top_n: Annotated[int, msgspec.Meta(ge=0)] = 0
    return_documents: bool = True

    unsupported = OF_CLASSIFYING

    @property
    def texts(self) -> list[str]:
        listed = [self.documents] if isinstance(self.documents, str) else self.documents
        return [one if isinstance(one, str) else one.text for one in listed]


class ScoreRequest(PoolingRequest, kw_only=True):
    """vLLM has had several names for the two sides."""

    queries: _Texts | None = None
    documents: _Texts | None = None
    items: _Texts | None = None
    text_1: _Texts | None = None
    text_2: _Texts | None = None
    data_1: _Texts | None = None
    data_2: _Texts | None = None

    unsupported = OF_CLASSIFYING

    def sides(self) -> tuple[str | list[str], str | list[str]]:
        return self._one_of("queries", "text_1", "data_1"), self._one_of("documents", "items", "text_2", "data_2")

    def _one_of(self, *names: str) -> str | list[str]:
        given: list[str | list[str]] = [value for name in names if (value := getattr(self, name)) is not None]
        if len(given) != 1:
            raise VLLMValidationError(f"Give exactly one of {', '.join(names)}", parameter=names[0])
        return given[0]
