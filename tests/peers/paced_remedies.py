"""Applies each remedy that we print for vLLM and for SGLang to that engine, at a GPU's pace, and sees its figure improve.

Name `vllm` or `sglang` on the command line to run only that one. Set KEEP to a folder to keep the logs.
"""

from __future__ import annotations

import contextlib
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import paced_vllm
from engines import weights
from harness import CACHE, Json, check, free_address, running, summary
from vllm_server import prefix

SGLANG = "sglang==1.0.1 meteorjson==3.13.0 soundfile==0.13.1 xxhash zstandard scipy distro easydict gguf"


@contextlib.contextmanager
def sglang(flags: str) -> Iterator[str]:
    """It shares vLLM's PyTorch. Its default here is a cache of 384,000 tokens."""
    home, address = CACHE / "sglang", free_address()
    if not (home / ".installed").exists():
        subprocess.run([prefix() / "bin/python", "-m", "venv", "--system-site-packages", home / "venv"], check=True)
        subprocess.run([home / "venv/bin/pip", "install", "-q", "--no-deps", *SGLANG.split()], check=True)
        (home / ".installed").touch()
    env = {"SGL": str(home), "VLLM": str(prefix()), "WEIGHTS": str(weights()), "PACE": "2"}
    command: list[str | Path] = [
        paced_vllm.PACED / "sglang/serve",
        address.split(":")[1],
        "--enable-cache-report",
        *flags.split(),
    ]
    with running(*command, ready="ready to roll", env=env, seconds=600):
        yield address


@contextlib.contextmanager
def vllm(flags: str) -> Iterator[str]:
    """Where `flags` size the cache, the GPU has room for 120,000 tokens."""
    is_sized = "--max-model-len" in flags
    with paced_vllm.engine(f"{flags} --enable-prompt-tokens-details", {"GPU_TOKENS": "120000"} if is_sized else {}) as (
        address,
        _,
    ):
        yield address


@dataclass
class Remedy:
    # Words of the report on the run before, and the path of the figure in it.
    printed: str
    figure: str
    load: str
    # The engine's flags before and after, and the load after if that is what changes.
    before: str = ""
    after: str = ""
    load_after: str | None = None


CHATS, DOCUMENTS = "rate=3.5 seconds=30 long=0 seed=23", "rate=2 seconds=30 long=0.15"
AGENTS, LONG_STREAMS = "rate=0.2 seconds=50 long=0 agents=8 stamps=0", "rate=3 seconds=10 long=0 scale=3 out_scale=5"
STAMPS, FLOOD = "rate=1 seconds=40 long=0 agents=4", "rate=5 seconds=30 long=0.08"
ANY_ENGINE = [
    Remedy("Limit the size and rate", "max_gap_ms/p90", DOCUMENTS, load_after=f"{DOCUMENTS} without=documents"),
    Remedy("put what varies", "ttft_ms/p90", STAMPS, load_after=f"{STAMPS} stamps=0"),
    # Each of two replicas gets half of the requests.
    Remedy(
        "Add a replica", "ttft_ms/mean", FLOOD, load_after=FLOOD.replace("rate=5 seconds=30", "rate=2.5 seconds=30")
    ),
]
SMALL = "--max-model-len 32768 --gpu-memory-utilization 0.65"
REMEDIES: dict[Callable[[str], contextlib.AbstractContextManager[str]], list[Remedy]] = {
    vllm: [
        *ANY_ENGINE,
        Remedy("raise --max-num-seqs", "ttft_ms/mean", CHATS, "--max-num-seqs 8"),
        Remedy("lower --max-num-seqs", "tpot_ms/mean", LONG_STREAMS, "", "--max-num-seqs 8"),
        Remedy("lower --max-num-batched-tokens", "max_gap_ms/p90", DOCUMENTS, "", "--max-num-batched-tokens 256"),
        Remedy("a larger budget", "ttft_ms/mean", DOCUMENTS, "--max-num-batched-tokens 256"),
        Remedy("remove --gpu-memory-utilization", "ttft_ms/mean", LONG_STREAMS, SMALL, "--max-model-len 32768"),
        Remedy("--kv-cache-dtype fp8", "ttft_ms/mean", LONG_STREAMS, SMALL, f"{SMALL} --kv-cache-dtype fp8"),
        Remedy("evicted", "ttft_ms/mean", AGENTS, SMALL, "--max-model-len 32768"),
    ],
    sglang: [
        *ANY_ENGINE,
        Remedy("raise --max-running-requests", "ttft_ms/mean", CHATS, "--max-running-requests 8"),
        Remedy("lower --max-running-requests", "tpot_ms/mean", LONG_STREAMS, "", "--max-running-requests 8"),
        Remedy(
            "--enable-mixed-chunk", "max_gap_ms/p90", DOCUMENTS, "", "--chunked-prefill-size 256 --enable-mixed-chunk"
        ),
        Remedy("a larger budget", "ttft_ms/mean", DOCUMENTS, "--chunked-prefill-size 256 --enable-mixed-chunk"),
        Remedy("remove --max-total-tokens", "ttft_ms/mean", LONG_STREAMS, "--max-total-tokens 36000"),
        Remedy("evicted", "ttft_ms/mean", AGENTS, "--max-total-tokens 36000"),
    ],
}


def figure(report: Json, path: str) -> float:
    name, statistic = path.split("/")
    return float(report[name][statistic])


def apply_each(engine: Callable[[str], contextlib.AbstractContextManager[str]]) -> list[bool]:
    """Each set of flags is started once, and gets all the loads that are to run on it."""
    remedies = REMEDIES[engine]
    runs = dict.fromkeys(run for it in remedies for run in ((it.before, it.load), (it.after, it.load_after or it.load)))
    logs: dict[tuple[str, str], Path] = {}
    for flags in dict.fromkeys(flags for flags, _ in runs):
        with engine(flags) as address:
            for load in [load for its_flags, load in runs if its_flags == flags]:
                logs[flags, load] = paced_vllm.record(address, f"{engine.__name__}-{len(logs)}", load)
    results = []
    for it in remedies:
        before, after = (
            summary("report", logs[run]) for run in ((it.before, it.load), (it.after, it.load_after or it.load))
        )
        was, now = figure(before, it.figure), figure(after, it.figure)
        is_printed = any(it.printed in finding["text"] for finding in before["findings"])
        where = f"{logs[it.before, it.load].stem}, whose report {'gives' if is_printed else 'does not give'} it"
        print(f"{engine.__name__}, {it.printed}: {it.figure} went from {was:.0f} to {now:.0f} ({where})", flush=True)
        results.append(now < 0.9 * was)
    return results


if __name__ == "__main__":
    for chosen in REMEDIES:
        if chosen.__name__ in sys.argv or len(sys.argv) == 1:
            check(all(apply_each(chosen)), f"each remedy for {chosen.__name__} improves its figure by a tenth or more")
