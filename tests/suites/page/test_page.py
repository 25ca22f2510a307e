"""The status page in a real browser, in front of a simulated fleet."""

import pytest
from playwright.async_api import Error, expect

from tests.rig import ADMIN_KEY, HEAVY, body, rig, words
from tests.router.admin.test_misses import miss_often
from tests.router.proxy.keys import as_key, key
from tests.router.proxy.test_misses import watched
from tests.router.proxy.test_overload import KEYS, PEOPLE, crowded
from tests.suites.page.conftest import REBOUND_NAME

MARKUP = "<img src=x onerror=alert(1)>"

expect.set_options(timeout=20_000)

# Returns how many pixels of a canvas have the colour of one kind of span.
COUNT_PIXELS = """(canvas, kind) => {
  const color = getComputedStyle(canvas).getPropertyValue(`--${kind}`);
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  const pixels = new DataView(data.buffer);
  let count = 0;
  for (let i = 0; i < data.length; i += 4) count += pixels.getUint32(i) === parseInt(`${color.slice(1)}ff`, 16);
  return count;
}"""


async def sign_in(tab, secret):
    await tab.get_by_label("Admin key").fill(secret)
    await tab.get_by_role("button", name="Open").click()


async def test_it_follows_the_traffic_and_the_workers_health_by_itself(tab):
    async with rig(2, 1, policy="threshold") as r:
        await tab.goto(r.url)
        await expect(tab.locator("#verdict")).to_have_text("Healthy")
        await expect(tab.locator("#no-requests")).to_have_text("No request has come yet.")
        aggregators_lane = tab.locator("#workers tr", has_text="aggregator").locator("canvas")
        assert await aggregators_lane.evaluate(COUNT_PIXELS, "handoff") == 0

        await r.ask("chat", body("chat", words(2 * HEAVY), stream=True))
        r.fleet.workers[2].kill()
        await expect(tab.locator("#verdict")).to_have_text("1 of 3 workers down")
        await expect(tab.locator("#problems")).to_contain_text(f"{r.fleet.urls[2]} is down")
        await expect(tab.locator("#requests details")).to_have_count(1)
        assert await aggregators_lane.evaluate(COUNT_PIXELS, "handoff") > 0

    await expect(tab.locator("#verdict")).to_have_text("No answer")
    await expect(tab.locator("#notice")).to_contain_text("The figures below are from")


async def test_it_asks_for_the_admin_key_and_shows_who_waits(tab):
    async with crowded(api_keys=KEYS, admin_key=ADMIN_KEY) as r:
        await r.ask("chat", body("chat", words(1000, 1)), headers=PEOPLE)
        await tab.goto(r.url)
        await sign_in(tab, PEOPLE["x-api-key"])
        await expect(tab.locator("#wrong-key")).to_be_visible()
        await expect(tab.locator("main")).to_be_hidden()

        await sign_in(tab, ADMIN_KEY)
        await expect(tab.locator("#waiting")).to_contain_text("a worker with free KV memory")
        await expect(tab.locator("#refused")).to_contain_text("no room for a new session")
        await tab.reload()
        await expect(tab.locator("main")).to_be_visible()
        assert ADMIN_KEY not in tab.url
        await tab.get_by_role("button", name="Forget key").click()
        await expect(tab.locator("#sign-in")).to_be_visible()


async def test_a_session_id_leads_to_a_request_and_text_stays_text(tab):
    async with rig(1, fleet={"model": MARKUP}, api_keys=[key("ann")], admin_key=ADMIN_KEY) as r:
        answer = await r.ask("chat", body("chat", words(2000), model=MARKUP, stream=True), MARKUP, as_key("ann"))
        await r.ask("chat", body("chat", "swordfish", model=MARKUP), "another", as_key("ann"))
        await tab.goto(r.url)
        await sign_in(tab, ADMIN_KEY)
        await expect(tab.locator("#requests details")).to_have_count(2)

        await tab.get_by_label("Find requests").fill(MARKUP)
        await tab.keyboard.press("Enter")
        await expect(tab.locator("#requests details")).to_have_count(1)
        await tab.locator("#requests summary").click()
        for text in answer.headers["x-request-id"], "Predicted", MARKUP:
            await expect(tab.locator(".detail")).to_contain_text(text)
        await expect(tab.locator("#requests-summary")).to_contain_text(MARKUP)
        await expect(tab.locator("main img")).to_have_count(0)

        await tab.locator(".detail").get_by_role("link", name="ann").click()
        await expect(tab.locator("#requests details")).to_have_count(2)
        assert "swordfish" not in await tab.content()
        with pytest.raises(Error, match="TrustedHTML"):
            await tab.evaluate("document.body.innerHTML = '<p>'")


async def test_cache_misses_are_ranked_and_a_cause_leads_to_its_requests(tab):
    async with watched(api_keys=[key("ann"), key("bob")]) as r:
        await tab.goto(r.url)
        await sign_in(tab, ADMIN_KEY)
        await expect(tab.locator("#misses-card .empty")).to_be_visible()

        await miss_often(r)
        await expect(tab.locator("#misses tbody td:first-child")).to_have_text(["bob", "bob", "ann"])
        await expect(tab.locator("#misses tbody tr").first).to_contain_text("Keep times, ids")
        await tab.get_by_role("link", name="the client changed an earlier message").click()
        await expect(tab.locator("#requests details")).to_have_count(1)
        await tab.locator("#requests summary").click()
        await expect(tab.locator(".miss")).to_contain_text("the client changed message 1")
        await tab.set_viewport_size({"width": 390, "height": 800})
        assert await tab.evaluate("document.documentElement.scrollWidth") == 390


async def test_another_site_cannot_read_a_router_that_has_no_keys(tab):
    async with rig(1, cors_origins=["*"]) as r:
        other_site = r.url.replace("127.0.0.1", REBOUND_NAME)
        await tab.goto(other_site)
        await expect(tab.locator("#notice")).to_contain_text("Set admin_key")
        await tab.goto(other_site + "/health")  # a page with no policy of its own
        assert await tab.evaluate("async (url) => (await fetch(url)).status", r.url + "/status/requests") == 403


async def test_64_workers_fit_in_light_and_dark_and_on_a_phone(tab):
    async with rig(64, failures={"probe_interval_s": 5}) as r:
        await tab.goto(r.url)
        await expect(tab.locator("#workers canvas")).to_have_count(64)
        assert (await tab.locator("#workers").bounding_box())["height"] < 1500
        light = await tab.evaluate("getComputedStyle(document.body).backgroundColor")
        await tab.emulate_media(color_scheme="dark")
        await expect(tab.locator("body")).not_to_have_css("background-color", light)
        await tab.set_viewport_size({"width": 390, "height": 800})
        assert await tab.evaluate("document.documentElement.scrollWidth") == 390
