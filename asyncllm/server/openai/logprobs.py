"""Logprobs in the three shapes that clients read. Their lists are lazy, since they can be very large."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain, starmap

from asyncllm.server.openai import bodies
from asyncllm.text.tokenizer import Tokenizer
from asyncllm.types.outputs import Logprob

LOWEST = -9999.0  # JSON has no minus infinity

Positions = Sequence[dict[int, Logprob] | None]


def completion_logprobs(
    tokenizer: Tokenizer, tokens: Sequence[int], parts: Sequence[Positions], offsets: Iterable[int], as_ids: bool
) -> bodies.CompletionLogprobs:
    """`parts` are the prompt's logprobs and the answer's. They are lazy, and joining them would build every entry."""
    name = "token_id:{}".format if as_ids else partial(_name, tokenizer)
    pairs = zip(tokens, chain(*parts), strict=True)
    return {
        "tokens": map(name, tokens),
        "token_logprobs": (_finite(found[token]) if found else None for token, found in pairs),
        "top_logprobs": (None if found is None else _by_name(name, found) for found in chain(*parts)),
        "text_offset": offsets,
    }


def chat_logprobs(
    tokenizer: Tokenizer, tokens: Sequence[int], positions: Sequence[dict[int, Logprob]], top: int
) -> bodies.ChatLogprobs:
    def entry(token: int, logprob: Logprob) -> bodies.ChatLogprob:
        spelling = list(tokenizer.token_bytes(token))
        return {"token": _name(tokenizer, token), "logprob": _finite(logprob), "bytes": spelling}

    def position(token: int, found: dict[int, Logprob]) -> bodies.ChatTokenLogprobs:
        return {**entry(token, found[token]), "top_logprobs": [entry(*best) for best in _best_first(found)[:top]]}

    return {"content": starmap(position, zip(tokens, positions, strict=True))}


def prompt_logprobs(positions: Positions) -> bodies.PromptLogprobs:
    """vLLM's shape, which is that of the Python API."""
    return (
        found and {token: Logprob(_finite(one), one.rank, one.decoded_token) for token, one in found.items()}
        for found in positions
    )


def _by_name(name: Callable[[int], str], found: dict[int, Logprob]) -> dict[str, float]:
    named: dict[str, float] = {}
    for token, logprob in _best_first(found):
        named.setdefault(name(token), _finite(logprob))  # if two tokens have the same text, the likelier one wins
    return named


def _best_first(found: dict[int, Logprob]) -> list[tuple[int, Logprob]]:
    return sorted(found.items(), key=lambda item: -item[1].logprob)


def _finite(logprob: Logprob) -> float:
    return logprob.logprob if logprob.logprob > LOWEST else LOWEST


def _name(tokenizer: Tokenizer, token: int) -> str:
    """The token's text or, for a part of a character, its bytes."""
    spelling = tokenizer.token_bytes(token)
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
