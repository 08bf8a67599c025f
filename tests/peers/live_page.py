"""The live page and the HTML report in headless Chromium. Set SCREENSHOTS to a folder to keep pictures of them."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from harness import BINARY, ROOT, check, free_address, post, tokenclock
from playwright.sync_api import Page, expect, sync_playwright

MARKUP = '</script><img src=x onerror="window.hacked=1"><b>bold</b>'
TWINS = ["Meta-Llama-3.1-70B-Instruct-AWQ", "Meta-Llama-3.1-70B-Instruct-FP8"]
SCREENSHOTS = os.environ.get("SCREENSHOTS")
FOLDER = tempfile.TemporaryDirectory()
CLIPPED = """[...document.querySelectorAll("td, .tile strong")].filter((cell) =>
  cell.scrollWidth > cell.clientWidth + 1 || cell.getBoundingClientRect().right > innerWidth).map((cell) => cell.innerText)"""


def picture(page: Page, name: str) -> None:
    if SCREENSHOTS:
        page.screenshot(path=Path(SCREENSHOTS, f"{name}.png"), full_page=True)


def watch(page: Page) -> list[str]:
    """Gathers the page's requests and errors."""
    seen: list[str] = []
    page.on("request", lambda request: seen.append(request.url))
    page.on("console", lambda message: seen.append(f"console: {message.text}"))
    page.on("pageerror", lambda error: seen.append(f"error: {error}"))
    return seen


def looks_right(page: Page, name: str) -> None:
    backgrounds = set()
    for width in (375, 960, 1400):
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


def finds_the_culprit(page: Page, name: str) -> None:
    expect(page.locator("#culprits")).to_contain_text("batchco")
    page.get_by_role("searchbox").fill("demo-batchco")
    page.locator(".matches button").first.click()
    expect(page.locator("#timeline .story .ledger")).to_be_visible()
    told = page.locator("#timeline .story p:not(.legend)").first.inner_text()
    page.reload()
    expect(page.locator("#timeline .story")).to_contain_text(told)
    page.get_by_role("searchbox").fill("nobody")
    expect(page.locator(".matches")).to_contain_text("--request nobody")
    page.get_by_role("searchbox").fill("")
    page.get_by_role("button", name="Longest stall").click()
    page.get_by_role("searchbox").fill("demo-batchco")
    page.locator(".matches button").first.click()
    page.get_by_role("searchbox").fill("")
    page.locator("#timeline rect.stall.others_prefill", has_text="batchco").last.dispatch_event("click")
    expect(page.locator("#timeline .story")).to_contain_text(re.compile("stood still.*batchco.*was in prefill"))
    expect(page.locator("#timeline g.culprit")).to_have_count(1)
    if SCREENSHOTS:
        page.locator("#timeline").screenshot(path=Path(SCREENSHOTS, f"{name}-timeline.png"))
    page.locator("#timeline .lanes").press("Enter")
    expect(page.locator("#timeline .story")).to_contain_text(
        re.compile("batchco.*It delayed other requests|It is open")
    )
    check(page.locator("#timeline g").count() <= 50, f"{name}: a stall leads to its culprit, and few lanes are drawn")


def report(page: Page, log: Path) -> list[str]:
    file = Path(FOLDER.name, f"{log.stem}.html")
    subprocess.run([BINARY, "report", log, "--by", "model", "--html", file], check=True, capture_output=True)
    page.goto("about:blank")
    seen = watch(page)
    page.goto(file.as_uri())
    expect(page.locator("#tiles")).to_contain_text("Errors")
    return seen


def without_an_upstream(page: Page) -> None:
    with tokenclock("serve", "--upstream", free_address()) as sidecar:
        page.goto(f"http://{sidecar.admin}/")
        expect(page.locator("#notice")).to_contain_text(f"curl -N {sidecar.url}/v1/chat/completions")
        picture(page, "empty")
        post(f"{sidecar.url}/custom/7", {})
        expect(page.locator("#notice")).to_contain_text("held no generation")
        post(f"{sidecar.url}/v1/chat/completions", {"model": "m"})
        expect(page.locator("#status")).to_have_text("Upstream unreachable")
        expect(page.locator("#tiles")).to_contain_text("100%")
        page.route("**/live.json", lambda route: route.fulfill(status=503, body=json.dumps({"error": "busy"})))
        expect(page.locator("#notice")).to_contain_text("it answered 503")
        page.unroute("**/live.json")
        expect(page.locator("#status")).not_to_have_text("Disconnected")
    expect(page.locator("#status")).to_have_text("Disconnected")
    check(
        "Cannot reach tokenclock" in page.locator("#notice").inner_text(), "it says what is wrong, from empty to gone"
    )


def under_traffic(page: Page) -> None:
    with tokenclock("demo") as demo:
        seen = watch(page)
        page.goto(f"http://{demo.admin}/")
        for model in (MARKUP, *TWINS):
            post(f"{demo.url}/v1/chat/completions", {"model": model, "max_tokens": 1})
        for model in (MARKUP, *TWINS):
            expect(page.locator("#by-model")).to_contain_text(model)
        expect(page.locator("#tenants")).to_contain_text("batchco")
        expect(page.locator("#oldest tbody tr").first).to_contain_text("stalled")
        if SCREENSHOTS:
            page.wait_for_timeout(20_000)

        plot = page.locator("#ttft .plot")
        plot.press("End")
        expect(plot.locator("line.cursor")).to_have_count(1)
        reading = plot.locator(".legend").inner_text()
        page.evaluate("getSelection().selectAllChildren(document.querySelector('#slowest td'))")
        selected = page.evaluate("String(getSelection())")
        for _ in range(2):
            page.wait_for_event("requestfinished", lambda request: "timeline.json" in request.url)
        expect(plot).to_be_focused()
        is_kept = (
            plot.locator(".legend").inner_text() == reading and page.evaluate("String(getSelection())") == selected
        )
        check(is_kept and "UTC" in reading, "a refresh keeps the focus, the selection and the point being read")
        page.evaluate("getSelection().empty()")
        plot.press("Enter")
        expect(page.locator("#timeline .story")).to_contain_text("began at")

        page.get_by_role("button", name="Pause").click()
        paused = page.locator("main").inner_text()
        for _ in range(2):
            page.wait_for_event("requestfinished", lambda request: "timeline.json" in request.url)
        check(page.locator("main").inner_text() == paused, "it can be paused")
        page.get_by_role("button", name="Resume").click()
        finds_the_culprit(page, "live")
        expect(page.locator("#timeline")).to_contain_text("Held.")
        looks_right(page, "live")
        check(
            all(url.startswith(f"http://{demo.admin}/") for url in seen),
            "it asks for nothing outside, and logs no error",
        )
        seen = report(page, demo.log)
    expect(page.locator("#groups")).to_contain_text(MARKUP)
    finds_the_culprit(page, "report")
    looks_right(page, "report")
    check(all(url.startswith("file:") for url in seen), f"the report stands alone {seen[1:]}")


def a_log_without_causes(page: Page) -> None:
    seen = report(page, ROOT / "tests/samples/requests-v1.jsonl")
    check(
        "unavailable" in page.locator("#causes").inner_text() and len(seen) == 1,
        "an older log's causes are unavailable",
    )


def two_sides(page: Page) -> None:
    log, file = ROOT / "tests/samples/requests-v1-ledger.jsonl", Path(FOLDER.name, "both.html")
    subprocess.run([BINARY, "report", log, "--compare", log, "--html", file], check=True, capture_output=True)
    seen = watch(page)
    page.goto(f"{file.as_uri()}#request=nobody")
    expect(page.locator("#side-base .ledger, #side-other .ledger")).to_have_count(2)
    expect(page.locator("#timeline .story")).to_contain_text("--request nobody")
    looks_right(page, "both")
    check(len(seen) == 1, f"a comparison shows both sides {seen[1:]}")


def main() -> None:
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=os.environ.get("CHROMIUM") or shutil.which("chromium"))
        for scenario in (without_an_upstream, under_traffic, a_log_without_causes, two_sides):
            with browser.new_page(viewport={"width": 1200, "height": 800}) as page:
                scenario(page)


if __name__ == "__main__":
    main()
