"""What a model can be asked to do, and the error that says so when it is asked for something else."""

from dataclasses import dataclass
from typing import Literal, Self

from asyncllm.models.config import ModelConfig
from asyncllm.types.errors import VLLMValidationError

Task = Literal["generate", "embed", "classify", "score"]

_CALLS: dict[Task, str] = {
    "generate": "generate (/v1/completions, /v1/chat/completions)",
    "embed": "embed (/v1/embeddings)",
    "classify": "classify (/classify)",
    "score": "score (/v1/rerank, /score)",
}


@dataclass(frozen=True)
class Tasks:
    lacking: dict[Task, str]  # why the model can't do each of these

    @classmethod
    def of(cls, config: ModelConfig, has_head: bool) -> Self:
        lacking: dict[Task, str] = {}
        if not (classifier := config.classifier):
            lacking["classify"] = lacking["score"] = "it has no score head"
        elif len(classifier.labels) > 1:
            lacking["score"] = f"its head has {len(classifier.labels)} labels, and a pair's score needs one"
        if classifier:
            lacking["generate"] = lacking["embed"] = "it is a classifier"
        elif config.bidirectional:
            lacking["generate"] = "it is an encoder, whose attention goes both ways"
        elif not has_head:
            lacking["generate"] = "its checkpoint has no lm_head"
        return cls(lacking)

    @property
    def supported(self) -> tuple[Task, ...]:
        return tuple(task for task in _CALLS if task not in self.lacking)

    def require(self, task: Task) -> None:
        if why := self.lacking.get(task):
            can = " and ".join(map(_CALLS.__getitem__, self.supported))
            raise VLLMValidationError(f"This model can't {task}, since {why}. It can {can}", parameter="model")
