"""vLLM's and LMCache's settings, as they become ours."""

import json
import os

import pytest
import yaml

from asyncllm import AsyncEngineArgs, AsyncLLM, KVTransferConfig, StartupError
from tests.engine.helpers import random_prompt, run
from tests.servers import CLOSED_ADDRESS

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
PLUGINS = """\
remote_storage_plugins: [fs.fast, redis, fs]
extra_config:
  remote_storage_plugin.fs.fast.base_path: /kv/fast
  remote_storage_plugin.redis.redis_url: "rediss://:hunter2@127.0.0.1:1/2"
  fs_base_path: /kv/slow
"""
PLUGIN_TIERS = [HOST_TIER, "file:///kv/fast", "rediss://:hunter2@127.0.0.1:1/2", "file:///kv/slow"]
NATIVE = {"kv_offloading_size": 0.5}
TO_LMCACHE = {"kv_offloading_size": 4, "kv_offloading_backend": "lmcache"}
SHARING = {"kv_share_with_vllm": True}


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


def test_plugins_from_the_file_the_variables_and_the_extra_config(resolve, caplog):
    settings = yaml.safe_load(PLUGINS)
    assert resolve(extra={f"lmcache.{name}": value for name, value in settings.items()}).kv_stores == PLUGIN_TIERS
    assert resolve(file=PLUGINS).kv_stores == PLUGIN_TIERS
    variables = {"REMOTE_STORAGE_PLUGINS": "fs.fast, redis,fs,", "EXTRA_CONFIG": json.dumps(settings["extra_config"])}
    assert resolve(file="chunk_size: 256", **variables).kv_stores == PLUGIN_TIERS
    assert not caplog.text


@pytest.mark.parametrize(
    ("plugins", "extra_config", "remote_url", "stores"),
    [
        ("redis", {}, "", ["redis://localhost:6379"]),
        ("redis", {}, "redis://old", ["redis://old"]),
        ("redis", {"redis_url": "redis://new"}, "lm://old:1", ["redis://new", "lm://old:1"]),
        ("redis.a,redis.b", {"remote_storage_plugin.redis.redis_url": "redis://h"}, "", ["redis://h"]),
        (
            "redis.a,redis.b",
            {"remote_storage_plugin.redis.a.redis_url": "redis://a", "redis_url": "redis://b"},
            "",
            ["redis://a", "redis://b"],
        ),
    ],
)
def test_where_the_redis_plugin_finds_its_server(resolve, plugins, extra_config, remote_url, stores, caplog):
    args = resolve(REMOTE_STORAGE_PLUGINS=plugins, EXTRA_CONFIG=json.dumps(extra_config), REMOTE_URL=remote_url)
    assert args.kv_stores == [HOST_TIER, *stores]
    assert not caplog.text


def test_a_plugin_that_we_lack_and_its_settings_are_named(resolve, caplog):
    file = PLUGINS.replace("fs]", "fs, hfbucket.a]") + "  remote_storage_plugin.hfbucket.a.token: hunter2\n"
    assert resolve(file=file).kv_stores == PLUGIN_TIERS
    plugin, settings = caplog.messages
    assert "plug-in hfbucket.a has no effect" in plugin
    assert settings.endswith(": remote_storage_plugin.hfbucket.a.token (in extra_config)")


@pytest.mark.parametrize(
    ("settings", "stores"),
    [
        ({"config": None, "flags": NATIVE}, [f"mem://?max_size={2**29}"]),
        ({"config": None, "flags": {"kv_offloading_size": 0}}, []),
        ({"config": None, "flags": NATIVE | {"kv_store": "lm://h:1"}}, [f"mem://?max_size={2**29}", "lm://h:1"]),
        ({"config": MP, "flags": NATIVE}, [f"mem://?max_size={2**29}", "lmcache://localhost:5555"]),
        ({"config": None, "flags": TO_LMCACHE}, ["lmcache://localhost:5555"]),
        ({"config": {}, "extra": {"lmcache.mp.port": 7}, "flags": TO_LMCACHE}, ["lmcache://localhost:7"]),
        ({"config": MP, "extra": {"lmcache.mp.port": 7}, "flags": TO_LMCACHE}, ["lmcache://localhost:7"]),
    ],
)
def test_vllms_offloading_flags(resolve, settings, stores, caplog):
    args = resolve(**settings)
    assert args.kv_stores == stores
    args.check()  # as a replica does, after the command has
    assert args.kv_stores == stores
    assert not caplog.text


def test_an_offloading_backend_without_a_size_is_named(resolve, caplog):
    assert resolve(None, flags={"kv_offloading_backend": "lmcache"}).kv_stores == []
    assert "without kv_offloading_size" in caplog.text


@pytest.mark.parametrize(
    ("settings", "warns"),
    [
        *[({"config": MP, "MP_TRANSFER_MODE": mode}, False) for mode in ("auto", "engine_driven", "lmcache_driven")],
        ({"config": MP, "extra": {"lmcache.mp.mp_transfer_mode": "auto"}}, False),
        ({"config": MP, "MP_TRANSFER_MODE": "engine"}, True),
        ({"SAVE_UNFULL_CHUNK": "True"}, False),
        ({"SAVE_UNFULL_CHUNK": "False"}, False),
        ({"config": MP, "SAVE_UNFULL_CHUNK": "False", "flags": SHARING | {"kv_hash_algorithm": "sha256"}}, False),
        ({"config": MP, "SAVE_UNFULL_CHUNK": "True", "flags": SHARING | {"kv_hash_algorithm": "sha256"}}, True),
    ],
)
def test_only_a_value_that_we_do_not_meet_gets_a_warning(resolve, settings, warns, caplog):
    resolve(**settings)
    assert bool(caplog.text) == warns


@pytest.mark.parametrize(
    ("secret", "flags", "cause"), [(" \n", {}, "is empty"), ("hunter2", SHARING, "vLLM, which could not read")]
)
def test_a_secret_that_cannot_work_is_refused_before_the_model_is_read(monkeypatch, tmp_path, secret, flags, cause):
    monkeypatch.setenv("ASYNCLLM_KV_SECRET", secret)
    with pytest.raises(StartupError, match=cause) as raised:
        AsyncLLM(str(tmp_path), kv_store=f"lmcache://{CLOSED_ADDRESS}", **flags)
    assert "ASYNCLLM_KV_SECRET" in str(raised.value)
    assert "hunter2" not in str(raised.value)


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
        ({"REMOTE_STORAGE_PLUGINS": "fs.a"}, r"needs remote_storage_plugin.fs.a.base_path in extra_config"),
        ({"REMOTE_STORAGE_PLUGINS": "redis://:hunter2@h"}, "must list names"),
        ({"REMOTE_STORAGE_PLUGINS": "redis", "EXTRA_CONFIG": "{redis_url: hunter2}"}, "LMCACHE_EXTRA_CONFIG must be"),
        ({"file": PLUGINS.replace("rediss:", "unix:")}, r"redis.redis_url \(in extra_config\) can't be used"),
        ({"flags": NATIVE}, "kv_offloading_size adds a mem:// tier"),
        ({"flags": TO_LMCACHE}, "but kv_connector is LMCacheConnectorV1"),
        ({"config": None, "flags": TO_LMCACHE | {"kv_store": "mem://"}}, "differently, through kv_offloading_backend"),
        ({"config": None, "flags": NATIVE | {"kv_offloading_backend": "disk"}}, "must be native or lmcache"),
        *[
            ({"config": None, "flags": {"kv_offloading_size": size}}, "kv_offloading_size must be a number of GiB")
            for size in (-1, float("nan"), 2**33, "4", True)
        ],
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
