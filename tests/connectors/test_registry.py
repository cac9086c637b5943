import subprocess
import sys
import traceback
from contextlib import aclosing

import pytest

from asyncllm.connectors.registry import check_url, display_name, open_store
from asyncllm.connectors.store import StoreError
from asyncllm.connectors.stores.lmcache_tcp.store import LmcacheTcpStore
from tests.connectors.support import SPEC, key, value


@pytest.mark.parametrize(
    "url",
    [
        "lm://127.0.0.1:65432",
        "LM://cache_1.internal:1/",
        "lm://[::1]:65535",
        "file:///a",
        "file:///a?ttl=60&max_size=1GiB",
        "file://localhost/a%20b",
        "lmcache://host:5555",
        "redis://host",
        "rediss://a:b@host:1/2?ttl=3&ca_file=/a",
        "mem://",
    ],
)
def test_good_urls(url):
    assert check_url(url) is None


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("", "scheme"),
        ("/a/folder", "scheme"),
        ("hunter2:x@host:1", "scheme"),
        ("other://user:hunter2@host:1", "scheme"),
        ("lmcache://user:hunter2@host:1", "no user or password"),
        ("lmcache://host", "needs a host"),
        ("redis://hunter2@host", "needs a colon"),
        ("redis://user:hunter2", "needs a host"),
        ("redis://hunter2:1/2@host", "%2F"),
        ("rediss://hunter2:1?ca_file=@host", "%3F"),
        ("redis://host/hunter2", "database's number"),
        ("redis://host?password=hunter2", "only options"),
        ("redis://host?ca_file=/a", "only options"),
        ("redis://host?ttl=1&ttl=2", "each once"),
        ("redis://host?cluster=hunter2", "true or false"),
        ("redis://host/1?cluster=true", "only database 0"),
        *((f"redis://host?ttl={ttl}", "positive whole") for ttl in ["", "0", "-1", "1.5", "9" * 30]),
        ("file:///a?ttl=1h", "positive whole"),
        ("mem://?ttl=1", "only option"),
        ("mem://4GiB", "no host"),
        ("mem://?max_size=0", "positive size"),
        ("lm://user:hunter2@host:1", "no user or password"),
        ("lm://user:hunter2/x@host:1", "needs a host"),
        ("lm://[hunter2@host:1", "malformed"),
        ("lm://host", "needs a host"),
        ("lm://:1", "needs a host"),
        ("lm://a..b:1", "needs a host"),
        ("lm://a b:1", "needs a host"),
        (f"lm://{'a' * 64}:1", "needs a host"),
        ("lm://host:0", "1 to 65535"),
        ("lm://host:65536", "1 to 65535"),
        ("lm://host:1?password=hunter2", "nothing after the port"),
        ("lm://host:1\nhunter2", "one line"),
        (7, "one line"),
        ("file://", "absolute"),
        ("file://relative/folder", "absolute"),
        ("file:relative", "absolute"),
        ("file://user:hunter2@host/a", "absolute"),
        ("file:///a%00b", "absolute"),
        ("file:///a?password=hunter2", "only option"),
        ("file:///a#b", "only option"),
        *((f"file:///a?max_size={size}", "positive size") for size in ["", "0", "-1", "inf", "1XB"]),
    ],
)
def test_a_bad_url_gets_one_line_with_no_password(url, cause):
    for call in (check_url, lambda url: open_store(url, SPEC)):
        with pytest.raises(ValueError, match=f"bad kv_store URL: .*{cause}") as caught:
            call(url)
        assert "\n" not in str(caught.value)
        assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    if isinstance(url, str):
        assert "hunter2" not in display_name(url)


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("rediss://alice:p@ss@host:1/2?ttl=3", "rediss://host:1/2"),
        ("lm://[::1]:5", "lm://[::1]:5"),
        ("file:///a/b@c?max_size=1", "file:///a/b@c"),
        ("mem://?max_size=1", "mem://"),
        ("other://host/secret?token=secret", "other://host"),
        ("other://host?token=a@secret", "other://"),
    ],
)
def test_display_name(url, name):
    assert display_name(url) == name


def test_another_package_adds_a_scheme(tmp_path, monkeypatch):
    (info := tmp_path / "plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1")
    (info / "entry_points.txt").write_text(
        f"[asyncllm.stores]\nmine = {__name__}:parse_mine\nlm = {__name__}:parse_mine\nbroken = no_such_module:parse"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert open_store("mine://host", SPEC) == ("mine://host", SPEC)
    assert isinstance(open_store("lm://host:1", SPEC), LmcacheTcpStore)
    with pytest.raises(ValueError, match=r"can't use mine://host$"):
        check_url("mine://user:hunter2@host")
    with pytest.raises(ValueError, match=r"broken:// failed to load.*no_such_module"):
        check_url("broken://host")
    with pytest.raises(ValueError, match=r"use one of lm://, .*mine://"):
        check_url("yours://host")


def parse_mine(url):
    if "@" in url:
        raise ValueError(f"can't use {url}")
    return lambda spec: (url, spec)


@pytest.mark.parametrize(("text", "size"), [("100", 100), ("2kB", 2000), ("1.5KiB", 1536), ("0.001M", 1000)])
async def test_max_size(tmp_path, text, size):
    folder = tmp_path / "a b?"
    async with aclosing(open_store(f"{folder.as_uri()}?max_size={text}", SPEC)) as store:
        assert not folder.exists()
        await store.put(key(1), value(1, size))
        with pytest.raises(StoreError, match=f"{size + 1} bytes is larger than max_size, {size}"):
            await store.put(key(2), value(2, size + 1))
    assert len(list(folder.glob("*.chunk"))) == 1


def test_a_library_loads_only_for_its_scheme():
    code = """
import sys, asyncllm.mocks
from asyncllm.connectors.registry import check_url
asyncllm.mocks.MockLmcacheServer()
for url in "lm://a:1", "file:///a", "mem://", "lmcache://a:1", "redis://a":
    check_url(url)
    print([name for name in ("torch", "pytest", "msgspec", "redis") if name in sys.modules])
"""
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert loaded == ["[]", "[]", "[]", "['msgspec']", "['msgspec', 'redis']"]
