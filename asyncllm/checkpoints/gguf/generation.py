"""What a GGUF file keeps of generation_config.json: the tokens that end an answer, and the sampling defaults."""

from typing import Any

from asyncllm.checkpoints.gguf.file import GgufFile
from asyncllm.checkpoints.gguf.metadata import Keys
from asyncllm.types.errors import StartupError

# The converter keeps only one of a model's end tokens. llama.cpp finds the others by their text, and so must we.
END_TOKENS = frozenset(
    {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<eos>"}
    | {"<turn|>", "<|return|>", "<|call|>"}
)
# Each key ends an answer only if the vocabulary also has its value, which shows whose vocabulary it is.
# Gemma 4 and GLM stop where a tool's result would start.
_ENDS_BESIDE = {"<|tool_response>": "<turn|>", "<|observation|>": "[gMASK]", "<|user|>": "[gMASK]"}
_ENDS_BESIDE |= {"</assistant>": "<assistant>"}  # Laguna's, which its first files don't name
# From a key's name to its name in generation_config.json.
_SAMPLING = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repetition_penalty"}
# These tune samplers that other keys turn on.
_HARMLESS = ("xtc_threshold", "mirostat_tau", "mirostat_eta")


def end_token_ids(file: GgufFile) -> list[int]:
    keys = Keys(file, "tokenizer.ggml.")
    named = [f"{role}_token_id" for role in ("eos", "eot", "eom")]
    ids = [keys.take(key, None, "a token's id", lambda value: type(value) is int) for key in named if key in keys]
    ids += keys.take("eos_token_ids", [], "a list of tokens' ids", _is_id_list)  # only Ollama writes this
    tokens = keys.take("tokens", [], "a list", lambda value: isinstance(value, list))
    known = set(tokens)
    ends = END_TOKENS | {token for token, sign in _ENDS_BESIDE.items() if sign in known}
    if known >= {"<|return|>", "<|call|>"}:  # gpt-oss ends each message of an answer with <|end|>, its thoughts too
        ends -= {"<|end|>"}
    return ids + [index for index, token in enumerate(tokens) if token in ends]


def _is_id_list(value: object) -> bool:
    return isinstance(value, list) and all(type(one) is int for one in value)


def sampling_defaults(file: GgufFile) -> tuple[dict[str, Any], str | None]:
    """The defaults as in generation_config.json, and an error message if there is one that we can't apply."""
    keys = Keys(file, "general.sampling.")
    try:
        defaults: dict[str, Any] = {ours: keys.number(theirs) for theirs, ours in _SAMPLING.items() if theirs in keys}
        if "top_k" in keys:
            defaults["top_k"] = keys.size("top_k", least=-1)
    except StartupError as error:
        return {}, str(error)
    # Our penalty looks at the whole text, which llama.cpp spells as -1.
    harmless = _HARMLESS if defaults.get("repetition_penalty", 1) != 1 else (*_HARMLESS, "penalty_last_n")
    if suppressed := file.metadata.get("tokenizer.ggml.suppress_tokens"):
        defaults["suppress_tokens"] = suppressed
    return defaults, keys.refusal({"xtc_probability": 0, "mirostat": 0, "penalty_last_n": -1}, harmless)
