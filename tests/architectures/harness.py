"""Seeded checkpoints that `transformers` writes, and the checks that every family must pass on them."""

import asyncio
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file

from asyncllm import AsyncLLM, SamplingParams
from asyncllm.models.config import ModelConfig
from asyncllm.models.spec import ModelSpec
from asyncllm.worker.startup import choose_kv_dtype
from tests.engine.helpers import metric
from tests.engine.scheduling.test_speculation import drafts, foretell
from tests.oracle import WHOLE_ROWS, finish, max_error, random_prompt, run_together, scored_tokens
from tests.tiny_models import write_tiny_llama

MAX_ERROR = 0.001
WINDOW = 24
# The tiny tokenizer's. They take the place of a published model's vocabulary.
TOKENS = {"vocab_size": 259, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
# Sizes for a case that is not about any one published model.
TINY = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "max_position_embeddings": 512}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}


class Case(NamedTuple):
    config: dict  # config.json, which the checkpoint keeps just as it is spelt here, but for TOKENS
    prompt_length: int = 100  # it must be well past any window
    respelt: bool = False  # the checkpoint has config.json as the installed `transformers` saves it instead
    adjust: Callable = lambda model: None  # changes the seeded weights in place, such as to reach a clamp
    rewrite: Callable = lambda folder: None  # changes the saved files, such as into another layout
    save_options: tuple = ()  # for `save_pretrained`, as pairs


class Written(NamedTuple):
    folder: Path
    reference: torch.nn.Module  # in float32, with the checkpoint's weights
    prompt: list[int]


def seed_weights(model, seed=0):
    """Move every stored tensor, buffers too, far enough for a mistake in its use to change the logits."""
    generator = torch.Generator().manual_seed(seed)
    for tensor in model.state_dict().values():
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.dim() > 1:
            tensor.copy_(noise * tensor.shape[-1] ** -0.5)
        else:  # around 1 for a scale, and around 0 for anything else
            tensor.copy_(noise.clamp(-3, 3) * 0.25 + (tensor == 1).all())


def assert_nothing_is_neutral(folder):
    tensors = {name: one for file in folder.glob("*.safetensors") for name, one in load_file(file).items()}
    assert tensors
    for name, tensor in tensors.items():
        assert ((tensor == 0) | (tensor == 1)).float().mean() < 0.01, f"{name} can't show a mistake in its use"


def write_case(folder, case):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    config, is_multimodal = dict(case.config), "text_config" in case.config
    if is_multimodal:
        config["text_config"] = config["text_config"] | TOKENS
    config |= {name: value for name, value in TOKENS.items() if name in config or not is_multimodal}
    file = write_tiny_llama(folder) / "config.json"  # for its tokenizer
    file.write_text(json.dumps(config))
    auto = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    # Only eager attention applies soft caps and sinks.
    model = auto.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        seed_weights(model)
        case.adjust(model)
    model.eval().save_pretrained(folder, **dict(case.save_options))
    assert_nothing_is_neutral(file.parent)
    if not case.respelt:
        file.write_text(json.dumps({"architectures": [type(model).__name__]} | config))
    case.rewrite(file.parent)
    return Written(file.parent, model, random_prompt(0, case.prompt_length))


def engine_args(written, **others):
    """A published model's context would take long to make RoPE's table for."""
    return {"device": "cpu", "max_model_len": len(written.prompt) + 60} | others


def error_against_transformers(written, **others):
    """The worst logprob of any token at any position, in the prompt and while decoding."""
    args = engine_args(written, **{"dtype": "float32"} | others)
    (output,) = run_together(written.folder, [written.prompt], args, **WHOLE_ROWS)
    return max_error(written.reference, output)


async def assert_the_same_bits(written, store, **others):
    """Alone; then batched, chunked, preempted and speculated all at once; then from `store`, which is a folder.

    The test needs the fixture `certain_hits`.
    """
    prompts = [written.prompt, *(random_prompt(length, length) for length in (1, 15, 16, 17, 33))]
    length = len(written.prompt)

    def engine(**own):
        return AsyncLLM(str(written.folder), **engine_args(written, **{"dtype": "bfloat16"} | others | own))

    async def answers(llm, prompts):
        return await asyncio.gather(*(finish(llm, prompt, max_tokens=40, logprobs=3) for prompt in prompts))

    async def answers_with_a_preemption(llm):
        """Whether a pool with states runs out depends on timing, as each answer that ends frees a whole state."""
        params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=40, logprobs=3)
        first = await llm.submit({"prompt_token_ids": prompts[0]}, params, "first")
        rest = asyncio.create_task(answers(llm, prompts[1:]))
        await anext(first)
        await llm.reset_prefix_cache(reset_running_requests=True)
        return [[output async for output in first][-1], *await rest]

    async with engine(max_num_seqs=1, speculation=False, enable_prefix_caching=False) as llm:
        assert llm.exact
        alone = await answers(llm, prompts)
    expected = [scored_tokens(output) for output in alone]

    # The pool has room for the longest text, and so for all the short prompts, but not for all their answers.
    blocks, loaded_at_least = (length + 60) // 16 + 1, (length - 1) // 32 * 32
    dtype = choose_kv_dtype(others.get("kv_cache_dtype", "auto"), getattr(torch, others.get("dtype", "bfloat16")))
    if state := ModelSpec(ModelConfig.read(written.folder)).kv_layout(16, dtype).state_blocks:
        # All prompts can start: each has its recurrent state and its first tokens, and there is room for a snapshot.
        blocks = sum(-(-(len(prompt) + 8) // 16) + state for prompt in prompts) + state
        loaded_at_least = length - 32  # the prompt's last snapshot is within two blocks of its end
    stored = {"kv_store": store.as_uri(), "kv_chunk_size": 32}
    async with engine(max_num_batched_tokens=23, num_gpu_blocks_override=blocks, **stored) as llm:
        if state:
            assert [scored_tokens(output) for output in await answers_with_a_preemption(llm)] == expected
        foretell(llm, alone)
        assert [scored_tokens(output) for output in await answers(llm, prompts)] == expected
        drafted, accepted = drafts(llm)
        assert drafted > accepted > 0
        assert metric(llm, "vllm:num_preemptions_total") > 0

    async with engine(**stored) as llm:
        (loaded,) = await answers(llm, prompts[:1])
    assert loaded.num_cached_tokens >= loaded_at_least
    assert scored_tokens(loaded) == expected[0]
