"""Counts a sequence's tokens for the repetition, frequency and presence penalties."""

from array import array


class TokenCounts:
    """Follows a growing list of tokens, at a constant cost for each new one."""

    def __init__(self, tokens: list[int], prompt_length: int) -> None:
        self._tokens, self._counted = tokens, prompt_length
        self._distinct = array("q", dict.fromkeys(tokens[:prompt_length]))
        self._places = {token: place for place, token in enumerate(self._distinct)}
        self._generated = array("q", [0]) * len(self._distinct)

    def count(self) -> "tuple[array[int], array[int]]":
        """Each distinct token, and how often it was generated. The next call changes both arrays in place."""
        for token in self._tokens[self._counted :]:
            place = self._places.setdefault(token, len(self._distinct))
            if place == len(self._distinct):
                self._distinct.append(token)
                self._generated.append(0)
            self._generated[place] += 1
        self._counted = len(self._tokens)
        return self._distinct, self._generated
