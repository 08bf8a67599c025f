"""Agents that send no session id, behind real vllm-router and three simulated engines whose sidecars share a key."""

from __future__ import annotations

import contextlib
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

from harness import CACHE, Json, check, close, free_address, post, running, simulator, summary, tokenclock

AGENTS, TURNS = 18, 8


def router() -> Path:
    home = CACHE / "vllm-router"
    if not (home / "bin/vllm-router").exists():
        subprocess.run(["uv", "venv", "-q", "--python", sys.executable, home], check=True)
        subprocess.run(
            ["uv", "pip", "install", "-q", "--python", home / "bin/python", "vllm-router==0.1.17"], check=True
        )
    return home / "bin/vllm-router"


def agent(url: str, number: int, is_sticky: bool) -> None:
    """The router's consistent hash goes by `x-user-id`, which tokenclock does not take for a session's id."""
    dice = random.Random(number)

    def words(count: int) -> str:
        return " ".join(dice.choices(["time", "tide", "wait", "for", "none", "sea"], k=count))

    time.sleep(dice.uniform(0, 40))
    messages = [{"role": "user", "content": words(4000)}]
    for turn in range(TURNS):
        body = {"model": "simulated", "messages": messages, "max_tokens": 100, "stream": True}
        body["stream_options"] = {"include_usage": True}
        headers = {"x-request-id": f"{number}-{turn}"} | ({"x-user-id": f"user-{number}"} if is_sticky else {})
        status, _ = post(f"{url}/v1/chat/completions", body, headers)
        if status != 200:
            raise AssertionError(f"agent {number} got {status}")
        messages += [{"role": "assistant", "content": words(100)}, {"role": "user", "content": words(1000)}]
        time.sleep(dice.uniform(0.5, 3))


def record(policy: str, folder: Path) -> list[Path]:
    (folder / "key").write_text("a secret for three replicas\n")
    with contextlib.ExitStack() as stack:
        sidecars = []
        for name in "abc":
            engine = stack.enter_context(
                simulator("--slots 16 --token-gap 20ms --prefill-rate 10000 --prefix-cache --plan-ahead")
            )
            settings = ["--set", f"instance={name}", "--set", f"sessions.key_file={folder / 'key'}"]
            sidecars.append(stack.enter_context(tokenclock("serve", "--upstream", engine, *settings)))
        address, metrics = free_address(), free_address()
        flags = f"--host 127.0.0.1 --port {address.split(':')[1]} --policy {policy}"
        flags += f" --prometheus-host 127.0.0.1 --prometheus-port {metrics.split(':')[1]} --worker-urls"
        workers = [sidecar.url for sidecar in sidecars]
        stack.enter_context(running(router(), *flags.split(), *workers, ready=f"http://{address}/health"))
        with ThreadPoolExecutor(AGENTS) as pool:
            list(pool.map(lambda n: agent(f"http://{address}", n, policy != "round_robin"), range(AGENTS)))
        for sidecar in sidecars:
            sidecar.process.terminate()
            sidecar.process.wait()
        return [Path(shutil.copy(it.log, folder / f"{policy}-{number}.jsonl")) for number, it in enumerate(sidecars)]


def records_in(logs: list[Path]) -> list[Json]:
    return [json.loads(line) for log in logs for line in log.read_text().splitlines()]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        spread, sticky = record("round_robin", Path(name)), record("consistent_hash", Path(name))
        by_id = {record["request_id"]: record for record in records_in(spread)}
        sessions = [[by_id[f"{number}-{turn}"] for turn in range(TURNS)] for number in range(AGENTS)]
        check(
            len({turn["session"] for turns in sessions for turn in turns}) == AGENTS
            and all(turn["session"] == turns[0]["session"] for turns in sessions for turn in turns),
            "each conversation has one id of its own on all replicas",
        )
        moved = sum(a["instance"] != b["instance"] for turns in sessions for a, b in pairwise(turns))
        misses = summary("report", *spread)["cache_misses"]
        check(set(misses) == {"other_engine"}, "no miss is given another reason")
        close("turns that changed replica", misses["other_engine"]["turns"], moved, 0.1)
        topics = {finding["topic"] for finding in summary("report", *sticky)["findings"]}
        check(not topics & {"routing", "imbalance", "hop", "speed"}, "the sticky fleet is found blameless")

        def predicted(routing: str) -> float:
            return float(summary("plan", *spread, "--routing", routing)["predicted"]["ttft_ms"]["mean"]["value"])

        before, after = (statistics.mean(it["ttft_ms"] for it in records_in(logs)) for logs in (spread, sticky))
        close(
            "the gain of sticky routing in mean TTFT", predicted("recorded") - predicted("sticky"), before - after, 0.2
        )


if __name__ == "__main__":
    main()
