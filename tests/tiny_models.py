"""The real model's name, and tiny seeded checkpoints that `transformers` loads too."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# These have the ids 0 to 2, and the 256 bytes follow.
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TINY_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 259,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def tiny_weights(config, seed, dtype):
    """The weights are large enough for attention to favour a few keys, so that wrong KV changes the logits."""
    generator = torch.Generator().manual_seed(seed)
    hidden, intermediate = config["hidden_size"], config["intermediate_size"]
    queries, keys = (config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value"))
    weights = {}

    def add(name, *shape, mean=0.0, deviation=0.1):
        weights[name] = (torch.randn(shape, generator=generator) * deviation + mean).to(dtype)

    def add_linear(name, outputs, inputs, bias=False):
        add(f"{name}.weight", outputs, inputs, deviation=1.5 * inputs**-0.5)
        if bias:
            add(f"{name}.bias", outputs)

    add_linear("model.embed_tokens", config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        for name, shape in {
            "q": (queries, hidden),
            "k": (keys, hidden),
            "v": (keys, hidden),
            "o": (hidden, queries),
        }.items():
            add_linear(f"{layer}.self_attn.{name}_proj", *shape, config.get("attention_bias"))
        for name, shape in {
            "gate": (intermediate, hidden),
            "up": (intermediate, hidden),
            "down": (hidden, intermediate),
        }.items():
            add_linear(f"{layer}.mlp.{name}_proj", *shape, config.get("mlp_bias"))
        add(f"{layer}.input_layernorm.weight", hidden, mean=1.0)
        add(f"{layer}.post_attention_layernorm.weight", hidden, mean=1.0)
    add("model.norm.weight", hidden, mean=1.0)
    if not config["tie_word_embeddings"]:
        add_linear("lm_head", config["vocab_size"], hidden)
    return weights


def write_tiny_llama(folder, seed=0, dtype=torch.bfloat16, **config_overrides):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = TINY_CONFIG | {"dtype": str(dtype).removeprefix("torch.")} | config_overrides
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tiny_weights(config, seed, dtype), folder / "model.safetensors", {"format": "pt"})

    vocabulary = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": SPECIAL_TOKENS[1],
        "eos_token": SPECIAL_TOKENS[2],
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return folder
