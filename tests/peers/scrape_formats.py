"""Strict parsers that are not ours read the scrape, in both text formats, and find the same series in each."""

from __future__ import annotations

import tempfile
from pathlib import Path

from harness import Sidecar, check, get, post, promtool_accepts, simulator, tokenclock
from prometheus_client import parser as text_parser
from prometheus_client.metrics_core import Metric
from prometheus_client.openmetrics import parser as strict_parser

SETTINGS = """
[labels]
prompt_sizes = ["4KiB"]
[labels.headers]
tenant = "x-tenant"
source = "x-source"
[[slo]]
name = "interactive"
ttft = "10s"
"""
# Clients choose label values, so some of these need every escape.
MODELS = ["small", 'a "large"\\\nmodèl']
TENANTS = ["acme", 'b\\"c", d="} # {']
TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


def send_traffic(sidecar: Sidecar) -> None:
    kinds = [(True, {}), (False, {}), (True, {"x-simulate": "fail"})]
    for model in MODELS:
        for tenant in TENANTS:
            for stream, fault in kinds:
                headers = {"x-tenant": tenant, "x-source": "web", "traceparent": f"00-{TRACE}-00f067aa0ba902b7-01"}
                body = {"model": model, "prompt": "Hello", "max_tokens": 8, "stream": stream}
                post(f"{sidecar.url}/v1/completions", body, headers | fault)
    sidecar.take(len(MODELS) * len(TENANTS) * len(kinds))


def as_openmetrics(sidecar: Sidecar) -> list[Metric]:
    scrape = get(f"http://{sidecar.admin}/metrics", {"Accept": "application/openmetrics-text; version=1.0.0"})
    return list(strict_parser.text_string_to_metric_families(scrape.decode()))  # type: ignore[no-untyped-call]


def as_text(sidecar: Sidecar) -> list[Metric]:
    return list(text_parser.text_string_to_metric_families(get(f"http://{sidecar.admin}/metrics").decode()))


def series(families: list[Metric]) -> set[tuple[str, frozenset[tuple[str, str | float]]]]:
    """Without creation times, which only OpenMetrics has. A bucket's bound may be written as 1 or as 1.0."""
    return {
        (
            sample.name,
            frozenset((name, float(value) if name == "le" else value) for name, value in sample.labels.items()),
        )
        for family in families
        for sample in family.samples
        if not sample.name.endswith("_created")
    }


def scrapes_are_valid(sidecar: Sidecar) -> None:
    check(series(as_openmetrics(sidecar)) == series(as_text(sidecar)) != set(), "both parse before any traffic")
    send_traffic(sidecar)
    promtool_accepts(sidecar)
    text, strict = as_text(sidecar), as_openmetrics(sidecar)
    check(series(strict) == series(text), f"both parse after it, to the same {len(series(text))} series")
    untyped = [family.name for family in strict + text if family.type == "unknown"]
    check(not untyped, f"every sample belongs to a family with a type {untyped or ''}")
    samples = [sample for family in strict for sample in family.samples]
    goals = [sample.labels for sample in samples if sample.name == "tokenclock_slo_goal_ratio"]
    check({labels["gen_ai_request_model"] for labels in goals} == set(MODELS), "each model has the SLO's goal")
    check({labels["tenant"] for labels in goals} == set(TENANTS), "header labels come back as they were sent")
    traces = {sample.exemplar.labels["trace_id"] for sample in samples if sample.exemplar}
    check(traces == {TRACE}, "exemplars name the trace")
    check(any(sample.name == "tokenclock_requests_created" for sample in samples), "counters have creation times")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, simulator("--first-token 10ms --token-gap 5ms") as upstream:
        config = Path(folder, "tokenclock.toml")
        config.write_text(SETTINGS)
        with tokenclock("serve", "--upstream", f"http://{upstream}", "--config", config) as sidecar:
            scrapes_are_valid(sidecar)


if __name__ == "__main__":
    main()
