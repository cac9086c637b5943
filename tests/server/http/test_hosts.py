"""A keyless server on loopback answers only to names that a web page can't take for itself."""

import httpx
import pytest

from asyncllm import StartupError
from asyncllm.server import create_app
from tests.server.conftest import serving

LOCAL = ["localhost", "LOCALHOST.:8000", "a.localhost", "127.0.0.1:1", "[::1]:8000", "[::1]", "host.docker.internal"]
FOREIGN = ["page.test", "page.test:8000", "localhost.page.test", "127.0.0.1.page.test", "xlocalhost", "[page.test]"]


async def statuses(http, hosts):
    """Asks as a page would after DNS rebinding, with an origin that is the same as the host."""
    asked = [{"host": host, "origin": f"http://{host}", "authorization": "Bearer key"} for host in hosts]
    return {(await http.post("/tokenize", json={"prompt": "a"}, headers=one)).status_code for one in asked}


async def test_only_local_names_are_answered_by_default(served):
    assert await statuses(served.http, LOCAL) == {200}
    assert await statuses(served.http, FOREIGN) == {403}
    refusal = await served.http.get("/metrics", headers={"host": "page.test"})
    assert "--allowed-hosts" in refusal.json()["error"]["message"]


@pytest.mark.parametrize("keys", [[], ["key"]])
async def test_named_hosts_are_answered_too(tiny_model, keys):
    async with serving(tiny_model, {"allowed_hosts": ["Proxy.test", "*.corp.test"], "api_keys": keys}) as served:
        assert await statuses(served.http, [*LOCAL, "proxy.test:443", "llm.corp.test"]) == {200}
        assert await statuses(served.http, [*FOREIGN, "xcorp.test"]) == {403}
        for bad in ("proxy.test", ["http://proxy.test"], ["proxy.test:80"], [""], ["a,b"]):
            with pytest.raises(StartupError, match="allowed_hosts"):
                create_app(served.llm, allowed_hosts=bad)


async def test_a_key_or_an_address_on_the_network_lifts_the_default(tiny_model):
    async with serving(tiny_model, {"api_keys": ["key"]}) as served:
        assert await statuses(served.http, FOREIGN) == {200}
        in_process = httpx.ASGITransport(create_app(served.llm))
        async with httpx.AsyncClient(transport=in_process, base_url="http://192.0.2.1") as http:
            assert await statuses(http, FOREIGN) == {200}
