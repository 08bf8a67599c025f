"""`bench` recovers what the simulator was set to, and `report` keeps up with a million records."""

from __future__ import annotations

import math
import random
import resource
import subprocess
import tempfile
import time

from harness import BINARY, ROOT, check, close, free_address, running, summary, tokenclock


def recovers(upstream: str, scheme: str) -> None:
    name = "OpenAI" if scheme else "ppl"
    with tokenclock("serve", "--upstream", upstream) as sidecar:
        run = summary(
            "bench",
            "--target",
            scheme + sidecar.address,
            "--request_rate",
            "200",
            "--requests",
            "2000",
            "--output-len",
            "21",
        )
        sidecar.take(2000)
        proxied = summary("report", sidecar.log)
    close(f"{name}: arrivals per second", run["arrivals_per_second"], 200, 0.05)
    # The simulator's timers fire up to a millisecond or two late.
    for figure, expected in [("ttft_ms", 200), ("tpot_ms", 25), ("duration_ms", 700)]:
        close(f"{name}: mean {figure}", run[figure]["mean"], expected, 0.02)
        close(f"{name}: the proxy's mean {figure}", proxied[figure]["mean"], run[figure]["mean"], 0.01)


def all_at_once(upstream: str) -> None:
    with tokenclock("serve", "--upstream", upstream) as sidecar:
        subprocess.run(
            [BINARY, "bench", "--target", sidecar.address, "--requests", "4096", "--output-len", "2"],
            check=True,
            capture_output=True,
        )
        records = sidecar.take(4096)
    check(max(record["in_flight_at_start"] for record in records) == 4095, "4,096 requests are in flight at once")
    check(all(record["outcome"] == "ok" for record in records), "all of them succeed")


def million_records() -> None:
    line = (ROOT / "tests/samples/requests-v1.jsonl").read_text().splitlines(keepends=True)[1]
    chooser = random.Random(1)
    with tempfile.NamedTemporaryFile("w") as log:
        for _ in range(1_000_000):
            log.write(line.replace("700.0", f"{chooser.lognormvariate(5, 1):.3f}"))
        log.flush()
        start = time.monotonic()
        found = summary("report", log.name)["ttft_ms"]
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
        print(f"report read a million records in {time.monotonic() - start:.1f} s and at most {peak:.0f} MiB")
    chooser.seed(1)
    values = sorted(chooser.lognormvariate(5, 1) for _ in range(1_000_000))
    for percent in (50, 90, 95, 99):
        close(f"p{percent}", found[f"p{percent}"], values[math.ceil(len(values) * percent / 100) - 1], 0.0006)


def main() -> None:
    million_records()
    for first_token, checks in [("200ms", True), ("3s", False)]:
        upstream = free_address()
        with running(
            BINARY, "simulate", "--listen", upstream, "--first-token", first_token, ready=f"http://{upstream}/health"
        ):
            if checks:
                recovers(upstream, "")
                recovers(upstream, "http://")
            else:
                all_at_once(upstream)


if __name__ == "__main__":
    main()
