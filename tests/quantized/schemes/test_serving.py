import pytest
import torch
from safetensors import safe_open

from asyncllm import AsyncLLM, LoRARequest
from asyncllm.checkpoints.folder import find_folder
from asyncllm.lora.peft import could_round_to
from asyncllm.ops.formats.encoding import BLOCK, Encoding, Factor
from tests.engine.helpers import SEEDED, bits, random_prompt, run, run_all
from tests.oracle import finish, load_transformers, scored_tokens
from tests.quantized.schemes.support import edited_copy
from tests.ranks.support import assert_stores_are_shared
from tests.ranks.threads import ranks_in_threads
from tests.tiny_models import REAL_MODEL

pytestmark = pytest.mark.timeout(600)  # the first test waits while all the checkpoints are written


@pytest.mark.parametrize(("case", "name"), [("ct-w8a8", "int8"), ("ct-mixed", "fp8"), ("gptq-desc-act", "gptq_marlin")])
async def test_a_name_that_agrees_changes_no_bit_and_nor_does_a_batch(written, case, name):
    prompts = [random_prompt(length, seed=length) for length in (50, 1, 17)]
    async with AsyncLLM(written[case].folder, device="cpu") as llm:
        alone = [bits(await run(llm, prompt, SEEDED)) for prompt in prompts]
    async with AsyncLLM(written[case].folder, device="cpu", quantization=name, max_num_batched_tokens=29) as llm:
        assert [bits(result) for result in await run_all(llm, prompts, SEEDED)] == alone


@pytest.mark.parametrize(
    "case", ["gptq-desc-act", "gptq-gpt2", "awq-phi3", "ct-mixed", "fp8-blocks", "experts-gptq", "experts-ct-mixed"]
)
async def test_two_ranks_give_the_bits_and_the_stored_objects_of_one(written, case, tmp_path, certain_hits):
    with ranks_in_threads():
        await assert_stores_are_shared(written[case].folder, 2, tmp_path)
        one, two = [await run_on_reference(written[case].folder, size) for size in (1, 2)]
    assert two == pytest.approx(one, abs=1e-4)


async def run_on_reference(folder, size):
    """It is not exact, so where the inputs can be cut, the ranks add up partial sums."""
    async with AsyncLLM(folder, backend="reference", dtype="float32", device="cpu", tensor_parallel_size=size) as llm:
        return [logprob for _, logprob in scored_tokens(await finish(llm, random_prompt(20), prompt_logprobs=0))]


@pytest.mark.parametrize(
    ("case", "part"), [("gptq-desc-act", "g_idx"), ("awq", "qzeros"), ("modelopt-nvfp4", "weight_scale")]
)
async def test_stored_chunks_belong_to_one_set_of_tensors(written, case, part, tmp_path, certain_hits):
    def turn(tensors):
        name = f"model.layers.0.mlp.down_proj.{part}"
        tensors[name] = tensors[name][list(reversed(range(len(tensors[name]))))]

    sound, other, cached = written[case].folder, edited_copy(written[case].folder, tmp_path / "other", turn), []
    settings = {"kv_store": (tmp_path / "store").as_uri(), "kv_chunk_size": 32, "served_model_name": "one"}
    for folder in (sound, other, sound):
        async with AsyncLLM(folder, device="cpu", **settings) as llm:
            cached.append((await run(llm, random_prompt(70), SEEDED)).num_cached_tokens)
    assert cached == [0, 0, 64]


@pytest.mark.parametrize("case", ["ct-mixed"])
async def test_an_adapter_that_holds_a_copy_of_the_embedding_that_was_quantized(written, case, tmp_path):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=4, target_modules=["embed_tokens", "q_proj", "k_proj", "up_proj"], init_lora_weights=False)
    get_peft_model(load_transformers(written[case].base), config).save_pretrained(tmp_path, save_embedding_layers=True)
    async with AsyncLLM(written[case].folder, device="cpu", enable_lora=True) as llm:
        adapter, prompt = LoRARequest("tuned", 1, str(tmp_path)), random_prompt(20)
        assert bits(await run(llm, prompt, SEEDED, lora_request=adapter)) != bits(await run(llm, prompt, SEEDED))


@pytest.mark.parametrize(("codes", "largest_code"), [("int4", 7), ("int8", 127), ("fp8", 448)])
def test_a_real_embedding_is_recognised_once_each_row_is_rounded_with_one_scale(codes, largest_code):
    with safe_open(find_folder(REAL_MODEL) / "model.safetensors", "pt") as file:
        table = file.get_slice("model.embed_tokens.weight")[:8000].float()
    scales = table.abs().amax(1, keepdim=True) / largest_code
    values = (table / scales).to(torch.float8_e4m3fn).float() if codes == "fp8" else (table / scales).round()
    encoding = Encoding(codes, Factor("float32", BLOCK))
    assert could_round_to(table, values * scales, encoding)
    table[5000] = table[6000]  # as if one token had been trained
    assert not could_round_to(table, values * scales, encoding)
