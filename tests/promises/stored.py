"""Chunks that an earlier release stored, and the checkpoint that they belong to.

`python -m tests.promises.stored` records the cases that have no folder yet. Never record one again: users' stores hold
chunks like these, and every release must find them.
"""

import asyncio
import hashlib
import json
import math
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from asyncllm import AsyncLLM, LoRARequest, SamplingParams
from asyncllm.mocks import MockLmcacheServer
from tests.redis_server import RedisServer
from tests.tiny_models import write_tiny_llama

FOLDER = Path(__file__).with_name("chunks")
CHUNK_SIZE, STORED_TOKENS = 16, 32
PROMPT = [(7 * position * position + 3) % 259 for position in range(STORED_TOKENS + 3)]
CASES = {
    "bfloat16": {"dtype": "bfloat16"},
    "float16": {"dtype": "float16"},
    "float32": {"dtype": "float32"},
    "int8": {"dtype": "bfloat16", "quantization": "int8"},
    "salt": {"dtype": "bfloat16", "cache_salt": "tenant é"},
    "adapter": {"dtype": "bfloat16", "cache_salt": "tenant é", "enable_lora": True},
    "mistral": {"dtype": "bfloat16"},
    "gemma2": {"dtype": "bfloat16"},
    "gemma3": {"dtype": "bfloat16"},
}
# The cases that have a model of their own, whose window is shorter than a chunk.
_GEMMA = {"num_hidden_layers": 4, "sliding_window": 12, "query_pre_attn_scalar": 8}
WINDOWED = {
    "mistral": {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": 12},
    "gemma2": {"architectures": ["Gemma2ForCausalLM"], "model_type": "gemma2", **_GEMMA},
    "gemma3": {
        "architectures": ["Gemma3ForCausalLM"],
        "model_type": "gemma3_text",
        "sliding_window_pattern": 3,
        **_GEMMA,
    },
}
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 259,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "tie_word_embeddings": False,
}


def hashed(name, *shape):
    """Values that owe nothing to a random generator, and that every dtype holds exactly."""
    values = torch.tensor(list(hashlib.shake_128(name.encode()).digest(math.prod(shape)))).view(shape)
    return (1 + values // 8 / 64 if name.endswith("norm.weight") else (values - 128) / 512).bfloat16()


def write_checkpoint(folder):
    """The model, with an adapter in a folder within."""
    write_tiny_llama(folder, **CONFIG)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    shapes = {name: tensor.shape for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file({name: hashed(name, *shape) for name, shape in shapes.items()}, folder / "model.safetensors")

    options = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["k_proj", "v_proj"]}
    (folder / "adapter").mkdir(exist_ok=True)
    (folder / "adapter/adapter_config.json").write_text(json.dumps(options))
    halves = {
        f"base_model.model.model.layers.{layer}.self_attn.{module}.lora_{half}.weight": shape
        for layer in range(2)
        for module in options["target_modules"]
        for half, shape in (("A", (4, 32)), ("B", (16, 4)))
    }
    tensors = {name: hashed(name, *shape) for name, shape in halves.items()}
    save_file(tensors, folder / "adapter/adapter_model.safetensors")
    return folder


def write_windowed(folder, case, **overrides):
    config = CONFIG | WINDOWED[case] | overrides
    write_tiny_llama(folder, **config)
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {name: tensor.shape for name, tensor in load_file(folder / "model.safetensors").items()}
    norms = {"pre_feedforward_layernorm": 32, "post_feedforward_layernorm": 32} if "gemma" in case else {}
    norms |= {"self_attn.q_norm": 8, "self_attn.k_norm": 8} if case == "gemma3" else {}
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}.weight": (size,) for name, size in norms.items()}
    save_file({name: hashed(name, *shape) for name, shape in shapes.items()}, folder / "model.safetensors")
    return folder


def write_model(folder, case):
    return write_windowed(folder, case) if case in WINDOWED else write_checkpoint(folder)


async def ask(model, case, url):
    """A fresh engine's output. It has flushed when this returns."""
    args = dict(CASES[case], device="cpu", kv_store=url, kv_chunk_size=CHUNK_SIZE)
    prompt = {"prompt_token_ids": PROMPT, "cache_salt": args.pop("cache_salt", None)}
    adapter = LoRARequest("any", 1, f"{model}/adapter") if args.get("enable_lora") else None
    async with AsyncLLM(str(model), **args) as llm:
        params = SamplingParams(max_tokens=1, temperature=0, logprobs=20)
        return [one async for one in llm.generate(prompt, params, lora_request=adapter)][-1]


def read_entries(case, scheme):
    """Each key on that server, with its value, and the layout that LMCache keeps beside it."""
    for entry in json.loads((FOLDER / case / "servers.json").read_text())[scheme]:
        yield entry["key"], (FOLDER / case / entry["value"]).read_bytes(), entry.get("layout")


def record(model, case):
    folder = FOLDER / case
    asyncio.run(ask(model, case, (folder / "disk").as_uri()))
    (folder / "disk" / "asyncllm.usage").unlink()
    files = {path.read_bytes(): f"disk/{path.name}" for path in (folder / "disk").iterdir()}

    def entry(key, value, **more):
        """A value that equals a disk file is not kept twice."""
        (folder / files.setdefault(value, f"{len(files)}.value")).write_bytes(value)
        return {"key": key, "value": files[value]} | more

    servers = {}
    for scheme in ("lm", "lmcache"):
        with MockLmcacheServer(scheme=scheme) as mock:
            asyncio.run(ask(model, case, mock.url))
            servers[scheme] = [entry(key, one.value, layout=one.layout) for key, one in mock._state.entries.items()]
    with RedisServer() as redis:
        asyncio.run(ask(model, case, redis.url))
        servers["redis"] = [entry(key.decode(), redis.ask("GET", key)) for key in redis.ask("KEYS", "*")]
    lines = (f' "{scheme}": [\n  ' + ",\n  ".join(map(json.dumps, each)) + "\n ]" for scheme, each in servers.items())
    (folder / "servers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        for new_case in CASES:
            if not (FOLDER / new_case).exists():
                record(write_model(Path(temporary, new_case), new_case), new_case)
