"""The web console, in headless Chromium. SANDLOT_TEST_SCREENSHOTS names a folder for pictures."""

import os
import shutil

import pytest
from playwright.async_api import async_playwright, expect

from tests.egress.internet import no_route_out
from tests.observability.conftest import api as api
from tests.observability.conftest import client as client
from tests.observability.conftest import tenant as tenant
from tests.stack_fixtures import running_stack

DESKTOP = {"width": 1320, "height": 820}
PHONE = {"width": 390, "height": 800}
MARKUP = '<img src=x onerror="document.title=1">'
SLOTS = 3

_PICTURES = os.environ.get("SANDLOT_TEST_SCREENSHOTS")
_REPORT_VIOLATIONS = """
    addEventListener("securitypolicyviolation", (event) => { throw Error(event.blockedURI); })
"""


@pytest.fixture(scope="package")
def stack():
    """In a namespace with no route out, since a browser could reach for one."""
    with no_route_out(), running_stack(pool=1, worker_slots=SLOTS) as started:
        yield started


@pytest.fixture(scope="package")
async def browser(stack):
    expect.set_options(timeout=90_000)
    async with async_playwright() as playwright:
        # Playwright turns Chromium's background networking off.
        started = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        # One context for all, since each costs a window. A new tab has its own session storage.
        yield await started.new_context(base_url=stack.url, reduced_motion="reduce")
        await started.close()


@pytest.fixture
async def page(browser, stack, tenant):
    """Fails if the page throws, breaks its security policy, or sends anything to a wrong place."""
    page = await browser.new_page()
    await page.set_viewport_size(DESKTOP)
    page.set_default_timeout(90_000)
    addresses, errors = [], []
    page.on("request", lambda request: addresses.append(request.url))
    page.on("websocket", lambda socket: addresses.append(socket.url.replace("ws", "http", 1)))
    page.on("pageerror", lambda error: errors.append(error))
    await page.add_init_script(_REPORT_VIOLATIONS)
    yield page
    await page.unroute_all(behavior="ignoreErrors")
    await page.close()
    assert not errors
    assert all(each.startswith(f"{stack.url}/") and "e2b_" not in each for each in addresses)


async def sign_in(page, key, address=""):
    await page.goto(f"/{address}")
    await page.get_by_label("API key").fill(key)
    await page.keyboard.press("Enter")


def button(place, name):
    return place.get_by_role("button", name=name, exact=True)


def link(place, name):
    return place.get_by_role("link", name=name, exact=True)


def form_error(page):
    return page.locator("form").get_by_role("alert")


def state(page):
    return page.locator(".page-head .badge")


def timeline_row(page, text):
    rows = page.get_by_role("list", name="Timeline").get_by_role("listitem")
    return rows.filter(has=page.locator("summary", has_text=text))


async def confirm(page, action):
    await button(page.get_by_role("dialog"), action).click()
    await expect(page.get_by_role("dialog")).to_have_count(0)


async def check_layout(page, name):
    """Nothing may reach beyond the window, on a desktop or on a phone."""
    for size, scheme in ((PHONE, "dark"), (DESKTOP, "light")):
        await page.set_viewport_size(size)
        assert await page.evaluate("document.documentElement.scrollWidth") <= size["width"], name
        if _PICTURES:
            await page.emulate_media(color_scheme=scheme)
            await page.wait_for_timeout(300)
            await page.screenshot(path=f"{_PICTURES}/{name}-{size['width']}.png")
