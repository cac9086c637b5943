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
# A hybrid model resumes a block earlier than the others, so its prompt is that much longer.
HYBRID_PROMPT = [(7 * position * position + 3) % 259 for position in range(STORED_TOKENS + 16 + 3)]
PROMPT = HYBRID_PROMPT[: STORED_TOKENS + 3]
CASES = {
    "bfloat16": {"dtype": "bfloat16"},
    "float16": {"dtype": "float16"},
    "float32": {"dtype": "float32"},
    "int8": {"dtype": "bfloat16", "quantization": "int8"},
    "int8_kv": {"dtype": "bfloat16", "kv_cache_dtype": "int8"},
    "fp8_kv": {"dtype": "bfloat16", "kv_cache_dtype": "fp8"},
    "draft": {"dtype": "bfloat16"},  # the model drafts for itself
    "salt": {"dtype": "bfloat16", "cache_salt": "tenant é"},
    "adapter": {"dtype": "bfloat16", "cache_salt": "tenant é", "enable_lora": True},
    "mistral": {"dtype": "bfloat16"},
    "gemma2": {"dtype": "bfloat16"},
    "gemma3": {"dtype": "bfloat16"},
    "lfm2": {"dtype": "bfloat16", "kv_chunk_size": 32},
    "qwen3_5": {"dtype": "bfloat16", "kv_chunk_size": 32},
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
# Those with recurrent layers. Qwen3.5's snapshot has four pieces of a chunk's size, and a smaller one.
HYBRID = {
    "lfm2": {
        "architectures": ["Lfm2ForCausalLM"],
        "model_type": "lfm2",
        "num_hidden_layers": 4,
        "layer_types": ["conv", "conv", "full_attention", "conv"],
        "block_auto_adjust_ff_dim": False,
        "conv_L_cache": 3,
    },
    "qwen3_5": {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
        "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 1,
        "linear_key_head_dim": 8,
        "linear_num_value_heads": 2,
        "linear_value_head_dim": 24,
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

    modules = (f"model.layers.{layer}.self_attn.{name}" for layer in range(2) for name in ("k_proj", "v_proj"))
    write_adapter(folder / "adapter", dict.fromkeys(modules, (16, 32)))
    return folder


def write_adapter(folder, shapes):
    """`shapes` has the outputs and inputs of each module that it changes."""
    targets = sorted({module.rpartition(".")[2] for module in shapes})
    options = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": targets}
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(options))
    halves = {
        f"base_model.model.{module}.lora_{half}.weight": shape
        for module, (outputs, inputs) in shapes.items()
        for half, shape in (("A", (4, inputs)), ("B", (outputs, 4)))
    }
    save_file({name: hashed(name, *shape) for name, shape in halves.items()}, folder / "adapter_model.safetensors")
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


def write_hybrid(folder, case, **overrides):
    config = CONFIG | HYBRID[case] | overrides
    (write_tiny_llama(folder) / "config.json").write_text(json.dumps(config))
    final_norm = "embedding_norm" if case == "lfm2" else "norm"
    shapes = {"model.embed_tokens.weight": (259, 32), "lm_head.weight": (259, 32), f"model.{final_norm}.weight": (32,)}
    for layer, kind in enumerate(config["layer_types"]):
        own = (_lfm2_layer if case == "lfm2" else _qwen3_5_layer)(config, kind == "full_attention")
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
    # With such slow decays, a wrong state still shows hundreds of tokens later.
    tensors = {name: hashed(name, *shape) - 5 * name.endswith("A_log") for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


def _lfm2_layer(config, has_attention):
    shapes = {"operator_norm": (32,), "ffn_norm": (32,)}
    shapes |= {"feed_forward.w1": (64, 32), "feed_forward.w3": (64, 32), "feed_forward.w2": (32, 64)}
    if has_attention:
        own = {"q_proj": (32, 32), "k_proj": (16, 32), "v_proj": (16, 32), "out_proj": (32, 32)}
        shapes |= {
            f"self_attn.{name}": shape for name, shape in (own | {"q_layernorm": (8,), "k_layernorm": (8,)}).items()
        }
    else:
        shapes |= {"conv.in_proj": (96, 32), "conv.conv": (32, 1, config["conv_L_cache"]), "conv.out_proj": (32, 32)}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _qwen3_5_layer(config, has_attention):
    shapes = {"input_layernorm": (32,), "post_attention_layernorm": (32,)}
    shapes |= {"mlp.gate_proj": (64, 32), "mlp.up_proj": (64, 32), "mlp.down_proj": (32, 64)}
    if has_attention:
        queries, size = config["num_attention_heads"] * config["head_dim"], config["head_dim"]
        own = {"q_proj": (2 * queries, 32), "k_proj": (16, 32), "v_proj": (16, 32), "o_proj": (32, queries)}
        shapes |= {f"self_attn.{name}": shape for name, shape in (own | {"q_norm": (size,), "k_norm": (size,)}).items()}
        return {f"{name}.weight": shape for name, shape in shapes.items()}
    heads, size = config["linear_num_value_heads"], config["linear_value_head_dim"]
    qkv = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * size
    own = {
        "in_proj_qkv": (qkv, 32),
        "in_proj_z": (heads * size, 32),
        "in_proj_b": (heads, 32),
        "in_proj_a": (heads, 32),
    }
    own |= {"conv1d": (qkv, 1, config["linear_conv_kernel_dim"]), "norm": (size,), "out_proj": (32, heads * size)}
    shapes |= {f"linear_attn.{name}": shape for name, shape in own.items()}
    vectors = {"linear_attn.A_log": (heads,), "linear_attn.dt_bias": (heads,)}
    return {f"{name}.weight": shape for name, shape in shapes.items()} | vectors


def write_model(folder, case):
    if case in HYBRID:
        return write_hybrid(folder, case)
    return write_windowed(folder, case) if case in WINDOWED else write_checkpoint(folder)


async def ask(model, case, url):
    """A fresh engine's output. It has flushed when this returns."""
    args = {"device": "cpu", "kv_store": url, "kv_chunk_size": CHUNK_SIZE} | CASES[case]
    if case == "draft":
        args["speculative_config"] = {"model": str(model)}
    tokens = HYBRID_PROMPT if case in HYBRID else PROMPT
    prompt = {"prompt_token_ids": tokens, "cache_salt": args.pop("cache_salt", None)}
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
