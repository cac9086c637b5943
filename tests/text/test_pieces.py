"""A text that is tokenized in pieces has the ids of the whole."""

import inspect
import random

import pytest
import tokenizers
from tokenizers import Regex, normalizers, pre_tokenizers

from asyncllm import VLLMValidationError
from asyncllm.text.pieces import OVERLAP, PieceEncoder
from tests.text.conftest import write_sentencepiece_tokenizer

SHORT = 2 * OVERLAP  # a piece length that puts many cuts into a small text
PROSE = inspect.getsource(inspect)
RUNS = ["a", "ab", "7", " ", "\n", " \n", "=", "é", "e\u0301", "\u0323\u0301", "😀", "漢字", "<s>", "<|im_end|>", "A"]
# Digits in threes, and white space that looks ahead, as most of today's models have.
WORDS = r"\p{N}{1,3}|[^\r\n\p{L}\p{N}]?\p{L}+| ?[^\s\p{L}\p{N}]+|\s*[\r\n]+|\s+(?!\S)|\s+"


@pytest.fixture(scope="module", params=["real", "grouped digits", "no words"])
def backend(request, real_folder, tmp_path_factory):
    if request.param == "no words":
        folder = write_sentencepiece_tokenizer(tmp_path_factory.mktemp("sentencepiece"))
    else:
        folder = real_folder
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.no_truncation()
    backend.no_padding()
    if request.param == "grouped digits":
        backend.normalizer = normalizers.NFC()
        steps = [pre_tokenizers.Split(Regex(WORDS), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return backend


def in_pieces(backend, text, **lengths):
    return list(PieceEncoder(backend, **lengths).encode(text))


def test_prose_has_the_ids_of_the_whole(backend):
    runs = in_pieces(backend, PROSE)
    assert len(runs) > 3
    assert [token for run in runs for token in run] == backend.encode(PROSE, add_special_tokens=False).ids


@pytest.mark.parametrize("seed", range(8))
def test_long_runs_across_the_cuts_have_the_ids_of_the_whole(backend, seed):
    rng, text = random.Random(seed), ""
    for run in rng.sample(RUNS, len(RUNS)):
        start = rng.randrange(len(PROSE))
        text += run * rng.randrange(1500) + rng.choice(["", "\n", PROSE[start : start + rng.randrange(900)]])
    runs = in_pieces(backend, text, piece_length=SHORT)
    assert len(runs) > 3
    assert [token for run in runs for token in run] == backend.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("text", ["e" + "\u0301" * 5000 + "\u0323", "\u0f73" * 5000], ids=["plain", "composed"])
def test_accents_that_a_later_one_reorders_are_not_cut(backend, text):
    whole = backend.encode(text, add_special_tokens=False).ids
    assert [token for run in in_pieces(backend, text, piece_length=SHORT) for token in run] == whole


def test_white_space_that_a_later_line_break_regroups_is_not_cut(backend):
    text = "a\n" + " " * 5000 + "\nb"
    whole = backend.encode(text, add_special_tokens=False).ids
    assert [token for run in in_pieces(backend, text, piece_length=SHORT) for token in run] == whole


def test_a_text_with_no_place_to_cut_is_refused(backend):
    with pytest.raises(VLLMValidationError, match="no place to cut"):
        in_pieces(backend, " " * 2 * SHORT, piece_length=SHORT, max_piece_length=SHORT)
