"""Follows a link from each kind of figure, opens its URL in a fresh browser, and finds the right request in view.

The saved page has 20,000 requests, and the live page gets 50 a second. Each has a few planted requests that are the
answers. The live part takes over two minutes, so that its first requests have been pushed out by later ones.
"""

from __future__ import annotations

import json
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler
from pathlib import Path

from browser import looks_right, open_saved, picture, run
from harness import BINARY, ROOT, Json, check, mock_server, post, tokenclock
from playwright.sync_api import Locator, Page, expect
from saved_pages import log_of, record


def shows(page: Page, request: str) -> None:
    opening = page.locator("#timeline .story p").first
    expect(opening).to_contain_text(f"{request} (")
    expect(opening).to_be_in_viewport()
    expect(page.locator("#timeline g.chosen .row")).to_be_in_viewport()


def opens_afresh(page: Page, url: str, request: str, what: str) -> None:
    assert page.context.browser
    for width in (430, 1400):
        with page.context.browser.new_page(viewport={"width": width, "height": 800}) as fresh:
            fresh.goto(url)
            shows(fresh, request)
            picture(fresh, f"link-{url[:4]}-{width}", is_whole=False)
    print(f"ok: {what} leads to {request}", flush=True)


def leads(page: Page, link: Locator, request: str, what: str) -> None:
    link.first.click()
    shows(page, request)
    opens_afresh(page, page.url, request, what)


def click_peak(page: Page, section: str, line: int) -> None:
    """Clicks the highest point of one line of a plot."""
    page.locator(f"#{section} svg").scroll_into_view_if_needed()
    x, y = (
        page.locator(f"#{section} svg :is(path, polygon)")
        .nth(line)
        .evaluate("""(shape) => {
      const numbers = (shape.getAttribute("d") ?? shape.getAttribute("points")).replaceAll("h0", "").match(/[\\d.]+/g).map(Number);
      const points = numbers.flatMap((x, at) => (at % 2 ? [] : [[x, numbers[at + 1]]]));
      const [x, y] = points.sort((a, b) => a[1] - b[1])[0];
      const frame = shape.ownerSVGElement.getBoundingClientRect();
      return [frame.left + x, frame.top + y + 2];
    }""")
    )
    page.mouse.click(x, y)


def peak_leads(page: Page, section: str, line: int, request: str) -> None:
    click_peak(page, section, line)
    shows(page, request)
    opens_afresh(page, page.url, request, f"the peak of #{section}")


def planted_log() -> Iterator[Json]:
    """All but the request `late` lie outside the run of requests that the page keeps around the longest wait."""

    def paced(tpot: float, gap: float) -> Json:
        sequence = record(0)["sequences"][0] | {"tpot_ms": tpot, "max_gap_ms": gap}
        ledger = {"own_prefill": 60, "own_decode": 100 * tpot}
        return {"sequences": [sequence], "duration_ms": 60 + 100 * tpot, "time_ms": ledger}

    for number in range(19_560):
        keys: Json = {"labels": {"tenant": f"t{number % 5}"}, "engine_ms": {"prefill": 1, "decode": 1}}
        if number % 50 == 0:
            keys |= paced(91, 91) | {"model": "large"}
        yield record(number / 10, **keys)
        if number == 100:
            yield record(10.05, 60_000, request_id="late", labels={"tenant": "t0"})
    yield record(1500.05, request_id="sluggish", model="large", **paced(120, 120))
    stall = {"at_ms": 100, "ms": 5000, "cause": "prefill", "by": "hog"}
    ledger = {"own_prefill": 60, "own_decode": 1000, "others_prefill": 5000}
    stalled: Json = paced(60, 5000) | {"stalls": [stall], "time_ms": ledger}
    yield record(1600.05, request_id="stalled", **stalled)
    work = {"prefill": 50_000, "decode": 0}
    yield record(1600.06, request_id="hog", labels={"tenant": "a\u202eb"}, delay_caused_ms=90_000, engine_ms=work)
    failure: Json = {"outcome": "upstream_error", "sequences": [], "ttft_ms": None, "time_ms": None}
    for number in range(400):
        keys = failure | {
            "request_id": f"failed-{number}",
            "duration_ms": 1 + number / 4,
            "labels": {"tenant": "unlucky"},
        }
        yield record(1700 + number / 1000, **keys)
    for number in range(33):
        session, turn = ("s-1-2", number + 1) if number < 3 else (f"s-1-2{number % 10}", number // 10 + 1)
        missed = {"miss": "evicted", "lost_ms": 9000 if number == 1 else 1000} if number % 3 == 1 else {}
        cache = {"prompt_tokens": 1000, "shared_tokens": 900, "reusable_tokens": 900, "source": "inferred"} | missed
        yield record(200.05 + number, request_id=f"turn-{number}", session=session, turn=turn, cache=cache)
    yield from (record(1300.05 + number, 9000 + number, request_id=f"queued-{number}") for number in range(3))


def a_saved_page(page: Page) -> None:
    log = log_of(planted_log())
    seen = open_saved(page, "report", log)
    expect(page.locator("#facts")).to_contain_text("20000")
    notice = page.locator("#notice")
    expect(notice).to_contain_text(
        "They ended within 1 second from 2026-01-02 03:28:20 UTC. Tenant unlucky had 100% of them"
    )
    expect(notice).to_contain_text("The costliest was turn-1, in session s-1-2")
    for tile in ("Errors", "Throughput", "Most affected"):
        expect(page.locator(".tile", has_text=tile)).to_be_in_viewport()
    check("\u202e" not in page.locator("body").inner_text(), "a name cannot turn its sentence round")
    looks_right(page, "planted")
    for selector, text, request in [
        ("#notice .sentence", "requests failed", "failed-399"),
        ("#notice .sentence", "Model large", "sluggish"),
        ("#notice .sentence", "missed the prefix cache", "turn-1"),
        ("a.tile", "Errors", "failed-399"),
        ("a.tile", "TTFT", "late"),
        ("a.tile", "Most affected", "failed-399"),
        ("a.tile", "Top culprit", "hog"),
        ("#models a", "large", "sluggish"),
        ("#tenants a", "t0", "late"),
        ("#misses a", "evicted", "turn-1"),
        ("#causes a", "others' prefill", "stalled"),
        ("#latencies a", "Longest gap", "stalled"),
        ("#culprits a", "hog", "hog"),
    ]:
        leads(page, page.locator(selector, has_text=text), request, f"{text} in {selector}")
    page.go_back()
    shows(page, "stalled")
    check(page.locator("#timeline g.culprit").count() == 1, "Back returns to the request before, beside its culprit")
    peak_leads(page, "ttft", 2, "queued-2")
    peak_leads(page, "requests", 2, "failed-399")
    peak_leads(page, "work", 0, "hog")
    page.locator("#spread-TPOT .plot").press("End")
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("Enter")
    shows(page, "sluggish")

    page.locator("#misses a").first.click()
    page.get_by_role("link", name="All turns of its session").click()
    expect(page.locator(".matches a")).to_have_text(["turn-0", "turn-1", "turn-2"])
    expect(page.locator(".matches p", has_text="cache miss: evicted")).to_contain_text("turn-1")
    for text, count in ("s-1-2", "3 requests"), ("UNLUCKY", "requests in this page"), ("larg", "requests in this page"):
        page.get_by_role("searchbox").fill(text)
        expect(page.locator(".choice")).to_contain_text(count)
        expect(page.locator(".matches a").first).to_be_visible()
        command = page.locator(".matches code").inner_text().replace("tokenclock", BINARY, 1)
        told = subprocess.run(command, shell=True, check=True, capture_output=True, text=True).stdout
        check(told.startswith(("Session s-1-2", "Only ")), f"the command for all that match {text} works")
    page.get_by_role("link", name="Runbook: Cache misses").click()
    expect(page.locator("#runbook")).to_be_in_viewport()
    check(all(url.startswith("file:") for url in seen), f"it stands alone, and logs no error {seen[1:]}")


def a_fleet(page: Page) -> None:
    open_saved(page, "report", *sorted((ROOT / "tests/fleets/slow-router").glob("*.gz")))
    expect(page.locator("#replicas .ledger")).to_have_count(3)
    looks_right(page, "fleet")
    page.locator("#notice .sentence", has_text="held between two instances").click()
    expect(page.locator(".story .ledger .hop-between")).to_be_in_viewport()
    picture(page, "hops", is_whole=False)
    page.locator("#replicas a", has_text="vllm-b").click()
    check(
        "on vllm-b" in page.locator(".story p").first.inner_text(), "a replica leads to its requests, with their hops"
    )


class Engine(BaseHTTPRequestHandler):
    """Ten tokens, 10 ms apart, or 90 for the model `large`. A request's id can ask for trouble."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    is_over = threading.Event()

    def log_message(self, format: str, *arguments: object) -> None:
        pass

    def do_POST(self) -> None:
        model, name = (
            json.loads(self.rfile.read(int(self.headers["content-length"])))["model"],
            self.headers["x-request-id"],
        )
        if name.startswith("failed"):
            time.sleep(0.3 if name == "failed-0" else 0)
            return self.send_error(500)
        self.close_connection = True
        self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nconnection: close\r\n\r\n")
        for token in range(10):
            pause = {("late", 0): 4, ("stalled", 5): 2, ("hung", 5): 600, ("sluggish", 5): 0.6}.get((name, token), 0)
            self.is_over.wait(pause + (0.09 if model == "large" else 0.01))
            choice = {"index": 0, "text": " a", "finish_reason": "length" if token == 9 else None}
            self.wfile.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())


def the_live_page(page: Page) -> None:
    settings = ["--set", "labels.headers.tenant=x-tenant", "--set", "stall.streaming=8s"]
    with (
        mock_server(Engine) as engine,
        tokenclock("serve", "--upstream", engine, *settings) as sidecar,
        ThreadPoolExecutor(200) as pool,
    ):

        def send(name: str, model: str = "small", tenant: str = "usual") -> None:
            body = {"model": model, "prompt": "Hello", "stream": True}
            pool.submit(post, f"{sidecar.url}/v1/completions", body, {"x-request-id": name, "x-tenant": tenant})

        def steady() -> None:
            began, number = time.monotonic(), 0
            while not Engine.is_over.wait(max(0, began + number / 50 - time.monotonic())):
                send(f"r{number}", ("large", "medium", "small", "small", "small")[number % 5])
                number += 1

        pool.submit(steady)
        try:
            follow_live_links(page, f"http://{sidecar.admin}/", send, sidecar.log)
        finally:
            Engine.is_over.set()


def follow_live_links(page: Page, url: str, send: Callable[..., None], log: Path) -> None:
    began = time.monotonic()
    time.sleep(4)
    for name in ("late", "stalled", "hung"):
        send(name)
    send("sluggish", "large")
    time.sleep(10)
    for number in range(25):
        send(f"failed-{number}", tenant="unlucky")
    page.goto(url)
    expect(page.locator("#notice")).to_contain_text("Tenant unlucky had 100% of them")
    expect(page.locator("#notice")).to_contain_text("One is hung (")
    top = page.locator("#ttft").evaluate("(it) => it.offsetTop")
    for selector, text, request in [
        ("#notice .sentence", "requests failed", "failed-0"),
        ("#notice .sentence", "Silent for too long", "hung"),
        ("a.tile", "TTFT", "late"),
        ("#slowest a", "late", "late"),
        ("#by-model a", "small", "late"),
        ("#oldest a", "hung", "hung"),
    ]:
        leads(page, page.locator(selector, has_text=text), request, f"live: {text} in {selector}")
    page.get_by_role("searchbox").fill("medium")
    expect(page.locator(".matches p").first).to_contain_text("medium")

    time.sleep(max(0, began + 125 - time.monotonic()))
    check(page.locator("#ttft").evaluate("(it) => it.offsetTop") == top, "what the summary says does not move the page")
    for request in ("late", "failed-0", "stalled", "sluggish"):
        opens_afresh(page, f"{url}#request={request}", request, "two minutes later, its URL")
    page.goto("about:blank")
    page.goto(url)
    # The slow model sets the p99 of the gaps all along, and one stream made the longest gap of its time.
    plot = page.locator("#itl .plot")
    expect(plot.locator("svg")).to_be_visible()
    for key in ["Home", *["ArrowRight"] * 4, "Enter"]:
        plot.press(key)
    shows(page, "stalled")
    page.goto(f"{url}#request=r333")
    expect(page.locator(".story")).to_contain_text("have expired")
    command = page.locator(".story code").inner_text().replace("tokenclock", BINARY, 1)
    told = subprocess.run(command, shell=True, check=True, capture_output=True, text=True).stdout
    check(str(log) in command and "r333 (" in told, "for a request that has expired, it gives a command that works")
    page.goto(url)
    looks_right(page, "busy")


if __name__ == "__main__":
    run(a_saved_page, a_fleet, the_live_page)
