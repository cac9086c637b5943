"""Joins a query and a document into one input for a cross-encoder, as `transformers`' tokenizers do."""

import re
from typing import NamedTuple, Self

import tokenizers

PAIR_ROLES = ("query", "document")


class PairTemplate(NamedTuple):
    """The special tokens around two texts, such as `[CLS] query [SEP] document [SEP]`."""

    before: list[int]
    between: list[int]
    after: list[int]
    second_type_from: int | None  # the place in `between` from which tokens have the type 1. None if none has

    @classmethod
    def of(cls, backend: tokenizers.Tokenizer, gives_token_types: bool) -> Self:
        encoding = backend.encode("a", "a")
        first, second = ([at for at, text in enumerate(encoding.sequence_ids) if text == own] for own in (0, 1))
        if not (first and second):
            return cls([], [], [], None)
        ids, types, end = encoding.ids, encoding.type_ids, first[-1] + 1
        second_type_from = types.index(1) - end if gives_token_types and 1 in types else None
        return cls(ids[: first[0]], ids[end : second[0]], ids[second[-1] + 1 :], second_type_from)

    @property
    def length(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    def join(self, first: list[int], second: list[int]) -> tuple[list[int], int]:
        """Returns the ids, and how many of the last ones have the token type 1."""
        rest = [*self.between, *second, *self.after]
        return [*self.before, *first, *rest], 0 if self.second_type_from is None else len(rest) - self.second_type_from


BARE_PAIR = PairTemplate([], [], [], None)


def frames_pairs(chat_template: str | None) -> bool:
    """Whether it is a reranker's template, which takes the two texts as messages with the roles PAIR_ROLES."""
    return all(re.search(f"[\"']{role}[\"']", chat_template or "") for role in PAIR_ROLES)


def truncate_longest_first(first: list[int], second: list[int], room: int, side: str) -> tuple[list[int], list[int]]:
    """The shorter text keeps up to half of the room, and the longer one gets the rest."""
    for_shorter = min(len(first), len(second), room // 2)
    limits = (for_shorter, room - for_shorter) if len(first) <= len(second) else (room - for_shorter, for_shorter)
    first, second = (
        ids[max(len(ids) - limit, 0) :] if side == "left" else ids[:limit]
        for ids, limit in zip((first, second), limits, strict=True)
    )
    return first, second
