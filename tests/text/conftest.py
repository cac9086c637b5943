import json

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, processors

from asyncllm.text.tokenizer import Tokenizer


def write_sentencepiece_tokenizer(folder, **config):
    """Llama 2's kind: U+2581 for a space, bytes for what the vocabulary lacks, and BOS added to every text."""
    specials = ["<unk>", "<s>", "</s>"]
    merges = [("▁", "a"), ("▁", "b"), ("a", "b"), ("▁", "▁")]
    pieces = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcé", *map("".join, merges)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(specials)
    backend.enable_truncation(4)
    backend.enable_padding(length=64)
    backend.save(str(folder / "tokenizer.json"))
    base = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(base | config))
    return folder


@pytest.fixture(scope="session")
def sentencepiece(tmp_path_factory):
    return Tokenizer.load(write_sentencepiece_tokenizer(tmp_path_factory.mktemp("sentencepiece")))


@pytest.fixture(params=["byte_level", "sentencepiece"])
def any_tokenizer(request):
    return request.getfixturevalue(request.param)
