"""The simulator, the proxy and a client run inside gVisor, whose sockets give no receive stamps. It needs root."""

from __future__ import annotations

import json
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import BaseHTTPRequestHandler

from harness import CACHE, Sidecar, check, events, mock_server, post, simulator, tokenclock

FIRST_TOKEN_MS = 201
# How much later than that the token may truly arrive: two hops and a timer, on a slow kernel.
SLACK_MS = 50
TOKENS = 5
BODY = {"model": "m", "prompt": "Hello", "max_tokens": TOKENS, "stream": True}
EVENTS = [
    f"data: {json.dumps({'choices': [{'index': 0, 'text': ' word', 'finish_reason': reason}]})}\n\n".encode()
    for reason in [None] * (TOKENS - 1) + ["length"]
]


class EndsByClosing(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n")
        for event in EVENTS:
            time.sleep(0.02)
            self.wfile.write(event)


def stops_cleanly(sidecar: Sidecar) -> None:
    sidecar.process.terminate()
    status, said = sidecar.process.wait(30), sidecar.output.read_text()
    # A panic that is contained is reported as an internal error.
    check(status == 0 and "panic" not in said and "internal error" not in said, "nothing panicked")


def closing() -> None:
    with mock_server(EndsByClosing) as upstream, tokenclock("serve", "--upstream", f"http://{upstream}") as sidecar:
        check(
            post(f"{sidecar.url}/v1/completions", BODY) == (200, b"".join(EVENTS)),
            "the reply is whole",
        )
        [record] = sidecar.take(1)
        check((record["outcome"], record["sequences"][0]["chunks"]) == ("ok", TOKENS), "it is logged as ok")
        stops_cleanly(sidecar)


def bounds_hold_the_truth(sidecar: Sidecar, frozen_seconds: float) -> None:
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(post, f"{sidecar.url}/v1/completions", BODY)
        if frozen_seconds:
            time.sleep(FIRST_TOKEN_MS / 2000)
            sidecar.process.send_signal(signal.SIGSTOP)
            time.sleep(frozen_seconds)
            sidecar.process.send_signal(signal.SIGCONT)
        status, body = reply.result()
    check(status == 200 and body.endswith(b"[DONE]\n\n") and len(events(body)) >= TOKENS, "the stream is whole")
    [sequence] = sidecar.take(1)[0]["sequences"]
    (low, high), published = sequence["bounds_ms"]["ttft"], sequence["ttft_ms"]
    what = f"frozen for {frozen_seconds} s, a TTFT of {FIRST_TOKEN_MS} ms"
    check(low <= FIRST_TOKEN_MS + SLACK_MS and high >= FIRST_TOKEN_MS, f"{what} is bounded by {low} and {high}")
    if published is None:
        check(frozen_seconds > 0, f"{what} is withheld")
    else:
        check(0.95 * FIRST_TOKEN_MS <= published <= FIRST_TOKEN_MS + SLACK_MS, f"{what} is published as {published}")


def frozen(token_gap: str) -> None:
    with (
        simulator(f"--first-token {FIRST_TOKEN_MS}ms --token-gap {token_gap} --jitter 0 --slowdown 0") as upstream,
        tokenclock("serve", "--upstream", f"http://{upstream}") as sidecar,
    ):
        # The first request pays for loading the code, which is slow here.
        post(f"{sidecar.url}/v1/completions", BODY)
        sidecar.take(1)
        for seconds in (0.6, 0.3, 0):
            bounds_hold_the_truth(sidecar, seconds)
        stops_cleanly(sidecar)


PARTS: dict[str, Callable[[], None]] = {
    "a reply that ends by closing": closing,
    "a freeze over the first token alone": partial(frozen, "700ms"),
    "a freeze over the whole reply": partial(frozen, "20ms"),
}


def passes_inside(part: str) -> bool:
    print(f"-- {part}", flush=True)
    with tempfile.TemporaryDirectory() as state:
        runsc = [str(CACHE / "gvisor/usr/bin/runsc"), "--network=none", "--ignore-cgroups", f"--root={state}", "do"]
        return subprocess.run([*runsc, sys.executable, __file__, part], timeout=180, check=False).returncode == 0


def main() -> None:
    if len(sys.argv) > 1:
        check(b"gVisor" in subprocess.check_output("dmesg"), "the kernel is gVisor")
        PARTS[sys.argv[1]]()
    else:
        passed = [part for part in PARTS if passes_inside(part)]
        check(passed == list(PARTS), f"{len(passed)} of {len(PARTS)} parts passed")


if __name__ == "__main__":
    main()
