"""The engine's settings. Names and defaults are vLLM's wherever it has the same setting."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from asyncllm.chat.tools.formats import CALL_FORMATS, THOUGHT_FORMATS
from asyncllm.config.kv_transfer import KVTransferConfig, translate
from asyncllm.connectors.formats.vllm_keys import check_sharing
from asyncllm.connectors.registry import check_url, display_name
from asyncllm.types.errors import StartupError, VLLMValidationError
from asyncllm.types.lora_request import LoRARequest, parse_module

MAX_LORA_RANK = 256
# The HTTP server's defaults.
MAX_NUM_QUEUED_REQS = 4096
REQUEST_MEMORY_BYTES = 512 * 2**20
# Far above any use. Buffers are sized by these, and a slip of the keyboard would fail deep in an allocation.
_MOST = {
    "max_num_batched_tokens": 2**20,
    "max_num_seqs": 2**14,
    "block_size": 2**12,
    "kv_chunk_size": 2**16,
    "max_loras": 2**10,
    "max_lora_rank": MAX_LORA_RANK,
}
_HOST = re.compile(r"\*|(\*\.)?[\w.-]+|[\da-f]*:[\da-f]*:[\da-f:.]*", re.I)  # the last is an IPv6 address


@dataclass(repr=False)
class AsyncEngineArgs:
    model: str
    _: KW_ONLY
    tokenizer: str | None = None
    revision: str | None = None
    served_model_name: str | list[str] | None = None
    chat_template: str | None = None
    trust_remote_code: bool = False  # accepted, but no code from a model's repository is ever run
    load_format: str = "auto"  # auto, safetensors, dummy
    dtype: str = "auto"  # auto, bfloat16, float16 (half), float32 (float)
    quantization: str | None = None  # int8, on the CPU
    max_model_len: int | None = None
    seed: int | None = None  # for requests that bring none of their own; None differs at each start
    max_logprobs: int = 20
    generation_config: str = "auto"  # auto: the model's own sampling defaults serve chats and HTTP; vllm: they don't
    disable_log_stats: bool = False  # for `asyncllm serve`; the library logs no statistics

    device: str = "auto"  # auto, cpu, cuda, cuda:N
    backend: str = "auto"  # auto, reference
    exact: bool | None = None
    enforce_eager: bool = False
    tensor_parallel_size: int = 1
    profile: bool = False  # log where a step's time goes

    block_size: int = 16
    gpu_memory_utilization: float = 0.92
    kv_cache_memory_bytes: int | None = None
    num_gpu_blocks_override: int | None = None
    enable_prefix_caching: bool = True

    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    enable_chunked_prefill: bool = True
    scheduling_policy: str = "fcfs"  # fcfs, priority
    speculation: bool = True  # guess tokens from the text so far; only an exact engine does

    enable_lora: bool = False
    lora_modules: list[str] | None = None  # to add at start, each as NAME=PATH
    max_loras: int = 1  # slots: how many adapters can run at once
    max_lora_rank: int = 16
    max_cpu_loras: int | None = None  # how many stay in host memory; max_loras, unless set

    kv_store: str | list[str] | None = None  # nearest first
    kv_role: str = "kv_both"  # kv_both, kv_producer (only stores), kv_consumer (only loads)
    kv_chunk_size: int = 256
    kv_write_budget_bytes: int | None = None  # for each lm:// store, as those never evict
    kv_transfer_config: KVTransferConfig | Mapping[str, Any] | str | None = None  # vLLM's way to set the others
    kv_share_with_vllm: bool = False
    kv_hash_algorithm: str = "builtin"  # for shared keys: builtin, sha256, sha256_cbor, xxhash_cbor

    def __repr__(self) -> str:
        """A store's URL may hold a password."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        values["kv_store"] = [display_name(str(url)) for url in self.kv_stores] or None
        values["kv_transfer_config"] = self.kv_transfer_config and "(not shown)"
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in values.items())})"

    @property
    def kv_stores(self) -> list[str]:
        if self.kv_store is None:
            return []
        return list(self.kv_store) if isinstance(self.kv_store, list | tuple) else [self.kv_store]

    @property
    def served_model_names(self) -> list[str]:
        names = self.served_model_name or str(self.model)
        return [names] if isinstance(names, str) else list(names)

    @property
    def lora_requests(self) -> list[LoRARequest]:
        """`lora_modules`, with ids from 1."""
        entries = [self.lora_modules] if isinstance(self.lora_modules, str) else self.lora_modules or ()
        return [parse_module(entry, lora_id) for lora_id, entry in enumerate(entries, 1)]

    def check(self) -> None:
        """Raise a StartupError for what can be seen to be wrong before the model is read.

        `kv_transfer_config` is first replaced by the settings that it stands for.
        """
        self._apply_kv_transfer_config()
        if not isinstance(self.model, str | os.PathLike) or not self.model:
            raise _bad("model", "a hub name or a folder", self.model)
        self._check_types()
        if not all(isinstance(name, str) and name for name in self.served_model_names):
            raise _bad("served_model_name", "a name or a list of names", self.served_model_name)
        if self.tensor_parallel_size != 1:
            raise _bad("tensor_parallel_size", "1, as an engine runs on one device", self.tensor_parallel_size)
        if self.generation_config not in ("auto", "vllm"):
            raise _bad("generation_config", "auto or vllm", self.generation_config)
        if self.scheduling_policy not in ("fcfs", "priority"):
            raise _bad("scheduling_policy", "fcfs or priority", self.scheduling_policy)
        for name in ("enable_prefix_caching", "enable_chunked_prefill"):
            if getattr(self, name) is None:  # vLLM's way to ask for the default
                setattr(self, name, True)
        self.dtype = str(self.dtype).removeprefix("torch.")  # vLLM takes a torch.dtype too
        self._check_numbers()
        self._check_stores()
        self._check_adapters()

    def _check_types(self) -> None:
        for name in ("tokenizer", "chat_template"):
            if isinstance(path := getattr(self, name), os.PathLike):
                setattr(self, name, os.fspath(path))
        for name in ("tokenizer", "chat_template", "revision", "quantization"):
            if not isinstance(getattr(self, name), str | None):
                raise _bad(name, "a string", getattr(self, name))
        for name in ("served_model_name", "lora_modules"):
            if not isinstance(getattr(self, name), str | list | tuple | None):
                raise _bad(name, "a string or a list of strings", getattr(self, name))

    def _check_adapters(self) -> None:
        if (self.max_cpu_loras or self.max_loras) < self.max_loras:
            raise _bad("max_cpu_loras", f"at least max_loras ({self.max_loras})", self.max_cpu_loras)
        try:
            requests = self.lora_requests
        except VLLMValidationError as error:
            raise StartupError(str(error)) from None
        if requests and not self.enable_lora:
            raise StartupError("lora_modules needs enable_lora: pass --enable-lora")
        if len(set(requests)) < len(requests):
            raise _bad("lora_modules", "adapters with different names", self.lora_modules)

    def _apply_kv_transfer_config(self) -> None:
        for name, value in translate(self.kv_transfer_config, sharing=self.kv_share_with_vllm).items():
            if getattr(self, name) not in (value, getattr(AsyncEngineArgs, name)):
                raise StartupError(f"{name} is also set, differently, through kv_transfer_config: set it in one place")
            setattr(self, name, value)
        self.kv_transfer_config = None

    def _check_stores(self) -> None:
        if self.kv_role not in ("kv_both", "kv_producer", "kv_consumer"):
            raise _bad("kv_role", "kv_both, kv_producer or kv_consumer", self.kv_role)
        names = []
        for url in self.kv_stores:
            try:
                check_url(url)
            except ValueError as error:
                raise StartupError(str(error)) from None
            if (name := display_name(url)) in names:
                raise StartupError(f"kv_store names {name} twice")
            names.append(name)
        if names and self.kv_chunk_size % self.block_size:
            raise _bad("kv_chunk_size", f"a multiple of block_size ({self.block_size})", self.kv_chunk_size)
        if self.kv_share_with_vllm:
            try:
                check_sharing(os.fspath(self.model), self.kv_hash_algorithm, self.kv_stores)
            except ValueError as error:
                raise StartupError(f"can't share KV with vLLM: {error}") from None

    def _check_numbers(self) -> None:
        optional = ["max_model_len", "kv_cache_memory_bytes", "num_gpu_blocks_override"]
        optional += ["max_num_seqs", "max_num_batched_tokens", "kv_write_budget_bytes", "max_cpu_loras"]
        for name in ("block_size", "kv_chunk_size", "max_loras", "max_lora_rank", *optional):
            value = getattr(self, name)
            if name == "max_model_len" and value == -1:  # vLLM's way to ask for the longest
                continue
            if not (value is None and name in optional) and (type(value) is not int or value < 1):
                raise _bad(name, "a positive integer", value)
            if value is not None and value > _MOST.get(name, value):
                raise _bad(name, f"at most {_MOST[name]}", value)
        if type(self.max_logprobs) is not int or self.max_logprobs < -1:
            raise _bad("max_logprobs", "an integer from 0, or -1 for no limit", self.max_logprobs)
        if self.seed is not None and type(self.seed) is not int:
            raise _bad("seed", "an integer", self.seed)
        if not isinstance(self.gpu_memory_utilization, int | float) or not 0 < self.gpu_memory_utilization <= 1:
            raise _bad("gpu_memory_utilization", "above 0 and at most 1", self.gpu_memory_utilization)


def check_parsers(tool_call_parser: str | None, reasoning_parser: str | None) -> None:
    """The HTTP server's. They can be checked before the model is read."""
    if tool_call_parser not in (None, *CALL_FORMATS):
        raise _bad("--tool-call-parser", f"one of {', '.join(CALL_FORMATS)}", tool_call_parser)
    if reasoning_parser not in (None, *THOUGHT_FORMATS):
        raise _bad("--reasoning-parser", f"one of {', '.join(THOUGHT_FORMATS)}", reasoning_parser)


def check_limits(max_num_queued_reqs: int, request_memory_bytes: int, allowed_hosts: Sequence[str] | None) -> None:
    """The HTTP server's too."""
    if type(max_num_queued_reqs) is not int or max_num_queued_reqs < 1:
        raise _bad("max_num_queued_reqs", "a positive integer", max_num_queued_reqs)
    if type(request_memory_bytes) is not int or request_memory_bytes < 2**20:
        raise _bad("request_memory_bytes", f"an integer from {2**20}", request_memory_bytes)
    if isinstance(allowed_hosts, str) or not all(map(_HOST.fullmatch, allowed_hosts or ())):
        raise _bad("allowed_hosts", "a list of names such as llm.example, *.example or *", allowed_hosts)


def _bad(name: str, rule: str, value: object) -> StartupError:
    return StartupError(f"{name} must be {rule}, got {value!r}")
