"""Published models, against sentence-transformers."""

import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoTokenizer

from asyncllm import LLM
from asyncllm.text.tokenizer import Tokenizer
from tests.encoders import vectors
from tests.library.conftest import CROSS_ENCODER, MINILM, MULTILINGUAL, ONLY_TOKENIZERS
from tests.texts import CODE, SENTENCES, varied_texts

TEXTS = [*SENTENCES, "", " A text in blanks. ", "How many people live in Berlin?", "[SEP] and </s> as text", CODE]
CUT = {"truncate_prompt_tokens": -1, "use_tqdm": False}


@pytest.mark.parametrize("name", [MINILM, MULTILINGUAL])
def test_embeddings_are_those_of_sentence_transformers_in_any_batch(real_folders, name):
    wanted = SentenceTransformer(str(real_folders[name]), device="cpu").encode(TEXTS, convert_to_tensor=True)
    with LLM(name, device="cpu") as llm:
        together = vectors(llm.embed(TEXTS, **CUT))
        assert torch.equal(vectors([llm.embed(text, **CUT)[0] for text in TEXTS]), together)
    torch.testing.assert_close(together, wanted, atol=2e-5, rtol=0)
    assert torch.cosine_similarity(together, wanted).min() > 0.9999
    with LLM(name, device="cpu", quantization="int8") as llm:
        assert torch.cosine_similarity(vectors(llm.embed(TEXTS, **CUT)), wanted).min() > 0.995


def test_scores_are_those_of_sentence_transformers_in_any_batch(real_folders):
    query, documents = "How many people live in Berlin?", ["Berlin has 3.7 million inhabitants.", *filter(None, TEXTS)]
    reference = CrossEncoder(str(real_folders[CROSS_ENCODER]), device="cpu")
    wanted = reference.predict([(query, document) for document in documents], convert_to_tensor=True)
    with LLM(CROSS_ENCODER, device="cpu") as llm:
        together = vectors(llm.score(query, documents, **CUT))
        assert torch.equal(vectors([llm.score(query, document, **CUT)[0] for document in documents]), together)
        llm.score("Who?", documents[0])  # its second text lies where the next pair's first will
        assert torch.equal(vectors(llm.score(query, documents[0]))[0], together[0])
    torch.testing.assert_close(together[:, 0], wanted, atol=1e-4, rtol=0)
    assert together.argmax() == 0


@pytest.mark.parametrize("name", [MINILM, MULTILINGUAL, CROSS_ENCODER, *ONLY_TOKENIZERS])
def test_texts_and_pairs_get_the_tokens_of_transformers(real_folders, name):
    ours, theirs = Tokenizer.load(real_folders[name]), AutoTokenizer.from_pretrained(real_folders[name])
    texts = varied_texts(300, theirs.all_special_tokens)
    assert [ours.encode(text) for text in texts] == theirs(texts).input_ids
    ids, second = ours.pair_template.join(*(ours.encode(text, add_special_tokens=False) for text in SENTENCES[:2]))
    wanted = theirs(*SENTENCES[:2])
    assert (ids, second) == (wanted.input_ids, sum(wanted.get("token_type_ids", ())))
