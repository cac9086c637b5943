"""Token ids and spellings against llama.cpp's, on the real vocabularies in its source and on made-up ones."""

import json
import re
import subprocess
import unicodedata
from pathlib import Path

import pytest
import tokenizers

from asyncllm import SamplingParams
from asyncllm.chat.tools import formats
from asyncllm.chat.tools.chat_format import ChatFormat
from asyncllm.checkpoints.folder import find_folder
from asyncllm.checkpoints.gguf.file import open_gguf
from asyncllm.checkpoints.gguf.generation import end_token_ids
from asyncllm.checkpoints.gguf.header import read_header
from asyncllm.checkpoints.gguf.pre_tokenizers import PRE_TOKENIZERS
from asyncllm.checkpoints.gguf.vocabulary import build_tokenizer
from asyncllm.text.detokenizer import Detokenizer
from tests.gguf_vocabularies import NORMAL, USER_DEFINED, converted, metadata_of
from tests.quantized.llama_files import CONVERTER, PEER, cached_gguf
from tests.texts import varied_texts

SAMPLES = CONVERTER.with_name("models")
REAL = [
    *("llama-spm", "phi-3", "gemma-4", "gpt-2", "llama-bpe", "qwen2", "qwen35"),
    *("deepseek-llm", "deepseek-coder", "starcoder", "mpt", "command-r"),
]
WIDE_SPACE = "[\x85\xa0\u2028\u3000]"
TOKENS, TYPES = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"


def llama_cpp(*jobs):
    command = [PEER / "bin/python", Path(__file__).with_name("llama_tokenizer.py")]
    done = subprocess.run(
        command, input=json.dumps(jobs, default=str), capture_output=True, text=True, errors="replace"
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout)


def read(name):
    return dict(read_header(SAMPLES / f"ggml-vocab-{name}.gguf").metadata)


def comparable(texts, metadata):
    """Leaves out the texts on which llama.cpp departs from what the model was trained with."""
    pre = metadata.get("tokenizer.ggml.pre")
    if metadata["tokenizer.ggml.model"] == "llama" and metadata.get("tokenizer.ggml.add_space_prefix", True):
        # It doubles a space after a marker, and for Phi-3 drops only ASCII's white space there.
        return [text for text in texts if not re.search(rf">[ ▁]|>\s*{WIDE_SPACE}", text)]
    if pre in ("deepseek-llm", "deepseek-coder"):
        return [re.sub(WIDE_SPACE, " ", text) for text in texts]  # it takes these out of every range of characters
    if pre == "laguna":
        return [text.replace("\r", "") for text in texts]  # it splits a line's end between the \r and the \n
    if pre == "kimi-k2":
        texts = [text.lower() for text in texts]  # it knows no case at all
    if pre in ("tekken", "pixtral", "gpt-4o", "llama4", "kimi-k2"):
        # It takes no accent for a letter, and knows the case of ASCII's letters only.
        misread = ("Mn", "Mc", "Lu", "Ll")
        return ["".join(c for c in text if c.isascii() or unicodedata.category(c) not in misread) for text in texts]
    return [unicodedata.normalize("NFC", text) for text in texts]


def differences(tokenizer, texts, theirs):
    return [text for text, ids in zip(texts, theirs["ids"], strict=True) if tokenizer.encode(text) != ids]


def compare(metadata, path, write=False):
    tokenizer = build_tokenizer(metadata, None)
    texts = comparable(varied_texts(1000, tokenizer.convert_ids_to_tokens(tokenizer.all_special_ids[:6])), metadata)
    texts.append("\n.".join(texts))  # long enough to be tokenized in pieces
    (theirs,) = llama_cpp({"path": path, "texts": texts} | ({"metadata": metadata} if write else {}))
    assert differences(tokenizer, texts, theirs) == []

    # llama.cpp shows the padding of older files, and can't spell a token that is outside the byte-level alphabet.
    for token, spelling in enumerate(map(bytes.fromhex, theirs["spellings"])):
        if not spelling.startswith(b"[PAD") and b"[UNK_BYTE" not in spelling:
            assert tokenizer.token_bytes(token) == spelling
    ids = tokenizer.encode("a " + texts[-1][:20_000], add_special_tokens=False)[1:]
    detokenizer = Detokenizer(tokenizer, SamplingParams(skip_special_tokens=False))
    assert "".join(map(detokenizer.push, ids)).strip() == tokenizer.decode(ids).strip()


@pytest.mark.parametrize("name", REAL)
def test_a_real_vocabulary(name):
    compare(read(name), SAMPLES / f"ggml-vocab-{name}.gguf")


def test_gemma4s_end_tokens_are_those_of_its_generation_config():
    assert set(end_token_ids(open_gguf(SAMPLES / "ggml-vocab-gemma-4.gguf"))) == {1, 50, 106}


def test_smollm2(real_model):
    path = cached_gguf(real_model, find_folder(real_model), "F16")
    compare(read_header(path).metadata, path)


def test_gemmas_vocabulary_with_scores(tmp_path):
    """As in Gemma 3's files, where runs of white space and HTML tags are user-defined tokens."""
    gemma4 = read("gemma-4")
    tokens, types = gemma4[TOKENS], gemma4[TYPES]
    for index, text in enumerate(tokens):
        if types[index] == NORMAL and re.fullmatch(r"\n+|\t+|▁▁+|</?(table|tr|td|b|div)>", text):
            tokens[index], types[index] = text.replace("▁", " "), USER_DEFINED
    ids = {"bos_token_id": 2, "eos_token_id": 1, "unknown_token_id": 3}
    scores = [-float(index) for index in range(len(tokens))]
    metadata = metadata_of(model="llama", tokens=tokens, token_type=types, scores=scores, add_space_prefix=False, **ids)
    compare(metadata, tmp_path / "gemma.gguf", write=True)


def test_a_file_without_scores_has_the_ids_of_the_one_with_them():
    metadata = read("llama-spm")
    flat = metadata | metadata_of(scores=[-1000.0] * len(metadata[TOKENS]))
    texts = varied_texts(2000)
    assert build_tokenizer(flat, None)(texts) == build_tokenizer(metadata, None)(texts)


def test_every_pre_tokenizer_splits_where_llama_cpp_does(tmp_path):
    """The vocabulary is trained with no splitting, so its merges cross every place where a pattern might split."""
    texts = varied_texts(1000)
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = to_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    options = {"special_tokens": ["<s>"], "initial_alphabet": to_bytes.alphabet(), "show_progress": False}
    trained.train_from_iterator(texts, tokenizers.trainers.BpeTrainer(vocab_size=5000, **options))
    jobs = {}
    for name in PRE_TOKENIZERS:
        metadata = converted(trained.to_str(), pre=name, bos_token_id=0, eos_token_id=0)
        jobs[name] = {"path": tmp_path / name, "metadata": metadata, "texts": comparable(texts, metadata)}
    # llama.cpp splits this one as Llama 3, although it is Tekken.
    jobs["pixtral"]["metadata"] = jobs["tekken"]["metadata"]
    assert PRE_TOKENIZERS["pixtral"] == PRE_TOKENIZERS["tekken"]
    found = {
        name: differences(build_tokenizer(job["metadata"], None), job["texts"], theirs)[:3]
        for (name, job), theirs in zip(jobs.items(), llama_cpp(*jobs.values()), strict=True)
    }
    assert {name: texts for name, texts in found.items() if texts} == {}


@pytest.mark.parametrize(
    ("name", "template", "calls"),
    [
        ("llama-bpe", "meta-llama-Llama-3.1-8B-Instruct", formats.LLAMA),
        ("qwen2", "Qwen-Qwen2.5-7B-Instruct", formats.HERMES),
        ("gemma-4", None, formats.GEMMA4),
        ("phi-3", None, None),
    ],
)
def test_a_real_template_has_its_format_of_calls_and_one_bos(name, template, calls):
    metadata = read(name)
    if template:
        metadata["tokenizer.chat_template"] = (SAMPLES / "templates" / f"{template}.jinja").read_text()
    tokenizer = build_tokenizer(metadata, None)
    assert ChatFormat(tokenizer).tools.calls == calls
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)
    assert [at for at, token in enumerate(ids) if token == tokenizer.bos_token_id] == ([] if name == "qwen2" else [0])
