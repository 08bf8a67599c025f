"""OPEA's real orchestrator, over a simulated model server of known timing."""

from __future__ import annotations

from pathlib import Path

from engines import conda, pip_install
from harness import BINARY, check, close, free_address, get, post, running, tokenclock


def main() -> None:
    prefix = conda("opea", "python=3.11", then=lambda prefix: pip_install(prefix, "opea-comps==1.5"))
    model, opea = free_address(), free_address()
    service = [prefix / "bin/python", Path(__file__).with_name("opea_service.py")]
    with (
        running(BINARY, "simulate", "--listen", model, ready=f"http://{model}/health"),
        running(*service, opea.split(":")[1], model.split(":")[1], ready=f"http://{opea}/docs"),
        tokenclock("serve", "--upstream", opea, "--set", "slo=[{name='chat',ttft='5s'}]") as sidecar,
    ):
        for limit in (10, 10, 0):
            post(f"{sidecar.url}/v1/chatqna", {"messages": "Hi", "max_tokens": limit})
        _, good, failed = sidecar.take(3)
        check((good["protocol"], good["outcome"], good["sequences"][0]["chunks"]) == ("opea", "ok", 10), "ten chunks")
        close("TTFT", good["ttft_ms"], 200, 0.15)
        close("TPOT", good["sequences"][0]["tpot_ms"], 25, 0.1)
        check((failed["status"], failed["outcome"]) == (200, "truncated"), "a failed model call inside a 200")
        scrape = get(f"http://{sidecar.admin}/metrics").decode().splitlines()
        missed = [line for line in scrape if 'result="missed"' in line]
        check(sum(float(line.split()[-1]) for line in missed) == 1, "it misses the SLO")


if __name__ == "__main__":
    main()
