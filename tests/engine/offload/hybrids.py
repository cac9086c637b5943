"""What the tests of hybrid models in stores share. A token's KV takes 64 bytes in each of these models."""

from dataclasses import replace

from asyncllm import AsyncLLM
from tests.engine.helpers import GREEDY, bits, run, store_metric, until_idle
from tests.promises.stored import write_hybrid
from tests.windowed import poison

TOKEN_BYTES = 64
UNCACHED = {"skip_reading_prefix_cache": True, "skip_writing_prefix_cache": True}
_MODELS = {
    "lfm2": ("lfm2", {}),
    # Its state takes 16.5 blocks.
    "qwen3_5": (
        "qwen3_5",
        {
            "linear_num_key_heads": 2,
            "linear_key_head_dim": 16,
            "linear_num_value_heads": 4,
            "linear_value_head_dim": 16,
        },
    ),
    # As in Qwen3.5-4B, its state is as large as about 1,600 tokens of its KV.
    "like_4b": (
        "qwen3_5",
        {"linear_key_head_dim": 32, "linear_num_value_heads": 5, "linear_value_head_dim": 48}
        | {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16},
    ),
}


def write_models(root):
    return {
        name: str(write_hybrid(root / name, case, max_position_embeddings=40000, **sizes))
        for name, (case, sizes) in _MODELS.items()
    }


def start(model, **args):
    """A block is NaN when it is given out, so a state or KV that nobody has written changes the answer."""
    return poison(AsyncLLM(model, **{"dtype": "bfloat16", "max_model_len": 2048} | args))


async def checked_run(llm, prompt, params=GREEDY, **options):
    """Its answer must be that of a request that uses no cache."""
    result = await run(llm, prompt, params, **options)
    await until_idle(llm)
    assert bits(result) == bits(await run(llm, prompt, replace(params, **UNCACHED), **options))
    return result


async def loaded_by(llm, prompt, **options):
    """How many tokens a new engine loads. It is closed afterwards."""
    async with llm:
        result = await checked_run(llm, prompt, **options)
        assert store_metric(llm, "hit_tokens_total") == result.num_cached_tokens
    return result.num_cached_tokens
