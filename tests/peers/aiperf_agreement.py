"""NVIDIA AIPerf drives real llama.cpp through the proxy, and the two sets of figures are compared."""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from engines import MODEL, WEIGHTS, llama_cpp
from harness import CACHE, check, close, tokenclock

REQUESTS = 24


def aiperf() -> Path:
    """It pins its own dependencies, so it gets an environment of its own."""
    prefix = CACHE / "aiperf"
    if not (prefix / "bin/aiperf").exists():
        subprocess.run([sys.executable, "-m", "venv", prefix], check=True)
        subprocess.run([prefix / "bin/pip", "install", "-q", "aiperf==0.13.0"], check=True)
    return prefix / "bin/aiperf"


def main() -> None:
    with (
        llama_cpp() as upstream,
        tokenclock("serve", "--upstream", upstream) as sidecar,
        tempfile.TemporaryDirectory() as folder,
    ):
        flags = (
            f"profile -m {MODEL} --url {sidecar.url} --endpoint-type chat --streaming --isl 48 --osl 32 --concurrency 1 "
            f"--request-count {REQUESTS} --use-legacy-max-tokens --use-server-token-count --extra-inputs ignore_eos:true "
            "--no-gpu-telemetry --no-server-metrics --ui none"
        )
        subprocess.run(
            [aiperf(), *flags.split(), "--tokenizer", WEIGHTS, "--artifact-dir", folder],
            check=True,
            capture_output=True,
            cwd=folder,
        )
        theirs = json.loads(Path(folder, "profile_export_aiperf.json").read_text())
        ours = [record["sequences"][0] for record in sidecar.take(REQUESTS)]
    check(theirs["request_count"]["avg"] == REQUESTS, f"both saw {REQUESTS} requests")
    # What AIPerf calls inter-token latency is an average for each request, which is our TPOT.
    for figure, name in [("ttft_ms", "time_to_first_token"), ("tpot_ms", "inter_token_latency")]:
        close(f"mean {figure}", statistics.mean(sequence[figure] for sequence in ours), theirs[name]["avg"], 0.02)


if __name__ == "__main__":
    main()
