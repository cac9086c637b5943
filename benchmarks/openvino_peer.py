"""Times OpenVINO GenAI's continuous batching in process, with no prefix cache. It runs in its own virtual environment.

Each line of input is a JSON list: "time", an export's folder, a workload and settings. The line in reply has the
`seconds` that it took, the `precision` that OpenVINO used, and its `major_faults`, which are waits for the disk.
"""

import json
import os
import re
import sys
import tempfile
import time
from resource import RUSAGE_SELF, getrusage

import numpy as np
import openvino
import openvino_genai as genai

from benchmarks.workloads import Workload

BLOCK_TOKENS = 32
WARM_UP_TOKENS = 1024
PROPERTIES = {"arithmetic": "INFERENCE_PRECISION_HINT", "kv": "KV_CACHE_PRECISION"}


def new_pipeline(folder, load, batch_tokens, **precisions):
    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching, scheduler.max_num_batched_tokens = False, batch_tokens
    scheduler.max_num_seqs = max(scheduler.max_num_seqs, load.streams)
    scheduler.num_kv_blocks = load.streams * ((load.prompt_tokens + load.output_tokens) // BLOCK_TOKENS + 2)
    properties = {PROPERTIES[name]: value for name, value in precisions.items() if value != "default"}
    properties["INFERENCE_NUM_THREADS"] = len(os.sched_getaffinity(0))
    return genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)


def precision(log):
    """The pipeline hides its compiled model, but it logs that model's properties, after those of its tokenizers."""
    log.seek(0)
    _, found, listing = log.read().rpartition("Model: LLM")
    if not found:
        raise RuntimeError("OpenVINO did not log the model's properties")
    return {name: re.search(rf"{key}: (\w+)", listing)[1] for name, key in PROPERTIES.items()}


def timed_run(pipeline, load):
    prompts = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in load.prompts()]
    greedy = genai.GenerationConfig(max_new_tokens=load.output_tokens, ignore_eos=True)
    # OpenVINO leaves its embedding in a mapped file. If other programs have pushed those pages out of memory, the first
    # run waits for the disk, so it is repeated.
    for _ in range(2):
        faults, start = getrusage(RUSAGE_SELF).ru_majflt, time.perf_counter()
        results = pipeline.generate(prompts, [greedy] * load.streams)
        wall = time.perf_counter() - start
        if not (faults := getrusage(RUSAGE_SELF).ru_majflt - faults):
            break
    if any(len(result.m_generation_ids[0]) != load.output_tokens for result in results):
        raise RuntimeError(f"OpenVINO did not finish {load}")
    return {"seconds": wall, "major_faults": faults}


def warm_up(pipeline, load, batch_tokens):
    """The first steps repack the weights, and compile kernels for their batch sizes. That must not be timed."""
    tokens = -(-min(batch_tokens, WARM_UP_TOKENS) // load.streams)
    timed_run(pipeline, Workload(load.streams, min(load.prompt_tokens, tokens), min(load.output_tokens, 2)))


def main():
    os.environ["OPENVINO_LOG_LEVEL"] = "3"
    pipeline = made_for = None
    with os.fdopen(os.dup(1), "w") as replies, tempfile.TemporaryFile("a+") as log:
        os.dup2(log.fileno(), 1)  # OpenVINO logs to standard output
        for line in sys.stdin:
            _, folder, sizes, settings = json.loads(line)
            load = Workload(*sizes)
            if made_for != (folder, load, settings):
                pipeline = None  # frees its weights before the next one's are loaded
                pipeline, made_for = new_pipeline(folder, load, **settings), (folder, load, settings)
                warm_up(pipeline, load, settings["batch_tokens"])
            reply = timed_run(pipeline, load) | {"precision": precision(log)}
            print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
