"""Opens pages in headless Chromium. Set SCREENSHOTS to a folder to keep pictures of them.

Name scenarios on a check's command line to run only those.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from harness import BINARY, check
from playwright.sync_api import Page, expect, sync_playwright

SCREENSHOTS = os.environ.get("SCREENSHOTS")
FOLDER = tempfile.TemporaryDirectory()
CLIPPED = """[...document.querySelectorAll("td, .tile strong")].filter((cell) =>
  cell.scrollWidth > cell.clientWidth + 1 || cell.getBoundingClientRect().right > innerWidth).map((cell) => cell.innerText)"""


def picture(page: Page, name: str, is_whole: bool = True) -> None:
    if SCREENSHOTS:
        page.screenshot(path=Path(SCREENSHOTS, f"{name}.png"), full_page=is_whole)


def watch(page: Page) -> list[str]:
    """Gathers the page's requests and errors."""
    seen: list[str] = []
    page.on("request", lambda request: seen.append(request.url))
    page.on("console", lambda message: seen.append(f"console: {message.text}"))
    page.on("pageerror", lambda error: seen.append(f"error: {error}"))
    return seen


def looks_right(page: Page, name: str) -> None:
    backgrounds = set()
    for width in (375, 430, 960, 1400):
        page.set_viewport_size({"width": width, "height": 800})
        for scheme in ("dark", "light"):
            page.emulate_media(color_scheme=scheme)
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
            page.wait_for_function(f"document.documentElement.scrollWidth <= {width}")
            picture(page, f"{name}-{width}-{scheme}")
        clipped = page.evaluate(CLIPPED)
        check(clipped == [], f"{name}: nothing is clipped at {width} px {clipped}")
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 720, "height": 800})
    picture(page, f"{name}-print")
    check(page.evaluate(CLIPPED) == [] and page.locator(".legend").first.is_visible(), f"{name}: it prints whole")
    page.emulate_media(media="screen")
    check(len(backgrounds) == 2, f"{name}: it has a light and a dark look")
    is_text = page.locator("main img, main b").count() == 0 and not page.evaluate("window.hacked")
    check(is_text, f"{name}: a model name of HTML stays text")


def open_saved(page: Page, *arguments: str | Path, view: str = "") -> list[str]:
    """Opens the page that a command writes, and gathers its requests and errors."""
    file = Path(FOLDER.name, "page.html")
    file.unlink(missing_ok=True)
    # `bench` exits with 1 if a request failed, and still writes its page.
    ran = subprocess.run([BINARY, *arguments, "--html", file], check=False, capture_output=True, text=True)
    if not file.exists():
        raise RuntimeError(ran.stderr)
    page.goto("about:blank")
    seen = watch(page)
    page.goto(file.as_uri() + view)
    return seen


def run(*scenarios: Callable[[Page], None]) -> None:
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=os.environ.get("CHROMIUM") or shutil.which("chromium"))
        for scenario in (it for it in scenarios if it.__name__ in sys.argv or len(sys.argv) == 1):
            with browser.new_page(viewport={"width": 1200, "height": 800}) as page:
                scenario(page)
