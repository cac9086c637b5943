import subprocess
import sys
import traceback
from contextlib import aclosing

import pytest

from asyncllm.connectors.registry import check_url, open_store
from asyncllm.connectors.store import StoreError
from tests.connectors.support import SPEC, key, value


@pytest.mark.parametrize(
    "url",
    ["lm://127.0.0.1:65432", "LM://cache_1.internal:1/", "lm://[::1]:65535", "file:///a", "file://localhost/a%20b"],
)
def test_good_urls(url):
    assert check_url(url) is None


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("", "scheme"),
        ("/a/folder", "scheme"),
        ("hunter2:x@host:1", "scheme"),
        ("redis://user:hunter2@host:1", "scheme"),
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
        *((f"file:///a?max_size={size}", "positive size") for size in ["", "0", "-1", "inf", "1XB", "1&x=hunter2"]),
    ],
)
def test_a_bad_url_gets_one_line_with_no_password(url, cause):
    for call in (check_url, lambda url: open_store(url, SPEC)):
        with pytest.raises(ValueError, match=f"{cause}.*use lm://HOST:PORT or file:///DIR") as caught:
            call(url)
        assert "\n" not in str(caught.value)
        assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(("text", "size"), [("100", 100), ("2kB", 2000), ("1.5KiB", 1536), ("0.001M", 1000)])
async def test_max_size(tmp_path, text, size):
    folder = tmp_path / "a b?"
    async with aclosing(open_store(f"{folder.as_uri()}?max_size={text}", SPEC)) as store:
        assert not folder.exists()
        await store.put(key(1), value(1, size))
        with pytest.raises(StoreError, match=f"{size + 1} bytes is larger than max_size, {size}"):
            await store.put(key(2), value(2, size + 1))
    assert len(list(folder.glob("*.chunk"))) == 1


def test_the_stores_and_the_mock_load_without_torch():
    code = "import sys, asyncllm.mocks, asyncllm.connectors.registry; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
