"""How a request picks its tokens and when it ends. Names, defaults and ranges are vLLM's."""

import reprlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum
from numbers import Integral, Real
from typing import Any

from asyncllm.types.errors import VLLMValidationError

MAX_N = 16384
MIN_TEMPERATURE = 0.01
MAX_LOGIT_BIAS = 100.0
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_LENGTH = 256
MAX_COUNT = 2**31 - 1  # counts and token ids reach the kernels as 32-bit integers
CONSTRAINTS = ("json", "regex", "choice", "grammar", "json_object")


class RequestOutputKind(Enum):
    CUMULATIVE = 0  # each output holds everything so far
    DELTA = 1  # each output holds what is new
    FINAL_ONLY = 2  # one output, at the end


@dataclass
class StructuredOutputsParams:
    """What an answer must match. Set exactly one of the first five fields; it is compiled when a request starts."""

    json: str | dict[str, Any] | None = None  # a JSON Schema
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # Lark with a `start` rule, or GBNF with a `root` rule
    json_object: bool | None = None

    # These three apply only to `json` and `json_object`.
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None

    structural_tag: str | None = None  # vLLM has this; here any value is refused
    disable_fallback: bool = False  # no effect: there is one back end

    _parameter: str = field(default="structured_outputs", repr=False, compare=False)  # the name in its errors
    # For a grammar that we wrote ourselves, as for tool calls: the caller's own constraints that it embeds.
    _built_from: tuple["StructuredOutputsParams", ...] = field(default=(), repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.structural_tag is not None:
            raise invalid("structural_tag", "None: it is not supported, but a Lark grammar can do the same", "a tag")
        for name in ("disable_any_whitespace", "disable_additional_properties", "disable_fallback"):
            if not isinstance(getattr(self, name), bool):
                raise invalid(name, "True or False", getattr(self, name))
        for name in ("regex", "grammar", "whitespace_pattern"):
            if not isinstance(getattr(self, name), str | None):
                raise invalid(name, "a string", getattr(self, name))
        if not isinstance(self.json, str | dict | None):
            raise invalid("json", "a JSON Schema, as a dict or a string", self.json)
        if not isinstance(self.json_object, bool | None):
            raise invalid("json_object", "True, False or None", self.json_object)
        self.json_object = self.json_object or None
        if self.choice is not None:
            if not isinstance(self.choice, list | tuple) or set(map(type, self.choice)) != {str}:
                raise invalid("choice", "a list of at least one string", self.choice)
            self.choice = list(self.choice)
        if len(given := [kind for kind in CONSTRAINTS if getattr(self, kind) is not None]) != 1:
            raise invalid("structured_outputs", "exactly one of json, regex, choice, grammar and json_object", given)


@dataclass(kw_only=True)
class SamplingParams:
    """The fields are checked and normalized on construction. A request runs on a copy, which is checked again."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 or -1 keeps all; stored as 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None  # -1 is None; other negatives are stored modulo 2**64
    logit_bias: dict[int, float] | None = None  # clamped to ±100
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None  # stored as a list
    structured_outputs: StructuredOutputsParams | None = None

    max_tokens: int | None = 16  # None generates until the context is full
    min_tokens: int = 0
    stop: str | list[str] | None = None  # stored as a list
    stop_token_ids: list[int] | None = None  # stored as a list
    ignore_eos: bool = False

    logprobs: int | None = None  # -1 for the whole vocabulary
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # no effect: no space is ever added
    include_stop_str_in_output: bool = False
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    # Both apply to the local prefix cache and to every store.
    skip_reading_prefix_cache: bool | None = None
    skip_writing_prefix_cache: bool | None = None

    extra_args: dict[str, Any] | None = None  # refused unless empty

    def __post_init__(self) -> None:
        self._check_sampling()
        self._check_token_filters()
        self._check_constraints()
        self._check_ending()
        self._check_output()

    def clone(self) -> "SamplingParams":
        """A checked copy that shares no list or dict with this one, except a JSON Schema."""
        return replace(self)

    def _check_sampling(self) -> None:
        self.n = check_integer("n", self.n, 1, MAX_N)
        self.temperature = _number("temperature", self.temperature, 0, 2)
        self.top_p = _number("top_p", self.top_p, 0, 1, above=True)
        self.top_k = max(check_integer("top_k", self.top_k, -1), 0)
        self.min_p = _number("min_p", self.min_p, 0, 1)
        self.presence_penalty = _number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = _number("frequency_penalty", self.frequency_penalty, -2, 2)
        # Within these bounds a logit divided or multiplied by the penalty stays finite in float32.
        self.repetition_penalty = _number("repetition_penalty", self.repetition_penalty, 1e-9, 1e9)
        if self.seed is not None:
            seed = check_integer("seed", self.seed, -(2**63), 2**64 - 1)
            self.seed = None if seed == -1 else seed % 2**64
        if self.temperature > 0:
            self.temperature = max(self.temperature, MIN_TEMPERATURE)
        elif self.n > 1:
            raise invalid("n", "1 when temperature is 0", self.n)
        else:
            self.top_p, self.top_k, self.min_p = 1.0, 0, 0.0

    def _check_token_filters(self) -> None:
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, Mapping):
                raise invalid("logit_bias", "a dict from token id to bias", self.logit_bias)
            tokens = check_token_ids("logit_bias", self.logit_bias.keys())
            biases = (_number("logit_bias", bias, -float("inf"), float("inf")) for bias in self.logit_bias.values())
            clamped = (max(-MAX_LOGIT_BIAS, min(bias, MAX_LOGIT_BIAS)) for bias in biases)
            self.logit_bias = dict(zip(tokens, clamped, strict=True))
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = list(dict.fromkeys(check_token_ids("allowed_token_ids", self.allowed_token_ids)))
            if not self.allowed_token_ids:
                raise invalid("allowed_token_ids", "None or at least one token id", [])

    def _check_constraints(self) -> None:
        words = [] if self.bad_words is None else self.bad_words
        if not isinstance(words, list | tuple) or len(words) > MAX_BAD_WORDS:
            raise invalid("bad_words", f"a list of at most {MAX_BAD_WORDS} strings", words)
        for word in words:
            if not isinstance(word, str) or len(word) > MAX_BAD_WORD_LENGTH or not word.strip():
                raise invalid("bad_words", f"strings of up to {MAX_BAD_WORD_LENGTH} characters, none blank", word)
        self.bad_words = list(words)
        if self.structured_outputs is not None:
            if not isinstance(self.structured_outputs, StructuredOutputsParams):
                raise invalid("structured_outputs", "a StructuredOutputsParams", self.structured_outputs)
            self.structured_outputs = replace(self.structured_outputs)
        if self.extra_args not in (None, {}):
            raise invalid("extra_args", "None or empty: no plug-in reads it", self.extra_args)

    def _check_ending(self) -> None:
        if self.max_tokens is not None:
            self.max_tokens = check_integer("max_tokens", self.max_tokens, 1, 2**63 - 1)
        self.min_tokens = check_integer("min_tokens", self.min_tokens, 0, self.max_tokens or MAX_COUNT)
        stop = [] if self.stop is None else [self.stop] if isinstance(self.stop, str) else self.stop
        if not isinstance(stop, list | tuple | set) or not all(isinstance(text, str) and text for text in stop):
            raise invalid("stop", "a string or a list of strings, none of them empty", self.stop)
        self.stop = list(stop)
        stop_token_ids = () if self.stop_token_ids is None else self.stop_token_ids
        self.stop_token_ids = check_token_ids("stop_token_ids", stop_token_ids)

    def _check_output(self) -> None:
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(self, name)) is not None:
                setattr(self, name, check_integer(name, count, -1))
        of_text = ("detokenize", "skip_special_tokens", "spaces_between_special_tokens", "include_stop_str_in_output")
        for name in ("ignore_eos", *of_text):
            if not isinstance(getattr(self, name), bool):
                raise invalid(name, "True or False", getattr(self, name))
        for name in ("skip_reading_prefix_cache", "skip_writing_prefix_cache"):
            if not isinstance(getattr(self, name), bool | None):
                raise invalid(name, "True, False or None", getattr(self, name))
        if not isinstance(self.output_kind, RequestOutputKind):
            raise invalid("output_kind", "a RequestOutputKind", self.output_kind)
        if self.stop and not self.detokenize:
            raise invalid("stop", "empty when detokenize is False", self.stop)


def invalid(name: str, rule: str, value: object) -> VLLMValidationError:
    """The error for a field that breaks a rule. It quotes only the start of a long value."""
    return VLLMValidationError(f"{name} must be {rule}, got {reprlib.repr(value)}", parameter=name, value=value)


def check_integer(name: str, value: Any, low: int, high: int = MAX_COUNT) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise invalid(name, f"an integer from {low} to {high}", value)
    return int(value)


def check_token_ids(name: str, values: Any, vocab_size: int = MAX_COUNT) -> list[int]:
    """`values` as a new list of plain ints, each inside the vocabulary."""
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise invalid(name, "a list of token ids", values)
    ids = list(values)
    if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < vocab_size:
        return ids
    for token in ids:
        if isinstance(token, bool) or not isinstance(token, Integral) or int(token) < 0:
            raise invalid(name, "made of token ids, which are integers from 0", token)
        if int(token) >= vocab_size:
            raise invalid(name, f"made of token ids from 0 to {vocab_size - 1}", token)
    return [int(token) for token in ids]


def _number(name: str, value: Any, low: float, high: float, *, above: bool = False) -> float:
    if isinstance(value, Real) and not isinstance(value, bool):
        with suppress(OverflowError):  # an int can be too large for a float
            number = float(value)
            if low <= number <= high and not (above and number == low):
                return number
    raise invalid(name, f"a number {'above' if above else 'from'} {low:g} up to {high:g}", value)
