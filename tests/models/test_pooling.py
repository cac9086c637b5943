"""What a sentence-transformers checkpoint says about its embeddings."""

import json

import pytest

from asyncllm import StartupError
from asyncllm.models.pooling import PoolingConfig


def modules(*kinds, package="sentence_transformers.models"):
    return [{"type": f"{package}.{kind}", "path": f"{index}_{kind}" * bool(index)} for index, kind in enumerate(kinds)]


def read(folder, pooling=None, **files):
    files = {f"{name}.json": content for name, content in files.items()}
    for name, content in (files | ({} if pooling is None else {"1_Pooling/config.json": pooling})).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return PoolingConfig.read(folder)


MEAN = {"pooling_mode": "mean"}
PLAIN = modules("Transformer", "Pooling")
NORMALIZED = modules("Transformer", "Pooling", "Normalize", package="sentence_transformers.base.modules")
PROMPTS = {"prompts": {"query": "Query: ", "document": ""}}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, (None, None)),
        ({"pooling": MEAN}, ("MEAN", None)),
        ({"pooling": {}, "modules": PLAIN}, ("MEAN", False)),
        ({"pooling": {"pooling_mode": ["lasttoken"], "pooling_mode_cls_token": True}}, ("LAST", None)),
        (
            {"pooling": {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}, "modules": NORMALIZED},
            ("LAST", True),
        ),
        ({"pooling": {"pooling_mode_cls_token": True}}, ("CLS", None)),
    ],
)
def test_what_is_honoured(tmp_path, files, expected):
    assert read(tmp_path, **files) == PoolingConfig(*expected)


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"pooling": {"pooling_mode_weightedmean_tokens": True}}, "weightedmean pooling"),
        ({"pooling": {"pooling_mode": ["mean", "max"]}}, "mean and max pooling"),
        ({"pooling": MEAN, "modules": modules("Transformer", "Pooling", "Dense")}, "Dense"),
        ({"pooling": MEAN, "modules": modules("Transformer", "Pooling", package="own_code")}, "own_code.Pooling"),
        ({"pooling": MEAN, "config_sentence_transformers": {"truncate_dim": 8}}, "truncate_dim"),
        ({"config_sentence_transformers": PROMPTS | {"default_prompt_name": "passage"}}, "'passage' is not among"),
        ({"config_sentence_transformers": {"prompts": ["Query: "]}}, "malformed"),
        ({"sentence_bert_config": {"max_seq_length": "256"}}, "malformed"),
        ({"sentence_roberta_config": {"config_args": {"num_hidden_layers": 1}}}, "config_args"),
        ({"sentence_bert_config": {"modality_config": {"message": {"format": "structured"}}}}, "structured"),
    ],
)
def test_what_we_lack_is_named(tmp_path, files, named):
    assert named in read(tmp_path, **files).unsupported


def test_a_broken_list_of_modules(tmp_path):
    with pytest.raises(StartupError, match="must give each module's type and path"):
        read(tmp_path, modules=["Pooling"])
