"""GGUF models from the small hub of test_hub.py."""

import pytest
from huggingface_hub import constants, hf_hub_download

from asyncllm import AsyncLLM, StartupError
from asyncllm.checkpoints.gguf_lookup import find_gguf
from asyncllm.checkpoints.hub_access import DEFAULT_ACCESS
from asyncllm.models.stored import FolderModel, GgufModel, find_model
from tests.checkpoints.test_hub import NAME, hub
from tests.gguf_files import write_tiny_gguf

__all__ = ["hub"]

SINGLE = ["mmproj-F16.gguf", "m-BF16.gguf", "m.f16.gguf", "m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf", "m-Q4_K.gguf"]
SPLITS = [f"Q8_0/m-Q8_0-0000{number}-of-00003.gguf" for number in (1, 2, 3)]


@pytest.fixture(scope="module")
def gguf_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    write_tiny_gguf(folder / "Q8_0/m-Q8_0.gguf", split_max_tensors=8)
    content = write_tiny_gguf(folder / "whole.gguf").read_bytes()
    return dict.fromkeys(SINGLE, content) | {name: (folder / name).read_bytes() for name in SPLITS}


def downloaded(hub):
    names = {path.partition("/resolve/")[2].partition("/")[2] for path in hub.requests}
    return sorted(name for name in names if name.endswith((".gguf", ".safetensors")))


@pytest.mark.parametrize(
    ("name", "files"),
    [
        (":Q4_K_M", ["m-Q4_K_M.gguf"]),
        (":UD-Q4_K_M", ["m-UD-Q4_K_M.gguf"]),
        (":q4_k", ["m-Q4_K.gguf"]),
        (":F16", ["m.f16.gguf"]),
        (":Q8_0", SPLITS),
        ("/m-BF16.gguf", ["m-BF16.gguf"]),
        (f"/{SPLITS[1]}", SPLITS),
        ("", ["m-Q4_K_M.gguf"]),
    ],
)
def test_only_the_named_model_is_fetched_and_then_the_hub_is_not_asked_again(hub, gguf_files, name, files):
    hub.files = gguf_files
    assert find_model(NAME + name).read_config().layers == 2
    assert downloaded(hub) == files
    hub.requests.clear()
    assert find_model(NAME + name).read_config().layers == 2
    assert not hub.requests


@pytest.mark.parametrize(("files", "chosen"), [(SINGLE[:2] + SPLITS, SPLITS), (SINGLE[:2], SINGLE[1:2])])
async def test_without_a_tag_q8_0_is_next_and_then_any_model(hub, gguf_files, tmp_path, files, chosen):
    """Such a repository often has a config.json too."""
    hub.files = {name: gguf_files[name] for name in files} | {"config.json": hub.files["config.json"]}
    async with AsyncLLM(NAME, device="cpu", download_dir=tmp_path / "own"):
        assert downloaded(hub) == chosen
    assert len(list((tmp_path / "own").rglob("*.gguf"))) == len(chosen)


def test_a_repository_with_both_gives_safetensors_unless_told(hub, gguf_files):
    hub.files |= gguf_files
    assert isinstance(find_model(NAME, load_format="gguf"), GgufModel)
    assert downloaded(hub) == ["m-Q4_K_M.gguf"]
    model = find_model(NAME)
    assert isinstance(model, FolderModel)
    assert model.load_tokenizer().eos_token == "<|im_end|>"


@pytest.mark.parametrize("name", [":F16", "/m.f16.gguf", ""])
def test_a_file_that_another_program_cached_serves_offline(hub, gguf_files, monkeypatch, name):
    hub.files = gguf_files
    hf_hub_download(NAME, "m.f16.gguf")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_model(NAME + name).read_config().layers == 2
    with pytest.raises(StartupError, match="HF_HUB_OFFLINE is set"):
        find_model(f"{NAME}:Q8_0")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (":Q6_K", "has no GGUF file for 'Q6_K'; it has 'Q8_0/m-Q8_0-00001-of-00003.gguf', 'm-BF16.gguf'"),
        (":Q4", "has no GGUF file for 'Q4'"),
        ("/typo.gguf", "has no GGUF file for 'typo.gguf'"),
        (":Q8_0", f"split {SPLITS[2]} is missing"),
    ],
)
def test_a_name_that_matches_no_whole_model_downloads_nothing(hub, gguf_files, name, cause):
    hub.files = {file: content for file, content in gguf_files.items() if file != SPLITS[2]}
    with pytest.raises(StartupError, match=cause):
        find_gguf(NAME + name, None, DEFAULT_ACCESS)
    assert not downloaded(hub)


def test_a_gated_repository_gives_its_own_address(hub, gguf_files):
    hub.files, hub.refusal = gguf_files, ("/resolve/", 403, "GatedRepo")
    with pytest.raises(StartupError, match=f"/{NAME}, then"):
        find_model(f"{NAME}:Q4_K_M")
