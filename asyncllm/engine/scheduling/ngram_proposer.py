"""Guesses how a text goes on from where it has said the same before, and learns how often that is right."""

from collections.abc import Iterator

LONGEST_MATCH = 32  # longer ones count as this long
# Guesses are scored by the length of their match: 1, 2 to 3, 4 to 7, and so on. Until a text has scores of its own,
# it has these chances, worth this many guesses.
FIRST_CHANCES = (0.0, 0.15, 0.35, 0.65, 0.8, 0.9, 0.95)
FIRST_GUESSES = 4
MEMORY = 0.95  # of the score so far, at each new guess: a text may go from quoting to inventing


class NgramProposer:
    """Follows one growing list of tokens, at a constant cost for each."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._followers: dict[int, int] = {}  # by the hash of 1, 2 or 3 tokens: the position behind their latest use
        self._first = self._indexed = 3  # the positions between them are in the index
        self._scored = len(tokens)
        self._source = 0  # the position of the guess for the next token
        self._matched = 0  # how many tokens before it equal the latest ones
        self._hits = [chance * FIRST_GUESSES for chance in FIRST_CHANCES]
        self._tries = [float(FIRST_GUESSES)] * len(FIRST_CHANCES)

    @property
    def size(self) -> int:
        """How many tokens are indexed."""
        return self._indexed - self._first

    def shrink(self) -> None:
        """Empty the index. `follow` then fills it from the latest tokens, half as many as it had."""
        self._first = self._indexed = len(self._tokens) - self.size // 2
        self._followers = {}

    def follow(self, backlog: int) -> int:
        """Catch up with the tokens. Indexes at most `backlog` of the older ones, and returns how many that was."""
        new = len(self._tokens) - self._scored
        self._score()
        indexed = self._index(new + backlog)
        if self._matched < 3:
            self._find_match()
        return max(indexed - new, 0)

    def guesses(self) -> Iterator[tuple[float, int]]:
        """The tokens to come, each with the chance that it and all before it are right. It may never end."""
        chance, matched = 1.0, self._matched
        while matched:
            for position in range(self._source, self._scored):  # a match that runs into the end is a loop
                kind = min(matched, LONGEST_MATCH).bit_length()
                chance *= self._hits[kind] / self._tries[kind]
                matched += 1
                yield chance, self._tokens[position]

    def _score(self) -> None:
        """Every guess is scored against the token that came, whether or not a step has tried it."""
        tokens = self._tokens
        for position in range(self._scored, len(tokens)):
            if not self._matched:
                break
            kind, hit = min(self._matched, LONGEST_MATCH).bit_length(), tokens[position] == tokens[self._source]
            self._hits[kind] = self._hits[kind] * MEMORY + hit
            self._tries[kind] = self._tries[kind] * MEMORY + 1
            self._source, self._matched = self._source + 1, self._matched + 1 if hit else 0
        self._scored = len(tokens)

    def _index(self, most: int) -> int:
        tokens, followers = self._tokens, self._followers
        positions = range(self._indexed, min(len(tokens), self._indexed + most))
        for position in positions:
            first, second, third = tokens[position - 3 : position]
            followers[third] = followers[hash((second, third))] = followers[hash((first, second, third))] = position
        self._indexed += len(positions)
        return len(positions)

    def _find_match(self) -> None:
        tokens, find = self._tokens, self._followers.get
        source = find(hash(tuple(tokens[-3:]))) or find(hash(tuple(tokens[-2:]))) or find(tokens[-1]) or 0
        matched = 0
        while matched < min(source, LONGEST_MATCH) and tokens[source - 1 - matched] == tokens[-1 - matched]:
            matched += 1
        if matched > self._matched:
            self._source, self._matched = source, matched
