"""What the engine's tests share."""

import asyncio
import random
import threading
from contextlib import contextmanager

from asyncllm import SamplingParams

ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True)
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=3)
SEEDED = SamplingParams(seed=7, top_k=50, top_p=0.95, max_tokens=8, ignore_eos=True, logprobs=3)


def random_prompt(length, seed=0):
    """Token ids that the tiny model and the real one both have."""
    rng = random.Random(seed)
    return [rng.randrange(3, 259) for _ in range(length)]


PROMPT = random_prompt(100)  # six chunks of 16, and with its answer still six
NEVER = 1000.0


async def outputs(stream):
    return [output async for output in stream]


async def run(llm, prompt, params=GREEDY, **options):
    return (await outputs(llm.generate(prompt, params, **options)))[-1]


async def run_all(llm, prompts, params=GREEDY):
    return await asyncio.gather(*(run(llm, prompt, params) for prompt in prompts))


def bits(output):
    """Tokens and logprobs: a small model can give the same words from wrong KV."""
    return [(answer.token_ids, answer.logprobs) for answer in output.outputs]


def metric(llm, name, **labels):
    return llm.registry.get_sample_value(name, {"model_name": llm.served_model_names[0], "engine": "0"} | labels)


def sources(llm):
    """Prompt tokens that were computed, found locally and loaded."""
    names = ("local_compute", "local_cache_hit", "external_kv_transfer")
    return tuple(metric(llm, "vllm:prompt_tokens_by_source_total", source=name) for name in names)


def store_metric(llm, name, **labels):
    """Summed over the tiers, unless `tier` names one."""
    samples = (sample for family in llm.registry.collect() for sample in family.samples)
    wanted = (sample for sample in samples if sample.name == f"asyncllm_kv_store_{name}")
    return sum(sample.value for sample in wanted if labels.items() <= sample.labels.items())


def chunks(llm, outcome, **labels):
    return store_metric(llm, "chunks_total", outcome=outcome, **labels)


def errors(llm, **labels):
    return store_metric(llm, "errors_total", **labels)


async def cold_run(engine, prompt=PROMPT, **args):
    async with engine(**args) as llm:
        result = await run(llm, prompt)
    return result.num_cached_tokens, bits(result)


async def run_and_store(engine):
    """The bits of a cold run. It waits for the writes, since a shutdown sends again a put that it has cut short."""
    async with engine() as llm:
        result = await run(llm, PROMPT)
        await until_idle(llm)
    return bits(result)


async def until(condition):
    """Polls, for states that the engine does not announce."""
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)


async def until_idle(llm):
    gauges = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")
    queues = ("queued_bytes", "backlog_bytes")
    await until(lambda: not any(metric(llm, name) for name in gauges) and not any(store_metric(llm, n) for n in queues))


class Gate:
    """Holds the threads that call a method, until it is opened."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()


@contextmanager
def gated(owner, name):
    gate, method = Gate(), getattr(owner, name)

    def held(*args, **kwargs):
        gate.reached.set()
        assert gate.opened.wait(30)
        return method(*args, **kwargs)

    setattr(owner, name, held)
    try:
        yield gate
    finally:
        gate.opened.set()
        setattr(owner, name, method)
