"""The machine's peak bandwidth and arithmetic (its ceilings), and the least time that they allow for a workload."""

import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from asyncllm.kvcache.groups.layers import RecurrentCache
from asyncllm.models.layers.delta_net import DeltaNetSpec
from asyncllm.models.spec import ModelSpec
from asyncllm.ops.operands import kv_width
from benchmarks.child import answering

SOURCE = Path(__file__).with_suffix(".cpp")
# The multiply-adds that a token needs for each float of a delta rule's state: for its key, the update and its query.
# The decay is left out, since a prompt can apply it once for many tokens.
DELTA_PASSES = 3


@contextmanager
def ceiling_meter():
    """Yields a function that measures the ceilings, in under a second."""
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "ceilings")
        subprocess.run(["g++", "-O3", "-march=native", "-pthread", SOURCE, "-o", program], check=True)
        with answering([program]) as ask:
            yield ask


def floor_seconds(config, load, ceilings, weight_bytes, integers, kv_dtype):
    """The workload's roofline time: each step is bound by the memory bandwidth or by the multiply-add rate.

    `weight_bytes` is the size of all the weights. With `integers`, they are multiplied at the integer rate. So is
    attention if `kv_dtype` is int8. The delta rule always runs at the float rate. A step writes each sequence's
    recurrent state, and reads it first unless the sequence is new. A byte that is written counts as one that is read.
    """
    spec, experts = ModelSpec(config), config.experts
    recurrent = [layer.mixer for layer in spec.layers if isinstance(layer.mixer.cache, RecurrentCache)]
    state_bytes = 4 * sum(mixer.cache.floats for mixer in recurrent)
    delta_rule = DELTA_PASSES * sum(mixer.rule_floats for mixer in recurrent if isinstance(mixer, DeltaNetSpec))
    weightless = sum(mixer.cost.per_token - sum(one.elements for one in mixer.matrices) for mixer in recurrent)
    body, head = spec.cost.per_token - weightless, spec.cost.per_logit_row
    attention_layers = config.layers - len(recurrent)
    attended = attention_layers * config.heads * config.head_size
    token_bytes = 2 * attention_layers * kv_width(config.kv_heads, config.head_size, kv_dtype) * kv_dtype.itemsize
    per_expert = 3 * config.hidden_size * experts.width * sum(experts.layers) if experts else 0  # in all layers
    float_rate = ceilings["fma_gflop_s"]
    integer_rate = ceilings["int8_gop_s"] or float_rate
    weight_rate = integer_rate if integers else float_rate
    attention_rate = float_rate if kv_dtype.is_floating_point else integer_rate

    def weights_read(rows):
        """A step reads only its own tokens' rows of the embedding, and only the experts that its rows choose."""
        further = experts.count * (1 - (1 - experts.top_k / experts.count) ** rows) - experts.top_k if experts else 0
        return weight_bytes * (body + head + further * per_expert) / spec.matrix_elements

    def step(first, end):
        of_weights = ((end - first) * body + head) / weight_rate
        of_mixers = (end - first) * ((first + end + 1) * attended / attention_rate + delta_rule / float_rate)
        cache_bytes = first * token_bytes + (2 if first else 1) * state_bytes
        nbytes = weights_read(load.streams * (end - first)) + load.streams * cache_bytes
        return max(2 * load.streams * (of_weights + of_mixers), nbytes / ceilings["read_gb_s"]) / 1e9

    decoded = range(load.prompt_tokens, load.prompt_tokens + load.output_tokens - 1)
    return step(0, load.prompt_tokens) + sum(step(position, position + 1) for position in decoded)
