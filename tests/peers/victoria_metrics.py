"""VictoriaMetrics scrapes the demo, vmalert runs the rules, and every query that we ship works there too."""

from __future__ import annotations

import contextlib
import json
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from harness import CACHE, Prometheus, check, close, free_address, prometheus, running, tokenclock, wait_for
from monitoring import DASHBOARD, RULES, filled_in, queries_return_data, send_unreadable_request

PROGRAMS = CACHE / "victoria-metrics/usr/bin"


@contextlib.contextmanager
def victoria_metrics(target: str) -> Iterator[Prometheus]:
    with tempfile.TemporaryDirectory() as folder:
        job = {"job_name": "tokenclock", "scrape_interval": "1s", "static_configs": [{"targets": [target]}]}
        config, address = Path(folder, "scrape.yml"), free_address()
        config.write_text(json.dumps({"scrape_configs": [job]}))
        flags = [f"-httpListenAddr={address}", f"-storageDataPath={folder}/data", f"-promscrape.config={config}"]
        with running(
            PROGRAMS / "victoria-metrics", *flags, "-search.latencyOffset=3s", ready=f"http://{address}/health"
        ):
            yield Prometheus(address)


@contextlib.contextmanager
def vmalert(store: Prometheus) -> Iterator[Prometheus]:
    address = free_address()
    flags = [f"-httpListenAddr={address}", f"-rule={RULES}", "-notifier.blackhole", "-rule.evalDelay=3s"]
    flags += [f"-datasource.url=http://{store.address}", f"-remoteWrite.url=http://{store.address}"]
    with running(PROGRAMS / "vmalert", *flags, "-evaluationInterval=2s", ready=f"http://{address}/health"):
        yield Prometheus(address)


def means_agree(victoria: Prometheus, native: Prometheus) -> None:
    """These panels ask each store in its own way."""
    moment = f"{time.time() - 10:.0f}"
    for panel in DASHBOARD["panels"]:
        for target in panel.get("targets", []):
            if "$histogram_sum" in target["expr"]:
                ours, theirs = (
                    float(
                        store.api("query", query=filled_in(store, target["expr"]), time=moment)["result"][0]["value"][1]
                    )
                    for store in (victoria, native)
                )
                close(f"{panel['title']}, {target['legendFormat']}, in thousandths", ours * 1e3, theirs * 1e3, 0.2)


def rules_pass_their_tests() -> None:
    """The tool has no flag for the address that it listens on, so it gets a network that has only loopback."""
    alone = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    test = [str(PROGRAMS / "vmalert-tool"), "unittest", "--disableAlertgroupLabel", "--files=rules_test.yml"]
    check(subprocess.run(alone + test, cwd=RULES.parent, check=False).returncode == 0, "the rules pass their tests")


def main() -> None:
    rules_pass_their_tests()
    with (
        tokenclock("demo") as demo,
        victoria_metrics(demo.admin) as victoria,
        vmalert(victoria) as ruler,
        prometheus(demo.admin, native=True) as native,
    ):
        wait_for("the first scrape", lambda: victoria.values("up") == [1])
        # The stores treat a new series differently, so a whole window must lie after the start.
        time.sleep(80)
        send_unreadable_request(demo)
        queries_return_data(victoria, "classic")
        means_agree(victoria, native)
        rules = [rule for group in ruler.api("rules")["groups"] for rule in group["rules"]]
        broken = [rule["name"] for rule in rules if rule["health"] != "ok"]
        check(bool(rules) and not broken, f"vmalert evaluates all {len(rules)} rules {broken or ''}")


if __name__ == "__main__":
    main()
