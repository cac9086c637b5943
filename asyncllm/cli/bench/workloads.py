"""Plans which prompts a benchmark sends, and when. The same seed gives the same plan."""

import random
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

# These words are one token each in most vocabularies, so a prompt of a given length can be made without a tokenizer.
_VOCABULARY = """
time year people way day man thing woman life child world school state family student group country problem hand part
place case week company system program question work night point home water room mother area money story fact month
book eye job word business issue side kind head house service friend father power hour game line end member law car
city name team minute idea body back parent face level office door health person art war history party result change
morning reason girl moment air teacher force food music market plan field light paper table tree river road stone
good new first last long great little old right big high small large next early young green red blue cold warm dark
"""
WORDS = _VOCABULARY.split()
QUESTION_WORDS = 16


class WorkloadKind(StrEnum):
    RANDOM = "random"
    SHARED_DOCUMENT = "shared-document"
    MULTI_TURN = "multi-turn"


class SimulatedUser(NamedTuple):
    """One conversation. Each message is sent together with the earlier ones and their answers."""

    start: float  # in seconds from the start of the benchmark
    messages: list[str]


@dataclass(frozen=True)
class BenchPlan:
    workload: WorkloadKind
    requests: int
    input_tokens: int
    output_tokens: int
    documents: int
    turns: int
    concurrency: int
    request_rate: float | None
    seed: int

    def users(self) -> list[SimulatedUser]:
        texts, clock = random.Random(f"texts {self.seed}"), random.Random(f"clock {self.seed}")

        def words(count: int) -> str:
            return " ".join(texts.choices(WORDS, k=count))

        if self.workload is WorkloadKind.SHARED_DOCUMENT:
            documents = [words(self.input_tokens) for _ in range(min(self.documents, self.requests))]
            prompts = [f"{documents[i % len(documents)]}\n\n{words(QUESTION_WORDS)}?" for i in range(self.requests)]
        else:
            prompts = [words(self.input_tokens) for _ in range(self.requests)]
        turns = self.turns if self.workload is WorkloadKind.MULTI_TURN else 1
        users, start = [], 0.0
        for first in range(0, self.requests, turns):
            users.append(SimulatedUser(start, prompts[first : first + turns]))
            if self.request_rate:
                start += clock.expovariate(self.request_rate / turns)
        return users
