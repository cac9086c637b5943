"""`LLM`: blocking calls on lists of prompts. A script written for vLLM's class runs on it with a new import."""

import asyncio
import random
import threading
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from concurrent import futures
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar

from tqdm.auto import tqdm

from asyncllm.blocking.engine_thread import EngineThread, Job, JobCancelledError
from asyncllm.llm import AsyncLLM, Messages
from asyncllm.text.tokenizer import Tokenizer, is_several_chats
from asyncllm.types.errors import StartupError
from asyncllm.types.inputs import PromptType, pair_texts
from asyncllm.types.lora_request import LoRARequest
from asyncllm.types.outputs import CacheReset, PoolingRequestOutput, RequestOutput
from asyncllm.types.pooling_params import PoolingParams, PoolingTask
from asyncllm.types.sampling_params import RequestOutputKind, SamplingParams, invalid

_Output = TypeVar("_Output")
_Progress = bool | Callable[..., Any]  # whether to show a bar, or a function that makes one as `tqdm` does

BAR_SECONDS = 0.1  # between two updates of the progress bar
REQUESTS_A_TURN = 16  # short prompts are tokenized on the loop, so the engine gets a turn after this many
# vLLM's arguments that the engine lacks. The first only tune vLLM. The second ask, with these values, for what happens.
_NO_EFFECT = (
    *("swap_space", "cpu_offload_gb", "compilation_config", "max_seq_len_to_capture", "use_tqdm_on_load"),
    *("disable_custom_all_reduce", "enable_expert_parallel"),
)
_ALREADY_SO = {
    "runner": ("auto", "generate", "pooling"),
    "convert": ("auto", "none", "embed"),
    "task": ("auto", "generate", "embed", "embedding", "classify", "score"),
    "tokenizer_mode": ("auto", "hf"),
}


class LLM:
    """Any thread may call it, and calls from several threads share the engine's batches.

    Each call returns an output for each input, in order. If one input fails or Ctrl-C is pressed, the call's other
    requests are aborted, and the engine stays usable.
    """

    def __init__(self, model: str, **engine_args: Any) -> None:
        """`engine_args` are those of `AsyncLLM`."""
        engine_args = {name: value for name, value in engine_args.items() if name not in _NO_EFFECT}
        for name, harmless in _ALREADY_SO.items():
            if (value := engine_args.pop(name, None)) not in (None, *harmless):
                raise StartupError(f"{name} must be one of {', '.join(harmless)}, not {value!r}")
        self._llm = AsyncLLM(model, **engine_args)
        self._thread = thread = EngineThread(self._llm)
        self._seeds = random.Random(engine_args.get("seed"))
        # The collector may run on one of the engine's own threads, which must not wait for the engine to end.
        weakref.finalize(self, lambda: thread.close(wait=threading.current_thread() is threading.main_thread()))

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: _Progress = True,
        lora_request: LoRARequest | Sequence[LoRARequest] | None = None,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Without `sampling_params`, it uses `get_default_sampling_params()`."""
        generate = partial(self._llm.generate, tokenization_kwargs=tokenization_kwargs)
        listed = _list_prompts(prompts)
        params = self._sampling(sampling_params, len(listed), self.get_default_sampling_params())
        return self._run_each(generate, listed, params, lora_request, priority, use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: _Progress = True,
        lora_request: LoRARequest | Sequence[LoRARequest] | None = None,
        *,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **template_options: Any,
    ) -> list[RequestOutput]:
        """For one conversation or a list of them. The options and defaults are those of `AsyncLLM.chat`."""
        listed = list(messages) if is_several_chats(messages) else [messages]
        params = self._sampling(sampling_params, len(listed), self._llm.default_sampling_params(max_tokens=None))
        chat = partial(self._llm.chat, **template_options, **tokenization_kwargs or {})
        outputs = self._run_each(chat, listed, params, lora_request, priority, use_tqdm)
        return [replace(output, prompt=self._llm.tokenizer.decode(output.prompt_token_ids)) for output in outputs]

    def encode(
        self,
        prompts: PromptType | Sequence[PromptType],
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        *,
        use_tqdm: _Progress = True,
        lora_request: LoRARequest | Sequence[LoRARequest] | None = None,
        pooling_task: PoolingTask | None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[PoolingRequestOutput]:
        """`truncate_prompt_tokens` keeps that many tokens from a text's start; -1 keeps as many as fit."""
        listed = _list_prompts(prompts)
        params = _pooling(pooling_params, len(listed), pooling_task)
        options = self._truncating(truncate_prompt_tokens, tokenization_kwargs)
        encode = partial(self._llm.encode, tokenization_kwargs=options)
        return self._run_each(encode, listed, params, lora_request, None, use_tqdm)

    def embed(self, prompts: PromptType | Sequence[PromptType], **options: Any) -> list[PoolingRequestOutput]:
        """Each vector is in `outputs.embedding`. The options are those of `encode`."""
        return self.encode(prompts, pooling_task="embed", **options)

    def classify(self, prompts: PromptType | Sequence[PromptType], **options: Any) -> list[PoolingRequestOutput]:
        """Each text's score for each label is in `outputs.probs`. The options are those of `encode`."""
        return self.encode(prompts, pooling_task="classify", **options)

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        /,
        *,
        use_tqdm: _Progress = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: LoRARequest | Sequence[LoRARequest] | None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[PoolingRequestOutput]:
        """One query against each document, or two lists pair by pair. Each score is in `outputs.score`."""
        pairs, options = pair_texts(queries, documents), self._truncating(truncate_prompt_tokens, tokenization_kwargs)

        def score(pair: tuple[str, str], params: PoolingParams, **more: Any) -> AsyncIterator[PoolingRequestOutput]:
            return self._llm.score(*pair, params, tokenization_kwargs=options, **more)

        return self._run_each(score, pairs, _pooling(pooling_params, len(pairs), None), lora_request, None, use_tqdm)

    def get_tokenizer(self) -> Tokenizer:
        return self._llm.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """`SamplingParams()`, but for what the model's generation_config.json sets."""
        return self._llm.default_sampling_params()

    def reset_prefix_cache(self, *arguments: Any, **options: Any) -> CacheReset:
        """As `AsyncLLM.reset_prefix_cache`."""
        return self._wait_for(partial(self._llm.reset_prefix_cache, *arguments, **options), lambda: None)

    def shutdown(self) -> None:
        """Flush the stores and free the model. That also happens when it is collected, and when the program ends."""
        self._thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _sampling(
        self, given: SamplingParams | Sequence[SamplingParams] | None, count: int, default: SamplingParams
    ) -> list[SamplingParams]:
        """Seeds are drawn here, in the inputs' order, since requests reach the engine as their tokenizing ends."""
        listed = [default if one is None else one for one in _for_each("sampling_params", given, count)]
        for params in listed:
            if not isinstance(params, SamplingParams):
                raise invalid("sampling_params", "a SamplingParams, or a list of them", params)
        seeds = [self._seeds.getrandbits(63) if params.seed is None else params.seed for params in listed]
        final = RequestOutputKind.FINAL_ONLY
        return [replace(params, seed=seed, output_kind=final) for params, seed in zip(listed, seeds, strict=True)]

    def _truncating(self, tokens: int | None, options: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
        if tokens is None:
            return options
        length = self._llm.max_model_len if tokens == -1 else tokens
        return {"truncation": True, "max_length": length, "truncation_side": "right", **(options or {})}

    def _run_each(
        self,
        request: Callable[..., AsyncIterator[_Output]],
        inputs: Sequence[object],
        params: Sequence[object],
        lora_request: LoRARequest | Sequence[LoRARequest] | None,
        priority: int | Sequence[int] | None,
        progress: _Progress,
    ) -> list[_Output]:
        adapters = _for_each("lora_request", lora_request, len(inputs))
        priorities = _for_each("priority", priority, len(inputs))
        outputs: dict[int, _Output] = {}

        async def run(index: int) -> None:
            options = {"lora_request": adapters[index], "priority": priorities[index] or 0}
            try:
                async for output in request(inputs[index], params[index], **options):
                    outputs[index] = output
            except Exception as error:
                error.add_note(f"This was for input {index} of {len(inputs)}, counted from 0.")
                raise

        async def run_all() -> None:
            try:
                async with asyncio.TaskGroup() as group:
                    for index in range(len(inputs)):
                        group.create_task(run(index))
                        if index % REQUESTS_A_TURN == REQUESTS_A_TURN - 1:
                            await asyncio.sleep(0)
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None

        make_bar = progress if callable(progress) else partial(tqdm, disable=not progress)
        with make_bar(total=len(inputs), desc="Processed prompts") as bar:
            self._wait_for(run_all, lambda: bar.update(len(outputs) - bar.n))
        return [outputs[index] for index in range(len(inputs))]

    def _wait_for(self, work: Callable[[], Awaitable[_Output]], show_progress: Callable[[], object]) -> _Output:
        """The bar is drawn on the caller's thread, so a terminal that is slow or paused can't stall the engine."""
        job = Job(work)
        try:
            self._thread.start(job)
            while not job.outcome.done():
                futures.wait([job.outcome], BAR_SECONDS)
                show_progress()
        except BaseException:
            if self._thread.cancel(job):
                futures.wait([job.outcome])
            raise
        try:
            return job.outcome.result()
        except JobCancelledError:  # another thread has shut the engine down
            raise self._llm.dead_error from None


def _list_prompts(prompts: Any) -> list[Any]:
    """A list of integers is one prompt's token ids."""
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    listed = list(prompts)
    return [listed] if listed and isinstance(listed[0], int) else listed


def _for_each(name: str, given: Any, count: int) -> list[Any]:
    if not isinstance(given, list | tuple):
        return [given] * count
    if len(given) != count:
        raise invalid(name, f"one for all inputs, or a list of {count}", f"a list of {len(given)}")
    return list(given)


def _pooling(
    given: PoolingParams | Sequence[PoolingParams] | None, count: int, task: PoolingTask | None
) -> list[PoolingParams]:
    default = PoolingParams(task=task)
    listed = [default if one is None else one for one in _for_each("pooling_params", given, count)]
    for params in listed:
        if not isinstance(params, PoolingParams) or (task and params.task not in (None, task)):
            raise invalid("pooling_params", f"a PoolingParams{f' for the task {task}' if task else ''}", params)
    return [replace(params, task=task) if task and not params.task else params for params in listed]
