"""The engine's timeouts and queue sizes. They are not settings for users: only tests pass other values."""

from typing import NamedTuple

from asyncllm.connectors.tiers.tier import TierLimits
from asyncllm.engine.offload.race import FIRST_STEP_ROWS
from asyncllm.engine.scheduling.draft_model_proposer import SLOW_SHARE
from asyncllm.structured.guides import SandboxLimits


class Tuning(NamedTuple):
    tier: TierLimits = TierLimits()
    sandbox: SandboxLimits = SandboxLimits()
    # A farther tier joins a load when the nearer ones have been quiet for this share of the race's first deadline.
    hedge_share: float = 0.5
    first_step_rows: int = FIRST_STEP_ROWS
    # The buffers that a burst of chunks needed are freed after this long without a new chunk.
    idle_buffer_seconds: float = 10.0
    # More unused KV blocks are made resident after this long without a request.
    headroom_idle_seconds: float = 1.0
    # An lm:// server never evicts, so without a budget it would grow until it is killed.
    lm_write_budget_bytes: int = 4 * 2**30
    # While there is work, the engine takes a turn at least this often, in case a wake-up was lost.
    backstop_seconds: float = 0.25
    # A draft model is dropped if it takes more than this share of its target's time.
    slow_draft_share: float = SLOW_SHARE
    # Puts all ranks on one GPU, to test tensor parallelism where there is no second.
    ranks_share_gpu: bool = False
    # Between two tables of `--profile`.
    profile_seconds: float = 10.0
