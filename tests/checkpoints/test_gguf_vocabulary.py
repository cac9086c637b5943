"""The tokenizer and chat templates in GGUF metadata. tests/quantized compares the ids with llama.cpp's."""

import json
import math

import pytest

from asyncllm import AsyncLLM, SamplingParams
from asyncllm.checkpoints.gguf.vocabulary import build_tokenizer
from asyncllm.text.tokenizer import Tokenizer
from asyncllm.types.errors import StartupError
from tests.engine.helpers import run
from tests.gguf_vocabularies import (
    CONTROL,
    NORMAL,
    UNUSED,
    USER_DEFINED,
    converted,
    small_byte_level,
    small_sentencepiece,
)
from tests.structured.conftest import held_to
from tests.texts import varied_texts
from tests.tiny_models import write_tiny_llama

TEMPLATE = "tokenizer.chat_template"
ASK = [{"role": "user", "content": "a"}]
EITHER = pytest.mark.parametrize("small", [small_byte_level, small_sentencepiece])


def split(metadata, text):
    return build_tokenizer(metadata, None).tokenize(text, add_special_tokens=True)


def test_smollm2_has_the_tokens_of_its_tokenizer_json(real_folder, byte_level):
    metadata = converted((real_folder / "tokenizer.json").read_bytes(), pre="smollm", bos_token_id=1, eos_token_id=2)
    tokenizer = build_tokenizer(metadata | {TEMPLATE: byte_level.chat_template}, None)
    for text in varied_texts(200, ["<|im_end|>"]):
        if byte_level.decode(ids := byte_level.encode(text)) == text:
            assert tokenizer.encode(text) == ids
    assert tokenizer.apply_chat_template(ASK) == byte_level.apply_chat_template(ASK)
    assert tokenizer.all_special_ids == byte_level.all_special_ids
    assert (len(tokenizer), tokenizer.eos_token) == (len(byte_level), "<|im_end|>")
    # It has no token for this byte, and llama.cpp does not merge across it.
    assert tokenizer.tokenize(" \x04[") == ["Ġ", "["]


@pytest.mark.parametrize(
    ("pre", "text", "tokens"),
    [
        ("gpt-2", "cab12", ["c", "ab", "12"]),
        ("smollm", "cab12", ["c", "ab", "1", "2"]),
        ("llama-bpe", "cab12", ["<s>", "cab", "12"]),
        ("smaug-bpe", "cab", ["cab"]),
        ("qwen2", "e\u0301", ["Ã", "©"]),
        ("gpt-2", "e\u0301", ["e", "Ì", "ģ"]),
    ],
)
def test_the_pre_tokenizers_name_selects_its_rules(pre, text, tokens):
    assert split(small_byte_level(pre=pre), text) == tokens


@pytest.mark.parametrize(
    ("fields", "text", "tokens"),
    [
        ({}, "cabc", ["▁", "c", "a", "bc"]),
        ({}, " a", ["▁", "▁a"]),
        ({}, "é", ["▁", "<0xC3>", "<0xA9>"]),
        ({}, "[INST]a", ["[INST]", "▁a"]),
        ({}, "[INST] a", ["[INST]", "▁a"]),
        ({"add_space_prefix": False}, "a[INST]a a", ["a", "[INST]", "a", "▁a"]),
        ({"scores": None}, "cabc  a", ["▁", "c", "ab", "c", "▁", "▁a"]),
        ({"more": {"  ": USER_DEFINED}, "add_space_prefix": False}, "b  a", ["b", "  ", "a"]),
        ({"model": "gemma4", "merges": ["a b", "b c"], "bos_token_id": 1}, "abc a", ["ab", "c", "▁", "a"]),
    ],
)
def test_sentencepiece_merges_and_spaces(fields, text, tokens):
    assert split(small_sentencepiece(**fields), text) == ["<s>", *tokens]


@pytest.mark.parametrize(("architecture", "more"), [("phi3", {}), ("llama", {"<|placeholder1|>": CONTROL})])
def test_phi3_drops_the_white_space_after_its_markers(architecture, more):
    metadata = small_sentencepiece(more, add_bos_token=False) | {"general.architecture": architecture}
    assert split(metadata, "[INST]\n a<s>\n") == ["[INST]", "▁a", "<s>", "▁", "<0x0A>"]


@EITHER
def test_texts_decode_to_themselves(small):
    tokenizer = build_tokenizer(small(), None)
    for text in (text.replace("▁", "") for text in varied_texts(20)):
        ids = tokenizer.encode(text)
        assert tokenizer.decode(ids, skip_special_tokens=True) == text
        spelled = b"".join(map(tokenizer.token_bytes, tokenizer.encode(text, add_special_tokens=False))).decode()
        assert spelled == (" " + text if text and small is small_sentencepiece else text)


def test_an_added_token_that_looks_like_a_byte_is_text():
    tokenizer = build_tokenizer(small_byte_level({"für": USER_DEFINED}), None)
    ids = tokenizer.encode("<s>für é")
    assert tokenizer.token_bytes(ids[1]) == "für".encode()
    assert (tokenizer.decode(ids), tokenizer.decode(ids, True), tokenizer.decode(ids[1])) == (
        "<s>für é",
        "für é",
        "für",
    )


def test_only_control_tokens_are_special():
    tokenizer = build_tokenizer(small_byte_level(), None)
    assert tokenizer.decode(tokenizer.encode("<s><think>a</s>"), skip_special_tokens=True) == "<think>a"
    assert tokenizer.tokenize("a<think>b") == ["a", "<think>", "b"]


def test_a_marker_is_special_whatever_its_type_but_a_word_that_pads_is_not():
    metadata = small_byte_level({"<end_of_turn>": NORMAL, "<stop>": NORMAL}, eos_token_id=265, padding_token_id=67)
    tokenizer = build_tokenizer(metadata, None)
    assert (tokenizer.eos_token, tokenizer.pad_token) == ("<stop>", "a")
    ids = tokenizer.encode("ab<end_of_turn><stop>")
    assert (len(ids), tokenizer.decode(ids, skip_special_tokens=True)) == (3, "ab")


def test_padding_has_no_text_and_moves_no_id():
    more = {"[PAD264]": USER_DEFINED, "unused": UNUSED, "": NORMAL, "<late>": CONTROL}
    tokenizer = build_tokenizer(small_byte_level(more, padding_token_id=265), None)
    assert [tokenizer.token_bytes(token) for token in range(264, 268)] == [b"", b"", b"", b"<late>"]
    assert tokenizer.decode(range(264, 268)) == "<late>"
    assert [token for token in tokenizer.encode("[PAD264]unused<late>") if token >= 264] == [267]


@EITHER
@pytest.mark.parametrize("bos", [False, True])
@pytest.mark.parametrize("eos", [False, True])
def test_the_file_says_what_is_added_around_a_text(small, bos, eos):
    assert split(small(add_bos_token=bos, add_eos_token=eos), "") == ["<s>"] * bos + ["</s>"] * eos


@pytest.mark.parametrize("start", ["{{ bos_token }}", "<s>", "", "  {% if true %}\n{% endif %}"])
def test_a_conversation_starts_with_one_bos(start):
    tokenizer = build_tokenizer(small_sentencepiece() | {TEMPLATE: start + "{{ messages[0].content }}"}, None)
    assert tokenizer.convert_ids_to_tokens(tokenizer.apply_chat_template(ASK)) == ["<s>", "▁a"]


def test_a_model_that_adds_no_bos_keeps_its_template():
    assert build_tokenizer(small_byte_level() | {TEMPLATE: "{{ 1 }}"}, None).chat_template == "{{ 1 }}"


def test_named_templates_and_the_users_own():
    metadata = small_byte_level() | {TEMPLATE: "plain", f"{TEMPLATE}.tool_use": "tools", f"{TEMPLATE}s": ["tool_use"]}
    for own, expected in ((None, ["plain", "tools"]), ("{{ eos_token }}", ["</s>", "</s>"])):
        render = build_tokenizer(metadata, own).apply_chat_template
        assert [render(ASK, tools=tools, tokenize=False) for tools in (None, [{"name": "a"}])] == expected


def test_a_template_that_is_not_text_is_refused_unless_it_is_replaced():
    with pytest.raises(StartupError, match=r"tokenizer\.chat_template.*--chat-template"):
        build_tokenizer(small_byte_level() | {TEMPLATE: 7}, None)
    assert build_tokenizer(small_byte_level() | {TEMPLATE: 7}, "{{ 1 }}").chat_template == "{{ 1 }}"


MALFORMED = {
    "no model": (small_byte_level(model=None), "model is missing"),
    "other model": (small_byte_level(model="bert"), "model is 'bert'"),
    "no pre": (small_byte_level(pre=None), "pre is missing"),
    "unknown pre": (small_byte_level(pre="new\n" * 99), "pre is 'new"),
    "default pre": (small_byte_level(pre="default"), "pre is 'default'"),
    "listed pre": (small_byte_level(pre=["gpt-2"]), "pre must be of type str"),
    "no tokens": (small_byte_level(tokens=None), "tokens is missing"),
    "empty": (small_byte_level(tokens=[], token_type=[]), "tokens has no token"),
    "numbers": (small_byte_level(tokens=[1, 2]), "tokens must be an array of str"),
    "surrogate": (small_byte_level({"\udcff": NORMAL}), "tokens is not valid UTF-8"),
    "twice": (small_byte_level(tokens=["a", "b", "a"], token_type=None), "tokens has 'a' twice"),
    "long": (small_sentencepiece({"a" * 513: NORMAL}), "a token of 513 characters"),
    "few types": (small_byte_level(token_type=[1]), "token_type has 1 entries for 264 tokens"),
    "unknown type": (small_byte_level({"x!": 9}), "unknown type 9"),
    "few scores": (small_sentencepiece(scores=[0.0]), "scores has 1 entries"),
    "nan": (small_sentencepiece(scores=[math.nan] * 269), "not a number"),
    "no merges": (small_byte_level(merges=None), "merges is missing"),
    "one part": (small_byte_level(merges=["ab"]), "merges has 'ab'"),
    "unknown part": (small_byte_level(merges=["ca b"]), "merges has 'ca b'"),
    "unknown result": (small_byte_level(merges=["<think> <think>"]), "merges has '<think> <think>'"),
    "high id": (small_byte_level(eos_token_id=264), "eos_token_id is 264"),
    "negative id": (small_byte_level(eos_token_id=-2), "eos_token_id is -2"),
    "float id": (small_byte_level(bos_token_id=1.0), "bos_token_id must be of type int"),
    "no bos": (small_byte_level(bos_token_id=2**32 - 1, add_bos_token=True), "add_bos_token is set"),
    "normalizer": (small_sentencepiece(remove_extra_whitespaces=True), "remove_extra_whitespaces is not supported"),
}


@pytest.mark.parametrize("fault", MALFORMED)
def test_malformed_metadata_is_refused_in_one_line(fault):
    metadata, cause = MALFORMED[fault]
    with pytest.raises(StartupError, match=cause) as caught:
        build_tokenizer(metadata, None)
    assert str(caught.value).endswith("--tokenizer")
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 250


@EITHER
async def test_grammars_and_bad_words_hold(small, tmp_path, monkeypatch):
    metadata = small({"[PAD]": UNUSED, "<late>": CONTROL})
    monkeypatch.setattr(Tokenizer, "load", lambda *_: build_tokenizer(metadata, None))
    async with AsyncLLM(str(write_tiny_llama(tmp_path, vocab_size=len(metadata["tokenizer.ggml.tokens"])))) as llm:
        choices = ["é ab  c", "😀<s>"]
        for answer in (await run(llm, "b", held_to({"json": {"enum": choices}}, n=6))).outputs:
            assert json.loads(answer.text) in choices
        *banned, other = llm.tokenizer.convert_tokens_to_ids(["a", "Ġa" if small is small_byte_level else "▁a", "c"])
        params = SamplingParams(bad_words=["a"], logit_bias=dict.fromkeys(banned, 100) | {other: 50}, max_tokens=4)
        assert (await run(llm, "b", params)).outputs[0].text == "cccc"
