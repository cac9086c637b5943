"""Tiny checkpoints whose templates and vocabularies are in each family's format."""

import json
import re
from typing import NamedTuple

from tokenizers import AddedToken, Tokenizer

from tests.tiny_models import TINY_CONFIG, write_tiny_llama


def template(calls, result="{{ m.content }}", opening=""):
    return (
        "{% if tools %}Tools: {{ tools | tojson }}{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}: "
        "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}"
        f"{{% if 'tool_calls' in m %}}{{{{ m.content + '' }}}}{calls}{{% elif m.role == 'tool' %}}{result}"
        "{% else %}{{ m.content }}{% endif %}<|im_end|>{% endfor %}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant: {opening}{{% endif %}}"
    )


def each(call):
    return f"{{% for c in m.tool_calls %}}{call}{{% endfor %}}"


def short(name):
    return f"{{{{ {name} if {name} | length == 9 and {name}.isalnum() else raise_exception('a bad id') }}}}"


HERMES_CALLS = each("<tool_call>\n{{ c.function | tojson }}\n</tool_call>")
LLAMA_CALLS = "{{ raise_exception('one call only') if m.tool_calls | length > 1 }}" + each(
    '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}'
)
LISTED_CALL = '{{ (c.function | tojson)[:-1] }}, "id": "' + short("c.id") + "\"}{{ ', ' if not loop.last }}"
NAME_FIRST_CALL = (
    "[TOOL_CALLS]{{ c.function.name }}[CALL_ID]" + short("c.id") + "[ARGS]{{ c.function.arguments|tojson }}"
)
MISTRAL_RESULT = short("m.tool_call_id") + "={{ m.content }}"
OPENING = "{{ '<think>\\n' if open else '<think>\\n\\n</think>\\n\\n' if enable_thinking is false }}"


class Family(NamedTuple):
    template: str
    tokens: tuple[str, ...] = ()
    special: bool = True

    def write(self, folder, max_length=TINY_CONFIG["max_position_embeddings"]):
        write_tiny_llama(
            folder, vocab_size=TINY_CONFIG["vocab_size"] + len(self.tokens), max_position_embeddings=max_length
        )
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_tokens([AddedToken(token, special=self.special, normalized=False) for token in self.tokens])
        tokenizer.save(str(folder / "tokenizer.json"))
        config = json.loads((folder / "tokenizer_config.json").read_text()) | {"chat_template": self.template}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        return folder

    def token(self, marker):
        return TINY_CONFIG["vocab_size"] + self.tokens.index(marker)

    def saying(self, text):
        """Fields of a request that leave the model only this to say, with its markers as tokens."""
        pieces = re.split(f"({'|'.join(map(re.escape, self.tokens))})", text) if self.tokens else [text]
        items = [
            f"<[{self.token(piece)}]>" if piece in self.tokens else json.dumps(piece, ensure_ascii=False)
            for piece in pieces
            if piece
        ]
        return {"structured_outputs": {"grammar": f"start: {' '.join(items)}"}}


HERMES_TOKENS = ("<tool_call>", "</tool_call>")
THINK_TOKENS = (*HERMES_TOKENS, "<think>", "</think>")
FAMILIES = {
    "hermes": Family(template(HERMES_CALLS), HERMES_TOKENS, special=False),
    "hermes-text": Family(template(HERMES_CALLS)),
    "llama": Family(template(LLAMA_CALLS), ("<|python_tag|>",)),
    "mistral": Family(template(f"[TOOL_CALLS][{each(LISTED_CALL)}]", MISTRAL_RESULT), ("[TOOL_CALLS]",)),
    "mistral-args": Family(template(each(NAME_FIRST_CALL), MISTRAL_RESULT), ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]")),
}
THINKERS = {
    "added": Family(template(HERMES_CALLS, opening=OPENING), THINK_TOKENS, special=False),
    "special": Family(template(HERMES_CALLS, opening=OPENING), THINK_TOKENS),
    "text": Family(template(HERMES_CALLS, opening=OPENING)),
}
