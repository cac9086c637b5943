"""The engine's settings. Names and defaults are vLLM's wherever it has the same setting."""

from dataclasses import dataclass


@dataclass
class AsyncEngineArgs:
    model: str
    tokenizer: str | None = None
    revision: str | None = None
    served_model_name: str | list[str] | None = None
    chat_template: str | None = None
    trust_remote_code: bool = False
    load_format: str = "auto"  # auto, safetensors, dummy
    dtype: str = "auto"  # auto, bfloat16, float16 (half), float32 (float)
    max_model_len: int | None = None
    seed: int = 0
    max_logprobs: int = 20

    device: str = "auto"  # auto, cpu, cuda, cuda:N
    backend: str = "auto"  # auto, reference
    exact: bool | None = None
    enforce_eager: bool = False
    tensor_parallel_size: int = 1

    block_size: int = 16
    gpu_memory_utilization: float = 0.92
    kv_cache_memory_bytes: int | None = None
    num_gpu_blocks_override: int | None = None
    enable_prefix_caching: bool = True

    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    enable_chunked_prefill: bool = True
    scheduling_policy: str = "fcfs"  # fcfs, priority

    kv_store: str | None = None
    kv_chunk_size: int = 256
