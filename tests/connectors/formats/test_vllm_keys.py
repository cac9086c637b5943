"""Shared keys, against those that LMCache 0.5.6 made with vLLM 0.35."""

import pytest

from asyncllm import AsyncEngineArgs, StartupError
from asyncllm.connectors.formats.vllm import VllmFormat
from asyncllm.connectors.formats.vllm_keys import prefix_of
from asyncllm.connectors.formats.vllm_stores import shared_name
from tests.connectors.support import SPEC
from tests.servers import CLOSED_ADDRESS

TOKENS = [(i * 7919 + 13) % 50000 for i in range(600)]
WIDE = SPEC._replace(shape=(2, 30, 256, 192))
SECOND = range(256, 512)


def names(algorithm, salt=None, spec=WIDE):
    keys = VllmFormat(spec, "org/model", algorithm).keys(TOKENS, salt)
    return [shared_name("org/model", spec, keys.of(span)) for span in (range(256), SECOND)]


@pytest.mark.parametrize(
    ("algorithm", "seed", "hashes"),
    [
        ("builtin", "0", ["-3d98df08b2d6afcb", "5942f31a8881f44c"]),
        ("sha256_cbor", "0", ["2a753a5b2d054d86", "acc6af61799fb315"]),
        ("sha256_cbor", None, ["abb56178a8999b99", "6f5deb75cf783c8f"]),
        ("sha256", "0", ["4cb8c0fe8a107363", "faa92cd1148b7ac5"]),
        ("xxhash_cbor", "0", ["c688476fc5237c3", "412477299cc2b76b"]),
    ],
)
def test_keys_are_lmcaches(monkeypatch, algorithm, seed, hashes):
    monkeypatch.setenv("PYTHONHASHSEED", seed or "")
    if seed is None:
        monkeypatch.delenv("PYTHONHASHSEED")
    assert names(algorithm) == [f"org/model@1@0@{each}@bfloat16" for each in hashes]


def test_salts_and_dtypes_share_no_name():
    others = [names("sha256", salt) for salt in (None, "a", "b", "@\0" * 200)]
    others += [names("sha256", spec=WIDE._replace(dtype=dtype)) for dtype in ("float16", "float32")]
    assert len({name for pair in others for name in pair}) == 12


def test_keys_follow_a_growing_prompt_and_keep_a_common_start_once():
    chunk_format, tokens = VllmFormat(WIDE, "org/model", "sha256"), TOKENS[:511]
    growing, whole = chunk_format.keys(tokens, None), chunk_format.keys(TOKENS, None)
    with pytest.raises(IndexError):
        growing.of(SECOND)
    tokens.append(TOKENS[511])
    assert growing.of(SECOND) == whole.of(SECOND)
    assert prefix_of(growing.of(SECOND)) is prefix_of(whole.of(SECOND))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"kv_store": None}, "it takes an lm://"),
        ({"kv_store": ["mem://", "file:///kv"]}, "it takes an lm://"),
        ({"kv_hash_algorithm": "builtin"}, "PYTHONHASHSEED=0"),
        ({"kv_hash_algorithm": "xxhash_cbor"}, "PYTHONHASHSEED=0"),
        ({"kv_hash_algorithm": "md5"}, "one of builtin"),
        ({"model": "org/model@main"}, "can't hold the model name"),
        ({"model": "é" * 60}, "119 bytes, not 120"),
    ],
)
def test_what_could_never_share_is_refused(monkeypatch, change, cause):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    sound = {"model": "m" * 119, "kv_store": f"lm://{CLOSED_ADDRESS}", "kv_hash_algorithm": "sha256"}
    AsyncEngineArgs(**sound, kv_share_with_vllm=True).check()
    with pytest.raises(StartupError, match=cause):
        AsyncEngineArgs(**sound | change, kv_share_with_vllm=True).check()
