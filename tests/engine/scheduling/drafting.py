"""An engine whose draft model guesses whether or not that pays."""

import math
import random

from asyncllm import AsyncLLM
from asyncllm.engine.tuning import Tuning


def drafting(model, draft, share_of_steps=1.0, config=None, **args):
    """An engine that takes drafts to be free in that share of its steps, whatever the clock says."""
    config = {"model": str(draft)} | (config or {})
    llm = AsyncLLM(model, speculative_config=config, _tuning=Tuning(slow_draft_share=math.inf), **args)
    proposer, rng = llm._core._draft_model, random.Random(0)
    proposer._slowdown = lambda inputs: (lambda rows: 1 + rows / 1000) if rng.random() < share_of_steps else None
    proposer._record_time = lambda *arguments: None
    llm._core.scheduler._drafter._slowdown = lambda inputs: lambda rows: 1 + rows / 1000
    return llm
