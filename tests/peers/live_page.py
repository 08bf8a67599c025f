"""The live page, and the report on the same traffic, in headless Chromium."""

from __future__ import annotations

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from browser import SCREENSHOTS, looks_right, open_saved, picture, run, watch
from harness import check, free_address, post, simulator, tokenclock
from playwright.sync_api import Page, expect

MARKUP = '</script><img src=x onerror="window.hacked=1"><b>bold</b>'
TWINS = ["Meta-Llama-3.1-70B-Instruct-AWQ", "Meta-Llama-3.1-70B-Instruct-FP8"]


def finds_the_culprit(page: Page, name: str) -> None:
    expect(page.locator("#culprits")).to_contain_text("batchco")
    page.get_by_role("searchbox").fill("demo-batchco")
    page.locator(".matches a").first.click()
    expect(page.locator("#timeline .story .ledger")).to_be_visible()
    told = page.locator("#timeline .story p:not(.legend)").first.inner_text()
    page.reload()
    expect(page.locator("#timeline .story")).to_contain_text(told)
    page.get_by_role("searchbox").fill("nobody")
    expect(page.locator(".choice")).to_contain_text("0 requests")
    page.get_by_role("searchbox").fill("")
    page.get_by_role("button", name="Longest stall").click()
    page.get_by_role("searchbox").fill("demo-batchco")
    page.locator(".matches a").first.click()
    page.get_by_role("searchbox").fill("")
    page.locator("#timeline rect.stall.others_prefill", has_text="batchco").last.dispatch_event("click")
    expect(page.locator("#timeline .story")).to_contain_text(re.compile("stalled for.*batchco.*was in prefill"))
    expect(page.locator("#timeline g.culprit")).to_have_count(1)
    if SCREENSHOTS:
        page.locator("#timeline").screenshot(path=Path(SCREENSHOTS, f"{name}-timeline.png"))
    page.locator("#timeline .lanes").press("Enter")
    expect(page.locator("#timeline .story")).to_contain_text(
        re.compile("batchco.*It delayed other requests|It is open")
    )
    check(page.locator("#timeline g").count() <= 50, f"{name}: a stall leads to its culprit, and few lanes are drawn")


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
        expect(page.locator("#oldest tbody tr").first).to_contain_text("hung")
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

        page.get_by_role("button", name="Freeze").click()
        paused = page.locator("main").inner_text()
        for _ in range(2):
            page.wait_for_event("requestfinished", lambda request: "timeline.json" in request.url)
        check(page.locator("main").inner_text() == paused, "it can be paused")
        page.get_by_role("button", name="Resume").click()
        finds_the_culprit(page, "live")
        expect(page.locator("#timeline")).to_contain_text("Held.")
        looks_right(page, "live")
        foreign = [entry for entry in seen if not entry.startswith(f"http://{demo.admin}/")]
        check(foreign == [], f"it asks for nothing outside, and logs no error {foreign}")
        seen = open_saved(page, "report", demo.log, "--by", "model")
    expect(page.locator("#groups")).to_contain_text(MARKUP)
    finds_the_culprit(page, "report")
    looks_right(page, "report")
    check(all(url.startswith("file:") for url in seen), f"the report stands alone {seen[1:]}")


def a_frozen_engine(page: Page) -> None:
    hang = "--set", "stall.streaming=5s"
    with simulator("--stall 12s") as engine, tokenclock("serve", "--upstream", engine, *hang) as sidecar:
        url, body = f"{sidecar.url}/v1/chat/completions", {"model": "m", "stream": True, "max_tokens": 10}
        post(url, body)
        with ThreadPoolExecutor(2) as pool:
            for _ in range(2):
                pool.submit(post, url, body, {"x-simulate": "stall"})
            page.goto(f"http://{sidecar.admin}/")
            expect(page.locator("#notice")).to_contain_text("with 2 open streams. The engine has hung")
            page.get_by_role("button", name="Freeze").click()
            check("engine silent" in page.locator("#tiles").inner_text(), "a frozen engine is the main cause")
            check(page.locator("#timeline rect.silent").count() == 2, "its streams are drawn as silent")


if __name__ == "__main__":
    run(without_an_upstream, under_traffic, a_frozen_engine)
