"""Swagger UI at /docs."""

from playwright.async_api import expect

from asyncllm.server import create_app
from tests.server.page.support import MODEL, on_the_browsers_loop

pytestmark = on_the_browsers_loop


async def execute(page, site, method, path):
    """Sends a route's example as it stands, and gives the answer."""
    route = page.locator(f".opblock-{method}:has([data-path='{path}'])")
    await route.locator(".opblock-summary-control").dispatch_event("click")
    await expect(route.locator("textarea, .parameters input")).not_to_have_value("")
    async with page.expect_response(lambda response: response.request.resource_type == "fetch") as sent:
        await route.locator(".execute").dispatch_event("click")
    response = await sent.value
    assert response.url.startswith(site.url)
    await expect(route.locator(".live-responses-table tbody .response-col_status")).to_have_text("200")
    return await response.json()


async def test_the_examples_run_behind_a_prefix_that_the_server_is_not_told_of(site):
    page = await (await site.window()).new_page()
    await page.goto(f"{site.url}docs")
    assert (await execute(page, site, "post", "/v1/chat/completions"))["usage"]["completion_tokens"] <= 32
    assert (await execute(page, site, "get", "/v1/models/{model}"))["id"] == MODEL
    made = await execute(page, site, "post", "/v1/responses")
    assert await execute(page, site, "get", "/v1/responses/{response_id}") == made


async def test_an_example_runs_with_a_key_behind_a_prefix_that_the_server_is_told_of(site, llm):
    site.app, site.tells_prefix = create_app(llm, api_keys=["key"]), True
    page = await (await site.window()).new_page()
    await page.goto(f"{site.url}docs")
    await page.click(".auth-wrapper .authorize")
    await page.fill(".modal-ux input", "key")
    await page.click(".modal-ux .authorize")
    await page.click(".modal-ux .btn-done")
    assert (await execute(page, site, "post", "/tokenize"))["count"]
    await page.locator("[data-name=model]").first.dispatch_event("click")
    await expect(page.get_by_text("The text to tokenize")).to_be_visible()
