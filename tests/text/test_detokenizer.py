import random

import pytest

from asyncllm.text.detokenizer import Detokenizer
from asyncllm.types.sampling_params import SamplingParams


def run(tokenizer, tokens, **params):
    detokenizer = Detokenizer(tokenizer, SamplingParams(max_tokens=None, **params))
    deltas = []
    for token in tokens:
        deltas.append(detokenizer.push(token))
        if detokenizer.stop_reason is not None:
            break
    return [*deltas, detokenizer.flush()], detokenizer.stop_reason


def spell(tokenizer, text):
    """One token a byte."""
    singles = {tokenizer.token_bytes(token): token for token in range(min(len(tokenizer), 300))}
    return [singles[bytes([byte])] for byte in text.encode()]


def test_a_character_is_released_only_when_whole(any_tokenizer):
    deltas, _ = run(any_tokenizer, spell(any_tokenizer, "é猫🙂"))
    assert deltas == ["", "é", "", "", "猫", "", "", "", "🙂", ""]


def test_an_answer_that_ends_inside_a_character_ends_with_the_replacement(any_tokenizer):
    deltas, _ = run(any_tokenizer, spell(any_tokenizer, "é🙂")[:-1])
    assert deltas == ["", "é", "", "", "", "\ufffd"]


@pytest.mark.parametrize("skip", [True, False])
def test_any_tokens_give_what_the_tokenizer_decodes(byte_level, skip):
    rng = random.Random(0)
    every = list(range(len(byte_level) + 10))  # with the ids of a padded vocabulary
    for tokens in [every, *([rng.randrange(300) for _ in range(30)] for _ in range(300))]:
        deltas, _ = run(byte_level, tokens, skip_special_tokens=skip)
        assert "".join(deltas) == byte_level.decode(tokens, skip_special_tokens=skip)


def test_sentencepiece_text_continues_its_prompt(sentencepiece):
    rng = random.Random(0)
    prompt = sentencepiece.encode("c")
    for _ in range(200):
        tokens = sentencepiece.encode("".join(rng.choices(["a", "b", " ", "é", "猫", "🙂", "\n", "</s>"], k=12)))
        deltas, _ = run(sentencepiece, tokens)
        assert "c" + "".join(deltas) == sentencepiece.decode(prompt + tokens, skip_special_tokens=True)


@pytest.mark.parametrize("shown", [False, True])
def test_text_ends_at_the_first_stop_string_however_it_is_split(byte_level, shown):
    rng = random.Random(1)
    for _ in range(1000):
        text = "".join(rng.choices("ab 猫", k=20))
        stops = ["".join(rng.choices("ab 猫", k=rng.randint(1, 5))) for _ in range(rng.randint(1, 3))]
        ended = (
            (text[: end if shown else end - len(stop)], stop)
            for end in range(len(text) + 1)
            for stop in sorted(stops, key=len, reverse=True)
            if text[:end].endswith(stop)
        )
        expected = next(ended, (text, None))
        for tokens in (byte_level.encode(text), spell(byte_level, text)):
            deltas, reason = run(byte_level, tokens, stop=stops, include_stop_str_in_output=shown)
            assert ("".join(deltas), reason) == expected


def test_text_is_held_only_while_it_could_start_a_stop_string(byte_level):
    deltas, reason = run(byte_level, spell(byte_level, "xSTxS"), stop="STOP")
    assert (deltas, reason) == (["x", "", "", "STx", "", "S"], None)


def test_nothing_follows_a_stop_string(byte_level):
    space_and_half_an_emoji = byte_level.encode(" 🦒")[0]
    assert byte_level.token_text(space_and_half_an_emoji) == " \ufffd"
    assert run(byte_level, [space_and_half_an_emoji], stop=" ") == (["", ""], " ")


@pytest.mark.parametrize(("min_tokens", "text"), [(2, "x"), (3, "xaby"), (5, "xaby"), (6, "xabyab")])
def test_stop_strings_count_only_after_min_tokens(byte_level, min_tokens, text):
    deltas, _ = run(byte_level, spell(byte_level, "xabyab"), stop="ab", min_tokens=min_tokens)
    assert "".join(deltas) == text
