"""Runs prompts through the engine, and scores the same tokens with `transformers`."""

import asyncio
import copy
import random
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import torch

from asyncllm import AsyncLLM, SamplingParams
from asyncllm.worker import sampler

# The params that `max_error` needs: the whole vocabulary's logprobs, at every position.
WHOLE_ROWS = {"logprobs": -1, "prompt_logprobs": -1}


class _LogprobWithRow(float):
    """A token's logprob, with the logprobs of the whole vocabulary at its position as `row`."""


def keeping_rows(params):
    """Under WHOLE_ROWS each row comes out as one array. An object for each entry would take gigabytes."""
    read_score = sampler._read_logprobs

    def keep(line, top):
        score = read_score(line, top)
        logprob = _LogprobWithRow(score.logprob)
        logprob.row = np.full(top, np.nan, np.float32)
        logprob.row[score.top_tokens] = score.top_logprobs
        return score._replace(logprob=logprob, top_tokens=[], top_logprobs=[])

    return patch.object(sampler, "_read_logprobs", keep) if params.get("logprobs") == -1 else nullcontext()


def random_prompt(seed, length, vocab_size=259):
    return random.Random(seed).choices(range(3, vocab_size), k=length)


async def finish(llm, prompt, **params):
    """The last output for a prompt of token ids. Greedy, with logprobs, unless `params` differ."""
    params = SamplingParams(**{"temperature": 0, "logprobs": 0, "ignore_eos": True, "max_tokens": 8} | params)
    return [output async for output in llm.generate({"prompt_token_ids": prompt}, params)][-1]


def run_together(model, prompts, engine_args=(), **params):
    async def run():
        async with AsyncLLM(str(model), **{"max_logprobs": -1} | dict(engine_args)) as llm:
            return await asyncio.gather(*(finish(llm, prompt, **params) for prompt in prompts))

    with keeping_rows(params):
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
    return logits[-len(scored_tokens(output)) :].float().log_softmax(-1).cpu()


def max_error(reference, output):
    """The worst logprob of any token at any position, for an output run with WHOLE_ROWS. A NaN passes no bound."""
    rows = torch.from_numpy(np.stack([logprob.row for _, logprob in scored_tokens(output)]))
    return float((rows - transformers_logprobs(reference, output)).abs().max())


def rounding_error(reference, output, dtype):
    """The `max_error` of `transformers` itself in 16 bits: a yardstick for a device whose activations have as few."""
    narrow = copy.deepcopy(reference)
    for parameter in narrow.parameters():  # not the buffers: rounding RoPE's frequencies would add far more
        parameter.data = parameter.data.to(dtype)
    return float((transformers_logprobs(narrow, output) - transformers_logprobs(reference, output)).abs().max())


def mean_error(reference, output):
    """Over the chosen tokens. Beside `max_error` it shows a small bias that rounding's worst case would hide."""
    tokens, logprobs = zip(*scored_tokens(output), strict=True)
    expected = transformers_logprobs(reference, output).gather(1, torch.tensor(tokens)[:, None])[:, 0]
    return float((torch.tensor(logprobs) - expected).abs().mean())
