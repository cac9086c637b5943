"""Tiny seeded encoders and classifiers, saved by `transformers`, and the files that sentence-transformers adds."""

import json

import torch
from tokenizers import Tokenizer, processors

from tests.families import CONFIGS, randomize
from tests.tiny_models import write_tiny_llama

_SIZES = {"vocab_size": 259, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 2, "max_position_embeddings": 320, "pad_token_id": 0}
ENCODERS = {name: _SIZES | {"model_type": name} for name in ("bert", "roberta", "xlm-roberta")}
TEXTS = [
    "a",
    "Why is ΟΔΟΣ salty?",
    "Größe, 漢字 and <|endoftext|> in the middle",
    "word " * 56,
    "Rivers carry salt.",
]


def write_encoder(folder, name="bert", labels=None, **overrides):
    """`name` may also be one of the decoders in CONFIGS. With `labels`, the model is a classifier."""
    from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

    config = (ENCODERS | CONFIGS)[name] | {"pad_token_id": 0} | overrides
    if labels:
        config["id2label"] = dict(enumerate(labels))
    file = write_tiny_llama(folder) / "config.json"  # for its tokenizer
    file.write_text(json.dumps(config))
    kind = AutoModelForSequenceClassification if labels else AutoModel
    randomize(kind.from_config(AutoConfig.from_pretrained(folder))).save_pretrained(folder)
    if name in ENCODERS:
        _wrap_texts(file.parent)
    return file.parent


def _wrap_texts(folder):
    """As BERT's tokenizer does."""
    tokenizer, (first, end) = Tokenizer.from_file(str(folder / "tokenizer.json")), ("<|im_start|>", "<|im_end|>")
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{first} $A {end}", f"{first} $A {end} $B:1 {end}:1", [(first, 1), (end, 2)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<|endoftext|>", "sep_token": end}
    settings["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def add_modules(folder, pooling, *kinds, **files):
    """`files` are further JSON files, named without their extension."""
    paths = {"Transformer": "", "Pooling": "1_Pooling"} | {kind: f"2_{kind}" for kind in kinds}
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(paths.items())
    ]
    (folder / "1_Pooling").mkdir()
    for name, content in {
        "modules": modules,
        "1_Pooling/config": {"embedding_dimension": 64} | pooling,
        **files,
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def run_transformers(folder, *texts, **options):
    """The model's output for one text, or for one pair."""
    import transformers

    architecture = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    model = architecture.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()
    with torch.no_grad():
        return model(**transformers.AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt", **options))


def vectors(outputs):
    return torch.stack([output.outputs.data for output in outputs])
