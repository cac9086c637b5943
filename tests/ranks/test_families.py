"""Every kind of layer, shared out among as many ranks as it allows, up to 4."""

import pytest
import torch

from asyncllm import LLM
from tests import adapters
from tests.architectures.adapters import assert_agrees_with_peft, run_adapters, write_adapter
from tests.encoders import TEXTS, vectors, write_encoder
from tests.oracle import scored_tokens
from tests.ranks.cases import CASES
from tests.ranks.support import PROMPT, assert_stores_are_shared, most_ranks

pytestmark = pytest.mark.usefixtures("threads", "certain_hits")


@pytest.mark.parametrize("name", CASES)
async def test_the_bits_and_the_stored_objects_are_those_of_one_rank(written, name, tmp_path):
    folder = written(name).folder
    await assert_stores_are_shared(folder, most_ranks(folder), tmp_path, dtype="bfloat16")


@pytest.mark.parametrize("name", [name for name in CASES if name != "gpt2"])
def test_adapters_on_every_module(written, name, tmp_path):
    """The native kernels split products by their outputs. The reference is not exact, so it adds partial sums."""
    model, adapter = written(name), write_adapter(tmp_path, written(name))
    ranks = {"tensor_parallel_size": most_ranks(model.folder)}
    one, several = (run_adapters(model, [adapter.folder, None], **args) for args in ({}, ranks))
    assert [[(token, logprob.row.tobytes()) for token, logprob in scored_tokens(output)] for output in several] == [
        [(token, logprob.row.tobytes()) for token, logprob in scored_tokens(output)] for output in one
    ]
    assert_agrees_with_peft(model, [adapter], backend="reference", **ranks)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("tables", [[], ["lm_head"], ["lm_head", "embed_tokens", "wte"]], ids=len)
def test_adapters_on_the_embedding_and_the_head_or_with_their_own(written, name, tables, tmp_path):
    folder, targets = written(name).folder, ["q_proj", "c_attn"] if tables else None
    adapter = adapters.write_adapter(tmp_path, folder, targets=targets, modules_to_save=tables or None)

    def scores(size):
        outputs = adapters.run_mixed(folder, [PROMPT] * 2, [adapter, None], {"tensor_parallel_size": size})
        return [*map(scored_tokens, outputs)]

    adapted, plain = scores(1)
    assert scores(2) == [adapted, plain]
    assert adapted != plain


@pytest.mark.parametrize(("name", "labels"), [("bert", None), ("roberta", ["no", "yes"]), ("qwen3", None)])
def test_encoders_and_embeddings(name, labels, tmp_path):
    folder, results = str(write_encoder(tmp_path, name, labels)), []
    for size in (1, 2):
        with LLM(folder, tensor_parallel_size=size) as llm:
            results.append(vectors((llm.classify if labels else llm.embed)(TEXTS, use_tqdm=False)))
    assert torch.equal(*results)
