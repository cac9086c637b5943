"""Makes a `Request`, with a sequence for each of its answers, from input that has been checked."""

import itertools
import random
from collections.abc import Callable, Collection
from hashlib import blake2b

from asyncllm.engine.requests.request import Request
from asyncllm.engine.scheduling.pooler import Pooler
from asyncllm.engine.scheduling.sequence import Sequence
from asyncllm.structured.guide import Guide
from asyncllm.text.tokenizer import Tokenizer
from asyncllm.types.inputs import Prompt
from asyncllm.types.sampling_params import SamplingParams


class RequestFactory:
    def __init__(
        self,
        tokenizer: Tokenizer,
        block_size: int,
        eos_token_ids: Collection[int],
        suppressed_tokens: tuple[int, ...],
        seed: int | None,
        by_priority: bool,
    ) -> None:
        """Requests that bring no seed of their own get one that follows from `seed`."""
        self._tokenizer, self._block_size, self._eos_token_ids = tokenizer, block_size, eos_token_ids
        self._suppressed_tokens, self._by_priority = suppressed_tokens, by_priority
        self._seeds = random.Random(seed)
        self._sequence_ids = itertools.count()

    def make(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        priority: int,
        arrived_at: float,
        pooler: Pooler | None,
        new_guide: Callable[[], Guide] | None,
    ) -> Request:
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        sequences = [
            Sequence(
                next(self._sequence_ids),
                prompt.token_ids,
                params,
                block_size=self._block_size,
                seed=_answer_seed(seed, index),
                eos_token_ids=self._eos_token_ids,
                suppressed_tokens=self._suppressed_tokens,
                cache_salt=prompt.cache_salt,
                adapter_digest=prompt.adapter_digest,
                priority=priority if self._by_priority else 0,
                wants_prompt_logprobs=params.prompt_logprobs is not None and index == 0,
                pooler=pooler,
                guide=new_guide() if new_guide else None,
                second_text_tokens=prompt.second_text_tokens,
            )
            for index in range(params.n)
        ]
        return Request(request_id, prompt, params, self._tokenizer, arrived_at, sequences)


def _answer_seed(seed: int, index: int) -> int:
    """Hashed and not added, or the second answer of seed 1 would equal the first answer of seed 2."""
    return int.from_bytes(blake2b(f"{seed} {index}".encode(), digest_size=8).digest()) if index else seed
