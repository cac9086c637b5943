"""Prompt-lookup decoding: finds a text's last few tokens earlier in the text, and proposes what followed there.

The longer the match, the likelier the guess. How much likelier differs between texts, so each text keeps its own hit
rate for each class of match length: 1, 2 to 3, 4 to 7, and so on.
"""

from operator import attrgetter

from asyncllm.engine.scheduling.hit_rate import HitRate
from asyncllm.engine.scheduling.sequence import Sequence
from asyncllm.engine.scheduling.speculation import Guesses
from asyncllm.engine.scheduling.step import Step

LONGEST_MATCH = 32  # longer ones count as this long
PRIOR_CHANCES = (0.0, 0.15, 0.35, 0.65, 0.8, 0.9, 0.95)  # a new text's hit rates, by the length's `bit_length`
MAX_INDEXED_PER_STEP = 512  # prompt tokens that are indexed in one step, for all sequences together
MAX_INDEXED_TOKENS = 2**17  # tokens, for all sequences together. Each takes up to about 250 bytes


class NgramProposer:
    """The `Proposer` that quotes. It keeps an index for each sequence."""

    def __init__(self, max_indexed_tokens: int = MAX_INDEXED_TOKENS) -> None:
        self._most_indexed = max_indexed_tokens
        self._indexes: dict[Sequence, NgramIndex] = {}

    def guesses(self, step: Step) -> dict[int, Guesses]:
        guesses, backlog = {}, MAX_INDEXED_PER_STEP
        for place, sequence in enumerate(step.sequences):
            if sequence.room_for_drafts():
                if (index := self._indexes.get(sequence)) is None:
                    index = self._indexes[sequence] = NgramIndex(sequence.tokens)
                backlog -= index.catch_up(backlog)
                guesses[place] = index.guesses()
        if guesses:
            self._keep_to_the_cap()
        return guesses

    def quote(self, sequence: Sequence) -> Guesses:
        """What it has last offered for a sequence, once more."""
        index = self._indexes.get(sequence)
        return index.guesses() if index else iter(())

    def forget(self, sequence: Sequence) -> None:
        self._indexes.pop(sequence, None)

    def _keep_to_the_cap(self) -> None:
        """The longest texts lose their oldest tokens, which can cost a guess but changes no answer."""
        size = attrgetter("size")
        while sum(map(size, self._indexes.values())) > self._most_indexed:
            max(self._indexes.values(), key=size).shrink()


class NgramIndex:
    """Follows one growing list of tokens, at a constant cost for each."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._followers: dict[int, int] = {}  # by the hash of 1, 2 or 3 tokens: the position after their latest use
        self._first = self._indexed = 3  # the positions between them are in the index
        self._scored = len(tokens)
        self._source = 0  # the position of the guess for the next token
        self._matched = 0  # how many tokens before it equal the latest ones
        self._rates = [HitRate(chance) for chance in PRIOR_CHANCES]

    @property
    def size(self) -> int:
        """How many tokens are indexed."""
        return self._indexed - self._first

    def shrink(self) -> None:
        """Halve the index: empty it, and let `catch_up` index the newer half again."""
        self._first = self._indexed = len(self._tokens) - self.size // 2
        self._followers = {}

    def catch_up(self, backlog: int) -> int:
        """Take in the new tokens, and index at most `backlog` older ones. Returns how many older ones that was."""
        new = len(self._tokens) - self._scored
        self._score()
        indexed = self._index(new + backlog)
        if self._matched < 3:
            self._find_match()
        return max(indexed - new, 0)

    def guesses(self) -> Guesses:
        """They may never end."""
        chance, matched = 1.0, self._matched
        while matched:
            for position in range(self._source, self._scored):  # on reaching the end, the text repeats
                kind = min(matched, LONGEST_MATCH).bit_length()
                chance *= self._rates[kind].value
                matched += 1
                yield chance, self._tokens[position]

    def _score(self) -> None:
        """Every guess is scored against the token that came, whether or not a step has tried it."""
        tokens = self._tokens
        for position in range(self._scored, len(tokens)):
            if not self._matched:
                break
            kind, hit = min(self._matched, LONGEST_MATCH).bit_length(), tokens[position] == tokens[self._source]
            self._rates[kind].add(hit)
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
