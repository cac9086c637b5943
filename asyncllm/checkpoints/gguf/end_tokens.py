"""The tokens that end an answer. A GGUF file often names only the one that ends a document, and not a turn's."""

from collections.abc import Mapping
from typing import Any

from asyncllm.checkpoints.gguf.token_list import PREFIX, TokenType

# fmt: off
END_MARKERS = frozenset({
    "<|endoftext|>", "<|im_end|>", "<|end|>", "<|EOT|>", "<｜end▁of▁sentence｜>",
    "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>",  # Llama 3
    "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>",  # Gemma
    "<|return|>", "<|call|>",  # gpt-oss
})
# fmt: on


def end_token_ids(metadata: Mapping[str, Any]) -> frozenset[int]:
    """It refuses nothing, because --tokenizer must still serve a file whose own tokenizer is refused."""
    texts, types = (_list(metadata.get(PREFIX + key)) for key in ("tokens", "token_type"))
    found = {text: index for index, text in enumerate(texts) if text in END_MARKERS or text == "</s>"}
    # Some vocabularies have </s> as a tag of HTML.
    if "</s>" in found and types[found["</s>"] :][:1] != [TokenType.CONTROL]:
        del found["</s>"]
    if "<|return|>" in found:  # there, <|end|> closes a thought, and the answer follows
        found.pop("<|end|>", None)
    named = (metadata.get(f"{PREFIX}{role}_token_id") for role in ("eos", "eot", "eom"))
    return frozenset({*found.values(), *(index for index in named if type(index) is int and 0 <= index < 2**31)})


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
