"""The engine's settings. Names and defaults are vLLM's wherever it has the same setting.

To add one, add a field with a `Setting`: its check and its command-line flag follow from that. A rule that involves
two settings goes into `check`.
"""

import logging
import os
import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import Annotated, Any

from asyncllm.config import kv_dtype
from asyncllm.config.generation_overrides import read_overrides
from asyncllm.config.kv_transfer import KVTransferConfig, memory_url, translate
from asyncllm.config.quantization import NAMES as QUANTIZATION_NAMES
from asyncllm.config.setting import (
    JSON_OBJECT,
    POSITIVE,
    UNCHECKED,
    Constraint,
    Setting,
    at_least,
    bad_setting,
    check_settings,
    one_of,
    positive,
)
from asyncllm.config.speculative import DraftSettings, drop_unused_keys, read_draft
from asyncllm.connectors import secret
from asyncllm.connectors.formats.vllm_keys import check_sharing
from asyncllm.connectors.registry import SCHEMES, check_url, display_name
from asyncllm.types.errors import StartupError, VLLMValidationError
from asyncllm.types.lora_request import LoRARequest, parse_module

logger = logging.getLogger(__name__)

MAX_RANKS = 256

_METHOD = one_of(*QUANTIZATION_NAMES)
_LENGTH = Constraint("a positive integer, or -1 for the longest", lambda value: value == -1 or POSITIVE.accepts(value))
_LOGPROBS = at_least(-1)._replace(wording="an integer from 0, or -1 for no limit")
_SHARE = Constraint("above 0 and at most 1", lambda value: isinstance(value, int | float) and 0 < value <= 1)
_GIBIBYTES = Constraint(
    "a number of GiB, from 0 to 1000000", lambda value: type(value) in (int, float) and 0 <= value <= 10**6
)
_GENERATION = Constraint(
    "auto, vllm, or a folder with a generation_config.json",
    lambda value: value in ("auto", "vllm") or os.path.isfile(f"{value}/generation_config.json"),
)
_ROLE = one_of("kv_both", "kv_producer", "kv_consumer")


@dataclass(repr=False)
class AsyncEngineArgs:
    # The upper limits below are far above any real use. Buffers are sized by those settings, so without a limit a
    # typing mistake would fail deep inside an allocation.
    model: str
    _: KW_ONLY
    tokenizer: Annotated[str | None, Setting("Model", "Take the tokenizer from this name or folder.")] = None
    revision: Annotated[str | None, Setting("Model", "A branch, tag or commit on the hub.")] = None
    tokenizer_revision: Annotated[str | None, Setting("Model", "The same, for the tokenizer.")] = None
    download_dir: Annotated[str | None, Setting("Model", "Keep the hub's files here, not in its usual cache.")] = None
    # `_check_token` checks it, since the usual message would quote it.
    hf_token: Annotated[str | bool | None, Setting("Model", "A token for the hub; else HF_TOKEN.", UNCHECKED)] = None
    served_model_name: Annotated[str | list[str] | None, Setting("Server", "The model's names in the API.")] = None
    chat_template: Annotated[str | None, Setting("Model", "A Jinja template, or a file with one.")] = None
    trust_remote_code: Annotated[bool, Setting("Model", "Accepted; a model's own code is never run.")] = False
    load_format: Annotated[str, Setting("Model", "auto, safetensors, gguf, or dummy (random weights).")] = "auto"
    dtype: Annotated[str, Setting("Model", "auto, bfloat16, float16 or float32.")] = "auto"
    quantization: Annotated[str | None, Setting("Model", "int8 or fp8: round a float model at load.", _METHOD)] = None
    max_model_len: Annotated[int | None, Setting("Model", "Most tokens in a prompt and its answer.", _LENGTH)] = None
    # With no seed, each start of the engine draws different samples.
    seed: Annotated[int | None, Setting("Model", "Seeds the requests that bring no seed.")] = None
    max_logprobs: Annotated[int, Setting("Model", "Most logprobs a token; -1 for no limit.", _LOGPROBS)] = 20
    generation_config: Annotated[
        str, Setting("Server", "Sampling defaults: auto (the model's), vllm (none), or a folder's.", _GENERATION)
    ] = "auto"
    override_generation_config: Annotated[
        Mapping[str, Any] | str | None, Setting("Server", "Sampling defaults that win over those.", JSON_OBJECT)
    ] = None
    disable_log_stats: Annotated[bool, Setting("Server", "Don't log statistics every 10 seconds.")] = False

    device: Annotated[str, Setting("Device", "auto, cpu, cuda or cuda:N.", UNCHECKED)] = "auto"
    backend: Annotated[str, Setting("Device", "auto, or reference for plain torch.")] = "auto"
    exact: Annotated[bool | None, Setting("Device", "The same bits however a request is batched or cached.")] = None
    enforce_eager: Annotated[bool, Setting("Device", "Don't use CUDA graphs.")] = False
    tensor_parallel_size: Annotated[
        int, Setting("Device", "Split the model over this many devices.", positive(up_to=MAX_RANKS))
    ] = 1
    distributed_executor_backend: Annotated[
        str | None, Setting("Device", "Their processes: mp on this machine, or ray.", one_of("mp", "uni", "ray"))
    ] = None
    distributed_timeout_seconds: Annotated[
        int, Setting("Device", "How long a rank or a replica may hang.", positive(up_to=10**6))
    ] = 10
    profile: Annotated[bool, Setting("Device", "Log where a step's time goes.")] = False

    block_size: Annotated[int, Setting("KV cache", "Tokens in a block.", positive(up_to=2**12))] = 16
    kv_cache_dtype: Annotated[
        str, Setting("KV cache", "auto (the model's type), int8 or fp8.", one_of(*kv_dtype.NAMES))
    ] = "auto"
    gpu_memory_utilization: Annotated[float, Setting("KV cache", "The share to use.", _SHARE)] = 0.92
    kv_cache_memory_bytes: Annotated[int | None, Setting("KV cache", "The cache's size in bytes.", POSITIVE)] = None
    num_gpu_blocks_override: Annotated[int | None, Setting("KV cache", "The cache's size in blocks.", POSITIVE)] = None
    enable_prefix_caching: Annotated[bool, Setting("KV cache", "Reuse the KV of earlier prompts.")] = True

    max_num_seqs: Annotated[int | None, Setting("Scheduler", "Most sequences in a step.", positive(up_to=2**14))] = None
    max_num_batched_tokens: Annotated[
        int | None, Setting("Scheduler", "Most tokens in a step.", positive(up_to=2**20))
    ] = None
    enable_chunked_prefill: Annotated[bool, Setting("Scheduler", "Spread a long prompt over steps.")] = True
    scheduling_policy: Annotated[str, Setting("Scheduler", "fcfs or priority.", one_of("fcfs", "priority"))] = "fcfs"
    # Only an exact engine speculates.
    speculation: Annotated[bool, Setting("Scheduler", "Guess tokens from the text so far.")] = True
    speculative_config: Annotated[
        Mapping[str, Any] | str | None,
        Setting("Scheduler", 'Also guess with a draft model: {"model": NAME}.', JSON_OBJECT),
    ] = None

    enable_lora: Annotated[bool, Setting("Adapters", "Serve LoRA adapters.")] = False
    lora_modules: Annotated[list[str] | None, Setting("Adapters", "Adapters to serve, each as NAME=PATH.")] = None
    max_loras: Annotated[int, Setting("Adapters", "Most adapters in a step.", positive(up_to=2**10))] = 1
    max_lora_rank: Annotated[int, Setting("Adapters", "The highest rank, up to 256.", positive(up_to=256))] = 16
    lora_target_modules: Annotated[
        list[str] | None, Setting("Adapters", "The only modules that adapters may change, such as q_proj or experts.")
    ] = None
    # If unset, this is the same as max_loras.
    max_cpu_loras: Annotated[int | None, Setting("Adapters", "Most adapters kept in host memory.", POSITIVE)] = None

    # `_check_stores` checks these URLs, since the usual message would quote them with their passwords.
    kv_store: Annotated[
        str | list[str] | None,
        Setting("KV cache", f"Keep KV at a URL: {SCHEMES}. Repeat it for tiers, nearest first.", UNCHECKED),
    ] = None
    kv_role: Annotated[str, Setting("KV cache", "kv_both, kv_producer (stores) or kv_consumer (loads).", _ROLE)] = (
        "kv_both"
    )
    kv_chunk_size: Annotated[int, Setting("KV cache", "Tokens in a stored chunk.", positive(up_to=2**16))] = 256
    # An lm:// server never evicts, so without a budget it grows until it runs out of memory.
    kv_write_budget_bytes: Annotated[
        int | None, Setting("KV cache", "Most bytes to write to each lm:// store.", POSITIVE)
    ] = None
    kv_transfer_config: Annotated[
        KVTransferConfig | Mapping[str, Any] | str | None, Setting("KV cache", "vLLM's JSON, for an LMCache connector.")
    ] = None
    kv_offloading_size: Annotated[
        float | None, Setting("KV cache", "vLLM's flag: GiB of mem://, before any other store.", _GIBIBYTES)
    ] = None
    kv_offloading_backend: Annotated[
        str,
        Setting("KV cache", "With that size: native (mem://) or lmcache (its server).", one_of("native", "lmcache")),
    ] = "native"
    kv_share_with_vllm: Annotated[bool, Setting("KV cache", "Use LMCache's keys and values: no checksum.")] = False
    kv_hash_algorithm: Annotated[str, Setting("KV cache", "LMCache's hash, for shared keys.", UNCHECKED)] = "builtin"

    def __repr__(self) -> str:
        """Shows every setting, but no token, and no password from a store's URL or `kv_transfer_config`."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        values["kv_store"] = [display_name(str(url)) for url in self.kv_stores] or None
        values |= {name: values[name] and "(not shown)" for name in ("kv_transfer_config", "hf_token")}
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
        """The adapters that `lora_modules` names, numbered from 1."""
        entries = [self.lora_modules] if isinstance(self.lora_modules, str) else self.lora_modules or ()
        return [parse_module(entry, lora_id) for lora_id, entry in enumerate(entries, 1)]

    @property
    def draft_model(self) -> DraftSettings | None:
        """The draft model that `speculative_config` names."""
        return read_draft(self.speculative_config)

    def check(self) -> None:
        """Raise a StartupError for what can be seen to be wrong before the model is read.

        This first rewrites vLLM's ways of giving a setting into ours, in place.
        """
        self._apply_kv_transfer_config()
        self._normalize()
        if not isinstance(self.model, str | os.PathLike) or not self.model:
            raise bad_setting("model", "a hub name or a folder", self.model)
        check_settings(self)
        if not all(isinstance(name, str) and name for name in self.served_model_names):
            raise bad_setting("served_model_name", "a name or a list of names", self.served_model_name)
        read_overrides(self.override_generation_config)
        self._apply_kv_offloading()
        self._check_token()
        self._check_secret()
        self._check_stores()
        self._check_adapters()
        self._check_draft()
        if self.distributed_executor_backend == "uni" and self.tensor_parallel_size > 1:
            raise StartupError("distributed_executor_backend uni has one process: use mp for tensor_parallel_size > 1")

    def _normalize(self) -> None:
        for name in ("tokenizer", "chat_template", "generation_config", "download_dir"):
            if isinstance(path := getattr(self, name), os.PathLike):
                setattr(self, name, os.fspath(path))
        for name in ("enable_prefix_caching", "enable_chunked_prefill"):
            if getattr(self, name) is None:  # in vLLM, None asks for the default
                setattr(self, name, True)
        self.dtype = str(self.dtype).removeprefix("torch.")  # vLLM takes a torch.dtype too

    def _check_token(self) -> None:
        """vLLM takes True for the stored login, which is the default. A token from a file often ends in a newline."""
        token = "" if self.hf_token in (None, True) else self.hf_token
        # The HTTP client would refuse any other character with a message that quotes the token.
        if not isinstance(token, str) or not re.fullmatch(r"[!-~]*", token.strip()):
            raise StartupError("hf_token must be one word of ASCII")
        self.hf_token = token.strip() or None

    def _check_adapters(self) -> None:
        if (self.max_cpu_loras or self.max_loras) < self.max_loras:
            raise bad_setting("max_cpu_loras", f"at least max_loras ({self.max_loras})", self.max_cpu_loras)
        try:
            requests = self.lora_requests
        except VLLMValidationError as error:
            raise StartupError(str(error)) from None
        if requests and not self.enable_lora:
            raise StartupError("lora_modules needs enable_lora: pass --enable-lora")
        if len(set(requests)) < len(requests):
            raise bad_setting("lora_modules", "adapters with different names", self.lora_modules)

    def _check_draft(self) -> None:
        self.speculative_config = drop_unused_keys(self.speculative_config)
        if self.draft_model is None:
            return
        if not self.speculation:
            raise StartupError("speculative_config names a draft model, but speculation is off: leave one of them out")
        if self.kv_share_with_vllm:
            raise StartupError(
                "can't share KV with vLLM beside a draft model, since vLLM's chunks lack the draft's KV and so would "
                "never hit: leave out kv_share_with_vllm or speculative_config"
            )
        # Without exact kernels, the rows that check a draft would change the answer's bits.
        if self.exact is False or self.backend == "reference":
            cause = "--backend reference" if self.backend == "reference" else "--no-exact"
            raise StartupError(f"a draft model needs an exact engine: leave out {cause}, or speculative_config")
        self.exact = True

    def _apply_kv_transfer_config(self) -> None:
        """Replaces `kv_transfer_config` by the settings that it stands for."""
        to_lmcache = self.kv_offloading_size is not None and self.kv_offloading_backend == "lmcache"
        source = "kv_transfer_config" if self.kv_transfer_config else "kv_offloading_backend"
        settings = translate(self.kv_transfer_config, sharing=self.kv_share_with_vllm, offloading_to_lmcache=to_lmcache)
        for name, value in settings.items():
            if getattr(self, name) not in (value, getattr(AsyncEngineArgs, name)):
                raise StartupError(f"{name} is also set, differently, through {source}: set it in one place")
            setattr(self, name, value)
        self.kv_transfer_config = None

    def _apply_kv_offloading(self) -> None:
        """Replaces vLLM's two offloading settings by a mem:// tier. `translate` has already added LMCache's server."""
        if self.kv_offloading_size is None:
            if self.kv_offloading_backend != "native":
                logger.warning("kv_offloading_backend has no effect, here or in vLLM, without kv_offloading_size")
        elif self.kv_offloading_backend == "lmcache":
            logger.info("As in vLLM, kv_offloading_size only switches LMCache on: its server has a size of its own")
        elif self.kv_offloading_size:
            if any(str(url).lower().startswith("mem:") for url in self.kv_stores):
                raise StartupError(
                    "kv_offloading_size adds a mem:// tier, and kv_store or LMCache's local_cpu has one: keep only one"
                )
            self.kv_store = [memory_url(self.kv_offloading_size), *self.kv_stores]
        self.kv_offloading_size, self.kv_offloading_backend = None, "native"

    def _check_secret(self) -> None:
        try:
            has_secret = secret.read_variable() is not None
        except ValueError as error:
            raise StartupError(str(error)) from None
        if has_secret and self.kv_share_with_vllm:
            raise StartupError(
                f"can't share KV with vLLM, which could not read the chunks that {secret.VARIABLE} encrypts: "
                "unset it, or leave out kv_share_with_vllm"
            )

    def _check_stores(self) -> None:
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
            raise bad_setting("kv_chunk_size", f"a multiple of block_size ({self.block_size})", self.kv_chunk_size)
        if self.kv_share_with_vllm and kv_dtype.eight_bit_type(self.kv_cache_dtype):
            raise StartupError(
                f"can't share KV with vLLM when kv_cache_dtype is {self.kv_cache_dtype}, since it lays out 8-bit KV in "
                "another way: leave out one of the two"
            )
        if self.kv_share_with_vllm:
            try:
                check_sharing(os.fspath(self.model), self.kv_hash_algorithm, self.kv_stores)
            except ValueError as error:
                raise StartupError(f"can't share KV with vLLM: {error}") from None
