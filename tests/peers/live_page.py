"""The live page in headless Chromium. Set SCREENSHOTS to a folder to keep pictures of it."""

from __future__ import annotations

import json
import os
import shutil
import urllib.request
from pathlib import Path

from harness import check, free_address, tokenclock
from playwright.sync_api import Page, expect, sync_playwright

MARKUP = '<img src=x onerror="window.hacked=1"><b>bold</b>'
SCREENSHOTS = os.environ.get("SCREENSHOTS")


def picture(page: Page, name: str) -> None:
    if SCREENSHOTS:
        page.screenshot(path=Path(SCREENSHOTS, f"{name}.png"), full_page=True)


def empty_then_disconnected(page: Page) -> None:
    with tokenclock("serve", "--upstream", free_address()) as sidecar:
        page.goto(f"http://{sidecar.admin}/")
        expect(page.locator("#notice")).to_contain_text("No requests yet")
        check(
            page.locator("#status").inner_text() == "Live" and page.locator("svg").count() == 0,
            "it says when there is no traffic",
        )
        picture(page, "empty")
    expect(page.locator("#status")).to_have_text("Disconnected")
    check("Cannot reach tokenclock" in page.locator("#notice").inner_text(), "it says when it is disconnected")
    picture(page, "disconnected")


def under_traffic(page: Page) -> None:
    with tokenclock("demo") as demo:
        requests: list[str] = []
        page.goto(f"http://{demo.admin}/")
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: requests.append(f"console: {message.text}"))
        page.reload()
        expect(page.locator("svg")).to_have_count(4)
        expect(page.locator("#oldest td.bad")).to_have_text("stalled")
        expect(page.locator("#slowest")).to_contain_text("demo-")
        if SCREENSHOTS:
            page.wait_for_timeout(50_000)
        backgrounds = set()
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
            picture(page, scheme)
        check(len(backgrounds) == 2, "it has a light and a dark look")

        body = json.dumps({"model": MARKUP, "max_tokens": 1}).encode()
        urllib.request.urlopen(f"{demo.url}/v1/chat/completions", body).read()
        expect(page.locator("#outcomes")).to_contain_text(MARKUP)
        check(
            page.locator("main img, main b").count() == 0 and not page.evaluate("window.hacked"),
            "a model name of HTML stays text",
        )

        page.set_viewport_size({"width": 360, "height": 800})
        page.wait_for_timeout(300)
        check(page.evaluate("document.documentElement.scrollWidth") <= 360, "it fits a narrow window")
        picture(page, "narrow")
        check(
            all(url.startswith(f"http://{demo.admin}/") for url in requests),
            "it asks for nothing outside, and logs no error",
        )


def main() -> None:
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=os.environ.get("CHROMIUM") or shutil.which("chromium"))
        for scenario in (empty_then_disconnected, under_traffic):
            with browser.new_page(viewport={"width": 1200, "height": 800}) as page:
                scenario(page)


if __name__ == "__main__":
    main()
