"""A model's tokenizer, with the part of the `transformers` interface that programs written for vLLM use."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import tokenizers

from asyncllm.text.chat_template import ChatTemplate, find_templates
from asyncllm.text.pairs import PairTemplate
from asyncllm.text.pieces import PieceEncoder
from asyncllm.text.tokenizer_config import configure, gives_token_types, named_tokens, read_config
from asyncllm.types.errors import StartupError, TokenizerError, VLLMValidationError
from asyncllm.types.sampling_params import invalid

# From this many characters on, tokenizing takes long enough (up to half a millisecond) to be worth a thread.
LONG_TEXT = 512
# By default, `tokenizers` caches 10,000 words on each thread that calls it, which can take 64 MiB a thread.
CACHED_WORDS = 512

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# A byte-level vocabulary writes each printable byte as that character, and the other bytes, in order, as U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Encoded(dict[str, Any]):
    """`input_ids` and `attention_mask`, as items and as attributes."""

    @property
    def input_ids(self) -> Any:
        return self["input_ids"]

    @property
    def attention_mask(self) -> Any:
        return self["attention_mask"]


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, backend: tokenizers.Tokenizer, config: Mapping[str, Any], templates: Mapping[str, str]) -> None:
        # A tokenizer.json may still have the truncation and padding that were used in training.
        backend.no_truncation()
        backend.no_padding()
        if isinstance(backend.model, tokenizers.models.BPE | tokenizers.models.Unigram):
            backend.model._resize_cache(CACHED_WORDS)
        self._backend = backend
        self._pieces = PieceEncoder(backend)
        # One int object for each id, which all prompts share. A new one for each token would take 32 bytes more.
        self._shared_ids = list(range(backend.get_vocab_size(with_added_tokens=True)))
        self._prefix_ids, self._suffix_ids = _special_ids_around(backend)
        self.pair_template = PairTemplate.of(backend, gives_token_types(config))
        self._templates = {name: ChatTemplate(source) for name, source in templates.items()}
        self._token_bytes: dict[int, bytes] = {}
        self._decoder_json = backend.decoder.__getstate__().decode() if backend.decoder else ""

        self.chat_template = templates.get("default")
        self.special_tokens_map = {role: token.content for role, token in named_tokens(config).items()}
        self._truncation_side: str = config.get("truncation_side") or "right"
        self._max_length: int | None = config.get("model_max_length", config.get("max_len"))
        self.bos_token, self.bos_token_id = self._special("bos_token")
        self.eos_token, self.eos_token_id = self._special("eos_token")
        self.pad_token, self.pad_token_id = self._special("pad_token")
        self.unk_token, self.unk_token_id = self._special("unk_token")
        self.all_special_ids = sorted(i for i, token in backend.get_added_tokens_decoder().items() if token.special)
        self.special_ids = frozenset(self.all_special_ids)
        self.vocab_size: int = backend.get_vocab_size(with_added_tokens=False)

    @classmethod
    def load(cls, folder: Path | str, chat_template: str | None = None) -> "Tokenizer":
        """`chat_template` is a template or the path of one; it replaces the model's own."""
        folder = Path(folder)
        if not (folder / "tokenizer.json").is_file():
            raise TokenizerError(f"{folder} has no tokenizer.json", "name a model that has one")
        try:
            backend = tokenizers.Tokenizer.from_buffer((folder / "tokenizer.json").read_bytes().removeprefix(BOM_UTF8))
            config = read_config(folder, backend)
            configure(backend, config)
        except StartupError:
            raise
        except Exception as error:  # the `tokenizers` library raises plain `Exception`
            raise StartupError(f"Can't read the tokenizer in {folder}: {error}") from error
        return cls(backend, config, find_templates(folder, config, chat_template))

    def __len__(self) -> int:
        return int(self._backend.get_vocab_size(with_added_tokens=True))

    def __call__(self, text: str | Sequence[str], **options: Any) -> Encoded:
        if isinstance(text, str):
            ids = self.encode(text, **options)
            return Encoded(input_ids=ids, attention_mask=[1] * len(ids))
        rows = [self.encode(one, **options) for one in text]
        return Encoded(input_ids=rows, attention_mask=[[1] * len(ids) for ids in rows])

    def encode(
        self,
        text: str,
        add_special_tokens: bool = True,
        truncation: bool = False,
        max_length: int | None = None,
        truncation_side: str | None = None,
    ) -> list[int]:
        ids = list(chain.from_iterable(self._encode(text)))
        prefix, suffix = (self._prefix_ids, self._suffix_ids) if add_special_tokens else ([], [])
        max_length = self._max_length if max_length is None else max_length
        if truncation and max_length is not None:
            # The library's own truncation is avoided: it keeps all that it cuts off, and holds the GIL to copy that.
            kept = min(max(max_length - len(prefix) - len(suffix), 0), len(ids))
            ids = ids[len(ids) - kept :] if (truncation_side or self._truncation_side) == "left" else ids[:kept]
        ids[:0] = prefix
        ids += suffix
        return ids

    def encode_unspaced(self, text: str) -> list[int]:
        """Its tokens in mid-text, without the space that some tokenizers put before every text.

        They put none after a line break, so one is added and its tokens are removed. Empty if it joins the text.
        """
        line_break, tokens = (self.encode(each, add_special_tokens=False) for each in ("\n", "\n" + text))
        return tokens[len(line_break) :] if tokens[: len(line_break)] == line_break else []

    def has_more_tokens(self, text: str, tokens: int) -> bool:
        """Whether `text` has more than `tokens` tokens. It stops tokenizing as soon as the count is exceeded."""
        return any(count > tokens for count in accumulate(map(len, self._encode(text))))

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        ids = [int(token) for token in token_ids] if isinstance(token_ids, Iterable) else [token_ids]
        if len(ids) >= LONG_TEXT:  # only the library's batch calls release the GIL
            return str(self._backend.decode_batch([ids], skip_special_tokens=skip_special_tokens)[0])
        return str(self._backend.decode(ids, skip_special_tokens=skip_special_tokens))

    def batch_decode(self, rows: Iterable[Iterable[int]], skip_special_tokens: bool = False) -> list[str]:
        return [self.decode(row, skip_special_tokens) for row in rows]

    def tokenize(self, text: str, add_special_tokens: bool = False) -> list[str]:
        return [self._backend.id_to_token(token) or "" for token in self.encode(text, add_special_tokens)]

    def convert_ids_to_tokens(self, ids: int | Iterable[int]) -> Any:
        if isinstance(ids, Iterable):
            return [self._backend.id_to_token(token) for token in ids]
        return self._backend.id_to_token(ids)

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        if not isinstance(tokens, str):
            return [self.convert_tokens_to_ids(token) for token in tokens]
        found = self._backend.token_to_id(tokens)
        return self.unk_token_id if found is None else found

    def get_vocab(self) -> dict[str, int]:
        return dict(self._backend.get_vocab(with_added_tokens=True))

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        *,
        tokenize: bool = True,
        return_dict: bool = False,
        chat_template: str | None = None,
        truncation: bool = False,
        max_length: int | None = None,
        padding: bool | str = False,
        return_tensors: str | None = None,
        **options: Any,
    ) -> Any:
        """Returns token ids, or text if not `tokenize`, or an `Encoded` if `return_dict`.

        A list of conversations gives a list of those. `options` go to `ChatTemplate.render`.
        """
        if return_tensors is not None:
            raise invalid("return_tensors", "None: the engine takes lists of token ids", return_tensors)
        if padding not in (False, True, "longest", "do_not_pad"):  # these do nothing to a single conversation
            raise invalid("padding", "False: the engine takes no padding", padding)
        if truncation and max_length is None:
            raise invalid("max_length", "given with truncation", max_length)
        name = chat_template or ("tool_use" if options.get("tools") and "tool_use" in self._templates else "default")
        template = self._templates.get(name) or (ChatTemplate(chat_template) if chat_template else None)
        if template is None:
            message = "This model has no chat template: give one with --chat-template, or send a plain prompt"
            raise VLLMValidationError(message, parameter="messages")
        options = self.special_tokens_map | options
        render = partial(template.render, **options)
        text = [*map(render, conversation)] if conversation and is_several_chats(conversation) else render(conversation)
        if not tokenize:
            return text
        # A template writes the special tokens that its model needs, so the tokenizer must add none.
        encoded = self(text, add_special_tokens=False, truncation=truncation, max_length=max_length)
        return encoded if return_dict else encoded.input_ids

    def token_bytes(self, token: int) -> bytes:
        """The bytes that a token adds when it follows other text. They may be only part of a UTF-8 character."""
        found = self._token_bytes.get(token)
        if found is None:
            found = self._token_bytes[token] = self._find_token_bytes(token)
        return found

    def token_text(self, token: int) -> str:
        """`token_bytes` as text, with U+FFFD in place of an incomplete character."""
        return self.token_bytes(token).decode(errors="replace")

    def _encode(self, text: str) -> Iterator[list[int]]:
        is_short, shared = len(check_text("prompt", text)) < LONG_TEXT, self._shared_ids
        runs = [self._backend.encode(text, add_special_tokens=False).ids] if is_short else self._pieces.encode(text)
        for ids in runs:
            # If the vocabulary's ids have gaps, its highest ones are beyond the shared list.
            yield [shared[token] if token < len(shared) else token for token in ids]

    def _find_token_bytes(self, token: int) -> bytes:
        piece: str | None = self._backend.id_to_token(token)
        if piece is None:  # a model may have more ids than its tokenizer, as padding
            return b""
        if '"ByteLevel"' in self._decoder_json:
            return bytes(map(_BYTE_OF.__getitem__, piece)) if set(piece) <= _BYTE_OF.keys() else piece.encode()
        if '"ByteFallback"' in self._decoder_json and (byte := _FALLBACK_BYTE.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        # Other decoders drop the space that starts a text, so the token is decoded after another one.
        before = self.encode("a", add_special_tokens=False)
        return self.decode([*before, token]).removeprefix(self.decode(before)).encode()

    def _special(self, role: str) -> tuple[str | None, int | None]:
        token = self.special_tokens_map.get(role)
        return token, None if token is None else self._backend.token_to_id(token)


def _special_ids_around(backend: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer adds before a text (such as BOS), and those that it adds after."""
    encoding = backend.encode("a")
    own = [index for index, is_added in enumerate(encoding.special_tokens_mask) if not is_added]
    return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else (encoding.ids, [])


def is_several_chats(given: object) -> bool:
    return isinstance(given, list | tuple) and all(isinstance(one, list | tuple) for one in given)


def check_text(name: str, text: object) -> str:
    """Refuses what is not a string that UTF-8 can encode. JSON can carry a lone surrogate, which UTF-8 can't."""
    if not isinstance(text, str):
        raise invalid(name, "a string", text)
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise invalid(name, "valid Unicode, with no lone surrogate", text[error.start]) from None
    return text
