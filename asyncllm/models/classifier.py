"""The head of a `...ForSequenceClassification` model, which turns one token's final state into a score for each label.

It is small and runs once for a whole text, so it runs on the host, in float32 whatever the model's format.
"""

from typing import Literal, NamedTuple, Self

import numpy as np
import numpy.typing as npt

from asyncllm.models.families.family import Settings
from asyncllm.models.family_settings import CLASSIFIER_SUFFIX, architecture_of
from asyncllm.models.settings import CheckedSettings
from asyncllm.types.errors import StartupError

Floats = npt.NDArray[np.float32]
ScoreActivation = Literal["identity", "sigmoid", "softmax"]

_BY_CLASS: dict[str, ScoreActivation] = {"Identity": "identity", "Sigmoid": "sigmoid", "Softmax": "softmax"}
_BY_PROBLEM: dict[str, ScoreActivation] = {"regression": "identity", "multi_label_classification": "sigmoid"}
_MOST_LABELS = 2**20


class ClassifierConfig(NamedTuple):
    labels: tuple[str, ...]
    activation: ScoreActivation
    padding_token: int | None  # a decoder's head reads the last token that is not this one

    @classmethod
    def read(cls, stored: Settings, config: Settings, saved_activation: str | None) -> Self | None:
        """None for any other architecture. `saved_activation` is the one in sentence-transformers' own file."""
        if not (architecture_of(stored) or "").endswith(CLASSIFIER_SUFFIX):
            return None
        names = config.get("id2label") or {}
        count = CheckedSettings(config, {}).size("num_labels", len(names) or 2) if isinstance(names, dict) else 0
        if not 0 < count <= _MOST_LABELS:
            raise StartupError("config.json: id2label must map each label's number to its name")
        labels = tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count))
        return cls(labels, _activation(config, saved_activation, count), config.get("pad_token_id"))


def _activation(config: Settings, saved: str | None, labels: int) -> ScoreActivation:
    """sentence-transformers has saved its choice in three places over time. Without one, the problem's type decides."""
    in_config = config.get("sentence_transformers")
    saved = saved or (in_config.get("activation_fn") if isinstance(in_config, dict) else None)
    if not (saved := saved or config.get("sbert_ce_default_activation_function")):
        return _BY_PROBLEM.get(str(config.get("problem_type")), "sigmoid" if labels == 1 else "softmax")
    package, _, name = str(saved).rpartition(".")
    if not package.startswith("torch.") or name not in _BY_CLASS:
        raise StartupError(f"the scores' activation {saved!r:.80} is not supported; these are: {', '.join(_BY_CLASS)}")
    return _BY_CLASS[name]


class Classifier(NamedTuple):
    config: ClassifierConfig
    layers: list[tuple[Floats, Floats | None]]  # each one's weight and bias. There is a tanh between two layers

    def scores(self, state: Floats, use_activation: bool) -> Floats:
        for index, (weight, bias) in enumerate(self.layers):
            # Unlike `@`, einsum starts no threads, and its order of sums does not depend on how many cores there are.
            state = np.einsum("oi,i->o", weight, np.tanh(state) if index else state) + (0 if bias is None else bias)
        if not use_activation or self.config.activation == "identity":
            return state
        total = np.logaddexp(state, 0) if self.config.activation == "sigmoid" else np.logaddexp.reduce(state)
        scores: Floats = np.exp(state - total)
        return scores
