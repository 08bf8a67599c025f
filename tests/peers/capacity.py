"""A search finds the batching simulator's known capacity."""

from __future__ import annotations

from harness import check, close, simulator, summary


def capacity() -> None:
    slots, steps, step_seconds = 8, 10, 0.025
    with simulator(f"--slots {slots} --token-gap 25ms --prefill-rate 1000000") as upstream:
        search = f"--find-capacity --slo-ttft 2s --request-rate 10 --duration 12s --output-len {steps}"
        found = summary("bench", "--target", f"http://{upstream}", *search.split())["capacity"]
    close("capacity", found["request_rate"], slots / (steps * step_seconds), 0.1)
    check(found["limit"] == "queueing", "queueing is what limits it")


if __name__ == "__main__":
    capacity()
