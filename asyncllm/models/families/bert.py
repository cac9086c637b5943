"""BERT is an encoder: attention both ways, learned positions and token types, and a LayerNorm after each part.

RoBERTa and XLM-RoBERTa differ only in how they number positions, and in what they call their classifier.
"""

from dataclasses import replace

from asyncllm.models.families.family import EncoderNames, Family, Names
from asyncllm.types.field_table import FieldTable

BERT = Family(
    "bert",
    "BertModel",
    names=Names(
        embedding="embeddings.word_embeddings",
        positions="embeddings.position_embeddings",
        layers="encoder.layer",
        attention_norm=None,
        qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
        attention_out="attention.output.dense",
        mlp_norm=None,
        up=("intermediate.dense",),
        down="output.dense",
    ),
    encoder=EncoderNames("bert.", classifier=("bert.pooler.dense", "classifier")),
    fields=FieldTable(
        honoured={"layer_norm_eps", "type_vocab_size"},
        harmless={"attention_probs_dropout_prob", "hidden_dropout_prob", "embedding_size"},
        refused={"is_decoder": (False,), "position_embedding_type": ("absolute",)},
    ),
    defaults={
        "vocab_size": 30522,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "max_position_embeddings": 512,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "type_vocab_size": 2,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-12,
    },
    fixed={"attention_bias": True, "mlp_bias": True, "is_causal": False, "tie_word_embeddings": True},
    aliases={"rms_norm_eps": "layer_norm_eps"},
    layer_norm=True,
    gated=False,
)
ROBERTA = replace(
    BERT,
    model_type="roberta",
    bare_architecture="RobertaModel",
    encoder=EncoderNames("roberta.", classifier=("classifier.dense", "classifier.out_proj")),
    defaults={**BERT.defaults, "vocab_size": 50265, "pad_token_id": 1},
    positions_follow_padding=True,
)
XLM_ROBERTA = replace(ROBERTA, model_type="xlm-roberta", bare_architecture="XLMRobertaModel")
