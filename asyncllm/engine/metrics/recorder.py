"""Counts what happens in the engine, under vLLM's metric names where it has them.

The event loop only adds to plain numbers here, which is cheap and can't fail. A scrape may come from any thread, so a
lock keeps it from seeing half of an event.
"""

import threading
from collections import Counter
from collections.abc import Iterable

from asyncllm.engine.metrics.export import Histogram
from asyncllm.engine.requests.request import Answer
from asyncllm.engine.scheduling.sequence import Sequence

_FIRST_TOKEN = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160)
_PER_TOKEN = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_PER_REQUEST = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_PER_CALL = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5)


class MetricsRecorder:
    def __init__(self, context: int, tiers: Iterable[str]) -> None:
        self.lock = threading.RLock()  # re-entrant, since a signal handler may scrape
        self.prompt_tokens = self.local_tokens = self.remote_tokens = self.generated_tokens = 0
        self.finished = dict.fromkeys(("stop", "length", "abort", "error"), 0)
        self.drafts = self.drafted_tokens = self.longest_draft = 0
        self.drafts_by_accepted: Counter[int] = Counter()
        self.histograms: list[Histogram] = []
        self.store_calls = {
            (tier, call): Histogram("asyncllm_kv_store_call_seconds", "Calls that were answered.", _PER_CALL)
            for tier in tiers
            for call in ("lookup", "get", "put")
        }

        def histogram(name: str, description: str, bounds: tuple[float, ...]) -> Histogram:
            self.histograms.append(Histogram(f"vllm:{name}", description, bounds))
            return self.histograms[-1]

        lengths = tuple(n for power in range(10) for digit in (1, 2, 5) if (n := digit * 10**power) <= context)
        self._first_token = histogram(
            "time_to_first_token_seconds", "From arrival to the first token.", (*_FIRST_TOKEN, 640, 2560)
        )
        self._token_gap = histogram("inter_token_latency_seconds", "From one step's tokens to the next.", _PER_TOKEN)
        self._mean_gap = histogram("request_time_per_output_token_seconds", "An answer's mean.", _PER_TOKEN)
        self._end_to_end = histogram("e2e_request_latency_seconds", "From arrival to the end.", _PER_REQUEST)
        self._queue = histogram("request_queue_time_seconds", "From arrival to the first step.", _PER_REQUEST)
        self._inference = histogram("request_inference_time_seconds", "First step to last token.", _PER_REQUEST)
        self._prefill = histogram("request_prefill_time_seconds", "First step to first token.", _PER_REQUEST)
        self._decode = histogram("request_decode_time_seconds", "First token to last token.", _PER_REQUEST)
        self._prompt_length = histogram("request_prompt_tokens", "Tokens in a prompt.", lengths)
        self._computed = histogram(
            "request_prefill_kv_computed_tokens", "A prompt's tokens that no cache had.", lengths
        )
        self._answer_length = histogram("request_generation_tokens", "Tokens in an answer.", lengths)
        self._longest = histogram("request_max_num_generation_tokens", "Tokens in the longest of n answers.", lengths)
        self._max_tokens = histogram("request_params_max_tokens", "max_tokens, cut to the context.", lengths)
        self._n = histogram("request_params_n", "Answers asked for in a request.", (1, 2, 5, 10, 20))
        self._step_rows = histogram("iteration_tokens_total", "Tokens in a step.", (1, *(2**n for n in range(3, 15))))

    def record_step(self, rows: int) -> None:
        with self.lock:
            self._step_rows.observe(rows)

    def record_prompt(self, sequence: Sequence) -> None:
        with self.lock:
            self.prompt_tokens += sequence.prompt_length
            self.local_tokens += sequence.local_tokens
            self.remote_tokens += sequence.remote_tokens

    def record_token(self, answer: Answer, now: float) -> None:
        """Call it before the answer's times are updated. Tokens of one step share `now`, and have no gap."""
        with self.lock:
            self.generated_tokens += 1
            if not answer.first_token_at:
                self._first_token.observe(now - answer.request.arrived_at)
                self.record_prompt(answer.sequence)
            elif now != answer.last_token_at:
                self._token_gap.observe(now - answer.last_token_at)

    def record_draft(self, drafted: int, accepted: int) -> None:
        """Once for each sequence's draft in a step. The token that follows the accepted ones is not one of them."""
        with self.lock:
            self.drafts += 1
            self.drafted_tokens += drafted
            self.longest_draft = max(self.longest_draft, drafted)
            self.drafts_by_accepted[accepted] += 1

    def record_finish(self, answer: Answer, reason: str, now: float) -> None:
        """Called while the answer still counts among its request's `unfinished`."""
        request, sequence = answer.request, answer.sequence
        with self.lock:
            self.finished[reason] += 1
            if request.unfinished == 1 and request.answers[0].first_token_at and not sequence.pooler:
                self._n.observe(len(request.answers))
                self._longest.observe(max(len(one.sequence.tokens) for one in request.answers) - sequence.prompt_length)
            if not answer.first_token_at:
                return
            generated = len(sequence.tokens) - sequence.prompt_length
            decoding = answer.last_token_at - answer.first_token_at
            self._end_to_end.observe(now - request.arrived_at)
            self._queue.observe(answer.scheduled_at - request.arrived_at)
            self._inference.observe(answer.last_token_at - answer.scheduled_at)
            self._prefill.observe(answer.first_token_at - answer.scheduled_at)
            self._prompt_length.observe(sequence.prompt_length)
            self._computed.observe(sequence.prompt_length - sequence.local_tokens - sequence.remote_tokens)
            if sequence.pooler:
                return
            self._decode.observe(decoding)
            self._answer_length.observe(generated)
            self._max_tokens.observe(sequence.max_length - sequence.prompt_length)
            if generated > 1:
                self._mean_gap.observe(decoding / (generated - 1))

    def record_store_call(self, tier: str, call: str, seconds: float) -> None:
        with self.lock:
            self.store_calls[tier, call].observe(seconds)
