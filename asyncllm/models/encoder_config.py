"""What config.json says about an encoder's embeddings."""

from typing import NamedTuple, Self

import numpy as np
import numpy.typing as npt

from asyncllm.models.families.family import Family
from asyncllm.models.settings import CheckedSettings
from asyncllm.types.errors import StartupError


class EncoderConfig(NamedTuple):
    token_types: int
    position_rows: int  # of the table of position embeddings
    padding_token: int | None  # if set, that row of the table is this token's, and other tokens count on from it

    @classmethod
    def read(cls, family: Family, settings: CheckedSettings) -> Self:
        padding = settings.count("pad_token_id") if family.positions_follow_padding else None
        config = cls(settings.size("type_vocab_size"), settings.size("max_position_embeddings"), padding)
        if config.positions < 1:
            raise StartupError(f"config.json: max_position_embeddings leaves no position after pad_token_id {padding}")
        return config

    @property
    def positions(self) -> int:
        return self.position_rows if self.padding_token is None else self.position_rows - self.padding_token - 1

    def position_ids(self, tokens: npt.ArrayLike) -> npt.NDArray[np.int_]:
        """Each token's row in the table of position embeddings."""
        if self.padding_token is None:
            return np.arange(np.size(tokens))
        counts = np.not_equal(tokens, self.padding_token)
        return np.where(counts, np.cumsum(counts), 0) + self.padding_token
