"""Estimates the host memory that a request holds, for the server's budget. The figures are CPython's, rounded up."""

from asyncllm.engine.requests.input_checker import MAX_PROMPT_COPIES
from asyncllm.engine.requests.request import Answer, Request, RequestStream
from asyncllm.types.inputs import PromptType, prompt_fields
from asyncllm.types.sampling_params import RequestOutputKind, SamplingParams

REQUEST_BYTES = 2**13
ANSWER_BYTES = 2**12
ID_BYTES = 8  # a list's entry alone: a prompt's integers already exist, in the tokenizer or in the caller
SEQUENCE_TOKEN_BYTES = 16  # an id, and its share of a block's digest and table entry
GENERATED_ID_BYTES = 32
UNREAD_TEXT_BYTES = 80
PENALTY_TOKEN_BYTES = 128
LOGPROB_BYTES, TOP_LOGPROB_BYTES = 320, 80
TABLE_ENTRY_BYTES = 128  # in a set or a dict
BAD_WORDS_MASK_BYTES, BAD_WORD_BYTES, BAD_CHARACTER_BYTES = 2**15, 2**10, 96


def held_bytes(stream: RequestStream) -> int:
    """What the request holds now. Its prompt's logprobs are counted in full even before they are computed."""
    request = stream._request
    params, prompt_length = request.params, len(request.prompt.token_ids)
    prompt = prompt_length * (2 * ID_BYTES + _logprob_bytes(request, params.prompt_logprobs))
    return REQUEST_BYTES + prompt + _params_bytes(params) + sum(map(_answer_bytes, request.answers))


def most_copied_bytes(prompt: PromptType, answers: int, max_model_len: int) -> int:
    """What the answers' copies of a prompt will take, before it is tokenized. A character is rarely several tokens."""
    fields = prompt_fields(prompt)
    length = len(fields.get("prompt_token_ids") or fields.get("prompt") or ())
    return SEQUENCE_TOKEN_BYTES * min(answers * min(length, max_model_len), MAX_PROMPT_COPIES)


def _params_bytes(params: SamplingParams) -> int:
    size = ID_BYTES * len(params.allowed_token_ids or ()) + TABLE_ENTRY_BYTES * len(params.logit_bias or ())
    size += (ID_BYTES + TABLE_ENTRY_BYTES * params.n) * len(params.stop_token_ids or ())
    if words := params.bad_words:
        size += BAD_WORDS_MASK_BYTES + BAD_WORD_BYTES * len(words) + BAD_CHARACTER_BYTES * len("".join(words))
    return size


def _answer_bytes(answer: Answer) -> int:
    sequence, params = answer.sequence, answer.request.params
    length = len(sequence.tokens)
    generated = length - sequence.prompt_length
    # With delta outputs, text and logprobs are kept only until they are read.
    kept = answer.unread_tokens if params.output_kind is RequestOutputKind.DELTA else generated
    size = ANSWER_BYTES + SEQUENCE_TOKEN_BYTES * length + GENERATED_ID_BYTES * generated
    size += kept * (UNREAD_TEXT_BYTES + _logprob_bytes(answer.request, params.logprobs))
    return size + PENALTY_TOKEN_BYTES * length * (sequence.penalized and generated > 0)


def _logprob_bytes(request: Request, top: int | None) -> int:
    if top is None:
        return 0
    return LOGPROB_BYTES + TOP_LOGPROB_BYTES * (request.tokenizer.vocab_size if top == -1 else top)
