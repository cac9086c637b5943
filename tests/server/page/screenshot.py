"""Retakes docs/page.png: python -m tests.server.page.screenshot [FILE]

One server reads a document and stops. A second, with the same folder as its store, is asked about it on the page.
"""

import asyncio
import sys
import tempfile
from contextlib import contextmanager

import httpx

from asyncllm.cli.document import write_document
from tests.programs import ROOT, browser_page
from tests.servers import ChildServer, free_ports
from tests.tiny_models import REAL_MODEL

DOCUMENT = write_document(7000, len)
QUESTIONS = ("Who built the Skerry Point lighthouse, and when?", "What is the tower made of?")
MAX_BYTES = 150_000


@contextmanager
def serving(store):
    (port,) = free_ports(1)
    options = ["--host", "127.0.0.1", "--port", str(port), "--kv-store", store]
    with ChildServer([sys.executable, "-m", "asyncllm", "serve", REAL_MODEL, *options], [port]) as server:
        yield f"http://127.0.0.1:{port}"
        server.process.terminate()  # so that it flushes
        server.process.wait()


def chat(*turns):
    return {"messages": [{"role": role, "content": text} for role, text in turns], "max_tokens": 48, "temperature": 0}


async def other_users(http):
    """Traffic for the charts, which span a minute."""
    turns = [("user", f"{DOCUMENT[:300]}\nWrite a poem about that.")]
    for users in (1, 2, 4, 6, 3, 2, 5, 8, 4, 2, 3, 6, 4, 7, 5, 3, 2, 1):
        posts = (http.post("/v1/chat/completions", json=chat(*turns) | {"min_tokens": 48}) for _ in range(users))
        await asyncio.gather(asyncio.sleep(3), *posts)


async def greedily(route):
    """One sentence, so that both answers fit, and the same one at each retake."""
    fields = {"temperature": 0, "max_tokens": 80, "stop": ".", "include_stop_str_in_output": True}
    await route.continue_(post_data=route.request.post_data_json | fields)


async def main(target):
    with tempfile.TemporaryDirectory(prefix="kv-") as folder:
        with serving(f"file://{folder}") as url:
            body = chat(("system", DOCUMENT), ("user", "Summarize it.")) | {"max_tokens": 1}
            httpx.post(f"{url}/v1/chat/completions", json=body, timeout=300).raise_for_status()
        with serving(f"file://{folder}") as url:
            view = {"viewport": {"width": 1200, "height": 740}, "color_scheme": "dark"}
            async with browser_page(**view) as page, httpx.AsyncClient(base_url=url, timeout=300) as http:
                await http.get("/health")
                await page.route("**/chat/completions", greedily)
                await page.goto(url)
                await page.click("#context summary")
                await page.fill("#system", DOCUMENT)
                await page.click("#context summary")
                await other_users(http)
                for question in QUESTIONS:
                    await page.fill("#message", question)
                    await page.press("#message", "Enter")
                    await page.wait_for_selector(".answer:last-child[aria-busy=false]", timeout=300_000)
                    await asyncio.sleep(1.5)  # for the charts
                assert "loaded from" in await page.locator(".sources").first.inner_text()
                size = len(await page.screenshot(path=target))
    assert size < MAX_BYTES, f"{target} has {size} bytes"


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if sys.argv[1:] else ROOT / "docs/page.png"))
