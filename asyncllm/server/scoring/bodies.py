"""The bodies of the responses."""

from typing import Literal, NotRequired, TypedDict

from asyncllm.server.openai.bodies import Envelope, TokenUsage


class Score(TypedDict):
    index: int
    object: Literal["score"]
    score: float


class Scores(Envelope):
    data: list[Score]


class Classification(TypedDict):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class Classifications(Envelope):
    data: list[Classification]


class RankedText(TypedDict):
    text: str


class RankedDocument(TypedDict):
    index: int
    document: NotRequired[RankedText]
    relevance_score: float


class Ranking(TypedDict):
    id: str
    model: str
    usage: TokenUsage
    results: list[RankedDocument]
