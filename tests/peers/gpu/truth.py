"""Turns a real engine's logged steps into the truth that a ledger is scored against. It reads no chunk's time."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np

Json = dict[str, Any]
BATCH_SIZES = [1, 2, 4, 8, 16, 32, 64, 128, 256, 1024]
# Milliseconds. A step that the fit misses by more counts for less, so that stalls do not bend it.
USUAL_MISS = 0.3


def terms(step: Json) -> list[float]:
    weights = [float(np.interp(step["decoding"], BATCH_SIZES, knot)) for knot in np.eye(len(BATCH_SIZES))]
    return [*weights, step["context"] / 1e6]


def fit(steps: list[Json]) -> Any:
    """A step's milliseconds at each batch size, and then the nanoseconds of a token of context."""
    rows, ms = np.array([terms(step) for step in steps]), np.array([it["to_ms"] - it["from_ms"] for it in steps])
    # A batch size that never ran costs what its neighbour does.
    alike = np.diff(np.eye(len(BATCH_SIZES), len(BATCH_SIZES) + 1), axis=0)
    weights = np.ones(len(ms))
    for _ in range(10):
        weighted = np.vstack([rows * weights[:, None], alike]), np.append(ms * weights, np.zeros(len(alike)))
        factors = np.linalg.lstsq(*weighted, rcond=None)[0]
        weights = np.maximum(abs(ms - rows @ factors) / USUAL_MISS, 1) ** -0.5
    return factors


def settle(trace: Json) -> None:
    """Adds the cost of decoding, and moves each step's launch into that step.

    vLLM launches a step while the one before it runs, and only then collects that one's tokens. Outside a CUDA graph a
    launch takes 5 to 50 ms of CPU, so the log shows a long step of decoding and then a prompt that cost almost nothing.
    """
    steps, requests = trace["steps"], {it["id"]: it for it in trace["requests"]}
    undisturbed_ms = 1e3 * (trace["engine"]["shared_from_s"] or float("inf"))
    plain = [step for step, then in pairwise(steps) if not step["prefill"] and not then["prefill"]]
    factors = fit([step for step in plain if step["to_ms"] < undisturbed_ms])
    curve = [[size, round(ms, 3)] for size, ms in zip(BATCH_SIZES, factors, strict=False)]
    trace["engine"]["measured"] = {"decode": curve, "context_token_ns": round(factors[-1], 3)}
    for before, step in pairwise(steps):
        if step["prefill"] and not before["prefill"] and before["to_ms"] == step["from_ms"]:
            logged = step["from_ms"]
            before["to_ms"] = step["from_ms"] = min(
                logged, round(before["from_ms"] + float(factors @ terms(before)), 1)
            )
            for request in requests.values():
                if request["scheduled_ms"] == logged:
                    request["scheduled_ms"] = max(step["from_ms"], request["start_ms"])
                if logged in request.get("preempted_ms", ()):
                    request["preempted_ms"].append(step["from_ms"])
