"""Real Prometheus scrapes the demo, in classic and in native mode, and runs every query that we ship."""

from __future__ import annotations

import json
import math
import re
import time
import urllib.request
from collections.abc import Iterator
from datetime import datetime
from functools import partial
from pathlib import Path

import yaml
from harness import ROOT, Json, Prometheus, Sidecar, check, prometheus, promtool_accepts, tokenclock, wait_for

RULES = ROOT / "config/prometheus/rules.yml"
DASHBOARD = json.loads((ROOT / "grafana/dashboards/tokenclock.json").read_text())
BOTH = {"classic", "native"}
TTFT = "gen_ai_server_time_to_first_token_seconds"


def variables(form: str) -> Iterator[tuple[Json, str]]:
    """The dashboard's variables whose query calls `form`, each with the arguments."""
    for variable in DASHBOARD["templating"]["list"]:
        if variable["query"].startswith(f"{form}("):
            yield variable, variable["query"].removeprefix(f"{form}(").removesuffix(")")


def filled_in(server: Prometheus, query: str) -> str:
    """Gives the variables the values that Grafana would, with everything selected."""
    for variable, arguments in variables("query_result"):
        if f"${variable['name']}" in query:
            [series] = server.api("query", query=arguments)["result"]
            labels = ", ".join(f'{name}="{value}"' for name, value in series["metric"].items())
            [value] = re.findall(variable["regex"].strip("/"), labels)
            query = query.replace(f"${variable['name']}", value)
    return re.sub(r"\$(job|instance|model)", ".+", query.replace("$__rate_interval", "1m"))


def dashboard_queries() -> Iterator[tuple[str, set[str]]]:
    for panel in DASHBOARD["panels"]:
        for target in panel.get("targets", []):
            own_mode = {"classic" if target.get("format") == "heatmap" else "native"}
            yield target["expr"], own_mode if panel["type"] == "heatmap" else BOTH
    for _, arguments in variables("label_values"):
        selector, label = arguments.rsplit(", ", 1)
        yield f"count by ({label}) ({selector}) unless count({selector})", BOTH


def without_threshold(alert: str) -> str:
    """The demo is too healthy to fire every alert. When each one fires is in `rules_test.yml`."""
    return re.sub(r"(>|==) [\d.]+", ">= 0", alert).replace("> on", "> bool on")


def other_queries() -> Iterator[str]:
    for group in yaml.safe_load(RULES.read_text())["groups"]:
        for rule in group["rules"]:
            yield rule["record"] if "record" in rule else without_threshold(rule["expr"])
    for trigger in yaml.safe_load((ROOT / "config/kubernetes/keda.yml").read_text())["spec"]["triggers"]:
        yield trigger["metadata"]["query"].replace('"vllm"', '"tokenclock"')


def documented_queries() -> Iterator[tuple[str, set[str]]]:
    for block in re.findall(r"```promql\n(.*?)```", (ROOT / "docs/metrics.md").read_text(), re.DOTALL):
        for query in block.split("\n\n"):
            yield query, {mode for mode in BOTH if f"({mode})" in query} or BOTH


def has_data(server: Prometheus, query: str) -> bool:
    result = server.api("query", query=query)["result"]
    return any("histogram" in series or math.isfinite(float(series["value"][1])) for series in result)


def queries_return_data(server: Prometheus, mode: str) -> None:
    queries = [*dashboard_queries(), *documented_queries(), *((query, BOTH) for query in other_queries())]
    meant = [query for query, modes in queries if mode in modes]
    for query in meant:
        filled = filled_in(server, query)
        # A scrape that times out on a busy machine leaves every gauge stale until the next.
        wait_for(f"data in {mode} mode: {filled}", partial(has_data, server, filled), seconds=30)
    print(f"ok: all {len(meant)} queries for {mode} mode return data")
    check(bool(server.values(f"{TTFT}_bucket")) == (mode == "classic"), f"the histograms really are {mode}")


def exemplars_are_stored(server: Prometheus, mode: str) -> None:
    exemplars = server.api("query_exemplars", query=f'{{__name__=~"{TTFT}.*"}}')
    check(bool(exemplars), f"{len(exemplars)} series have exemplars in {mode} mode")


def samples_until(records: list[Json], moment: float) -> dict[str, list[float]]:
    """The samples that a scrape at `moment` held, by metric."""
    first_tokens, per_token, durations = [], [], []
    for record in records:
        elapsed_ms = (moment - datetime.fromisoformat(record["start"]).timestamp()) * 1e3
        sequences = record["sequences"]
        first_tokens += [s["ttft_ms"] for s in sequences if s["ttft_ms"] is not None and s["ttft_ms"] <= elapsed_ms]
        if record["duration_ms"] is not None and record["duration_ms"] <= elapsed_ms:
            durations.append(record["duration_ms"])
            per_token += [s["tpot_ms"] for s in sequences if s["tpot_ms"] is not None]
    return {
        TTFT: first_tokens,
        "gen_ai_server_time_per_output_token_seconds": per_token,
        "gen_ai_server_request_duration_seconds": durations,
    }


def quantiles_match_the_log(server: Prometheus, demo: Sidecar) -> None:
    [moment] = server.values("timestamp(up)")
    # Requests that were open at the scrape have yet to be logged.
    time.sleep(8)
    for metric, samples in samples_until(demo.records(), moment).items():
        samples.sort()
        for share in (0.5, 0.9, 0.99):
            [series] = server.api(
                "query", query=f"histogram_quantile({share}, sum({metric}))", time=f"{moment + 0.1:.3f}"
            )["result"]
            found, rank = float(series["value"][1]) * 1e3, math.ceil(share * len(samples)) - 1
            # A request can end between the scrape's timestamp and its reading, which moves the rank by one.
            is_near = any(abs(found / sample - 1) <= 0.05 for sample in samples[rank - 1 : rank + 2])
            check(is_near, f"native {share} quantile of {metric}: {found:.1f} ms, and {samples[rank]:.1f} in the log")


def traffic_is_varied(server: Prometheus, records: list[Json]) -> None:
    def seen(key: str) -> set[object]:
        return {record[key] for record in records}

    check(
        len(seen("model")) >= 3 and {"ppl", "openai_chat"} <= seen("protocol"),
        "the demo has several models and both protocols",
    )
    check(
        {"ok", "cancelled", "upstream_error"} <= seen("outcome") and 2 in seen("sequences_requested"),
        "it has cancels, errors and n > 1",
    )
    check(server.values("sum(max_over_time(tokenclock_stalled_streams[5m]))")[0] > 0, "a stall showed while it lasted")


def send_unreadable_request(demo: Sidecar) -> None:
    """The demo's own traffic is all measured, which would leave the panel of reasons empty."""
    body = b'{"max_tokens": 1, "nested": ' + b"[" * 200 + b"]" * 200 + b"}"
    urllib.request.urlopen(f"{demo.url}/v1/completions", body).read()


def scrape_the_demo(program: str | Path) -> None:
    with (
        tokenclock("demo") as demo,
        prometheus(demo.admin, rules=RULES, program=program) as classic,
        prometheus(demo.admin, native=True, rules=RULES, program=program) as native,
    ):
        send_unreadable_request(demo)
        wait_for("enough traffic", lambda: len(demo.records()) >= 200)
        promtool_accepts(demo)
        for mode, server in (("classic", classic), ("native", native)):
            queries_return_data(server, mode)
            exemplars_are_stored(server, mode)
        quantiles_match_the_log(native, demo)
        traffic_is_varied(classic, demo.records())


if __name__ == "__main__":
    scrape_the_demo("prometheus")
