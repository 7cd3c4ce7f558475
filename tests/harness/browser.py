"""Playwright with the Chromium on the PATH, for the console's tests and benchmark."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import Browser, Locator, Page, ViewportSize, expect, sync_playwright

from earmark.base.errors import StartupError

TIMEOUT_MS = 120_000
DESKTOP_VIEWPORT = ViewportSize(width=1280, height=720)
MOBILE_VIEWPORT = ViewportSize(width=320, height=640)
OVERFLOW_SCRIPT = """() => [...document.querySelectorAll("main *:not(.scroll-container *)")]
  .filter((node) => node.getBoundingClientRect().right > innerWidth).slice(-3).map((node) => node.outerHTML)"""
AXE_SCRIPT = """async (options) => {
  const { violations } = await axe.run({ resultTypes: ["violations"], ...options });
  return violations.flatMap(({ id, nodes }) => nodes.map((node) => `${id}: ${node.html} ${node.failureSummary}`));
}"""


@contextmanager
def launch_chromium(microphone_path: Path) -> Iterator[Browser]:
    """Launch Chromium with a fake microphone that replays the WAV file `microphone_path` each time it is opened."""
    if not (executable_path := shutil.which("chromium")):
        raise StartupError("chromium was not found: add it to the PATH, or install Debian's chromium package.")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--no-proxy-server", "--use-fake-device-for-media-stream"]
        flags.append(f"--use-file-for-fake-audio-capture={microphone_path}")
        with playwright.chromium.launch(executable_path=executable_path, args=flags) as browser:
            yield browser


def sign_in(page: Page, url: str, key: str) -> None:
    page.goto(url)
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")
    expect(page.locator(".shell > main:not([aria-busy])")).to_be_visible()


def wait_until_loaded(page: Page) -> None:
    """Wait until no element of `page` has `aria-busy`."""
    expect(page.locator("[aria-busy]")).to_have_count(0)


def list_page_names(page: Page) -> list[str]:
    """Return the name of every page in the route table of the console that `page` shows."""
    names: list[str] = page.evaluate("import('./console/pages/index.js').then(({ PAGES }) => PAGES.map((p) => p.name))")
    return names


def find_button(parent: Page | Locator, name: str) -> Locator:
    return parent.get_by_role("button", name=name, exact=True)


def find_heading(parent: Page | Locator, name: str) -> Locator:
    return parent.get_by_role("heading", name=name, exact=True)


def find_navigation_link(page: Page, title: str) -> Locator:
    return page.get_by_role("navigation", name="Pages").get_by_role("link", name=title, exact=True)


def navigate_to_page(page: Page, title: str) -> None:
    link = find_navigation_link(page, title)
    link.press("Enter")
    expect(link).to_have_attribute("aria-current", "page")
    expect(page.locator("main[aria-busy]")).to_have_count(0)


def assert_accessible(page: Page) -> None:
    """Run axe on a desktop in light mode, check contrast and overflow on a phone in dark mode, and check escaping."""
    wait_until_loaded(page)
    if not page.evaluate("'axe' in window"):
        page.evaluate(Axe().axe_script)
    violations = page.evaluate(AXE_SCRIPT, {})
    page.set_viewport_size(MOBILE_VIEWPORT)
    page.emulate_media(color_scheme="dark")
    try:
        violations += page.evaluate(AXE_SCRIPT, {"runOnly": ["color-contrast"]})
        width_px = page.evaluate("document.documentElement.scrollWidth")
        overflowing_elements = page.evaluate(OVERFLOW_SCRIPT)
    finally:
        page.set_viewport_size(DESKTOP_VIEWPORT)
        page.emulate_media(color_scheme="light")
    assert not violations, f"{page.url}: " + "\n".join(violations)
    assert width_px <= MOBILE_VIEWPORT["width"], f"{page.url} is {width_px} px wide on a phone: {overflowing_elements}"
    assert page.locator("img[src=x]").count() == 0, f"{page.url} renders a name as HTML"
