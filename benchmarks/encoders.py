"""Embeds texts of mixed lengths with `LLM.embed` and with sentence-transformers, in turns.

Both get the whole list in one call, and tokenize it themselves. sentence-transformers sorts it by length, and runs with
the best of several batch sizes. A ratio is its time divided by ours in the same round.
"""

import argparse
import random
import re
from contextlib import ExitStack
from functools import partial
from pydoc_data.topics import topics
from statistics import mean, median

import torch
from sentence_transformers import SentenceTransformer

from asyncllm import LLM
from asyncllm.checkpoints.folder import find_folder
from benchmarks.served import timed
from tests.encoders import vectors

BATCH_SIZES = (8, 16, 32, 64, 128)


def mixed_texts(count):
    """Runs of words from Python's manual, from a short query's length to a passage's. Short ones are more common."""
    words, rng = re.findall(r"[A-Za-z']+[,.]?", " ".join(topics.values())), random.Random(0)
    spans = ((rng.randrange(len(words) - 200), round(3 * (200 / 3) ** rng.random())) for _ in range(count))
    return [" ".join(words[start : start + length]) for start, length in spans]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--texts", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    texts, peer = mixed_texts(args.texts), SentenceTransformer(str(find_folder(args.model)), device="cpu")
    encode = partial(peer.encode, texts, convert_to_tensor=True)
    wanted = encode()
    batch_size = min(BATCH_SIZES, key=lambda size: timed(partial(encode, batch_size=size)))
    turns, cosines = {"sentence-transformers": partial(encode, batch_size=batch_size)}, {}
    with ExitStack() as stack:
        for name, quantization in {"float32": None, "int8": "int8"}.items():
            llm = stack.enter_context(LLM(args.model, device="cpu", quantization=quantization))
            turns[name] = partial(llm.embed, texts, truncate_prompt_tokens=-1, use_tqdm=False)
            cosines[name] = torch.cosine_similarity(vectors(outputs := turns[name]()), wanted).min()
        seconds = {name: [] for name in turns}
        for number in range(args.rounds):
            for name in reversed(turns) if number % 2 else turns:
                seconds[name].append(timed(turns[name]))
    lengths, theirs = [len(output.prompt_token_ids) for output in outputs], seconds.pop("sentence-transformers")
    print(f"{len(texts)} texts of {min(lengths)} to {max(lengths)} tokens, {mean(lengths):.0f} on average")
    print(f"sentence-transformers, in batches of {batch_size}: {median(theirs):.2f} s")
    for name, ours in seconds.items():
        ratios = [peers / own for peers, own in zip(theirs, ours, strict=True)]
        spread = f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{name}: {median(ours):.2f} s, {spread}; the least cosine is {cosines[name]:.6f}")


if __name__ == "__main__":
    main()
