"""`download_dir`, `hf_token` and `tokenizer_revision`, against a small hub on loopback."""

import pytest

from asyncllm import AsyncEngineArgs, AsyncLLM, StartupError
from tests.checkpoints import test_hub
from tests.checkpoints.test_hub import NAME

hub = test_hub.hub


def test_every_file_goes_to_the_folder_and_every_call_has_the_token(hub, tmp_path):
    def start(**more):
        hub.requests.clear()
        AsyncLLM(NAME, download_dir=tmp_path / "mine", hf_token="hf_secret\n", **more).shutdown()
        return hub.requests

    assert start()
    assert hub.tokens == {"Bearer hf_secret"}
    assert list((tmp_path / "mine").glob("*/snapshots/*/model.safetensors"))
    assert not (tmp_path / "cache").exists()
    assert start() == []
    assert any(path.endswith("/other") for path in start(tokenizer_revision="other"))


@pytest.mark.parametrize("token", ["hf_secret\nx", "hf_secret é", ["hf_secret"]])
def test_a_token_is_never_quoted(token):
    args = AsyncEngineArgs("mine", hf_token=token)
    with pytest.raises(StartupError, match="hf_token") as raised:
        args.check()
    assert "secret" not in f"{raised.value} {args}"
