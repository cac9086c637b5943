"""LoRA adapters. The part for experts has one on those."""

import pytest
import torch

from tests.adapters import ATTENTION, load_peft, run_mixed, write_adapter
from tests.families import write_family
from tests.oracle import WHOLE_ROWS, max_error, random_prompt, rounding_error, scored_tokens

ENGINE = {"device": "cuda", "kv_cache_memory_bytes": 2**26, "max_num_seqs": 16, "max_lora_rank": 64, "max_loras": 2}
# The long ones take the grouped kernels.
PROMPTS = [random_prompt(seed, length) for seed, length in enumerate([300, 40, 280, 17])]


def write_adapters(folder, model):
    options = [{"r": 8}, {"r": 64, "use_rslora": True}, {"r": 20, "targets": ["lm_head"]}]
    return [*(write_adapter(folder / str(seed), model, seed, **one) for seed, one in enumerate(options)), None]


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2"])
@pytest.mark.parametrize("exact", [True, False])
def test_three_adapters_over_two_slots_agree_with_peft(tmp_path, name, exact):
    dtype = torch.bfloat16 if name.startswith("gemma") else torch.float16  # Gemma overflows float16
    model = write_family(tmp_path / "model", name, dtype)
    folders = write_adapters(tmp_path, model)
    outputs = run_mixed(model, PROMPTS, folders, ENGINE | {"exact": exact}, **WHOLE_ROWS, max_tokens=16)
    for folder, output in zip(folders, outputs, strict=True):
        reference = load_peft(model, folder)
        assert max_error(reference, output) < 2 * rounding_error(reference, output, dtype)


def test_graphs_in_a_mixed_batch_give_the_bits_of_eager_steps_alone(tmp_path):
    model = write_family(tmp_path / "model", "llama", torch.bfloat16)
    folders = [*write_adapters(tmp_path, model)[:2], write_adapter(tmp_path / "a", model, 9, ATTENTION), None]

    def scores(**engine_args):
        outputs = run_mixed(model, PROMPTS, folders, ENGINE | {"exact": True} | engine_args, max_tokens=24)
        return [*map(scored_tokens, outputs)]

    assert scores() == scores(max_num_seqs=1, enforce_eager=True)
