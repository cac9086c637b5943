import pytest
import torch

from tests.adapters import ATTENTION, load_peft, run_mixed, write_adapter
from tests.families import write_family
from tests.oracle import WHOLE_ROWS, max_error, random_prompt, run_together, scored_tokens

CPU = {"device": "cpu", "max_lora_rank": 256}
PROMPT = random_prompt(0, 70)


def check_mixed(model, folders, **engine_args):
    outputs = run_mixed(model, [PROMPT] * len(folders), folders, CPU | engine_args, **WHOLE_ROWS)
    for folder, output in zip(folders, outputs, strict=True):
        assert max_error(load_peft(model, folder), output) < 1e-4
    assert len({tuple(scored_tokens(output)) for output in outputs}) == len(folders)


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3", "phi3", "gpt2"])
def test_every_module_of_each_family(tmp_path, name):
    model = write_family(tmp_path / "model", name)
    check_mixed(model, [write_adapter(tmp_path / "a", model, lora_alpha=16), None])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("model"), "llama")


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_mixed_ranks_and_scales(tmp_path, model, backend):
    patterns = {
        "rank_pattern": {"q_proj": 20, r"layers\.1\..*down_proj": 3, "proj": 1},
        "alpha_pattern": {"^model.layers.0.self_attn.v_proj": 40, "v_proj": 2},
    }
    options = [{"r": 1}, {"r": 12, "use_rslora": True}, {"r": 128}, {"r": 256, "lora_alpha": 64}, patterns]
    folders = [write_adapter(tmp_path / str(seed), model, seed, **one) for seed, one in enumerate(options)]
    check_mixed(model, [*folders, None], backend=backend, max_loras=5)


def test_a_slot_keeps_nothing_of_the_adapter_before(tmp_path, model):
    targets = [None, ["down_proj"], ["lm_head"], ["embed_tokens"], ATTENTION]
    check_mixed(model, [write_adapter(tmp_path / str(i), model, i, one) for i, one in enumerate(targets)], max_loras=1)


def test_the_same_bits_alone_mixed_chunked_and_preempted(tmp_path):
    model = write_family(tmp_path / "model", "qwen2", torch.bfloat16)
    folders = [*(write_adapter(tmp_path / str(rank), model, rank, r=rank) for rank in (4, 40, 16)), None]
    prompts = [random_prompt(seed, 30 + seed) for seed in range(4)]

    def scores(**engine_args):
        return [*map(scored_tokens, run_mixed(model, prompts, folders, CPU | engine_args, max_tokens=40))]

    alone = scores(max_num_seqs=1, max_loras=1)
    assert scores() == alone
    assert scores(max_num_batched_tokens=7, num_gpu_blocks_override=9, max_loras=2) == alone
    assert scored_tokens(run_together(model, prompts[-1:], CPU, max_tokens=40)[0]) == alone[-1]
