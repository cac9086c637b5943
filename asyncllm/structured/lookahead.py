"""Walks ahead of an answer through its grammar: along a draft, or along the text that is likely to come.

It runs in the sandbox, on a copy of the matcher. A walk ends quietly at an error, which the answer may never reach.
"""

import contextlib
import re
import time
from collections.abc import Iterator, Sequence
from functools import cache

from llguidance import LLTokenizer

from asyncllm.structured.guide import Basis
from asyncllm.structured.matcher import GrammarError, Matcher
from asyncllm.structured.messages import GUESS_SECONDS, Forecast

LONGEST_FORECAST = 96  # bytes
FREE_TEXT = 64  # where more characters than this are allowed, the model is writing what it likes
RECENT_TOKENS = 32  # of the answer, which show how it spaces its JSON

_SPECIAL = re.compile(rb"\xff\[(\d+)\]")
_VALUE_START = b'"{[:, '


def draft_masks(matcher: Matcher, mask: bytes, draft: Sequence[int]) -> Iterator[bytes]:
    """The mask after each guess, for as long as the guesses are allowed. `mask` is the one before the first."""
    fork, deadline = matcher.fork(), time.thread_time() + GUESS_SECONDS
    with contextlib.suppress(GrammarError):
        for guess in draft:
            if not _allows(mask, guess) or time.thread_time() > deadline:
                return
            yield (mask := fork.mask_after((guess,)))


def forecast(matcher: Matcher, mask: bytes) -> Forecast:
    """The text that the grammar forces, carried on through the small choices that JSON leaves. `mask` is the next."""
    fork, tokenizer, deadline = matcher.fork(), matcher.tokenizer, time.thread_time() + GUESS_SECONDS
    recent, text, bases = tokenizer.decode_bytes(matcher.tokens[-RECENT_TOKENS:]), b"", b""
    with contextlib.suppress(GrammarError):
        while len(text) < LONGEST_FORECAST and time.thread_time() < deadline:
            allowed = bytes(byte for byte, token in _characters(tokenizer) if _allows(mask, token))
            tokens, basis = _forced_tokens(fork) if len(allowed) <= 1 else [], Basis.FORCED
            if not tokens and (choice := _choose(allowed, recent + text, is_first=not text)):
                tokens, basis = tokenizer.greedy_tokenize(choice[0]), choice[1]
            if not tokens:
                break
            mask = fork.mask_after(tokens)
            if basis is Basis.END and sum(_allows(mask, token) for _, token in _characters(tokenizer)) > FREE_TEXT:
                break  # the quote has ended nothing, so this is prose and not a JSON string
            text += tokenizer.decode_bytes(tokens)
            bases = bases.ljust(len(text), bytes([basis]))
    return Forecast(text[:LONGEST_FORECAST], bases[:LONGEST_FORECAST])


def _forced_tokens(matcher: Matcher) -> list[int]:
    """Any tokens that spell the forced text up to its first special token, or else that token. Never a stop token."""
    forced = matcher.forced_bytes()
    if special := _SPECIAL.match(forced):
        return [] if matcher.is_stop(token := int(special[1])) else [token]
    try:
        text = forced[:LONGEST_FORECAST].decode()
    except UnicodeDecodeError as error:
        text = forced[: error.start].decode()
    return matcher.tokenizer.greedy_tokenize(text)


def _choose(allowed: bytes, before: bytes, is_first: bool) -> tuple[str, Basis] | None:
    """The likeliest of the `allowed` characters, or None where only the model can tell.

    A value is taken to end only at the forecast's start, since further on the model has not written it yet.
    """
    may_end_value = is_first and before[-1:] not in _VALUE_START
    if len(allowed) > FREE_TEXT:
        return ('"', Basis.END) if may_end_value and b'"' in allowed else None
    if b" " in allowed and before.endswith((b":", b",")) and not _is_compact(before):
        return " ", Basis.FORCED
    others = allowed.translate(None, b" \t\n")
    if len(others) == 1:
        return others.decode(), Basis.FORCED
    marks = [mark for mark in ",}]" if ord(mark) in others]
    if len(marks) == len(others) > 0:
        return marks[0], Basis.COMMA
    return (marks[0], Basis.END) if marks and may_end_value and before[-1:].isdigit() else None


def _is_compact(text: bytes) -> bool:
    """Whether the last key that has a value has no space before it."""
    _, key_end, rest = text[:-1].rpartition(b'":')
    return bool(key_end) and not rest.startswith(b" ")


def _allows(mask: bytes, token: int) -> bool:
    return token >> 3 < len(mask) and bool(mask[token >> 3] >> (token & 7) & 1)


@cache
def _characters(tokenizer: LLTokenizer) -> list[tuple[int, int]]:
    """Each printable ASCII character that has a token to itself, and that token."""
    return [(byte, token) for byte in (*b"\t\n", *range(32, 127)) for token in tokenizer.greedy_tokenize(chr(byte))]
