"""The standard workloads. Prompts are fresh random token ids, so no prefix cache can help."""

import random
from typing import NamedTuple


class Workload(NamedTuple):
    streams: int
    prompt_tokens: int
    output_tokens: int

    def prompts(self):
        return [random.choices(range(1000, 30000), k=self.prompt_tokens) for _ in range(self.streams)]


LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
WARM_UP = Workload(2, 32, 4)
WORKLOADS = {
    "decode": Workload(1, 32, 128),
    "prefill": Workload(1, 1024, 1),
    "long": Workload(1, 4096, 32),
    "serve": Workload(16, 256, 64),
    "batch": Workload(32, 16, 64),
}
