"""The pages that `report`, `plan` and `bench` write, in headless Chromium."""

from __future__ import annotations

import json
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

from browser import FOLDER, looks_right, open_saved, run
from harness import ROOT, Json, check, simulator
from playwright.sync_api import Page, expect

SAMPLES = ROOT / "tests/samples"
COSTS = {"step_ms": 10, "context_token_ns": 100, "prompt_token_us": 50, "attention_ns": 0, "prompt_step_ms": 0}


def record(second: float, queue_ms: float = 0, **keys: object) -> Json:
    """A stream of 100 tokens, as an engine with `COSTS` serves it."""
    ttft = 60 + queue_ms
    sequence = {"index": 0, "ttft_ms": ttft, "tpot_ms": 10.1, "max_gap_ms": 10.1, "chunks": 100, "output_tokens": 100}
    return {
        "v": 1,
        "start": datetime.fromtimestamp(1_767_322_800 + second, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        "request_id": f"r{second:g}",
        "protocol": "openai_chat",
        "model": "m",
        "stream": True,
        "path": "/",
        "outcome": "ok",
        "in_flight_at_start": 0,
        "input_tokens": 1000,
        "ttft_ms": ttft,
        "duration_ms": ttft + 1000,
        "sequences": [sequence | {"token_source": "server"}],
        "engine": "m#1",
        "engine_costs": COSTS,
        "time_ms": {"queue": queue_ms, "own_prefill": 60, "own_decode": 1000},
    } | keys


def log_of(records: Iterable[Json]) -> Path:
    log = Path(FOLDER.name, "requests.jsonl")
    log.write_text("".join(json.dumps(it) + "\n" for it in records))
    return log


def a_log_without_causes(page: Page) -> None:
    seen = open_saved(page, "report", SAMPLES / "requests-v1.jsonl")
    expect(page.locator("#causes")).to_contain_text("unavailable")
    check(len(seen) == 1, f"an older log's causes are unavailable {seen[1:]}")


def two_sides(page: Page) -> None:
    log = SAMPLES / "requests-v1-ledger.jsonl"
    seen = open_saved(page, "report", log, "--compare", log, view="#request=nobody")
    expect(page.locator("#side-base .ledger, #side-other .ledger")).to_have_count(2)
    expect(page.locator("#timeline .story")).to_contain_text("does not hold nobody")
    expect(page.locator("#notice")).to_contain_text(f"The base is {log}")
    page.locator("#side-base .sentence").first.click()
    expect(page.locator("#timeline .story")).to_contain_text("began at")
    check("side=base" in page.url, "the base side's sentences lead to its own requests")
    looks_right(page, "both")
    check(len(seen) == 1, f"a comparison shows both sides {seen[1:]}")


def a_split(page: Page) -> None:
    log = log_of(record(n, 1060 * (n >= 30)) for n in range(60))
    open_saved(page, "report", log, "--split", "2026-01-02T03:00:30Z")
    expect(page.locator("#notice")).to_contain_text("before and after 2026-01-02T03:00:30")
    lengths = "(bar) => bar.lastChild.getBoundingClientRect().right - bar.getBoundingClientRect().left"
    before, after = (page.locator(f"#side-{side} .ledger").evaluate(lengths) for side in ("before", "after"))
    check(abs(after / before - 2) < 0.05, "compared bars have one scale")


def what_the_terminal_says(page: Page) -> None:
    open_saved(page, "report", log_of([record(0)]), "--where", "modle=m")
    expect(page.locator("#notice")).to_contain_text("No request matches modle=m")
    expect(page.locator("#notice")).to_contain_text('no record has the key "modle"')
    with simulator("--failure-rate 1") as engine:
        open_saved(
            page, "bench", "--target", f"http://{engine}", "--model", "m", "--requests", "4", "--output-len", "4"
        )
    check("4 requests failed, the first because" in page.locator("#notice").inner_text(), "a page has its warnings")


def figures_without_meaning(page: Page) -> None:
    keys = {"time_ms": {"proxy": 0.2, "unknown": 5000}, "duration_ms": 5000.2, "delay_caused_ms": 0.01}
    open_saved(page, "report", log_of(record(n, labels={"tenant": f"t{n % 2}"}) | keys for n in range(9)))
    expect(page.locator(".tile", has_text="Top culprit")).not_to_contain_text("0.0 ms")
    causes = page.locator('#tenants td[data-label="main cause"]').all_inner_texts()
    check(causes == ["unknown"] * 2, f"a trifle is neither a culprit nor a main cause: {causes}")


def a_peak_in_a_long_log(page: Page) -> None:
    """The page holds the requests around the longest wait, which is days before the peak that is chosen."""
    waits = {100: 90_000, 29_999: 5000}
    open_saved(page, "report", log_of(record(10 * number, waits.get(number, 0)) for number in range(30_000)))
    plot = page.locator("#ttft .plot")
    plot.press("End")
    check("2026-01-05" in plot.locator(".legend").inner_text(), "a time in a log of several days has its date")
    plot.press("Enter")
    expect(page.locator("#timeline .story")).to_contain_text("queue 5.0 s")
    check("request=r299990" in page.url, "a peak leads to the request that made it, anywhere in the log")


def a_repeated_id(page: Page) -> None:
    open_saved(page, "report", log_of(record(60 * n, 1000 * n, request_id="again") for n in (1, 3, 2)))
    for row, wait in enumerate(("3.0 s", "2.0 s", "1.0 s")):
        page.locator("#longest tbody a").nth(row).click()
        expect(page.locator("#timeline .story")).to_contain_text(f"queue {wait}")
    page.reload()
    check("queue 1.0 s" in page.locator("#timeline .story").inner_text(), "each row and link opens its own request")


def a_quiet_culprit_among_many_tenants(page: Page) -> None:
    busy = (record(n, 800, labels={"tenant": f"busy-{n % 30}"}, delay_caused_ms=1) for n in range(300))
    open_saved(page, "report", log_of([*busy, record(300, labels={"tenant": "rare"}, delay_caused_ms=240_000)]))
    expect(page.locator("#tenants tbody tr").first).to_contain_text("rare")
    check("11 more caused less" in page.locator("#tenants").inner_text(), "the culprit leads, and the rest are counted")


def only_refusals(page: Page) -> None:
    refused = {"outcome": "rejected", "status": 401, "sequences": [], "ttft_ms": None, "time_ms": None}
    open_saved(page, "report", log_of(record(n) | refused for n in range(9)))
    expect(page.locator("#notice")).to_contain_text("9 of 9 requests were refused. The commonest error: HTTP 401")
    check("100%" in page.locator(".tile .bad").first.inner_text(), "refusals are no health")


def a_plan(page: Page) -> None:
    seen = open_saved(page, "plan", log_of(record(1.2 * n) for n in range(60)), "--slo-tpot", "13ms")
    for plot in ("ttft", "tpot", "goodput"):
        expect(page.locator(f"#{plot} svg")).to_contain_text("today")
    expect(page.locator("#notes")).to_contain_text("tokenclock bench --target URL --replay")
    expect(page.locator("#notice")).to_contain_text("The targets are --slo-tpot 13ms")
    looks_right(page, "plan")
    check(len(seen) == 1, f"a plan marks today's load, and ends with its proof {seen[1:]}")


def a_sweep(page: Page) -> None:
    flags = ["--request-rate", "20,40", "--requests", "40", "--output-len", "8", "--slo-ttft", "9s"]
    with simulator("--failure-rate 0.5") as engine:
        seen = open_saved(page, "bench", "--target", f"http://{engine}", "--model", "m", *flags)
    failed = page.locator('td[data-label="Failed"]').all_inner_texts()
    check(len(failed) == 2 and "0" not in failed, f"each level shows its failures: {failed}")
    for setting in ("--slo-ttft 9000ms", "128 input and 8 output tokens"):
        expect(page.locator("body")).to_contain_text(setting)
    looks_right(page, "sweep")
    page.locator("#levels a").first.click()
    expect(page.locator(".story")).to_contain_text("It ended as")
    check(len(seen) == 1, f"a load test's page has its targets and lengths {seen[1:]}")


if __name__ == "__main__":
    run(
        a_log_without_causes,
        two_sides,
        a_split,
        what_the_terminal_says,
        figures_without_meaning,
        a_peak_in_a_long_log,
        a_repeated_id,
        a_quiet_culprit_among_many_tenants,
        only_refusals,
        a_plan,
        a_sweep,
    )
