"""`watch` on a live kernel, beside a server that notes when it wrote each token. Needs root.

It runs in a network namespace of its own, so that it can capture no other traffic.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from http.server import BaseHTTPRequestHandler
from itertools import pairwise
from pathlib import Path

from harness import BINARY, Json, check, free_address, get, mock_server, running, simulator, summary, wait_for

FOLDER = Path(tempfile.mkdtemp())
TOKENS = 100
# The readings of the clock before and after each write, by request.
WRITES: dict[str, list[tuple[float, float]]] = {}


class Engine(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n")
        writes = WRITES[self.headers["x-request-id"]] = []
        for number in range(1, TOKENS + 1):
            time.sleep(0.02)
            choice = {"index": 0, "text": " a", "finish_reason": "length" if number == TOKENS else None}
            event = f"data: {json.dumps({'id': 'x' * 300, 'choices': [choice]})}\n\n"
            before = time.monotonic() * 1e3
            self.wfile.write(f"{len(event):x}\r\n{event}\r\n".encode())
            writes.append((before, time.monotonic() * 1e3))
        self.wfile.write(b"0\r\n\r\n")


class NagleEngine(Engine):
    disable_nagle_algorithm = False


def connect(address: str, buffer: int = 0) -> socket.socket:
    client = socket.socket()
    if buffer:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer)
    client.connect(("127.0.0.1", int(address.split(":")[1])))
    return client


def ask(client: socket.socket, name: str, pause: float = 0) -> None:
    body = json.dumps({"model": "m", "prompt": "word " * 40_000, "stream": True})
    head = f"POST /v1/completions HTTP/1.1\r\nx-request-id: {name}\r\ncontent-length: {len(body)}\r\n\r\n"
    with client:
        client.sendall((head + body).encode())
        reply = b""
        while not reply.endswith(b"\r\n0\r\n\r\n"):
            reply += client.recv(65536)
            if len(reply) > 3000:
                time.sleep(pause)
                pause = 0


@contextlib.contextmanager
def watching(address: str, *flags: str, before: str = "") -> Iterator[tuple[list[Json], subprocess.Popen[bytes], str]]:
    """The list has the records once the block has ended. `before` is a shell command's start."""
    records: list[Json] = []
    admin, log = free_address(), FOLDER / f"{time.monotonic()}.jsonl"
    line = (
        f"{before or 'exec'} {BINARY} watch --port {address.split(':')[1]} --admin-listen {admin} --request-log {log}"
    )
    with running("bash", "-c", " ".join([line, *flags]), ready=f"http://{admin}/healthz") as process:
        yield records, process, admin
        time.sleep(0.2)
        process.send_signal(signal.SIGINT)
        check(process.wait(20) == 0, "Ctrl-C ends it")
    records += map(json.loads, log.read_text().splitlines())


def is_true(record: Json) -> bool:
    """Whether the longest gap and TPOT, if they are published, are those of the server's writes."""
    [sequence], writes = record["sequences"], WRITES[record["request_id"]]
    gaps = [(later[0] - earlier[1], later[1] - earlier[0]) for earlier, later in pairwise(writes)]
    tpot = (writes[-1][0] - writes[0][0]) / (TOKENS - 1)
    gap_holds = (
        sequence["max_gap_ms"] is None
        or max(gaps)[0] - 1 <= sequence["max_gap_ms"] <= max(high for _, high in gaps) + 1
    )
    return bool(gap_holds and (sequence["tpot_ms"] is None or abs(sequence["tpot_ms"] - tpot) < 0.5))


def slow_clients() -> None:
    with mock_server(Engine) as address, ThreadPoolExecutor(12) as pool:
        buffers = [0, 1000, 4000, 8000]
        clients = {f"earlier-{size}": connect(address, size) for size in buffers}
        with watching(address) as (records, _, _):
            clients |= {f"new-{size}": connect(address, size) for size in buffers}
            asks = [pool.submit(ask, client, name, 1) for name, client in clients.items()]
            ask(connect(address), "prompt")
            [it.result() for it in asks]
    reasons = {record["request_id"]: record["unmeasured"] for record in records}
    check(
        len(records) == 9 and all(map(is_true, records)),
        f"a client that stops reading for a second bends no figure: {reasons}",
    )
    check(
        all((reason is None) == name.endswith(("-0", "prompt")) for name, reason in reasons.items()),
        "only a full window withholds them",
    )
    check(all(record["sequences"][0]["chunks"] == TOKENS for record in records), "every chunk is counted")


def nagle() -> None:
    with mock_server(NagleEngine) as address, watching(address) as (records, _, _):
        ask(connect(address), "nagle", 1)
    check(is_true(records[0]), f"nor does Nagle's algorithm: {records[0]['unmeasured']}")


@contextlib.contextmanager
def immediate_acknowledgements() -> Iterator[None]:
    """A client that is short of CPU delays them, and `watch` rightly withholds its figures as backpressure."""
    route = "ip route change local 127.0.0.1 dev lo table local quickack"
    subprocess.run([*route.split(), "1"], check=True)
    yield
    subprocess.run([*route.split(), "0"], check=True)


def frozen_without_net_admin() -> None:
    with immediate_acknowledgements(), simulator("--first-token 10ms --token-gap 5ms") as address:
        load = [
            "--target",
            f"http://{address}",
            "--model",
            "m",
            "--concurrency",
            "100",
            "--requests",
            "200",
            "--output-len",
            "80",
        ]
        # The first buffer holds all packets of the load, but only if its sockets fill evenly.
        for memory, frozen_seconds, loses in ("256MiB", 10, False), ("4MiB", 0.3, True):
            limited = "exec setpriv --bounding-set -all,+net_raw"
            with watching(address, "--interface lo", f"--set limits.memory={memory}", before=limited) as (
                records,
                process,
                admin,
            ):
                with ThreadPoolExecutor() as pool:
                    loading = pool.submit(summary, "bench", *load)
                    while not loading.done():
                        process.send_signal(signal.SIGSTOP)
                        wait([loading], frozen_seconds)
                        process.send_signal(signal.SIGCONT)
                        time.sleep(0.1)
                time.sleep(0.3)
                has_dropped = b"tokenclock_dropped_packets_total 0\n" not in get(f"http://{admin}/metrics")
            whole = [record for record in records if record["unmeasured"] is None]
            check(
                has_dropped == loses and (len(whole) < 200) == loses,
                f"frozen with {memory}, it measures {len(whole)} of 200: {Counter(it['unmeasured'] for it in records)}",
            )
            damaged = [it for it in whole if it["outcome"] != "ok" or it["sequences"][0]["chunks"] != 80]
            check(not damaged, "no reply that lost chunks passes for measured")
            check(all(it["outcome"] in ("ok", "unknown") for it in records), "no loss passes for a failure")


def from_tcpdump() -> None:
    with mock_server(Engine) as address:
        tcpdump = f"exec < <(timeout 9 tcpdump -p -i any -U -w - port {address.split(':')[1]}); exec"
        with watching(address, "--file -", before=tcpdump) as (records, _, admin):
            time.sleep(1)
            ask(connect(address), "piped")
            wait_for(
                "the record, on a quiet pipe",
                lambda: b'"id":"piped"' in get(f"http://{admin}/timeline.json").split(b'"open"')[0],
                5,
            )
    check(records[0]["unmeasured"] is None and is_true(records[0]), "a pipe from tcpdump gives the same")


def obstacles() -> None:
    denied = subprocess.run(
        ["setpriv", "--bounding-set", "-net_raw", BINARY, "watch", "--port", "1"], capture_output=True, text=True
    )
    check(denied.returncode == 2 and "CAP_NET_RAW" in denied.stderr, "it names the capability that it lacks")
    with simulator("") as address, watching(address) as (_, _, admin):
        wait_for("the reason", lambda: b"No packet of port" in get(f"http://{admin}/live.json"), 8)
        check(
            get(f"http://{admin}/readyz") is not None and b"No packet" in get(f"http://{admin}/live.json"),
            "it sends nothing to the port",
        )
        flags = subprocess.run(["ip", "-d", "link", "show", "lo"], check=True, capture_output=True, text=True).stdout
        check("promiscuity 0" in flags, "the interface is not promiscuous")
        summary("bench", "--target", address, "--requests", "2", "--output-len", "2")
        wait_for("the word on gRPC", lambda: b"HTTP/2 or gRPC" in get(f"http://{admin}/live.json"), 8)


if __name__ == "__main__":
    if "--inside" not in sys.argv:
        os.execvp("unshare", ["unshare", "--net", sys.executable, *sys.argv, "--inside"])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    for step in (slow_clients, nagle, frozen_without_net_admin, from_tcpdump, obstacles):
        step()
