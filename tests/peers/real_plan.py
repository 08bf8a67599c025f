"""Predicts runs of real vLLM with a real model from the log of another, and prints the errors for `docs/plan.md`."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path

from harness import check, summary, tokenclock
from vllm_server import vllm

FOLDER = Path(os.environ.get("KEEP") or tempfile.mkdtemp())
LENGTHS = ["--input-len", "150", "--output-len", "40", "--length-spread", "0.9"]
FIGURES = [("ttft_ms", "mean"), ("ttft_ms", "p99"), ("tpot_ms", "mean")]
# Each run's slots, budget, and load as a multiple of the first's.
RUNS = {"seen": (16, 2048, 1.0), "busier": (16, 2048, 1.5), "few-slots": (4, 2048, 1.0), "small-budget": (16, 64, 1.0)}


def bench(address: str, *flags: str) -> float:
    """The requests that succeeded each second."""
    return float(
        summary("bench", "--target", f"http://{address}/v1/completions", *LENGTHS, *flags)["successes_per_second"]
    )


def record_runs() -> None:
    rate = None
    for seed, (name, (slots, budget, load)) in enumerate(RUNS.items()):
        with vllm(f"--dtype float32 --max-num-seqs {slots} --max-num-batched-tokens {budget}") as engine:
            # This also warms the engine up. Machines differ, so the first run is at half of what this one can take.
            most = bench(engine, "--requests", "16")
            rate = rate or most / 2
            with tokenclock("serve", "--upstream", engine) as sidecar:
                bench(sidecar.address, "--requests", "80", "--request-rate", str(rate * load), "--seed", str(seed))
                sidecar.take(80)
                shutil.copy(sidecar.log, FOLDER / f"{name}.jsonl")


def main() -> None:
    record_runs()
    inside = []
    for name, (slots, budget, _) in list(RUNS.items())[1:]:
        log, settings = FOLDER / f"{name}.jsonl", ["--slots", str(slots), "--batch-tokens", str(budget)]
        predicted = summary("plan", FOLDER / "seen.jsonl", "--traffic", log, *settings)["predicted"]
        measured = summary("report", log)
        for figure, statistic in FIGURES:
            estimate, truth = predicted[figure][statistic], measured[figure][statistic]
            inside.append(estimate["low"] <= truth <= estimate["high"])
            print(f"{name}, {statistic} {figure}: {estimate}, and truly {truth:.1f}")
    check(sum(inside) >= 0.75 * len(inside), f"{sum(inside)} of {len(inside)} truths are inside their ranges")


if __name__ == "__main__":
    main()
