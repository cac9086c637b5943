"""Encoders, classifiers, and the embeddings of a decoder."""

import pytest
import torch
from torch.nn.functional import normalize

from asyncllm import LLM, PoolingParams
from tests.cuda.kinds import write_embedder
from tests.encoders import ENCODERS, TEXTS, add_modules, run_transformers, vectors, write_encoder
from tests.gpu.contract_kinds import PROMPTS
from tests.oracle import load_transformers

ENGINE = {"device": "cuda", "dtype": "float16", "max_num_seqs": 16}
POOL = {"kv_cache_memory_bytes": 2**26}
RAW = {"pooling_params": PoolingParams(use_activation=False), "use_tqdm": False}
each_mode = pytest.mark.parametrize("exact", [True, False])


def assert_close(actual, expected):
    """Each vector is off by no more than ten roundings to float16 would make it."""
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < 10 * torch.finfo(torch.float16).eps


def test_an_encoder_embeds_as_on_the_reference_and_with_the_same_bits_in_any_batch(tmp_path):
    embed, expected = write_embedder(tmp_path, PROMPTS)
    assert_close(embed(device="cuda"), expected)
    together = embed(device="cuda", exact=True)
    assert together.equal(embed(device="cuda", exact=True, max_num_seqs=1))
    assert together.equal(embed(device="cuda", exact=True, max_num_seqs=1, enforce_eager=True))


@pytest.mark.parametrize("name", ENCODERS)
@each_mode
def test_mean_embeddings_agree_with_transformers(tmp_path, name, exact):
    folder = add_modules(write_encoder(tmp_path, name), {"pooling_mode": "mean"}, "Normalize")
    expected = torch.cat([run_transformers(folder, text).last_hidden_state.mean(1) for text in TEXTS])
    with LLM(str(folder), **ENGINE, exact=exact) as llm:
        assert_close(vectors(llm.embed(TEXTS, use_tqdm=False)), normalize(expected))


@pytest.mark.parametrize("name", ["bert", "qwen3"])
def test_a_classifier_agrees_with_transformers(tmp_path, name):
    folder = write_encoder(tmp_path, name, labels=list("abcdefgh"))
    with LLM(str(folder), **ENGINE, **{} if name in ENCODERS else POOL) as llm:
        logits = vectors(llm.classify(TEXTS, **RAW))
    assert_close(logits, torch.cat([run_transformers(folder, text).logits for text in TEXTS]))


def test_scores_of_pairs_agree_with_transformers(tmp_path):
    """The second text of a pair has a token type of its own."""
    folder = write_encoder(tmp_path, labels=["relevant"])
    with LLM(str(folder), **ENGINE) as llm:
        scores = vectors(llm.score("Why?", TEXTS, **RAW))
    assert_close(scores.flatten(), torch.cat([run_transformers(folder, "Why?", text).logits[0] for text in TEXTS]))


@pytest.mark.parametrize("pooling_type", ["LAST", "MEAN"])
@each_mode
def test_a_decoders_embeddings_agree_with_transformers(model, pooling_type, exact):
    """One at a time, so that an exact engine replays the short one from a graph."""
    reference, params = load_transformers(model).model, PoolingParams(pooling_type=pooling_type)
    with LLM(model, **ENGINE, **POOL, exact=exact) as llm, torch.no_grad():
        for prompt in (PROMPTS[0], PROMPTS[-1]):
            states = reference(torch.tensor([prompt])).last_hidden_state
            expected = normalize(states[:, -1] if pooling_type == "LAST" else states.mean(1))
            assert_close(vectors(llm.embed([prompt], pooling_params=params, use_tqdm=False)), expected)
