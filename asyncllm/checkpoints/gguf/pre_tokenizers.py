"""How each byte-level vocabulary splits a text into words. A GGUF file only names that, in `tokenizer.ggml.pre`.

Where llama.cpp is known to depart from what a model was trained with, this follows the training: llama.cpp never
normalizes, and in Tekken's and GPT-4o's patterns it knows only ASCII's capitals and takes no accent for a letter.
"""

from typing import NamedTuple

from asyncllm.text.tokenizer_config import QWEN3_5_WORDS


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces that the one before it left
    nfc: bool = False  # the text is first put into Unicode's composed form
    ignore_merges: bool = False  # a word that is a token becomes that token, even if no merges lead to it
    adds_bos: bool = False  # unless the file says otherwise


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _like_gpt4(number: str) -> str:
    word, punctuation = rf"{_LEAD}\p{{L}}+", r" ?[^\s\p{L}\p{N}]+[\r\n]*"
    return "|".join((_CONTRACTION, word, number, punctuation, _SPACES))


def _cased_words(ending: str, upper: str = _UPPER, lower: str = _LOWER) -> str:
    """A capital letter after a small one starts a new word."""
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


def _like_gpt4o(number: str, ending: str = "") -> str:
    return "|".join((_cased_words(ending), number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES))


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_GPT4 = _like_gpt4(_THREE_DIGITS)
_QWEN = _like_gpt4(_DIGIT)
_LINE = r"(?:\r?\n)+(?:[^\r\n]+|\r(?!\n))*"  # with the line ends that come before it
_KIMI_WORDS = _cased_words(f"{_CONTRACTION}?", *(rf"[{letters}&&[^\p{{Han}}]]" for letters in (_UPPER, _LOWER)))
_KIMI = "|".join((r"\p{Han}+", _KIMI_WORDS, _THREE_DIGITS, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES))

_DEEPSEEK_SCRIPTS = r"[\x{0800}-\x{9FA5}\x{AC00}-\x{D7FF}]+"
# Its words are made of the letters that have a case, except for these.
_DEEPSEEK_OMITS = (
    r"\x{0560}-\x{0588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C8A}\x{2D00}-\x{2D2D}\x{A790}-\x{AB68}\x{10570}-\x{105BC}"
    r"\x{10D50}-\x{10D85}\x{16E40}-\x{1DFFF}"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_DEEPSEEK_OMITS}]]+",
    r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]+",
    r"\s+$",
    _DEEPSEEK_SCRIPTS,
    r"\p{N}+",
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _DIGIT)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+",
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)

_NAMES = {
    "gpt-2 phi-2 gigachat mellum a.x-4.0 trillion exaone4 granite-docling": PreTokenizer((_GPT2,)),
    "mpt olmo": PreTokenizer((_GPT2,), nfc=True),
    "smollm starcoder refact codeshell minerva-7b": PreTokenizer((_DIGIT, _GPT2)),
    "command-r": PreTokenizer((_DIGIT, _GPT2), nfc=True),
    "dbrx chatglm-bpe": PreTokenizer((_GPT4,)),
    "llama-bpe llama3 llama-v3 falcon3 midm-2.0 lfm2": PreTokenizer((_GPT4,), ignore_merges=True, adds_bos=True),
    # The converter names Llama 3's vocabulary smaug-bpe where it adds no BOS, as in SmolLM3.
    "smaug-bpe glm4 glm5": PreTokenizer((_GPT4,), ignore_merges=True),
    "stablelm2 megrez kormo": PreTokenizer((_QWEN,)),
    "qwen2 deepseek-r1-qwen f2llmv2": PreTokenizer((_QWEN,), nfc=True),
    "laguna": PreTokenizer((_LINE, _QWEN)),
    "qwen35": PreTokenizer((QWEN3_5_WORDS,), nfc=True),
    "tekken pixtral": PreTokenizer((_like_gpt4o(_DIGIT),), ignore_merges=True, adds_bos=True),
    "gpt-4o llama4": PreTokenizer((_like_gpt4o(_THREE_DIGITS, f"{_CONTRACTION}?"),), ignore_merges=True),
    "kimi-k2": PreTokenizer((_KIMI,), ignore_merges=True),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
    "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER),
    "deepseek-v3": PreTokenizer(_DEEPSEEK_V3),
}
PRE_TOKENIZERS = {name: pre_tokenizer for names, pre_tokenizer in _NAMES.items() for name in names.split()}
