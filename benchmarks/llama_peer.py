"""Times llama.cpp in process, with a KV cache sized for the workload. It runs in its own virtual environment.

Each line of input is a JSON list, and gets a line in reply:
- "time", a GGUF file, a workload and settings: the `seconds` that it took;
- "score", a GGUF file and token ids: the logprob of each token but the first.
"""

import json
import logging
import os
import sys
import time
from functools import cache

import llama_cpp as llama
import numpy as np

from benchmarks.workloads import Workload

BATCH_TOKENS = 512


@cache
def load_model(gguf):
    params = llama.llama_model_default_params()
    params.load_mode = llama.LLAMA_LOAD_MODE_NONE  # a mapped file can't have huge pages
    if not (model := llama.llama_model_load_from_file(gguf.encode(), params)):
        raise RuntimeError(f"llama.cpp can't load {gguf}")
    return model


def new_context(model, load, flash_attention, batch_tokens):
    params = llama.llama_context_default_params()
    params.n_seq_max = load.streams
    params.n_ctx = load.streams * ((load.prompt_tokens + load.output_tokens + 255) // 256 * 256)
    params.n_threads = params.n_threads_batch = len(os.sched_getaffinity(0))
    params.flash_attn_type = flash_attention
    params.n_ubatch = batch_tokens
    params.kv_unified = False  # otherwise each sequence's attention also scans the other sequences' KV
    return llama.llama_init_from_model(model, params)


def step(context, batch, vocab, rows):
    """Run (sequence, position, token, wants logits) rows; return each sequence's greedy token."""
    batch.n_tokens = len(rows)
    for i, (sequence, position, token, wanted) in enumerate(rows):
        batch.token[i], batch.pos[i], batch.logits[i] = token, position, wanted
        batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
    if status := llama.llama_decode(context, batch):
        raise RuntimeError(f"llama_decode returned {status}")
    llama.llama_synchronize(context)
    return {
        row[0]: int(np.ctypeslib.as_array(llama.llama_get_logits_ith(context, i), (vocab,)).argmax())
        for i, row in enumerate(rows)
        if row[3]
    }


def wall_seconds(model, context, batch, load):
    vocab = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    rows = [
        (sequence, position, token, position == load.prompt_tokens - 1)
        for sequence, prompt in enumerate(load.prompts())
        for position, token in enumerate(prompt)
    ]
    step(context, batch, vocab, [(0, 0, 1000, True)])  # wakes llama.cpp's threads before the timing starts
    llama.llama_memory_clear(llama.llama_get_memory(context), False)
    start, last = time.perf_counter(), {}
    for offset in range(0, len(rows), BATCH_TOKENS):
        last |= step(context, batch, vocab, rows[offset : offset + BATCH_TOKENS])
    for position in range(load.prompt_tokens, load.prompt_tokens + load.output_tokens - 1):
        last = step(context, batch, vocab, [(sequence, position, token, True) for sequence, token in last.items()])
    wall = time.perf_counter() - start
    llama.llama_memory_clear(llama.llama_get_memory(context), False)
    return wall


def logprobs(model, batch, tokens):
    vocab = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    context, scores = new_context(model, Workload(1, len(tokens), 0), 0, BATCH_TOKENS), []
    rows = [(0, position, token, True) for position, token in enumerate(tokens[:-1])]
    for offset in range(0, len(rows), BATCH_TOKENS):
        step(context, batch, vocab, rows[offset : offset + BATCH_TOKENS])
        for row, following in enumerate(tokens[offset + 1 : offset + 1 + BATCH_TOKENS]):
            logits = np.ctypeslib.as_array(llama.llama_get_logits_ith(context, row), (vocab,)).astype(np.float64)
            scores.append(logits[following] - logits.max() - np.log(np.exp(logits - logits.max()).sum()))
    llama.llama_free(context)
    return scores


def main():
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    llama.llama_backend_init()
    batch, context, made_for = llama.llama_batch_init(BATCH_TOKENS, 0, 1), None, None
    for line in sys.stdin:
        command, gguf, *arguments = json.loads(line)
        if command == "score":
            print(json.dumps(logprobs(load_model(gguf), batch, *arguments)), flush=True)
            continue
        sizes, settings = arguments
        model, load = load_model(gguf), Workload(*sizes)
        if made_for != (gguf, load, settings):  # otherwise it is reused, so that later rounds have no page faults
            if context:
                llama.llama_free(context)
            context, made_for = new_context(model, load, **settings), (gguf, load, settings)
        print(json.dumps({"seconds": wall_seconds(model, context, batch, load)}), flush=True)


if __name__ == "__main__":
    main()
