"""Retakes docs/page.png: python -m tests.server.page.screenshot [FILE]

The page asks about a document, and asks again once the server has restarted with the same folder as its store.
"""

import asyncio
import sys
import tempfile
from contextlib import contextmanager

import httpx

from asyncllm.cli.document import write_document
from tests.programs import ROOT, chromium
from tests.servers import ChildServer, free_ports
from tests.tiny_models import REAL_MODEL

DOCUMENT = write_document(7000, len)
QUESTIONS = ("Who built the Skerry Point lighthouse, and when?", "What is the tower made of?")
MAX_BYTES = 150_000


@contextmanager
def serving(port, store):
    options = ["--host", "127.0.0.1", "--port", str(port), "--kv-store", store]
    with ChildServer([sys.executable, "-m", "asyncllm", "serve", REAL_MODEL, *options], [port]) as server:
        yield
        server.process.terminate()  # so that it flushes
        server.process.wait()


async def greedily(route):
    """One sentence, so that both answers fit, and the same one at each retake."""
    fields = {"temperature": 0, "max_tokens": 80, "stop": ".", "include_stop_str_in_output": True}
    await route.continue_(post_data=route.request.post_data_json | fields)


async def other_users(url, crowds):
    """Traffic for the charts, which span a minute."""
    question = {"role": "user", "content": f"{DOCUMENT[:300]}\nWrite a poem about that."}
    body = {"messages": [question], "min_tokens": 32, "max_tokens": 32}
    async with httpx.AsyncClient(base_url=url, timeout=300) as http:
        for users in crowds:
            await asyncio.gather(
                asyncio.sleep(3), *(http.post("/v1/chat/completions", json=body) for _ in range(users))
            )


async def ask(page, question):
    await page.fill("#message", question)
    await page.press("#message", "Enter")
    await page.wait_for_selector(".turn:last-child .answer[aria-busy=false]", timeout=300_000)
    await asyncio.sleep(2)  # for the charts


async def main(target):
    (port,) = free_ports(1)
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory(prefix="kv-") as folder:
        async with chromium() as browser:
            page = await browser.new_page(viewport={"width": 1200, "height": 740}, color_scheme="dark")
            await page.route("**/chat/completions", greedily)
            with serving(port, f"file://{folder}"):
                await page.goto(url)
                await page.click("#context summary")
                await page.fill("#system", DOCUMENT)
                await page.click("#context summary")
                await other_users(url, (1, 2, 4, 3, 5, 2, 4, 3, 1))
                await ask(page, QUESTIONS[0])
            with serving(port, f"file://{folder}"):
                await page.wait_for_selector("#status.local")
                await ask(page, QUESTIONS[1])
                await other_users(url, (2, 4, 3, 1))
                assert "loaded from" in await page.locator(".sources").last.inner_text()
                size = len(await page.screenshot(path=target))
    assert size < MAX_BYTES, f"{target} has {size} bytes"


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if sys.argv[1:] else ROOT / "docs/page.png"))
