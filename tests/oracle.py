"""Runs prompts through the engine, and scores the same tokens with `transformers`."""

import asyncio
import random

import torch

from asyncllm import AsyncLLM, SamplingParams


def random_prompt(seed, length, vocab_size=259):
    return random.Random(seed).choices(range(3, vocab_size), k=length)


async def finish(llm, prompt, **params):
    """The last output for a prompt of token ids. Greedy, with logprobs, unless `params` differ."""
    params = SamplingParams(**{"temperature": 0, "logprobs": 0, "ignore_eos": True, "max_tokens": 8} | params)
    return [output async for output in llm.generate({"prompt_token_ids": prompt}, params)][-1]


def run_together(model, prompts, engine_args=(), **params):
    async def run():
        async with AsyncLLM(str(model), **dict(engine_args)) as llm:
            return await asyncio.gather(*(finish(llm, prompt, **params) for prompt in prompts))

    return asyncio.run(run())


def scored_tokens(output):
    """Each token that has a logprob, the prompt's first, with that logprob."""
    answer = output.outputs[0]
    pairs = list(zip(answer.token_ids, answer.logprobs, strict=True))
    if output.prompt_logprobs:
        pairs[:0] = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
    return [(token, logprobs[token].logprob) for token, logprobs in pairs]


def load_transformers(model):
    from transformers import AutoModelForCausalLM

    # Only its eager attention applies a soft cap.
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="eager").eval()


def transformers_logprobs(reference, output):
    """A row over the vocabulary for each of `scored_tokens`."""
    tokens = [*output.prompt_token_ids, *output.outputs[0].token_ids]
    with torch.no_grad():
        logits = reference(torch.tensor([tokens[:-1]], device=reference.device)).logits[0]
    return logits[-len(scored_tokens(output)) :].log_softmax(-1).cpu()


def mean_error(reference, output):
    tokens, logprobs = zip(*scored_tokens(output), strict=True)
    expected = transformers_logprobs(reference, output).gather(1, torch.tensor(tokens)[:, None])[:, 0]
    return float((torch.tensor(logprobs) - expected).abs().mean())
