"""The system's Chromium, driven by Playwright. A conftest imports the fixtures that it wants."""

import re
from pathlib import Path

import pytest
from playwright.async_api import async_playwright, expect

from support.needs import require

QUIET = (
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync", "--no-proxy-server"),
    *("--disable-background-networking", "--disable-component-update"),
    # Whatever a page may try, it reaches only this machine.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
CUT_OFF = r"net::ERR_(CONNECTION_|INCOMPLETE_CHUNKED|EMPTY_RESPONSE)"
"""What the browser itself logs of a request to a server that is away."""
PATIENCE = 90_000
NOTE_ANNOUNCEMENTS = """
new MutationObserver(() => {
    const { dataset } = document.documentElement ?? {};
    for (const note of document.querySelectorAll(".toast, #connection")) {
        dataset.announced ??= "";
        if (note.checkVisibility()) dataset.announced += note.textContent;
    }
}).observe(document, { subtree: true, childList: true });
"""

expect.set_options(timeout=PATIENCE)


class Browser:
    """Every console error, uncaught exception and unasked-for dialog fails the test."""

    def __init__(self, chromium):
        self._chromium, self.complaints = chromium, []

    async def tab(self, url, **options):
        """In a profile of its own."""
        context = await self._chromium.new_context(reduced_motion="reduce", **options)
        context.set_default_timeout(PATIENCE)
        await context.add_init_script(NOTE_ANNOUNCEMENTS)
        context.on("weberror", lambda failure: self.complaints.append(str(failure.error)))
        context.on("console", lambda m: m.type == "error" and self.complaints.append(m.text))
        context.on("dialog", self._answer)
        page = await context.new_page()
        await page.goto(url)
        return page

    async def signed_in(self, holon, path="/", token=None, **options):
        page = await self.tab(holon.url + path, **options)
        await page.get_by_label("Token").fill(token or holon.token)
        await page.get_by_role("button", name="Sign in").click()
        await page.wait_for_selector("main")
        return page

    def forgive(self, pattern):
        """For what the test has caused on purpose."""
        self.complaints[:] = [text for text in self.complaints if not re.search(pattern, text)]

    async def _answer(self, dialog):
        if dialog.type != "confirm":
            self.complaints.append(f"A script opened a dialog: {dialog.message}")
        await dialog.accept()


@pytest.fixture
async def browser():
    program = require("chromium")
    async with async_playwright() as playwright:
        chromium = await playwright.chromium.launch(executable_path=Path(program), args=QUIET)
        yield (found := Browser(chromium))
        complaints = list(found.complaints)
        await chromium.close()
    assert complaints == []


async def announced(page, text):
    """For what is shown so briefly that it could come and go between two looks."""
    pattern = re.compile(re.escape(text))
    await expect(page.locator("html")).to_have_attribute("data-announced", pattern)


async def fill_in(page, button, fields, submit):
    """Open a dialog with a button, fill its fields by their labels, and submit it."""
    await page.get_by_role("button", name=button, exact=True).first.click()
    dialog = page.locator("dialog[open]")
    for label, value in fields.items():
        field = dialog.locator("label:visible", has_text=re.compile(rf"^\s*{label}")).first
        field = field.locator("input, select, textarea")
        if value is True:
            await field.check()
        elif await field.evaluate("field => field.matches('select')"):
            await field.select_option(value)
        else:
            await field.fill(value)
    await dialog.get_by_role("button", name=submit, exact=True).click()
    return dialog
