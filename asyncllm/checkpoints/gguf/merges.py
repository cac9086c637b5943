"""The pairs of tokens that BPE merges, the most urgent first: as a file lists them, or derived from its scores."""

import math

from asyncllm.checkpoints.gguf.token_list import TokenList, malformed, quoted

SPACE = "▁"
# SentencePiece makes no longer token. Cutting one in all places takes time that grows with the square of its length.
MAX_TOKEN_LENGTH = 512


def listed_merges(tokens: TokenList) -> list[tuple[str, str]]:
    ids, merges = tokens.ids, []
    for merge in tokens.array("merges", str):
        left, _, right = merge.partition(" ")
        # The library panics on some merges whose result is no token.
        if left not in ids or right not in ids or left + right not in ids:
            raise malformed("merges", f"has {quoted(merge)}, which is not two tokens that make a third")
        merges.append((left, right))
    return merges


def derived_merges(tokens: TokenList) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token with the best score, wherever that token is cut.

    Of equal scores it takes the leftmost, so a run of spaces grows from its start. Putting longer tokens and longer
    left parts first has that effect.
    """
    ids, scores = tokens.ids, _scores(tokens)
    texts = [text for text in ids if not tokens.added.get(text)]
    texts.sort(key=len, reverse=True)
    if texts and len(texts[0]) > MAX_TOKEN_LENGTH:
        raise malformed("tokens", f"has a token of {len(texts[0])} characters, and at most {MAX_TOKEN_LENGTH} may be")
    texts.sort(key=lambda text: scores[ids[text]], reverse=True)
    return [
        (left, right)
        for text in texts
        for cut in range(len(text) - 1, 0, -1)
        if (left := text[:cut]) in ids and (right := text[cut:]) in ids
    ]


def _scores(tokens: TokenList) -> list[float]:
    scores = tokens.per_token("scores", float, 0.0, int)
    if any(map(math.isnan, scores)):
        raise malformed("scores", "has a score that is not a number")
    if min(scores) < max(scores):
        return scores
    # A file that was converted from tokenizer.json has one score for all. SentencePiece numbers its tokens from the
    # best score down, but Llama and Mistral merge runs of spaces last.
    return [-index if text.strip(SPACE) else -math.inf for index, text in enumerate(tokens.texts)]
