"""Provokes waits on real engines, and compares our account, made from the wire alone, with theirs.

Name scenarios on the command line to run only those.
"""

from __future__ import annotations

import random
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from engines import MODEL, llama_cpp, ollama
from harness import Json, Sidecar, check, close, get, post, summary, tokenclock
from vllm_server import vllm

WORDS = ["time", "people", "year", "way", "day", "world", "life", "hand", "part", "child", "place", "work"]
# A name, seconds until it is sent, and its input and output tokens.
Plan = list[tuple[str, float, int, int]]
LONG_PROMPT: Plan = [("acme-1", 0, 20, 120), ("acme-2", 0.5, 20, 120), ("batchco-1", 4, 1800, 4)]


def run(sidecar: Sidecar, plan: Plan) -> dict[str, Json]:
    def send(name: str, delay: float, prompt_tokens: int, limit: int) -> None:
        time.sleep(delay)
        body = {"model": MODEL, "prompt": " ".join(random.choices(WORDS, k=prompt_tokens)), "max_tokens": limit}
        body |= {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True, "temperature": 0}
        post(f"{sidecar.url}/v1/completions", body, {"x-request-id": name})

    with ThreadPoolExecutor(len(plan)) as pool:
        list(pool.map(lambda row: send(*row), plan))
    return {record["request_id"]: record for record in sidecar.take(len(plan))}


def counter(address: str, name: str) -> float:
    values = re.findall(rf"^{name}{{.*}} (\S+)$", get(f"http://{address}/metrics").decode(), re.MULTILINE)
    return sum(map(float, values))


def queue_plan(slots: int) -> Plan:
    return [(f"user-{number}", 0.4 * number, 20, 100) for number in range(slots + 2)]


def warm_up(address: str) -> None:
    post(f"http://{address}/v1/completions", {"model": MODEL, "prompt": "Hello " * 30, "max_tokens": 8})


def long_prompt_and_queue() -> None:
    longest_gaps = []
    with vllm("--max-num-seqs 4 --max-num-batched-tokens 2048") as engine:
        warm_up(engine)
        with tokenclock("serve", "--upstream", engine) as sidecar:
            before = counter(engine, "vllm:request_prefill_time_seconds_sum")
            records = run(sidecar, LONG_PROMPT)
            prefill = counter(engine, "vllm:request_prefill_time_seconds_sum") - before
            stall = max(records["acme-1"]["stalls"], key=lambda stall: stall["ms"])
            check([stall["cause"], stall["by"]] == ["prefill", "batchco-1"], f"the long prompt is blamed: {stall}")
            ours = sum(record["ttft_parts"]["prefill_ms"] for record in records.values())
            close("prefill time, ms", ours, prefill * 1e3, 0.15)
            with vllm("--max-num-seqs 4 --max-num-batched-tokens 128") as mended:
                warm_up(mended)
                for address in (engine, mended):
                    target = f"http://{address}/v1/completions"
                    longest_gaps.append(
                        summary("bench", "--target", target, "--replay", sidecar.log)["max_gap_ms"]["max"]
                    )
            close("the replayed stall, ms", longest_gaps[0], stall["ms"], 0.35)
            check(longest_gaps[1] < longest_gaps[0] / 3, f"smaller batches shrink it: {longest_gaps} ms")

            before = counter(engine, "vllm:request_queue_time_seconds_sum")
            records = run(sidecar, queue_plan(4))
            queued = counter(engine, "vllm:request_queue_time_seconds_sum") - before
            ours = sum(record["ttft_parts"]["queue_ms"] for record in records.values())
            close("vLLM's queue time, ms", ours, queued * 1e3, 0.15)


def preemption() -> None:
    with vllm("--max-model-len 512 --num-gpu-blocks-override 6 --block-size 128") as engine:
        warm_up(engine)
        with tokenclock("serve", "--upstream", engine) as sidecar:
            records = run(
                sidecar, [(f"user-{number}", 1.5 * number, 200, 100) for number in range(2)] + [("last", 3, 100, 100)]
            )
        preempted = counter(engine, "vllm:num_preemptions_total")
    aside = [stall for record in records.values() for stall in record["stalls"] if stall["cause"] == "alone"]
    check(len(aside) == preempted > 0, f"each of vLLM's {preempted:g} preemptions is a stall alone: {aside}")


def llama_cpp_queue() -> None:
    with llama_cpp() as engine, tokenclock("serve", "--upstream", engine) as sidecar:
        records = run(sidecar, queue_plan(2))
    # It states its prefill, and no queue: a request waits until an earlier one has ended.
    ends = sorted(400 * number + records[f"user-{number}"]["duration_ms"] for number in range(4))
    for number, freed in zip((2, 3), ends, strict=False):
        close(
            "llama.cpp's queue time, ms",
            records[f"user-{number}"]["ttft_parts"]["queue_ms"],
            freed - 400 * number,
            0.15,
        )


def ollama_two_models() -> None:
    """Each model has a process of its own, so neither's request may be named as the other's culprit."""
    with ollama() as engine, tokenclock("serve", "--upstream", engine) as sidecar:
        other = {"model": "other", "from": MODEL, "parameters": {"num_thread": 1, "num_batch": 256}, "stream": False}
        post(f"http://{engine}/api/create", other)

        def send(name: str, delay: float, words: int) -> None:
            time.sleep(delay)
            prompt = " ".join(random.choices(WORDS, k=words))
            body = {"model": name.split("/")[0], "prompt": prompt, "raw": True, "options": {"num_predict": 150}}
            post(f"{sidecar.url}/api/generate", body, {"x-request-id": name})

        plan = [(f"{MODEL}/1", 0, 20), ("other/1", 0.2, 20), ("other/2", 3, 600), (f"{MODEL}/2", 3.5, 20)]
        with ThreadPoolExecutor(len(plan)) as pool:
            list(pool.map(lambda row: send(*row), plan))
        for record in sidecar.take(len(plan)):
            named = [it["request_id"] for it in record["delayed_by"]] + [
                it["by"] for it in record["stalls"] if it["by"]
            ]
            ledger = {part: round(ms) for part, ms in record["time_ms"].items() if ms >= 1}
            check(all(name.startswith(record["model"]) for name in named), f"{record['request_id']}: {ledger} {named}")


if __name__ == "__main__":
    for scenario in (long_prompt_and_queue, preemption, llama_cpp_queue, ollama_two_models):
        if scenario.__name__ in sys.argv or len(sys.argv) == 1:
            scenario()
