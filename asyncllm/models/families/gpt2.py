"""GPT-2 has learned positions, LayerNorm, biases and an MLP without a gate. It has its own names for everything."""

from asyncllm.models.families.family import Family, Names

GPT2 = Family(
    "gpt2",
    "GPT2Model",
    names=Names(
        embedding="wte",
        positions="wpe",
        layers="h",
        final_norm="ln_f",
        attention_norm="ln_1",
        qkv=("attn.c_attn",),
        attention_out="attn.c_proj",
        mlp_norm="ln_2",
        up=("mlp.c_fc",),
        down="mlp.c_proj",
    ),
    defaults={"activation_function": "gelu_new", "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True},
    fixed={"attention_bias": True, "mlp_bias": True},
    aliases={
        "hidden_size": "n_embd",
        "intermediate_size": "n_inner",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions",
        "rms_norm_eps": "layer_norm_epsilon",
        "hidden_act": "activation_function",
    },
    layer_norm=True,
    gated=False,
    transposed=True,
)
