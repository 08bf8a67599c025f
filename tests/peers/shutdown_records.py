"""SIGTERM loses no record, even when large replies wait to be parsed on a core that something else keeps busy."""

from __future__ import annotations

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler

from harness import Sidecar, check, get, mock_server, post, tokenclock

REQUESTS = 400
TOKENS = 1000
CANDIDATE = {"token": " word", "logprob": -0.123456789012, "bytes": list(b" word")}
CHOICE = {
    "index": 0,
    "message": {"role": "assistant", "content": " word" * TOKENS},
    "logprobs": {"content": [CANDIDATE | {"top_logprobs": [CANDIDATE] * 4}] * TOKENS},
    "finish_reason": "length",
}
USAGE = {"prompt_tokens": 1, "completion_tokens": TOKENS}
REPLY = json.dumps({"object": "chat.completion", "choices": [CHOICE], "usage": USAGE}, separators=(",", ":")).encode()


class WholeReplies(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response_only(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(REPLY)))
        self.end_headers()
        self.wfile.write(REPLY)


@contextlib.contextmanager
def starved_sidecar(upstream: str) -> Iterator[Sidecar]:
    allowed = os.sched_getaffinity(0)
    with contextlib.ExitStack() as stack:
        # Both children inherit the one core.
        os.sched_setaffinity(0, {max(allowed)})
        sidecar = stack.enter_context(tokenclock("serve", "--upstream", f"http://{upstream}"))
        busy = stack.enter_context(
            subprocess.Popen([sys.executable, "-c", "import signal\nsignal.alarm(300)\nwhile True: pass"])
        )
        stack.callback(busy.kill)
        os.sched_setaffinity(0, allowed)
        yield sidecar
        check(busy.poll() is None, "the core was busy throughout")


def ask(sidecar: Sidecar, number: int) -> bool:
    body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 4}
    return post(f"{sidecar.url}/v1/chat/completions", body, {"x-request-id": str(number)}) == (200, REPLY)


def main() -> None:
    with mock_server(WholeReplies) as upstream, starved_sidecar(upstream) as sidecar:
        with ThreadPoolExecutor(8) as pool:
            whole = sum(pool.map(ask, [sidecar] * REQUESTS, range(REQUESTS)))
        check(whole == REQUESTS, f"{whole} replies of {len(REPLY) // 1000} KB arrived whole")
        scrape = get(f"http://{sidecar.admin}/metrics").decode()
        [lost] = map(float, re.findall(r"^tokenclock_log_records_lost_total (\S+)", scrape, re.MULTILINE))
        before, signalled = len(sidecar.records()), time.monotonic()
        sidecar.process.terminate()
        # Kubernetes kills it after 30 s, unless it is told otherwise.
        status = sidecar.process.wait(30)
        check(status == 0, f"it exited with {status}, {time.monotonic() - signalled:.1f} s after SIGTERM")
        records = sidecar.records()
        check(
            len(records) + lost == REQUESTS,
            f"{len(records)} records, {before} of them before SIGTERM, and {lost:g} counted losses make {REQUESTS}",
        )
        check(sorted(int(record["request_id"]) for record in records) == list(range(REQUESTS)), "each is logged once")
        check(all(record["outcome"] == "ok" for record in records), "each is ok")
        measured = [record for record in records if not record["unmeasured"]]
        check(
            all(record["usage"]["output_tokens"] == TOKENS for record in measured),
            f"{len(measured)} have their usage, and the rest say that they are unmeasured",
        )


if __name__ == "__main__":
    main()
