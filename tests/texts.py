"""Varied texts, on which two tokenizers that differ at all are likely to show it."""

import inspect
import random
import string
import textwrap

SENTENCES = [
    "I'm sure they'll say it's what we've done, DON'T you? He'D 'sing' O'Reilly's 'Tis y'all're",
    "In 1999, 1234567 of 3.14159 cost $1,000.50 or 12%;  7 ²³ ½ ٣٤٥ ४२ Ⅻ 0x1F",
    "Größe, déjà vu, mañana, İstanbul, Łódź, tiếng Việt",
    "Привет, МИР! Ελληνικά και ΑΘΗΝΑ. Հայերեն ქართული",
    "漢字と、ひらがなとカタカナ。我想在2025年买苹果\uff01한국어 문장입니다",
    "مرحبا بالعالم؟ שלום עולם नमस्ते दुनिया สวัสดีครับ বাংলা தமிழ் ខ្មែរ",
    "😀😀 👩‍👩‍👧‍👦 🇫🇷 ✅❤️ \U0001d4b3\U0001d502 ∑∫≠ €™ — “quoted” … ▁",
    "camelCaseHTTPServer snake_case ALLCAPS path/to//file.txt https://example.com/a?b=c#d",
    'if (x->y != 0 && z <= 1) {\r\n\treturn "a\\n";/\n/ }\r\n\r\n',
]
SPACES = [" ", "  ", "   ", " " * 17, " " * 40, "\t", "\t\t", "\n", "\n\n", "\n\n\n", "\r\n", " \n ", "\xa0", "\u3000"]
ODD = ["\0", "\x04", "\x0b", "\x1c", "\x7f", "\x85", "\xad", "\u200b", "\u2028", "\ufeff", "\ufffd", "\U000f0000"]
CODE = inspect.getsource(textwrap)


def varied_texts(count, markers=()):
    """Some fixed texts, and `count` seeded mixtures of their parts with `markers`, such as special tokens."""
    rng = random.Random(count)

    def part_of(text):
        start = rng.randrange(len(text))
        return text[start : start + rng.randrange(1, 30)]

    makers = [
        lambda: part_of(rng.choice(SENTENCES)),
        lambda: part_of(CODE),
        lambda: rng.choice(SPACES),
        lambda: rng.choice([*ODD, *markers, *markers]),
        lambda: "".join(rng.choices(string.printable, k=rng.randrange(8))),
        lambda: "".join(rng.choices(string.digits, k=rng.randrange(8))),
        lambda: rng.choice(string.printable) * rng.randrange(12),
    ]
    mixtures = ["".join(rng.choice(makers)() for _ in range(rng.randrange(1, 10))) for _ in range(count)]
    return ["", *SENTENCES, *SPACES, *markers, CODE, *mixtures]
