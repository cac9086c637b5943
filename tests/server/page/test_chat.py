"""Asking and stopping, and how an answer is shown."""

import re

import pytest
from fastapi import FastAPI
from playwright.async_api import expect

from asyncllm.server import create_app
from tests.engine.helpers import metric, sources, until_idle
from tests.programs import listening
from tests.server.page.support import (
    DOCUMENT,
    add_fields,
    always_say,
    ask,
    button,
    delta,
    ended,
    give_document,
    on_the_browsers_loop,
    paced,
    said,
    script,
    send,
)

pytestmark = on_the_browsers_loop

MARKUP = '<img src="x" onerror="document.title=1"><b>bold</b> &amp; <script>document.title=2</script>'


@pytest.mark.usefixtures("certain_hits")
async def test_answers_and_charts_show_where_each_prompt_came_from_across_a_restart(engine, mock_server, site):
    async with engine() as llm:
        site.app = create_app(llm)
        page = await site.visit()
        waits = page.locator("figure", has_text="Time to first token")
        bodies = await add_fields(page, max_tokens=40)
        await give_document(page)
        await expect((await ask(page)).locator(".sources")).to_have_text(f"{sources(llm)[0]:.0f} computed")
        await expect(waits).to_contain_text(re.compile("s computed. local. loaded"))
    async with engine() as llm:
        site.app = create_app(llm)
        await expect(waits.locator(".outage")).to_have_attribute("d", re.compile("M"))
        await button(page, "New chat").click()
        first = await ask(page)
        computed, local, loaded = map(int, sources(llm))
        assert (local, loaded) == (0, 224)
        expected = [f"{loaded} loaded from {mock_server.url}", f"{computed} computed"]
        await expect(first.locator(".sources li")).to_have_text(expected)
        await expect(first.locator(".cost")).to_have_text(
            re.compile(rf"s to first token.*{loaded + computed} in40 out", re.DOTALL)
        )
        await expect(waits).to_contain_text(re.compile(r"s computed. local[\d.]+ m?s loaded"))
        share = round(100 * loaded / (loaded + computed), 1)
        await expect(page.locator("figure", has_text="Hit rate")).to_contain_text(f"{share:g}% loaded")

        text = await first.locator(".text").text_content()
        second = await ask(page, "More")
        expected = [f"{sources(llm)[1]:.0f} found locally", f"{sources(llm)[0] - computed:.0f} computed"]
        await expect(second.locator(".sources li")).to_have_text(expected)
        assert [*map(said, bodies[1:])] == [[DOCUMENT, "Hello"], [DOCUMENT, "Hello", text, "More"]]


async def test_an_answer_streams_and_can_be_stopped(page, llm):
    await add_fields(page)
    aborted = metric(llm, "vllm:request_success_total", finished_reason="abort")
    with paced(llm) as allow:
        answer = await send(page)
        allow(10)
        await expect(answer.locator(".facts")).to_contain_text(" out")
        allow(10)
        await expect(answer.locator(".facts")).to_contain_text("tokens/s")
        await expect(answer.locator(".text")).not_to_be_empty()
        await expect(page.locator("figure", has_text="Queue")).to_contain_text("1 running")
        await page.keyboard.press("Escape")
        await expect(answer).to_contain_text("Stopped")
    await until_idle(llm)
    assert metric(llm, "vllm:request_success_total", finished_reason="abort") == aborted + 1
    drawn = page.locator("figure", has_text="Generated").locator(".line")
    await expect(drawn).to_have_attribute("d", re.compile(r",\d\d?(\.\d+)?[Lh]"))  # a point above the floor


async def test_a_double_click_on_send_does_not_stop_the_answer(page, llm):
    bodies = await add_fields(page, max_tokens=3)
    await page.fill("#message", "Hello")
    with paced(llm):
        await page.dblclick("#send")
    await expect((await ended(page)).locator(".facts")).to_contain_text("3 out")
    assert [*map(said, bodies)] == [["Hello"]]


async def test_a_question_that_was_stopped_before_its_answer_stays_in_the_conversation(page):
    await page.route("**/chat/completions", lambda _: None)
    answer = await send(page, "Who built it?")
    await button(page, "Stop").click()
    await expect(answer).to_contain_text("Stopped")
    await page.unroute_all()
    bodies = await always_say(page)
    await page.focus("#message")
    await ask(page, "And when?")
    await ask(page, "Why?")
    await expect(page.locator(".question")).to_have_text(["Who built it?", "And when?", "Why?"])
    assert said(bodies[-1]) == ["Who built it?\n\nAnd when?", "Yes", "Why?"]


async def test_text_from_the_model_and_the_server_stays_text_also_after_a_reload(page):
    await page.route("**/v1/models", lambda route: route.fulfill(json={"data": [{"id": MARKUP}]}))
    details = {"cached_tokens": 3, "cached_tokens_by_tier": {MARKUP: 3}}
    usage = {"prompt_tokens": 3, "completion_tokens": 2, "prompt_tokens_details": details}
    parts = (delta(reasoning=MARKUP), delta(content=MARKUP[:9]), delta(content=MARKUP[9:]) | {"usage": usage})
    await script(page, *parts, {"error": {"message": MARKUP}})
    await ask(page, MARKUP)
    for step in (lambda: page.focus("#model"), page.reload):
        await step()
        for part in (".question", ".reasoning p", ".text", ".detail", "#model option"):
            await expect(page.locator(part)).to_have_text(MARKUP)
        await expect(page.locator(".sources")).to_have_text(f"3 loaded from {MARKUP}")
        assert (await page.locator("main img, main script").count(), await page.title()) == (0, "asyncllm")


async def test_the_browser_is_told_to_refuse_markup_and_other_origins(site, page):
    async with listening(FastAPI()) as other:
        for attempt in ("document.body.innerHTML = '<b>'", f"await fetch('{other}', {{mode: 'no-cors'}})"):
            outcome = await page.evaluate(f"async () => {{ try {{ {attempt} }} catch (e) {{ return e.name }} }}")
            assert outcome == "TypeError", attempt
    site.faults.clear()


async def test_each_paragraph_runs_in_its_own_direction(page):
    await always_say(page, "שלום עולם!\nIn English.")
    await ask(page, "מי בנה?")
    lefts = """(text, places) => places.map((at) => {
        const range = new Range();
        range.setStart(text.firstChild, at), range.setEnd(text.firstChild, at + 1);
        return (range.getBoundingClientRect().left - text.getBoundingClientRect().left) / text.clientWidth;
    })"""
    first, mark, english = await page.locator(".text").evaluate(lefts, [0, 9, 11])
    assert english < 0.1 < 0.5 < mark < first
    first, mark = await page.locator(".question").evaluate(lefts, [0, 6])
    assert mark < first
    await page.fill("#message", "שלום")
    await expect(page.locator("#message")).to_have_css("direction", "rtl")


async def test_it_fits_a_phone_and_the_figures_leave_room_for_the_answer(site):
    window = await site.window(viewport={"width": 320, "height": 568})
    await window.route("**/v1/models", lambda route: route.fulfill(json={"data": [{"id": "m" * 90}]}))
    page = await site.visit(window)
    await always_say(page, "The tower is made of granite, and stands on the reef. " * 5)
    answer = await ask(page, "word" * 50)
    for part in (answer.locator(".text"), answer.locator(".bar"), button(page, "Send"), button(page, "New chat")):
        await expect(part).to_be_in_viewport(ratio=1)
    await expect(answer.locator(".sources")).to_be_hidden()
    await answer.locator(".bar").click()
    await expect(answer.locator(".sources")).to_be_visible()
    overflows = "['html', '#log'].map(s => document.querySelector(s)).map(e => e.scrollWidth - e.clientWidth)"
    assert await page.evaluate(overflows) == [0, 0]
    for scheme, ink in (("light", "rgb(26, 30, 41)"), ("dark", "rgb(231, 234, 241)")):
        await page.emulate_media(color_scheme=scheme)
        await expect(page.locator("body")).to_have_css("color", ink)
