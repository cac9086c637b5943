"""A proxy in front of the app, and what a user does on the page."""

import json
import threading
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

import pytest
from playwright.async_api import expect
from starlette.responses import PlainTextResponse

from tests.programs import listening

CONTEXT = 512
MODEL = "org/tiny"
DOCUMENT = "A lighthouse stands on the reef. " * 6
PREFIX = "/llm"

on_the_browsers_loop = pytest.mark.asyncio(loop_scope="session")
expect.set_options(timeout=30_000)


class Proxy:
    """Serves `app` under a prefix, of which the app is told nothing. With no app, it answers 502."""

    def __init__(self, app):
        self.app, self.tells_prefix = app, False

    async def __call__(self, scope, receive, send):
        if self.app is None:
            return await PlainTextResponse("Bad Gateway", 502)(scope, receive, send)
        told = {"root_path": PREFIX} if self.tells_prefix else {"path": scope["path"].removeprefix(PREFIX)}
        return await self.app(scope | told, receive, send)

    @asynccontextmanager
    async def serving(self, browser):
        """It fails if a request leaves the prefix, a script throws or the content policy is broken."""
        self._browser, self._urls, self.faults = browser, [], []
        async with listening(self) as origin, AsyncExitStack() as self._windows:
            self.url = f"{origin}{PREFIX}/"
            yield self
        assert [url for url in self._urls if not url.startswith((self.url, "blob:"))] == self.faults == []

    async def window(self, **view):
        window = await self._windows.enter_async_context(await self._browser.new_context(**view))
        window.on("request", lambda request: self._urls.append(request.url))
        window.on("weberror", lambda fault: self.faults.append(fault.error))
        window.on("console", lambda line: "Failed to load resource" in line.text or self.faults.append(line.text))
        return window

    async def visit(self, window=None, **view):
        page = await (window or await self.window(**view)).new_page()
        await page.goto(self.url)
        await expect(page.locator("#status")).to_have_text("Live")
        return page


async def add_fields(page, **fields):
    """A tiny model must be told where to end. Gives the list of the bodies that the page sends from now on."""
    bodies = []

    async def send(route):
        bodies.append(route.request.post_data_json)
        await route.continue_(post_data=bodies[-1] | {"temperature": 0, "ignore_eos": True} | fields)

    await page.route("**/chat/completions", send)
    return bodies


def delta(**fields):
    return {"choices": [{"delta": fields}]}


async def script(page, *events):
    """Answers every question with these events. Gives the list of the bodies that the page sends from now on."""
    bodies = []
    stream = "".join(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n" for event in events)

    async def answer(route):
        bodies.append(route.request.post_data_json)
        await route.fulfill(body=stream, content_type="text/event-stream")

    await page.route("**/chat/completions", answer)
    return bodies


async def always_say(page, text="Yes"):
    details = {"cached_tokens": 1800, "cached_tokens_by_tier": {"local": 800, "file:///var/tmp/kv-store": 1000}}
    usage = {"prompt_tokens": 2000, "completion_tokens": 9, "prompt_tokens_details": details}
    return await script(page, delta(content=text) | {"usage": usage}, "[DONE]")


def said(body):
    return [message["content"] for message in body["messages"]]


@contextmanager
def paced(llm):
    """Gives a function that allows so many more steps."""
    sampler, permits = llm._core._executor.runner._sampler, threading.Semaphore(0)
    sample = sampler.sample
    sampler.sample = lambda *args: permits.acquire(timeout=30) and sample(*args)
    try:
        yield permits.release
    finally:
        del sampler.sample
        permits.release(2)  # the steps in flight


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def send(page, words="Hello"):
    """Sends a question, using only the keyboard."""
    await expect(page.locator("#message")).to_be_focused()
    await page.keyboard.insert_text(words)
    await page.keyboard.press("Enter")
    return page.locator(".answer").last


async def ended(page):
    answer = page.locator(".answer").last
    await expect(answer).to_have_attribute("aria-busy", "false")
    return answer


async def ask(page, words="Hello"):
    await send(page, words)
    return await ended(page)


async def give_document(page, text=DOCUMENT):
    await page.press("#context summary", "Enter")
    await page.fill("#system", text)
    await page.focus("#message")
