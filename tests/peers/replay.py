"""A replay reproduces the batching simulator's latencies."""

from __future__ import annotations

from harness import close, simulator, summary, tokenclock


def replay() -> None:
    with simulator("--slots 16 --token-gap 15ms") as upstream, tokenclock("serve", "--upstream", upstream) as sidecar:
        load = "--request-rate 10 --duration 20s --burstiness 0.5 --input-len 500 --output-len 40 --length-spread 0.9"
        summary("bench", "--target", sidecar.url, *load.split())
        sidecar.take(200)
        again = summary("bench", "--target", f"http://{upstream}", "--replay", sidecar.log)
    for figure in ("ttft_ms", "tpot_ms"):
        for share in ("p50", "p90", "p99"):
            close(f"replayed {figure} {share}", again[figure][share], again["original"][figure][share], 0.1)


if __name__ == "__main__":
    replay()
