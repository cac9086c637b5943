from tests.mutate.guard import Guard

GGUF = "asyncllm/checkpoints/gguf/"
TESTS = "tests/checkpoints/test_gguf_vocabulary.py::"
REFUSED = TESTS + "test_malformed_metadata_is_refused_in_one_line"
SENTENCEPIECE = TESTS + "test_sentencepiece_merges_and_spaces"
ONE_BOS = TESTS + "test_a_conversation_starts_with_one_bos"

# fmt: off
GUARDS = [
    Guard("vocabulary-merge-result", GGUF + "merges.py", " or left + right not in ids", "",
          REFUSED + "[unknown result]"),
    Guard("vocabulary-long-token", GGUF + "merges.py", "len(texts[0]) > MAX_TOKEN_LENGTH", "False", REFUSED + "[long]"),
    Guard("vocabulary-scores", GGUF + "merges.py", "min(scores) < max(scores)", "False", SENTENCEPIECE),
    Guard("vocabulary-no-scores", GGUF + "merges.py", "min(scores) < max(scores)", "True", SENTENCEPIECE),
    Guard("vocabulary-twice", GGUF + "token_list.py", "if count > 1", "if False", REFUSED + "[twice]"),
    Guard("vocabulary-id-range", GGUF + "token_list.py", "0 <= index < len", "index < len", REFUSED + "[negative id]"),
    Guard("vocabulary-padding", GGUF + "token_list.py", ', f"[PAD{index}]")', ",)",
          TESTS + "test_padding_has_no_text_and_moves_no_id"),
    Guard("vocabulary-missing-byte", GGUF + "vocabulary.py", "if byte not in tokens.ids", "if False",
          TESTS + "test_smollm2_has_the_tokens_of_its_tokenizer_json"),
    Guard("vocabulary-first-space", GGUF + "vocabulary.py", '(" ", "first"), ', "", SENTENCEPIECE),
    Guard("vocabulary-literal", GGUF + "vocabulary.py", "if is_misread else", "if False else",
          TESTS + "test_an_added_token_that_looks_like_a_byte_is_text"),
    Guard("vocabulary-padding-word", GGUF + "vocabulary.py", " if _MARKER.fullmatch(text)", "",
          TESTS + "test_a_marker_is_special_whatever_its_type_but_a_word_that_pads_is_not"),
    Guard("vocabulary-lost-bos", GGUF + "vocabulary.py", "* lacks_bos", "* 0", ONE_BOS),
    Guard("vocabulary-double-bos", GGUF + "vocabulary.py", " and bos not in source", "", ONE_BOS),
]
# fmt: on
