"""The baselines of the CPU benchmark: llama.cpp, and the machine's peak bandwidth and arithmetic (its ceilings)."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from asyncllm.kvcache.groups.layers import RecurrentCache
from asyncllm.models.layers.delta_net import DeltaNetSpec
from asyncllm.models.spec import ModelSpec
from tests.quantized.llama_files import PEER, cached_gguf

HERE = Path(__file__).parent
ROOT = HERE.parent
# The most that other programs may use during a fair run. llama.cpp's threads wait for each other, so they all stall
# when one loses its core.
QUIET_CORES = 0.05
# The multiply-adds that a token needs for each float of a delta rule's state: for its key, the update and its query.
# The decay is left out, since a prompt can apply it once for many tokens.
DELTA_PASSES = 3


@contextmanager
def _answering(command, **environment):
    """Starts a child process, and yields a function that sends it a line of JSON and returns its reply."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, **pipes) as child:

        def ask(question=0):
            print(json.dumps(question), file=child.stdin, flush=True)
            return json.loads(child.stdout.readline() or sys.exit(f"{command[-1]} ended with {child.wait()}"))

        try:
            yield ask
        finally:
            child.kill()


class Setting(NamedTuple):
    """A way to run llama.cpp."""

    weights: str
    flash_attention: int
    micro_batch: int

    def __str__(self):
        return f"{self.weights}, {'flash' if self.flash_attention else 'plain'}, {self.micro_batch}"


def settings_for(load, weight_types):
    micro_batches = (512, 128) if load.streams * load.prompt_tokens > 128 else (512,)
    return [Setting(weights, flash, size) for weights in weight_types for size in micro_batches for flash in (0, 1)]


def _require_llama_cpp():
    if not PEER.exists():
        sys.exit("llama.cpp is not installed: run scripts/install-llama.sh")


def gguf_file(model, folder, recipe):
    """The path of the model's GGUF file, which llama.cpp makes from `folder` on first use. With none, `model` is it."""
    _require_llama_cpp()
    return cached_gguf(model, folder, recipe) if folder else Path(model)


def _llama_peer():
    _require_llama_cpp()
    command = [PEER / "bin/python", "-m", "benchmarks.llama_peer"]
    return _answering(command, GLIBC_TUNABLES="glibc.malloc.hugetlb=1")  # asyncllm uses huge pages too


@contextmanager
def llama_cpp(model, folder, weight_types):
    """Yields a function that runs a workload on llama.cpp with a setting, and returns the seconds that it took."""
    with _llama_peer() as ask:
        files = {weights: str(gguf_file(model, folder, weights)) for weights in weight_types}
        yield lambda load, setting: ask(
            ["time", files[setting.weights], load, setting.flash_attention, setting.micro_batch]
        )


def llama_cpp_logprobs(gguf, texts):
    """For each list of token ids, the logprob of every token but the first."""
    with _llama_peer() as ask:
        return [ask(["score", str(gguf), tokens]) for tokens in texts]


@contextmanager
def ceiling_meter():
    """Yields a function that measures the ceilings, in under a second."""
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "ceilings")
        subprocess.run(["g++", "-O3", "-march=native", "-pthread", HERE / "ceilings.cpp", "-o", program], check=True)
        with _answering([program]) as ask:
            yield ask


def floor_seconds(config, load, ceilings, weight_bytes, integers):
    """The workload's roofline time: each step is bound by the memory bandwidth or by the multiply-add rate.

    `weight_bytes` is the size of all the weights. With `integers`, they are multiplied at the integer rate. Attention
    and the delta rule still run at the float rate. A step writes each sequence's recurrent state, and reads it first
    unless the sequence is new. A byte that is written counts as one that is read.
    """
    spec, experts = ModelSpec(config), config.experts
    recurrent = [layer.mixer for layer in spec.layers if isinstance(layer.mixer.cache, RecurrentCache)]
    state_bytes = 4 * sum(mixer.cache.floats for mixer in recurrent)
    delta_rule = DELTA_PASSES * sum(mixer.rule_floats for mixer in recurrent if isinstance(mixer, DeltaNetSpec))
    weightless = sum(mixer.cost.per_token - sum(one.elements for one in mixer.matrices) for mixer in recurrent)
    body, head = spec.cost.per_token - weightless, spec.cost.per_logit_row
    attended = (config.layers - len(recurrent)) * config.head_size
    per_expert = 3 * config.hidden_size * experts.width * sum(experts.layers) if experts else 0  # in all layers
    float_rate = ceilings["fma_gflop_s"]
    weight_rate = (integers and ceilings["int8_gop_s"]) or float_rate

    def weights_read(rows):
        """A step reads only its own tokens' rows of the embedding, and only the experts that its rows choose."""
        further = experts.count * (1 - (1 - experts.top_k / experts.count) ** rows) - experts.top_k if experts else 0
        return weight_bytes * (body + head + further * per_expert) / spec.matrix_elements

    def step(first, end):
        of_weights = ((end - first) * body + head) / weight_rate
        of_mixers = (end - first) * ((first + end + 1) * config.heads * attended + delta_rule) / float_rate
        cache_bytes = 4 * first * config.kv_heads * attended + (2 if first else 1) * state_bytes
        nbytes = weights_read(load.streams * (end - first)) + load.streams * cache_bytes
        return max(2 * load.streams * (of_weights + of_mixers), nbytes / ceilings["read_gb_s"]) / 1e9

    decoded = range(load.prompt_tokens, load.prompt_tokens + load.output_tokens - 1)
    return step(0, load.prompt_tokens) + sum(step(position, position + 1) for position in decoded)
