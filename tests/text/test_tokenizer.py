import ctypes
import random
import tomllib

import pytest
from packaging.requirements import Requirement
from transformers import AutoTokenizer

from asyncllm.text.tokenizer import Tokenizer
from asyncllm.types.errors import StartupError
from tests.gil import releases_the_gil
from tests.text.conftest import write_sentencepiece_tokenizer


@pytest.mark.parametrize("text", ["", "Hello , world !", " é猫🙂\n\n<|im_end|> 123", "long text. " * 500], ids=len)
def test_it_agrees_with_transformers(byte_level, real_folder, text):
    theirs = AutoTokenizer.from_pretrained(real_folder)
    ids = theirs.encode(text)
    assert byte_level.encode(text) == byte_level(text).input_ids == byte_level([text])["input_ids"][0] == ids
    assert byte_level.tokenize(text) == byte_level.convert_ids_to_tokens(ids) == theirs.tokenize(text)
    assert byte_level.convert_tokens_to_ids(theirs.tokenize(text)) == ids
    for skip in (False, True):
        assert byte_level.batch_decode([ids], skip) == [theirs.decode(ids, skip_special_tokens=skip)]
    for name in ("bos_token", "eos_token_id", "pad_token_id", "unk_token", "vocab_size", "chat_template"):
        assert getattr(byte_level, name) == getattr(theirs, name)
    assert len(byte_level) == len(theirs)


def test_a_token_that_only_the_config_calls_special_is_special(tmp_path):
    ours = Tokenizer.load(write_sentencepiece_tokenizer(tmp_path, eos_token="ab"))
    ids = AutoTokenizer.from_pretrained(tmp_path).encode("c abc")
    assert ours.encode("c abc") == ids
    assert ours.eos_token_id in ours.special_ids.intersection(ids)


def test_only_the_caller_truncates_and_nothing_pads(sentencepiece):
    assert sentencepiece.tokenize("a b a b a b", add_special_tokens=True) == ["<s>", *["▁a", "▁b"] * 3]
    cut = sentencepiece.encode("a b a b a b", truncation=True, max_length=3)
    assert sentencepiece.convert_ids_to_tokens(cut) == ["<s>", "▁a", "▁b"]
    cut = sentencepiece.encode("a a a b b", truncation=True, max_length=3, truncation_side="left")
    assert sentencepiece.convert_ids_to_tokens(cut) == ["<s>", "▁b", "▁b"]


def test_other_threads_run_during_a_long_encode(byte_level):
    text = "Some words to tokenize. " * 20_000
    assert releases_the_gil(lambda: byte_level.encode(text))


def test_a_missing_or_broken_tokenizer_is_a_clear_error(tmp_path):
    with pytest.raises(StartupError, match=r"no tokenizer\.json"):
        Tokenizer.load(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(StartupError, match="Can't read the tokenizer"):
        Tokenizer.load(tmp_path)


def test_a_plain_install_gets_a_tokenizers_release_that_works(pytestconfig):
    """Here `transformers` holds the version back, so no other test would notice."""
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    (tokenizers,) = [one for one in map(Requirement, project["dependencies"]) if one.name == "tokenizers"]
    assert "1.0.0" not in tokenizers.specifier


def test_new_words_do_not_pile_up_in_the_librarys_cache(real_folder):
    class Usage(ctypes.Structure):
        _fields_ = (("before", ctypes.c_size_t * 7), ("allocated", ctypes.c_size_t), ("after", ctypes.c_size_t * 2))

    usage = ctypes.CDLL(None).mallinfo2
    usage.restype = Usage
    tokenizer, rng = Tokenizer.load(real_folder), random.Random(0)
    before = usage().allocated
    for _ in range(3000):
        tokenizer.encode("".join(rng.choices("qxzjkv", k=200)))
    assert usage().allocated - before < 2**23
