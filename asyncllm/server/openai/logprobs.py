"""Logprobs in the three shapes that clients read. Their lists are iterators, for `json_pieces`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

from asyncllm.text.tokenizer import Tokenizer
from asyncllm.types.outputs import Logprob

LOWEST = -9999.0  # JSON has no minus infinity

Positions = Sequence[dict[int, Logprob] | None]


def completion_logprobs(
    tokenizer: Tokenizer, tokens: Sequence[int], parts: Sequence[Positions], offsets: Iterable[int], as_ids: bool
) -> dict[str, Any]:
    """`parts` are the prompt's logprobs and the answer's. One list of both would describe them all at once."""
    name = "token_id:{}".format if as_ids else partial(_name, tokenizer)
    pairs = zip(tokens, chain(*parts), strict=True)
    return {
        "tokens": map(name, tokens),
        "token_logprobs": (found and _finite(found[token]) for token, found in pairs),
        "top_logprobs": (found and _by_name(name, found) for found in chain(*parts)),
        "text_offset": offsets,
    }


def chat_logprobs(
    tokenizer: Tokenizer, tokens: Sequence[int], positions: Sequence[dict[int, Logprob]], top: int
) -> dict[str, Any]:
    def entry(token: int, logprob: Logprob) -> dict[str, Any]:
        spelling = list(tokenizer.token_bytes(token))
        return {"token": _name(tokenizer, token), "logprob": _finite(logprob), "bytes": spelling}

    content = (
        entry(token, found[token]) | {"top_logprobs": [entry(*best) for best in _best_first(found)[:top]]}
        for token, found in zip(tokens, positions, strict=True)
    )
    return {"content": content}


def prompt_logprobs(positions: Positions) -> Iterator[dict[int, Logprob] | None]:
    """vLLM's shape, which is that of the Python API."""
    return (
        found and {token: Logprob(_finite(one), one.rank, one.decoded_token) for token, one in found.items()}
        for found in positions
    )


def _by_name(name: Callable[[int], str], found: dict[int, Logprob]) -> dict[str, float]:
    named: dict[str, float] = {}
    for token, logprob in _best_first(found):
        named.setdefault(name(token), _finite(logprob))  # two tokens can have one spelling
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
