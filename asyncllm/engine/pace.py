"""How long a prompt token takes to compute. It errs on the short side, because waits for a store are measured by it."""

from collections import deque

from asyncllm.models.config import ModelConfig
from asyncllm.ops.cpu.host import usable_cores

# Until a step has been timed, the device is taken to be as fast as any of its kind.
CORE_FLOPS = 110e9  # with AVX2
GPU_FLOPS = 1e15
FULL_SPEED_ROWS = 128  # a shorter step is bound by reading the weights


class Pace:
    def __init__(self, config: ModelConfig, device_type: str) -> None:
        width = 2 * (config.heads + config.kv_heads) * config.head_size + 3 * config.intermediate_size
        flops = CORE_FLOPS * usable_cores() if device_type == "cpu" else GPU_FLOPS
        self.token_seconds = 2 * config.layers * width * config.hidden_size / flops
        self._recent: deque[float] = deque(maxlen=8)

    def stepped(self, rows: int, seconds: float) -> None:
        if rows >= FULL_SPEED_ROWS and seconds > 0:
            self._recent.append(seconds / rows)
            self.token_seconds = min(self._recent)
