"""Seeded LoRA adapters, made and saved by `peft` itself, and requests that use them."""

import asyncio
import warnings

import torch

from asyncllm import AsyncLLM, LoRARequest, SamplingParams
from tests.oracle import keeping_rows, load_transformers

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def every_module(model):
    """The short names of the linear layers, the head and the embedding."""
    modules = [(name, module) for name, module in model.named_modules() if not name.endswith("wpe")]
    return sorted(
        {name.rpartition(".")[2] for name, one in modules if getattr(one, "weight", torch.ones(1)).dim() == 2}
    )


def write_adapter(folder, model, seed=0, targets=None, deviation=0.05, save_embedding_layers="auto", **options):
    """Write an adapter for the model in the folder `model`, by default on every module. `options` go to PEFT."""
    from peft import LoraConfig, get_peft_model

    base, generator = load_transformers(model), torch.Generator().manual_seed(seed)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():  # PEFT warns of tied and saved embeddings
        adapted = get_peft_model(base, LoraConfig(target_modules=targets or every_module(base), **options))
        for name, parameter in adapted.named_parameters():
            if "lora_" in name:
                parameter.copy_(torch.randn(parameter.shape, generator=generator) * deviation)
            elif "modules_to_save" in name:
                parameter += torch.randn(parameter.shape, generator=generator) * deviation
        adapted.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return str(folder)


def load_peft(model, adapter):
    """The model that `tests.oracle` compares with: PEFT's, or the base model if `adapter` is None."""
    from peft import PeftModel

    with warnings.catch_warnings(action="ignore"):
        base = load_transformers(model)
        return PeftModel.from_pretrained(base, adapter, torch_device="cpu").eval() if adapter else base


def requests_for(folders):
    return [folder and LoRARequest(f"adapter{index}", index, folder) for index, folder in enumerate(folders, 1)]


async def finish_with(llm, prompt, lora_request, **params):
    params = SamplingParams(**{"temperature": 0, "logprobs": 0, "ignore_eos": True, "max_tokens": 8} | params)
    return [output async for output in llm.generate(prompt, params, lora_request=lora_request)][-1]


def run_mixed(model, prompts, folders, engine_args=(), **params):
    """Run all prompts at once, each with the adapter in its folder, or with the base model if that is None."""

    async def run():
        defaults = {"enable_lora": True, "max_loras": 4, "max_logprobs": -1}
        async with AsyncLLM(str(model), **defaults | dict(engine_args)) as llm:
            requests = requests_for(folders)
            for request in filter(None, requests):
                await llm.add_lora(request)
            pairs = zip(prompts, requests, strict=True)
            return await asyncio.gather(*(finish_with(llm, *pair, **params) for pair in pairs))

    with keeping_rows(params):
        return asyncio.run(run())
