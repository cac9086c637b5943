"""The files beside tokenizer.json, against `AutoTokenizer`."""

import inspect
import json

import pytest
import transformers
from transformers import AutoTokenizer

from asyncllm.models.families import FAMILIES, MULTIMODAL
from asyncllm.text.tokenizer import Tokenizer
from asyncllm.text.tokenizer_config import TOKENIZER_FIELDS
from asyncllm.types.errors import StartupError
from tests.models.test_fields import TAKEN, found, unclassed
from tests.text.conftest import write_sentencepiece_tokenizer
from tests.tiny_models import write_tiny_llama

TEXTS = ["a b", " a  b", "<s>a</s> b</s>c", "a <x> b<y>c <x>", "ab<|im_end|> c <|endoftext|>", "b <z> a"]
NEXT = 268  # the first id after the SentencePiece vocabulary
LLAMA = {"tokenizer_class": "LlamaTokenizerFast"}


def listed(*tokens, first=NEXT):
    flags = dict.fromkeys(("lstrip", "rstrip", "normalized", "single_word", "special"), False)
    return {"added_tokens_decoder": {str(index): flags | token for index, token in enumerate(tokens, first)}}


def write(folder, **files):
    for name, content in files.items():
        file = folder / f"{name}.json"
        file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | content))
    return folder


def assert_agrees(folder):
    write(folder, tokenizer={"padding": None})  # or `transformers` adds its token to the vocabulary
    ours, theirs = Tokenizer.load(folder), AutoTokenizer.from_pretrained(folder)
    assert ours.special_tokens_map == theirs.special_tokens_map
    assert ours.get_vocab() == theirs.get_vocab()
    for text in TEXTS:
        ids = theirs.encode(text)
        assert ours.encode(text) == ids
        for skip in (False, True):
            assert ours.decode(ids, skip) == theirs.decode(ids, skip_special_tokens=skip)
    if theirs.model_max_length < 100:
        assert ours.encode("a b c a b", truncation=True) == theirs.encode("a b c a b", truncation=True)


@pytest.mark.parametrize(
    "config",
    [
        listed({"content": "<x>", "special": True, "lstrip": True}, {"content": "<y>"}),
        listed({"content": "</s>", "special": True, "rstrip": True}, first=2),
        listed({"content": "<x>", "rstrip": True}) | {"eos_token": "<x>"},
        {"additional_special_tokens": ["<y>", "<x>"]},
        {"extra_special_tokens": ["<x>"], "pad_token": {"__type": "AddedToken", "content": "<y>", "lstrip": True}},
        {"extra_special_tokens": {"image_token": "<y>"}, "boi_token": "<x>"},
        {"add_bos_token": False, "add_eos_token": True},
        {"split_special_tokens": True},
        {"clean_up_tokenization_spaces": True, "fix_mistral_regex": True},
        {"model_max_length": 3, "truncation_side": "left"},
        {"add_prefix_space": False},
        LLAMA,
        LLAMA | {"legacy": True},
        LLAMA | {"add_prefix_space": False, "unk_token": None},
    ],
    ids=str,
)
def test_settings(tmp_path, config):
    assert_agrees(write_sentencepiece_tokenizer(tmp_path, **config))


@pytest.mark.parametrize("config", [{}, listed()], ids=["read", "replaced by added_tokens_decoder"])
def test_the_older_side_files(tmp_path, config):
    write_sentencepiece_tokenizer(tmp_path, **config)
    special = {"eos_token": {"content": "<x>", "lstrip": False}, "additional_special_tokens": ["<z>"]}
    assert_agrees(write(tmp_path, special_tokens_map=special, added_tokens={"<y>": NEXT + 1, "<x>": NEXT}))


MODEL_TYPES = {one.model_type for one in [*FAMILIES.values(), *MULTIMODAL.values()]}
ALWAYS_QWEN = ["qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"]  # whose classes read only byte-level vocabularies


@pytest.mark.parametrize("model_type", sorted(MODEL_TYPES - {*ALWAYS_QWEN}))
def test_the_models_type_can_overrule_the_class(tmp_path, model_type):
    assert_agrees(write(write_sentencepiece_tokenizer(tmp_path, **LLAMA), config={"model_type": model_type}))


@pytest.mark.parametrize(
    ("model_type", "name"),
    [("gpt2", None), ("llama", "GPT2Tokenizer"), ("llama", "LlamaTokenizer"), ("llama", "PreTrainedTokenizerFast")],
)
def test_a_byte_level_vocabulary_with_a_prefix_space(tmp_path, model_type, name):
    config = {"tokenizer_class": name, "add_prefix_space": True}
    assert_agrees(write(write_tiny_llama(tmp_path, model_type=model_type), tokenizer_config=config))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (listed({"content": "<x>"}, first=NEXT + 5), f"gives '<x>' the id {NEXT + 5}.*would have {NEXT}"),
        ({"sanitize_control_tokens": True}, "sanitize_control_tokens = True is not supported"),
        ({"fast_tokenizer_files": ["tokenizer.5.0.0.json"]}, "fast_tokenizer_files"),
        ({"added_tokens_decoder": {"x": 1}}, "Can't read the tokenizer"),
    ],
)
def test_refusals(tmp_path, config, message):
    with pytest.raises(StartupError, match=message):
        Tokenizer.load(write_sentencepiece_tokenizer(tmp_path, **config))


def test_every_field_is_classed():
    bases = transformers.PreTrainedTokenizerBase, transformers.TokenizersBackend
    names = found(TAKEN, *(base.__init__ for base in bases), bases[0]._from_pretrained)
    for family in ("Llama", "Gemma", "Qwen2", "GPT2"):
        names |= inspect.signature(getattr(transformers, f"{family}Tokenizer")).parameters.keys() - {"kwargs"}
    names |= set(bases[0].SPECIAL_TOKENS_ATTRIBUTES)
    assert {"added_tokens_decoder", "legacy", "split_special_tokens"} <= names
    assert unclassed(names, TOKENIZER_FIELDS) == []


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        *[("llama", "Qwen2Tokenizer"), ("qwen3_next", None), ("qwen3_5_text", None)],
        *((model_type, "PreTrainedTokenizerFast") for model_type in ALWAYS_QWEN),
    ],
)
def test_a_prefix_space_within_a_sequence_of_steps(tmp_path, model_type, name):
    folder = write(write_tiny_llama(tmp_path, model_type=model_type), tokenizer_config={"tokenizer_class": name})
    step = json.loads((folder / "tokenizer.json").read_text())["pre_tokenizer"] | {"add_prefix_space": True}
    assert_agrees(write(folder, tokenizer={"pre_tokenizer": {"type": "Sequence", "pretokenizers": [step]}}))


@pytest.mark.parametrize(("model_type", "words"), [("qwen3_5", 1), ("qwen3_5_moe", 1), ("qwen3_next", 3)])
def test_a_qwen3_5_that_was_saved_with_qwen2s_pattern_keeps_marks_in_their_words(tmp_path, model_type, words):
    folder = write(write_tiny_llama(tmp_path, model_type=model_type), tokenizer_config={"tokenizer_class": None})
    transformers.Qwen2Tokenizer.from_pretrained(folder).save_pretrained(folder)
    ours, theirs = Tokenizer.load(folder)._backend, AutoTokenizer.from_pretrained(folder).backend_tokenizer
    hindi = "नमस्ते"
    assert len(ours.pre_tokenizer.pre_tokenize_str(hindi)) == words
    text = f"It's 12 {hindi},\u0301 \n\n  a"
    assert ours.pre_tokenizer.pre_tokenize_str(text) == theirs.pre_tokenizer.pre_tokenize_str(text)


@pytest.mark.parametrize("overrides", [False, True], ids=["the model's template", "the flag's template"])
def test_files_with_a_bom_and_crlf_read_as_the_clean_ones_do(tmp_path, overrides):
    write(write_sentencepiece_tokenizer(tmp_path, eos_token="<x>"), added_tokens={"<x>": NEXT})
    (template := tmp_path / "chat_template.jinja").write_text("a\n{{ messages[0].content }}{{ eos_token }}")

    def read():
        tokenizer = Tokenizer.load(tmp_path, str(template) if overrides else None)
        return tokenizer.chat_template, tokenizer.apply_chat_template([{"role": "user", "content": "b"}])

    clean = read()
    for file in tmp_path.iterdir():
        file.write_text(file.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert read() == clean
