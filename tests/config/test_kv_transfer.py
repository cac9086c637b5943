"""vLLM's and LMCache's settings, as they become ours."""

import json
import os

import pytest

from asyncllm import AsyncEngineArgs, AsyncLLM, KVTransferConfig, StartupError
from tests.engine.helpers import random_prompt, run

V1 = {"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"}
MP = {"kv_connector": "LMCacheMPConnector", "kv_role": "kv_both"}
HOST_TIER = f"mem://?max_size={5 * 2**30}"
YAML = """\
# Café
chunk_size: 512
local_cpu: true
max_local_cpu_size: 0.5
local_disk: "file:///kv/café #1/"
max_local_disk_size: 2
remote_url: "redis://:hunter2@127.0.0.1:1"
remote_serde: "naive"
"""
TIERS = [f"mem://?max_size={2**29}", f"file:///kv/caf%C3%A9%20%231?max_size={2**31}", "redis://:hunter2@127.0.0.1:1"]


@pytest.fixture
def resolve(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("LMCACHE_")]:
        monkeypatch.delenv(name)

    def resolve(config=V1, file=None, extra=None, flags=(), **variables):
        if file is not None:
            (path := tmp_path / "lmcache.yaml").write_bytes(file.encode() if isinstance(file, str) else file)
            variables["CONFIG_FILE"] = str(path)
        for name, value in variables.items():
            monkeypatch.setenv(f"LMCACHE_{name}", value)
        config = config if extra is None else config | {"kv_connector_extra_config": extra}
        args = AsyncEngineArgs("model", kv_transfer_config=config, **dict(flags))
        assert "hunter2" not in repr(args)
        args.check()
        assert "hunter2" not in repr(args)
        return args

    return resolve


@pytest.mark.parametrize("role", ["kv_both", "kv_producer", "kv_consumer"])
@pytest.mark.parametrize("form", [dict, json.dumps, lambda fields: KVTransferConfig(**fields)])
def test_each_form_and_role_with_lmcaches_defaults(resolve, form, role, caplog):
    assert resolve(form(V1 | {"kv_role": role})) == AsyncEngineArgs("model", kv_store=[HOST_TIER], kv_role=role)
    assert resolve(form(MP | {"kv_role": role})).kv_stores == ["lmcache://localhost:5555"]
    assert not caplog.text


@pytest.mark.parametrize(
    "file",
    [
        YAML,
        YAML.replace("\n", "\r\n").encode("utf-8-sig"),
        YAML.encode("utf-16"),
        YAML.replace("512", '"512"').replace("true", "'True'").replace("size: 2", "size: 2.0  # GB"),
        f"---\n{YAML}---\n",
        YAML.replace(": ", ":\N{NO-BREAK SPACE}").replace("\n", "\n\N{NO-BREAK SPACE}"),
    ],
    ids=["plain", "notepad", "powershell", "quoted", "markers", "pasted"],
)
def test_the_file_as_people_save_it(resolve, file, caplog):
    args = resolve(file=file)
    assert (args.kv_stores, args.kv_chunk_size) == (TIERS, 512)
    assert not caplog.text


def test_variables_beat_the_file_and_the_extra_config_beats_both(resolve):
    variables = {"CHUNK_SIZE": "128", "LOCAL_CPU": "False\r", "LOCAL_DISK": "None", "REMOTE_URL": '"lm://127.0.0.1:2"'}
    args = resolve(file=YAML, extra={"lmcache.chunk_size": 64}, **variables)
    assert (args.kv_stores, args.kv_chunk_size) == (["lm://127.0.0.1:2"], 64)


@pytest.mark.parametrize(
    ("settings", "stores"),
    [
        ({"config": MP, "extra": {"lmcache.mp.host": "tcp://h", "lmcache.mp.port": 7}}, ["lmcache://h:7"]),
        ({"config": MP, "extra": {"lmcache.mp.server_urls": ["h:7", "i:8"]}}, ["lmcache://h:7"]),
        ({"REMOTE_URL": "redis-cluster://:a,b@h:1,i:2"}, [HOST_TIER, "redis://:a,b@h:1?cluster=true"]),
        ({"REMOTE_URL": "fs://localhost:0/kv"}, [HOST_TIER, "file:///kv"]),
        ({"LOCAL_DISK": "/kv", "MAX_LOCAL_CPU_SIZE": "0"}, []),
        ({"config": None, "REMOTE_URL": "lm://h:1"}, []),
    ],
)
def test_stores(resolve, settings, stores):
    assert resolve(**settings).kv_stores == stores


def test_one_warning_names_what_has_no_effect_and_quotes_no_value(resolve, caplog):
    file = YAML + "cache_policy: LFU\nchunk_sise: 1\nenable_pd: false\nextra_config: {password: hunter2}\n"
    config = V1 | {"kv_load_failure_policy": "fail", "kv_parallel_size": 1}
    resolve(config, file, {"secret": "hunter2"}, REMOTE_SERDE="cachegen", TRACK_USAGE="0")
    (record,) = caplog.records
    named = {entry.split()[0] for entry in record.args[0].split(", ")}
    assert named == {
        *("cache_policy", "chunk_sise", "extra_config", "secret"),
        *("LMCACHE_REMOTE_SERDE", "kv_load_failure_policy"),
    }
    assert "hunter2" not in caplog.text


def test_sharing_takes_lmcaches_hash(resolve):
    args = resolve(file=YAML + "pre_caching_hash_algorithm: sha256_cbor", flags={"kv_share_with_vllm": True})
    assert args.kv_hash_algorithm == "sha256_cbor"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"config": {"kv_connector": "NixlConnector"}}, "LMCacheConnectorV1 or LMCacheMPConnector"),
        ({"config": {"kv_role": "kv_both"}}, "kv_connector must be"),
        ({"config": V1 | {"kv_role": "both"}}, "kv_role must be"),
        ({"config": "{'password': 'hunter2'}"}, "not valid JSON"),
        ({"config": "[]"}, "must be an object"),
        ({"extra": ["hunter2"]}, "must be an object"),
        ({"flags": {"kv_store": "mem://"}}, "kv_store is also set"),
        ({"CONFIG_FILE": "/no/such/file"}, "can't read LMCACHE_CONFIG_FILE"),
        ({"file": 'remote_url: "redis://:hunter2@h'}, "at line 1"),
        ({"file": "a:\n\tb: 1"}, "not valid YAML at line 2, column 1"),
        ({"file": f"```yaml\n{YAML}```"}, "not valid YAML at line 1, column 1"),
        ({"file": YAML.encode("cp1252")}, r"lmcache.yaml\) is not text in UTF-8: invalid .* byte at position 5"),
        ({"file": "\N{NO-BREAK SPACE}chunk_size: 512".encode("utf-16")}, "has a no-break space"),
        ({"file": "remote_url=redis://:hunter2@h"}, "one YAML mapping"),
        ({"file": b"\0\1\2"}, "not text"),
        ({"file": "remote_url: {a: b}"}, "a plain value"),
        ({"file": "max_local_cpu_size: 1,5"}, r"max_local_cpu_size \(in LMCACHE_CONFIG_FILE\) must be a number"),
        ({"MAX_LOCAL_CPU_SIZE": "1e999"}, "LMCACHE_MAX_LOCAL_CPU_SIZE must be a number"),
        ({"CHUNK_SIZE": "25.6"}, "positive integer"),
        ({"LOCAL_CPU": "maybe"}, "true or false"),
        ({"REMOTE_URL": "s3://a:hunter2@bucket"}, "LMCACHE_REMOTE_URL can't be used"),
        ({"config": MP, "extra": {"lmcache.mp.host": "ipc:///x"}}, "tcp://"),
        ({"REMOTE_SERDE": "cachegen", "flags": {"kv_share_with_vllm": True}}, "must be naive"),
    ],
)
def test_a_bad_setting_is_named_in_one_line(resolve, settings, cause):
    with pytest.raises(StartupError, match=cause) as raised:
        resolve(**settings)
    assert "hunter2" not in str(raised.value)
    assert "\n" not in str(raised.value)


async def test_a_vllm_program_fills_the_store_that_lmcaches_variables_name(resolve, tiny_model, mock_server):
    resolve(REMOTE_URL=mock_server.url, CHUNK_SIZE="32")
    args = AsyncEngineArgs(tiny_model, kv_transfer_config=KVTransferConfig(**V1))
    async with AsyncLLM.from_engine_args(args) as llm:
        await run(llm, random_prompt(100))
    assert len(mock_server.chunks) == 3
