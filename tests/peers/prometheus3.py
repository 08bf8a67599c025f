"""Prometheus 3 passes the checks of monitoring.py, and the manual's advice on creation times works on it."""

from __future__ import annotations

import contextlib
import subprocess

import yaml
from harness import CACHE, ROOT, Json, Prometheus, check, post, prometheus, simulator, tokenclock, wait_for
from monitoring import TTFT, scrape_the_demo

PROGRAM = CACHE / "prometheus3/usr/bin/prometheus"
FEATURE = "created-timestamp-zero-ingestion"


def advised_setting() -> Json:
    """The line of the shipped scrape job that its comment says to uncomment."""
    lines = (ROOT / "config/prometheus/prometheus.yml").read_text().split(FEATURE)[1].splitlines()
    return dict(yaml.safe_load(next(line for line in lines if line.endswith(": true")).lstrip(" #")))


def sees_the_first_request(server: Prometheus) -> tuple[bool, bool]:
    """In a counter, and in a histogram."""
    wait_for("three scrapes", lambda: server.values("max(count_over_time(tokenclock_requests_total[5m]) >= 3)"))
    counted = server.values("sum(increase(tokenclock_requests_total[5m])) > 0")
    timed = server.values(f"histogram_count(sum(increase({TTFT}[5m]))) > 0 or sum(increase({TTFT}_count[5m])) > 0")
    return bool(counted), bool(timed)


def advice_works() -> None:
    with contextlib.ExitStack() as stack:
        upstream = stack.enter_context(simulator("--first-token 10ms"))
        sidecar = stack.enter_context(tokenclock("serve", "--upstream", f"http://{upstream}"))
        setups: dict[str, Json] = {
            "without the feature": {},
            "with the feature alone": {"feature": FEATURE},
            "with it and native histograms": {"feature": FEATURE, "native": True},
            f"with it and {advised_setting()}": {"feature": FEATURE, "job": advised_setting()},
        }
        servers = [stack.enter_context(prometheus(sidecar.admin, program=PROGRAM, **each)) for each in setups.values()]
        post(f"{sidecar.url}/v1/completions", {"model": "new", "prompt": "Hello", "max_tokens": 2, "stream": True})
        without, alone, *advised = zip(setups, map(sees_the_first_request, servers), strict=True)
    check(without[1] == (False, False), f"{without[0]}, increase() misses a model's first request")
    # Not a check: a later Prometheus may mend this, and the advice would still work.
    print(f"{alone[0]}, histograms {'see' if alone[1][1] else 'miss'} it")
    for setup, seen in advised:
        check(seen == (True, True), f"{setup}, counters and histograms see it")


def main() -> None:
    version = subprocess.check_output([PROGRAM, "--version"], text=True).splitlines()[0]
    check("version 3." in version, version)
    advice_works()
    scrape_the_demo(PROGRAM)


if __name__ == "__main__":
    main()
