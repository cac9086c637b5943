"""llama.cpp at its best: in process, with a KV cache cut to the workload. Runs in its own environment.

Reads lines of `WORKLOAD FLASH_ATTENTION`, and answers each with the wall seconds.
"""

import logging
import os
import sys
import time

import llama_cpp as llama
import numpy as np

from tests.bench.workloads import WARM_UP, WORKLOADS

BATCH_TOKENS = 512


def new_context(model, load, flash_attention):
    params = llama.llama_context_default_params()
    params.n_seq_max = load.streams
    params.n_ctx = load.streams * ((load.prompt_tokens + load.output_tokens + 255) // 256 * 256)
    params.n_threads = params.n_threads_batch = len(os.sched_getaffinity(0))
    params.flash_attn_type = flash_attention
    params.kv_unified = False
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


def wall_seconds(model, load, flash_attention):
    context, batch = new_context(model, load, flash_attention), llama.llama_batch_init(BATCH_TOKENS, 0, 1)
    vocab = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    rows = [
        (sequence, position, token, position == load.prompt_tokens - 1)
        for sequence, prompt in enumerate(load.prompts())
        for position, token in enumerate(prompt)
    ]
    start, last = time.perf_counter(), {}
    for offset in range(0, len(rows), BATCH_TOKENS):
        last |= step(context, batch, vocab, rows[offset : offset + BATCH_TOKENS])
    for position in range(load.prompt_tokens, load.prompt_tokens + load.output_tokens - 1):
        last = step(context, batch, vocab, [(sequence, position, token, True) for sequence, token in last.items()])
    wall = time.perf_counter() - start
    llama.llama_batch_free(batch)
    llama.llama_free(context)
    return wall


def main(gguf):
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(gguf.encode(), llama.llama_model_default_params())
    print(wall_seconds(model, WARM_UP, 0), flush=True)
    for line in sys.stdin:
        name, flash_attention = line.split()
        print(wall_seconds(model, WORKLOADS[name], int(flash_attention)), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
