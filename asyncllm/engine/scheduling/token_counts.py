"""What an answer's penalties need to know of its tokens, kept up as they come."""

from array import array


class TokenCounts:
    """Only the runner calls it, and only for the draw of the next token, so `tokens` can't grow meanwhile."""

    def __init__(self, tokens: list[int], prompt_length: int) -> None:
        self._tokens, self._prompt_length = tokens, prompt_length
        self._counted = 0
        self._places: dict[int, int] = {}
        self._seen, self._generated = array("q"), array("q")

    def count(self) -> "tuple[array[int], array[int]]":
        """Each distinct token, and how often it was generated."""
        for position in range(self._counted, len(self._tokens)):
            token = self._tokens[position]
            place = self._places.setdefault(token, len(self._seen))
            if place == len(self._seen):
                self._seen.append(token)
                self._generated.append(0)
            self._generated[place] += position >= self._prompt_length
        self._counted = len(self._tokens)
        return self._seen, self._generated
