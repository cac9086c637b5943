"""The charts, fed with made-up metrics on a clock that the test moves."""

import re
from collections import Counter

import pytest_asyncio
from playwright.async_api import expect

from tests.server.page.support import on_the_browsers_loop

pytestmark = on_the_browsers_loop

NAMES = {
    "running": "num_requests_running",
    "waiting": "num_requests_waiting",
    "steps": "iteration_tokens_total_sum",
    "prompt": "prompt_tokens_total",
    "generated": "generation_tokens_total",
    "local": "prefix_cache_hits_total",
    "loaded": "external_prefix_cache_hits_total",
    "waits": "time_to_first_token_seconds_count",
    "waited": "time_to_first_token_seconds_sum",
}
# Gives the test the page's clock and its scrapes. `poll` resolves once the page has drawn the scrape.
HARNESS = """
let now = 1e12, metrics = null, next, drawn;
const [realFetch, realTimeout] = [fetch, setTimeout];
Date.now = () => now;
fetch = async (path, options) => {
  if (path !== "metrics") return realFetch(path, options);
  if (metrics === null) throw new TypeError("Failed to fetch");
  return new Response(metrics);
};
setTimeout = (act, delay) => act.name === "poll" ? (next = act, drawn?.()) : realTimeout(act, delay);
window.poll = async ([seconds, text]) => {
  if (!next) await new Promise((resolve) => drawn = resolve);
  now += 1000 * seconds, metrics = text;
  await next();
};
"""


class Charts:
    def __init__(self, page):
        self.page, self.totals = page, Counter()

    async def scrape(self, after=1, running=0, **added):
        self.totals.update(added)
        self.totals["running"] = running
        text = "".join(f'vllm:{name}{{engine="0"}} {self.totals[key]}\n' for key, name in NAMES.items())
        await self.page.evaluate("poll", [after, text])

    async def fail(self, after=1):
        await self.page.evaluate("poll", [after, None])

    def part(self, title, selector):
        return self.page.locator(f"figure:has(h2:text-is('{title}')) {selector}")

    async def heights(self, title, selector=".line"):
        """Of each point, as a share of the chart's."""
        path = await self.part(title, selector).get_attribute("d")
        return [round(100 - float(y)) for y in re.findall(r",(-?[\d.]+)", path)]


@pytest_asyncio.fixture(loop_scope="session")
async def charts(site):
    page = await (await site.window()).new_page()
    await page.add_init_script(HARNESS)
    await page.goto(site.url)
    await (charts := Charts(page)).scrape()
    return charts


async def test_a_crash_leaves_the_minute_before_it_on_the_charts(charts):
    scale, status = charts.page.locator("#time-scale span"), charts.page.locator("#status")
    for _ in range(3):
        await charts.scrape(generated=80)
    await expect(scale).to_have_text(["60 s ago", "30 s ago", "now"])
    assert await charts.heights("Generated") == [80] * 3

    await charts.fail(after=600)
    await expect(status).to_have_text("Not reachable")
    await expect(scale).to_have_text(["11 min ago", "11 min ago", "10 min ago"])
    assert await charts.heights("Generated") == [80] * 3

    # The new process is already past the old one's count, so nothing but the failed scrape shows the restart.
    await charts.scrape(generated=100_000)
    await charts.scrape(generated=20)
    await expect(status).to_have_text("Live")
    await expect(scale).to_have_text(["11 min ago", "10 min ago", "now"])
    assert await charts.heights("Generated") == [80, 80, 80, 20]

    charts.totals.clear()  # a restart between two scrapes
    for _ in range(2):
        await charts.scrape(generated=10)
    assert await charts.heights("Generated") == [80, 80, 80, 20, 10]
    assert (await charts.part("Generated", ".outage").get_attribute("d")).count("M") == 2


async def test_a_cold_prompt_shows_while_it_is_computed_and_a_store_shows_its_gain(charts):
    for tokens in (2000, 0, 0, 0, 0):  # one step, which the server counts as it begins
        await charts.scrape(running=1, steps=tokens)
    await expect(charts.part("Computed", ".legend")).to_contain_text("400 tokens/s")
    assert await charts.heights("Computed") == [80] * 5
    await charts.scrape(prompt=2000, waits=1, waited=5)
    for _ in range(3):
        await charts.scrape()
    await charts.scrape(steps=75, prompt=2000, loaded=1925, waits=1, waited=0.25)

    assert (await charts.heights("Computed"))[-1] == 5
    title = "Time to first token"
    await expect(charts.part(title, "li")).to_have_text(["5 s computed", "\N{EN DASH} local", "250 ms loaded"])
    assert [await charts.heights(title, f".bars.{colour}") for colour in ("computed", "store")] == [[100], [5]]
