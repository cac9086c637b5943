"""What survives a slip of the hand, a reload and a second tab."""

from playwright.async_api import expect

from tests.server.page.support import (
    DOCUMENT,
    add_fields,
    always_say,
    ask,
    button,
    ended,
    give_document,
    on_the_browsers_loop,
    paced,
    said,
    send,
)

pytestmark = on_the_browsers_loop


async def test_tab_and_enter_sends_and_a_new_chat_can_be_undone(page):
    bodies = await always_say(page)
    await ask(page, "One")
    await page.keyboard.insert_text("Two")
    await page.keyboard.press("Tab")
    await page.keyboard.press("Enter")
    await ended(page)
    await expect(page.locator(".question")).to_have_text(["One", "Two"])

    for _ in range(2):
        await button(page, "New chat").press("Enter")
    await ask(page, "Three")
    await page.reload()
    await expect(page.locator(".question")).to_have_text(["Three"])
    await button(page, "Undo").click()
    await expect(button(page, "Undo")).to_be_hidden()
    await ask(page, "Four")
    await expect(page.locator(".question")).to_have_text(["One", "Two", "Three", "Four"])
    assert [*map(said, bodies[2:])] == [["Three"], ["One", "Yes", "Two", "Yes", "Three", "Yes", "Four"]]


async def test_a_reload_keeps_the_chat_the_document_and_the_draft_and_a_second_tab_has_its_own(site, page):
    bodies = await always_say(page)
    await give_document(page)
    shown = await (await ask(page, "One")).inner_text()
    await page.keyboard.insert_text("Tw")

    other = await site.visit(page.context)
    await always_say(other, "No")
    await ask(other, "Elsewhere")
    await expect(other.locator(".question")).to_have_text(["Elsewhere"])
    await other.close()

    await page.reload()
    assert await page.locator(".answer").inner_text() == shown
    await expect(page.locator("#message")).to_be_focused()
    await page.keyboard.press("End")
    await ask(page, "o")
    assert said(bodies[-1]) == [DOCUMENT, "One", "Yes", "Two"]


async def test_a_reload_keeps_half_an_answer(page, llm):
    await add_fields(page)
    with paced(llm) as allow:
        answer = await send(page)
        allow(10)
        await expect(answer.locator(".text")).not_to_be_empty()
        text = await answer.locator(".text").text_content()
        await page.reload()
    await expect(answer.locator(".note")).to_have_text("Stopped by a reload")
    assert (await answer.locator(".text").text_content()).startswith(text)
    await expect(button(page, "Send")).to_be_visible()


async def test_a_document_that_the_browser_has_no_room_for_is_not_lost_in_silence(page):
    await always_say(page)
    await give_document(page, "An older document")
    await ask(page)
    # A nearly full store stands in for a document of megabytes, which takes the browser seconds to lay out.
    await page.evaluate("sessionStorage.setItem('other', 'x'.repeat(5 * 2 ** 20 - 4000))")
    await page.fill("#system", DOCUMENT * 30)
    await expect(page.locator("#unsaved")).to_contain_text("no room for the document")

    dialogs = []
    page.on("dialog", lambda dialog: dialogs.append(dialog.type) or dialog.accept())
    await page.reload()
    await expect(page.locator("#unsaved")).to_contain_text("The reload lost the document")
    await expect(page.locator("#system")).to_have_value("")
    await expect(page.locator(".question")).to_have_text(["Hello"])
    assert dialogs == ["beforeunload"]
    await give_document(page)
    await expect(page.locator("#unsaved")).to_be_hidden()


async def test_it_works_in_a_browser_that_forbids_storage(site):
    window = await site.window()
    await window.add_init_script("Object.defineProperty(window, 'sessionStorage', {get() { throw new Error() }})")
    page = await site.visit(window)
    await always_say(page)
    await expect((await ask(page)).locator(".text")).to_have_text("Yes")
    await expect(page.locator("#unsaved")).to_contain_text("no room for the conversation")
