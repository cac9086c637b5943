"""The page in headless Chromium. The app is always mounted under a prefix."""

import json
import re
import threading
from contextlib import asynccontextmanager, contextmanager

import pytest
from fastapi import FastAPI
from playwright.async_api import expect

from asyncllm import AsyncLLM
from asyncllm.server import create_app
from tests.engine.helpers import metric, sources, until_idle
from tests.programs import browser_page, listening

MARKUP = '<img src="x" onerror="document.title=1"><b>bold</b> &amp; <script>document.title=2</script>'
DOCUMENT = "A lighthouse stands on the reef. " * 6

expect.set_options(timeout=30_000)


@asynccontextmanager
async def visit(llm, api_keys=(), **view):
    """It fails if a request leaves the prefix, a script throws or the content policy is broken."""
    site, urls, faults = FastAPI(), [], []
    site.mount("/llm", create_app(llm, api_keys=api_keys))
    async with listening(site) as url, browser_page(**view) as page:
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
        await page.goto(f"{url}/llm")
        await expect(page.locator("#status")).to_have_text("Live")
        yield page
    assert [one for one in urls[1:] if not one.startswith(f"{url}/llm/")] == faults == []


async def add_fields(page, **fields):
    """A tiny model must be told where to end. Gives the list of the bodies that the page sends from now on."""
    bodies = []

    async def send(route):
        bodies.append(route.request.post_data_json)
        await route.continue_(post_data=bodies[-1] | {"temperature": 0, "ignore_eos": True} | fields)

    await page.route("**/chat/completions", send)
    return bodies


async def script(page, *events):
    body = "".join(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n" for event in events)
    await page.route("**/chat/completions", lambda route: route.fulfill(body=body, content_type="text/event-stream"))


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


def delta(**fields):
    return {"choices": [{"delta": fields}]}


async def send(page, words="Hello"):
    """Sends a question, using only the keyboard."""
    await expect(page.locator("#message")).to_be_focused()
    await page.keyboard.press("ControlOrMeta+a")
    await page.keyboard.insert_text(words)
    await page.keyboard.press("Enter")
    return page.locator(".answer").last


async def ask(page, words="Hello"):
    answer = await send(page, words)
    await expect(answer).to_have_attribute("aria-busy", "false")
    return answer


async def give_document(page):
    await page.press("#context summary", "Enter")
    await page.fill("#system", DOCUMENT)
    await page.focus("#message")


@pytest.mark.usefixtures("certain_hits")
async def test_each_answer_shows_its_speed_and_where_its_prompt_came_from(engine, mock_server):
    async with engine() as llm:
        await llm.prefetch({"prompt_token_ids": await llm.render_chat([{"role": "system", "content": DOCUMENT}])})
    async with engine() as llm, visit(llm) as page:
        bodies = await add_fields(page, max_tokens=40)
        await give_document(page)
        first = await ask(page)
        computed, local, loaded = map(int, sources(llm))
        assert (local, loaded) == (0, 208)
        expected = [f"208 loaded from {mock_server.url}", f"{computed} computed"]
        await expect(first.locator(".sources li")).to_have_text(expected)
        await expect(first.locator(".facts")).to_have_text(
            re.compile(rf"m?s to first token.*{208 + computed} in40 out")
        )
        said = await first.locator(".text").text_content()
        await expect(page.locator("figure", has_text="Hit rate")).to_contain_text(
            f"{round(20800 / (208 + computed), 1):g}% loaded"
        )

        second = await ask(page, "More")
        expected = [f"{sources(llm)[1]:.0f} found locally", f"{sources(llm)[0] - computed:.0f} computed"]
        await expect(second.locator(".sources li")).to_have_text(expected)
        assert [turn["content"] for turn in bodies[1]["messages"]] == [DOCUMENT, "Hello", said, "More"]

        await page.get_by_role("button", name="New chat").press("Enter")
        await ask(page, "Anew")
        assert ([turn["content"] for turn in bodies[2]["messages"]], await page.locator(".answer").count()) == (
            [DOCUMENT, "Anew"],
            1,
        )


async def test_an_answer_streams_and_can_be_stopped_while_the_charts_follow(tiny_model):
    async with AsyncLLM(tiny_model) as llm, visit(llm) as page:
        await add_fields(page)
        queue = page.locator("figure", has_text="Queue")
        with paced(llm):
            answer = await send(page)
            await expect(queue).to_contain_text("1 running")
            await page.get_by_role("button", name="Stop").click()
            await expect(answer).to_contain_text("Stopped")
            await expect(queue).to_contain_text("0 running")
        await until_idle(llm)
        assert metric(llm, "vllm:request_success_total", finished_reason="abort") == 1

        await page.focus("#message")
        with paced(llm) as allow:
            answer = await send(page)
            allow(10)
            await expect(answer.locator(".facts")).to_contain_text(" out")
            allow(10)
            await expect(answer.locator(".facts")).to_contain_text("tokens/s")
            await expect(answer.locator(".text")).not_to_be_empty()
            await page.keyboard.press("Escape")
            await expect(answer).to_contain_text("Stopped")
        drawn = page.locator("figure", has_text="Generation").locator(".line")
        await expect(drawn).to_have_attribute("d", re.compile(r",\d\d?(\.\d+)?[Lh]"))  # a point above the floor


async def test_text_from_the_model_and_the_server_stays_text(tiny_model):
    async with AsyncLLM(tiny_model, served_model_name=[MARKUP]) as llm, visit(llm) as page:
        details = {"cached_tokens": 3, "cached_tokens_by_tier": {MARKUP: 3}}
        usage = {"prompt_tokens": 3, "completion_tokens": 2, "prompt_tokens_details": details}
        parts = (delta(reasoning=MARKUP), delta(content=MARKUP[:9]), delta(content=MARKUP[9:]) | {"usage": usage})
        await script(page, *parts, {"error": {"message": MARKUP}})
        await ask(page, MARKUP)
        for part in (".question", ".reasoning p", ".text", ".error", "#model option"):
            await expect(page.locator(part)).to_have_text(MARKUP)
        await expect(page.locator(".sources")).to_have_text(f"3 loaded from {MARKUP}")
        assert (await page.locator("main img, main script").count(), await page.title()) == (0, "asyncllm")


async def test_the_browser_is_told_to_refuse_markup_and_other_origins(tiny_model):
    async with (
        AsyncLLM(tiny_model) as llm,
        listening(create_app(llm)) as url,
        listening(FastAPI()) as other,
        browser_page() as page,
    ):
        await page.goto(url)
        attempts = ("document.body.innerHTML = '<b>'", f"await fetch('{other}', {{mode: 'no-cors'}})")
        for attempt in attempts:
            outcome = await page.evaluate(f"async () => {{ try {{ {attempt} }} catch (e) {{ return e.name }} }}")
            assert outcome == "TypeError", attempt


async def test_errors_are_shown_and_the_question_is_kept(tiny_model):
    async with AsyncLLM(tiny_model, max_model_len=64) as llm, visit(llm) as page:
        await expect((await ask(page, DOCUMENT)).get_by_role("alert")).to_contain_text("64")
        await expect(page.locator("#message")).to_have_value(DOCUMENT)
        await script(page, delta(content="Half"))
        await expect((await ask(page)).get_by_role("alert")).to_have_text(
            "The connection closed before the answer's end"
        )
        await page.route("**/metrics", lambda route: route.abort())
        await expect(page.locator("#status")).to_have_text("Not reachable")
        await page.unroute("**/metrics")
        await expect(page.locator("#status")).to_have_text("Live")


async def test_it_asks_for_the_key_and_then_offers_the_adapters(engine, adapter):
    async with engine(enable_lora=True, served_model_name=["tiny"]) as llm:
        await llm.add_lora(adapter)
        async with visit(llm, api_keys=["clé"]) as page:
            for key, label in (("wrong", "This server needs an API key"), ("clé", "That key was refused")):
                await expect(page.get_by_label(label)).to_be_focused()
                await page.keyboard.insert_text(key)
                await page.keyboard.press("Enter")
            await expect(page.locator("#model option")).to_have_text(["tiny", "first (adapter)"])
            await page.select_option("#model", "first")
            await page.focus("#message")
            bodies = await add_fields(page, max_tokens=3)
            await expect((await ask(page)).locator(".facts")).to_contain_text("3 out")
            assert bodies[0]["model"] == "first"


@pytest.mark.parametrize(("scheme", "ink"), [("light", "rgb(26, 30, 41)"), ("dark", "rgb(231, 234, 241)")])
async def test_it_fits_a_phone(tiny_model, scheme, ink):
    view = {"viewport": {"width": 320, "height": 640}, "color_scheme": scheme}
    async with AsyncLLM(tiny_model, served_model_name=["m" * 90]) as llm, visit(llm, **view) as page:
        await script(page, delta(content="long" * 400), "[DONE]")
        await ask(page, "word" * 50)
        await expect(page.locator("body")).to_have_css("color", ink)
        await expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
        overflows = "['html', '#log'].map(s => document.querySelector(s)).map(e => e.scrollWidth - e.clientWidth)"
        assert await page.evaluate(overflows) == [0, 0]
