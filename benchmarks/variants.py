"""The ways in which the CPU benchmark runs asyncllm, and the peers that each is compared with."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from benchmarks.rivals import gguf_file
from benchmarks.served import timed


class Variant(NamedTuple):
    own_flags: tuple
    peers: tuple  # its class, from which the best peer is taken
    gguf: bool = False  # whether we run llama.cpp's file too
    kv_dtype: torch.dtype = torch.bfloat16

    @property
    def flags(self):
        return ("--no-speculation", *self.own_flags)

    @property
    def is_quantized(self):
        return self.gguf or "--quantization" in self.own_flags


_INT8 = ("--quantization", "int8")
_INT8_PEERS = ("llama.cpp-F16", "llama.cpp-Q8_0", "OpenVINO-fp16", "OpenVINO-int8")
VARIANTS = {
    "16-bit": Variant((), ("llama.cpp-F16", "OpenVINO-fp16", "OpenVINO-fp16-f32")),
    "int8": Variant(_INT8, _INT8_PEERS),
    "int8-kv": Variant((*_INT8, "--kv-cache-dtype", "int8"), _INT8_PEERS, kv_dtype=torch.int8),
    **{recipe: Variant((), (f"llama.cpp-{recipe}",), gguf=True) for recipe in ("Q4_K_M", "Q4_0", "Q8_0")},
}


def checkpoint(model, folder, variant):
    """What to serve, and the size of its weights."""
    if VARIANTS[variant].gguf:
        path = gguf_file(model, folder, variant)
        return str(path), path.stat().st_size
    stored = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    return model, stored * 34 // 64 if VARIANTS[variant].is_quantized else stored


def our_seconds(server, load):
    def complete(prompt):
        body = {"prompt": prompt, "max_tokens": load.output_tokens, "temperature": 0, "ignore_eos": True}
        return server.stream("/v1/completions", body)[1]

    prompts, answers = load.prompts(), []
    with ThreadPoolExecutor(load.streams) as clients:
        seconds = timed(lambda: answers.extend(clients.map(complete, prompts)))
    for *_, last in answers:
        assert last["usage"]["completion_tokens"] == load.output_tokens, last
        assert not last["usage"]["prompt_tokens_details"]["cached_tokens"], last
    return seconds
