"""Perplexity on text that comes with Python.

It compares int8 weights with bfloat16, or 8-bit KV with 16-bit KV, or a GGUF file with llama.cpp on the same file.
"""

import argparse
import ast
import asyncio
import math
import sys
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean, stdev

from asyncllm import AsyncLLM, SamplingParams
from asyncllm.checkpoints.folder import find_folder
from benchmarks.rivals import gguf_file, llama_cpp_logprobs
from tests.tiny_models import REAL_MODEL

LIBRARY = Path(sysconfig.get_path("stdlib"))
CODE = ("heapq.py", "textwrap.py", "fractions.py", "calendar.py", "shutil.py", "json/decoder.py")
ESSAYS = ("difflib", "statistics", "pickletools", "turtle", "timeit", "unittest", "doctest", "pdb", "random", "heapq")


def sources():
    """Each kind of text, with its share of the windows."""

    def docstrings(module):
        file = next(path for path in (LIBRARY / f"{module}.py", LIBRARY / module / "__init__.py") if path.exists())
        nodes = ast.walk(ast.parse(file.read_bytes()))
        kinds = (ast.Module, ast.ClassDef, ast.FunctionDef)
        return "\n\n".join(filter(None, (ast.get_docstring(node) for node in nodes if isinstance(node, kinds))))

    return {
        "manual": ("\n\n".join(dict.fromkeys(topics.values())), 0.45),
        "docstrings": ("\n\n".join(map(docstrings, ESSAYS)), 0.25),
        "code": ("\n\n".join((LIBRARY / name).read_text(encoding="utf-8") for name in CODE), 0.2),
        "licences": ((LIBRARY / "LICENSE.txt").read_text(encoding="utf-8"), 0.1),
    }


def cut_windows(tokenizer, total, length):
    """(kind, tokens) pairs that are spread evenly over each text, and don't overlap."""
    opening, windows = tokenizer.encode(""), []  # a model that expects a BOS token gets it in every window
    for kind, (text, share) in sources().items():
        tokens = tokenizer.encode(text, add_special_tokens=False)
        count = min(math.ceil(total * share / (length - 1)), len(tokens) // length)
        starts = [index * len(tokens) // count for index in range(count)]
        windows += [(kind, opening + tokens[start : start + length - len(opening)]) for start in starts]
    return windows


async def score(llm, windows):
    """For each window, the logprob of every token but the first."""
    params, scores = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0), []
    for _, tokens in windows:
        *_, output = [output async for output in llm.generate({"prompt_token_ids": tokens}, params)]
        scores.append([at[token].logprob for token, at in zip(tokens[1:], output.prompt_logprobs[1:], strict=True)])
    return scores


def report(windows, titles, baseline, ours):
    print(f"{'':12}{'tokens':>8}{titles[0]:>10}{titles[1]:>10}{'change':>9}{'mean |difference| of logprobs':>32}")
    for name in (*dict.fromkeys(kind for kind, _ in windows), "all"):
        chosen = [index for index, (kind, _) in enumerate(windows) if name in (kind, "all")]
        before, after = ([value for index in chosen for value in scores[index]] for scores in (baseline, ours))
        old, new = math.exp(-fmean(before)), math.exp(-fmean(after))
        difference = fmean(abs(a - b) for a, b in zip(before, after, strict=True))
        print(f"{name:12}{len(before):8,}{old:10.3f}{new:10.3f}{new / old - 1:+9.2%}{difference:32.4f}")
    changes = [fmean(before) - fmean(after) for before, after in zip(baseline, ours, strict=True)]
    print(f"The change's standard error, over {len(windows)} windows: {stdev(changes) / len(changes) ** 0.5:.2%}")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--tokens", type=int, default=20_000, help="score at least this many")
    parser.add_argument("--window", type=int, help="tokens in a prompt: 1,024, or 4,096 when KV types are compared")
    parser.add_argument("--quantization", help="with --kv-cache-dtype, the weights of both sides")
    subject = parser.add_mutually_exclusive_group()
    subject.add_argument("--gguf", metavar="RECIPE", help="run the model's GGUF file of this recipe, such as Q4_K_M")
    subject.add_argument("--kv-cache-dtype", nargs="+", choices=("int8", "fp8"), help="compare each with 16-bit KV")
    args = parser.parse_args()
    if args.quantization and not args.kv_cache_dtype:
        parser.error("--quantization needs --kv-cache-dtype")
    args.window = args.window or (4096 if args.kv_cache_dtype else 1024)
    return args


def engines(args):
    """The options of each engine to run, by its title. The first is the baseline, unless llama.cpp is."""
    plain = {"dtype": "bfloat16", "quantization": args.quantization}
    if args.kv_cache_dtype:
        return {"16-bit KV": plain} | {f"{kv} KV": plain | {"kv_cache_dtype": kv} for kv in args.kv_cache_dtype}
    return {"asyncllm": {}} if args.gguf else {"bfloat16": plain, "int8": plain | {"quantization": "int8"}}


async def main():
    args, windows, scores = parse_arguments(), None, {}
    model = gguf_file(args.model, find_folder(args.model), args.gguf) if args.gguf else args.model
    for title, options in engines(args).items():
        async with AsyncLLM(str(model), device="cpu", **options) as llm:
            windows = windows or cut_windows(llm.get_tokenizer(), args.tokens, min(args.window, llm.max_model_len - 1))
            if (found := sum(len(tokens) - 1 for _, tokens in windows)) < args.tokens:
                sys.exit(f"error: the texts give only {found} tokens")
            scores[title] = await score(llm, windows)
    if args.gguf:
        scores = {"llama.cpp": llama_cpp_logprobs(model, [tokens for _, tokens in windows])} | scores
    baseline, *others = scores
    for title in others:
        report(windows, (baseline, title), scores[baseline], scores[title])
        if scores[baseline] == scores[title]:
            sys.exit("error: the logprobs are identical, so the same thing ran twice")


if __name__ == "__main__":
    asyncio.run(main())
