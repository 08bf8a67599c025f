"""Real vLLM at a GPU's pace: staged incidents, a replay of agents, and a plan's headroom and advice.

`paced/` puts a sleep in the place of vLLM's model, so its frontend, scheduler and caches are real. Name scenarios on
the command line to run only those. Set KEEP to a folder to keep the logs and pages.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

from engines import weights
from harness import BINARY, ROOT, Json, Sidecar, check, close, free_address, post, running, summary, tokenclock
from vllm_server import prefix

PACED = ROOT / "tests/peers/paced"
FOLDER = Path(os.environ.get("KEEP") or tempfile.mkdtemp())


@contextlib.contextmanager
def engine(flags: str = "", more: dict[str, str] | None = None) -> Iterator[tuple[str, Path]]:
    """Its address, and a file in which a number makes its steps that many times as long."""
    address = free_address()
    steps = FOLDER / f"steps-{address}"
    env = {"VLLM": str(prefix()), "WEIGHTS": str(weights()), "PACE": "2", "STEPS": str(steps)}
    port, ready = address.split(":")[1], f"http://{address}/health"
    with running(PACED / "serve", port, *flags.split(), ready=ready, env=env | (more or {}), seconds=600):
        yield address, Path(f"{steps}.slow")


@contextlib.contextmanager
def traffic(upstream: str, name: str, load: str) -> Iterator[Sidecar]:
    """Runs a load beside the block, and then keeps its log under `name`."""
    with tokenclock("serve", "--upstream", upstream, "--set", "labels.headers.tenant=x-tenant") as sidecar:
        port = sidecar.address.split(":")[1]
        with subprocess.Popen([sys.executable, PACED / "load", port, FOLDER / f"{name}.json.gz", *load.split()]):
            yield sidecar
        sidecar.process.terminate()
        sidecar.process.wait()
        shutil.copy(sidecar.log, FOLDER / f"{name}.jsonl")


def record(upstream: str, name: str, load: str) -> Path:
    with traffic(upstream, name, load):
        return FOLDER / f"{name}.jsonl"


def opens_with(name: str, *phrases: str) -> str:
    report = summary("report", FOLDER / f"{name}.jsonl", "--html", FOLDER / f"{name}.html")
    opening = " ".join(finding["text"] for finding in report["findings"])
    check(all(phrase in opening for phrase in phrases), f"{name} gives its cause and remedy: {opening}")
    return opening


def incidents() -> None:
    with engine("--max-num-seqs 16") as (address, slowness):
        with traffic(address, "flood", "rate=1.5 seconds=45 long=0") as sidecar, ThreadPoolExecutor(48) as pool:
            time.sleep(22)
            for number in range(48):
                messages = [{"role": "user", "content": f"{number} " + "time " * 300}]
                body = {"model": "paced", "messages": messages, "max_tokens": 250, "stream": True}
                pool.submit(post, f"{sidecar.url}/v1/chat/completions", body, {"x-tenant": "batchco"})
        record(address, "long-prompts", "rate=2 seconds=40 long=0.15")
        record(address, "broken-prefix", "rate=1 seconds=50 long=0 agents=4")
        with traffic(address, "slower", "rate=1.5 seconds=80 long=0"):
            time.sleep(30)
            slowness.write_text("1.4")
            slowed_at = time.time()
    opens_with("flood", "for a free slot", "Tenant batchco caused", "--max-num-seqs")
    opens_with("long-prompts", "others' prefill", "Tenant documents caused", "--max-num-batched-tokens")
    opens_with("broken-prefix", "changed the system prompt", "Tenant stamped", "what varies")
    opening = opens_with("slower", "A slower engine")
    [(since, longer)] = re.findall(r"was slower from about (.+?) UTC: the same work took (\d+)% longer", opening)
    late = datetime.fromisoformat(f"{since}Z").timestamp() - slowed_at
    check(-1 < late < 10 and abs(int(longer) - 40) <= 5, f"it is found {late:.0f} s late, as {longer}% for 40%")


def watched() -> None:
    """`watch` on the engine's port, beside a sidecar in front of it. This needs root."""
    with engine("--max-num-seqs 24") as (address, _):
        flags = ["--port", address.split(":")[1], "--interface", "lo", "--set", "labels.headers.tenant=x-tenant"]
        flags += ["--admin-listen", free_address(), "--request-log", str(FOLDER / "watch.jsonl")]
        with running(BINARY, "watch", *flags, ready="live page at"):
            load = f"rate=3 seconds=100 unary=0.1 agents=4 steps={FOLDER / f'steps-{address}'}"
            record(address, "beside", load)
    ours, theirs = (
        {it["request_id"]: it for it in map(json.loads, (FOLDER / f"{name}.jsonl").open())}
        for name in ("watch", "beside")
    )

    def counts(records: dict[str, Json]) -> Json:
        return {
            name: (it["outcome"], it["unmeasured"], it["usage"], it["sequences"][0]["chunks"])
            for name, it in records.items()
        }

    check(counts(ours) == counts(theirs), f"watch gives the sidecar's outcomes and counts for {len(ours)} requests")
    placed = sum(
        min(ms, theirs[name]["time_ms"][part]) for name, it in ours.items() for part, ms in it["time_ms"].items()
    )
    close("the time that both put in the same part", placed, sum(it["duration_ms"] for it in theirs.values()), 0.03)


def replayed_agents() -> None:
    agents = "rate=0.5 seconds=80 long=0 agents=8"
    with engine("--num-gpu-blocks-override 1100") as (address, _):
        small = record(address, "small-cache", agents)
    with engine("--num-gpu-blocks-override 4400") as (address, _):
        large, replay = record(address, "large-cache", agents), FOLDER / "replay.jsonl"
        summary("bench", "--target", f"http://{address}", "--replay", small, "--request-log", replay)
    before, live, replayed = (
        summary("report", log, "--where", "tenant=agents")["ttft_ms"]["mean"] for log in (small, large, replay)
    )
    close("the gain in the agents' mean TTFT from four times the cache", before / replayed, before / live, 0.2)


def headroom() -> None:
    targets = ["--slo-ttft", "1500ms", "--slo-tpot", "60ms", "--goal", "90%"]
    with engine() as (address, _):
        log = record(address, "light", "rate=3 seconds=60")
        planned = summary("plan", log, *targets)["headroom"]["load"]
        search = ["--replay", str(log), "--speed", "1.5", "--find-capacity", *targets]
        found = summary("bench", "--target", f"http://{address}", *search)["capacity"]["speed"]
    close("headroom", planned, found, 0.15)


def advice_holds(setting: str, flag: str, value: int, tokens_per_unit: int, load: str, usual: str = "") -> None:
    """Sets one flag badly, applies the first advice, and sends the same traffic again."""
    with engine(f"{usual} {flag} {value}") as (address, _):
        before = record(address, f"bad-{setting}", load)
    first = summary("plan", before, "--slo-ttft", "2s", "--goal", "95%")["advice"][0]
    check(first["setting"] == setting, f"the first advice is {first['setting']}, {first['from']} to {first['to']}")
    with engine(f"{usual} {flag} {first['to'] // tokens_per_unit}") as (address, _):
        after = record(address, f"mended-{setting}", load)
    was, now = (summary("report", log)["ttft_ms"] for log in (before, after))
    for statistic in ("mean", "p99"):
        low, high = (first["predicted"]["ttft_ms"][statistic][end] for end in ("low", "high"))
        change = f"{statistic} TTFT fell from {was[statistic]:.0f} to {now[statistic]:.0f} ms"
        check(low <= now[statistic] <= high, f"{change}, and {low:.0f} to {high:.0f} was predicted")
    check(now["mean"] < 0.9 * was["mean"], "the advice was a gain")


def too_few_slots() -> None:
    advice_holds("slots", "--max-num-seqs", 10, 1, "rate=2.6 seconds=100 seed=21")


def too_small_a_budget() -> None:
    advice_holds("batch_tokens", "--max-num-batched-tokens", 256, 1, "rate=3 seconds=100 seed=24")


def too_small_a_cache() -> None:
    load = "rate=3.5 seconds=100 seed=23 long=0"
    advice_holds("kv_tokens", "--num-gpu-blocks-override", 400, 64, load, "--max-model-len 16384")


if __name__ == "__main__":
    for scenario in (
        incidents,
        watched,
        replayed_agents,
        headroom,
        too_few_slots,
        too_small_a_budget,
        too_small_a_cache,
    ):
        if scenario.__name__ in sys.argv or len(sys.argv) == 1:
            scenario()
