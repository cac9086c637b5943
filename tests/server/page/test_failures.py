"""Each failure is explained in words, and has a way out."""

from playwright.async_api import expect

from asyncllm.server import create_app
from tests.server.page.support import (
    CONTEXT,
    DOCUMENT,
    add_fields,
    always_say,
    ask,
    button,
    delta,
    ended,
    give_document,
    on_the_browsers_loop,
    said,
    script,
)

pytestmark = on_the_browsers_loop

TOO_SMALL = f"The model's context of {CONTEXT} tokens is too small for this. Shorten it to go on."


async def test_a_full_context_offers_to_drop_older_messages(page):
    bodies = await add_fields(page, max_tokens=3)
    for question in ("a" * 200, "b" * 100):
        await ask(page, question)
    await expect((await ask(page, "c" * 200)).get_by_role("alert")).to_have_text(TOO_SMALL)
    await button(page, "Drop older messages").click()
    await expect((await ended(page)).locator(".facts")).to_contain_text("3 out")
    await expect(page.locator(".question")).to_have_text(["b" * 100, "c" * 200])
    assert said(bodies[-1])[::2] == ["b" * 100, "c" * 200]
    await expect(page.locator("#removed")).to_have_text("Removed 1 earlier questionUndo")

    await add_fields(page)
    await expect(await ask(page, "d" * 100)).to_contain_text(f"context of {CONTEXT} tokens is full")
    await expect(button(page, "Drop older messages")).to_be_visible()


async def test_a_question_or_a_document_that_is_too_long_can_be_edited(page):
    await add_fields(page, max_tokens=3)
    await give_document(page, DOCUMENT * 3)
    await expect((await ask(page)).get_by_role("alert")).to_have_text(TOO_SMALL)
    await expect(page.locator(".remedies button")).to_have_text(["Edit the question", "Edit the document", "Try again"])
    await button(page, "Edit the document").click()
    await expect(page.locator("#system")).to_be_focused()
    await page.fill("#system", DOCUMENT)
    await button(page, "Edit the question").click()
    await expect(page.locator(".question")).to_have_count(0)
    await expect((await ask(page, " again")).locator(".facts")).to_contain_text("3 out")
    await expect(page.locator(".question")).to_have_text(["Hello again"])


async def test_a_dead_server_is_named_and_the_question_can_be_sent_again(site, page):
    async def again(words):
        await button(page, "Try again").click()
        await expect((await ended(page)).get_by_role("alert")).to_contain_text(words)

    app, site.app = site.app, None
    await expect((await ask(page)).get_by_role("alert")).to_contain_text("The server can't be reached")
    site.app = app
    await script(page, delta(content="Half"))
    await again("The connection was lost before the answer's end")
    await page.route("**/chat/completions", lambda route: route.abort("connectionrefused"))
    await again("The server can't be reached")
    await script(page, {"error": {"message": "The queue is full", "code": 503}})
    await again("The server can't answer right now.The queue is full")
    bodies = await always_say(page)
    await button(page, "Try again").click()
    await expect(page.locator(".text")).to_have_text(["Yes"])
    assert [*map(said, bodies)] == [["Hello"]]


async def test_it_asks_for_the_key_sends_the_question_again_and_stores_no_key(site, engine, adapter):
    async def enter(key, label):
        await expect(page.get_by_label(label)).to_be_focused()
        await page.keyboard.insert_text(key)
        await page.keyboard.press("Enter")

    async with engine(enable_lora=True, served_model_name=["tiny"]) as llm:
        await llm.add_lora(adapter)
        site.app = create_app(llm, api_keys=["sésame"])
        page = await site.visit()
        bodies = await add_fields(page, max_tokens=3)
        await expect(page.locator("#key")).to_be_focused()
        await page.focus("#message")
        await expect((await ask(page)).get_by_role("alert")).to_contain_text("needs an API key")
        await button(page, "Enter the key").click()
        await enter("wrong", "This server needs an API key")
        await enter("sésame", "That key was refused")
        await expect(page.locator(".facts")).to_contain_text("3 out")

        await expect(page.locator("#model option")).to_have_text(["tiny", "first (adapter)"])
        await page.select_option("#model", "first")
        await page.reload()
        assert "same" not in await page.evaluate("JSON.stringify([sessionStorage, localStorage, document.cookie])")
        await enter("sésame", "This server needs an API key")
        await expect((await ask(page, "More")).locator(".facts")).to_contain_text("3 out")
        assert (bodies[-1]["model"], said(bodies[-1])[::2]) == ("first", ["Hello", "More"])
