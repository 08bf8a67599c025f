"""Starts tokenclock and other programs on loopback ports, for the checks in this folder."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import tempfile
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
BINARY = os.environ.get("TOKENCLOCK_BINARY", str(ROOT / "target/release/tokenclock"))
CACHE = Path(os.environ.get("TOKENCLOCK_TEST_CACHE", Path.home() / ".cache/tokenclock"))

Json = dict[str, Any]


def free_address() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def get(url: str, headers: dict[str, str] | None = None) -> bytes:
    with urllib.request.urlopen(urllib.request.Request(url, headers=headers or {}), timeout=30) as reply:
        return bytes(reply.read())


def post(url: str, body: Json, headers: dict[str, str] | None = None) -> tuple[int, bytes]:
    """The status and the body, whatever the status is."""
    sent = {"Content-Type": "application/json"} | (headers or {})
    try:
        with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), sent), timeout=300) as reply:
            return reply.status, bytes(reply.read())
    except urllib.error.HTTPError as error:
        return error.code, error.read()


def events(body: bytes) -> list[Json]:
    """The JSON events of an SSE body."""
    return [json.loads(line[5:]) for line in body.splitlines() if line.startswith(b"data: {")]


def wait_for(what: str, holds: Callable[[], object], seconds: float = 90) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(urllib.error.URLError, ConnectionError):
            if holds():
                return
        time.sleep(0.1)
    raise TimeoutError(f"gave up waiting for {what}")


def summary(*arguments: str | Path) -> Json:
    """What `bench` or `report` prints."""
    return dict(json.loads(subprocess.run([BINARY, *arguments, "--json"], check=True, capture_output=True).stdout))


def check(holds: bool, what: str) -> None:
    if not holds:
        raise AssertionError(what)
    print(f"ok: {what}", flush=True)


def close(what: str, ours: float, theirs: float, share: float) -> None:
    check(abs(ours - theirs) <= share * theirs, f"{what}: {ours:.2f} is within {share * 100:g}% of {theirs:.2f}")


@contextlib.contextmanager
def running(
    *command: str | Path, ready: str, env: dict[str, str] | None = None, seconds: float = 90, saved: Path | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a program until the block ends. Its output is shown only if the block fails.

    `ready` is a URL that answers, or words that the program prints, once it has started.
    `saved` is a file for its output.
    """
    with saved.open("w+b") if saved else tempfile.NamedTemporaryFile() as output:

        def is_ready() -> bool:
            if ready.startswith("http://"):
                return get(ready) is not None
            return ready.encode() in Path(output.name).read_bytes()

        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | (env or {}))
        try:
            wait_for(str(command[0]), lambda: process.poll() is not None or is_ready(), seconds)
            if process.poll() is not None:
                raise RuntimeError(f"{command[0]} exited at start")
            yield process
        except BaseException:
            output.seek(0)
            print(output.read()[-2000:].decode(errors="replace"))
            raise
        finally:
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()


@dataclass
class Sidecar:
    address: str
    admin: str
    log: Path
    output: Path
    process: subprocess.Popen[bytes]
    taken: int = 0

    @property
    def url(self) -> str:
        return f"http://{self.address}"

    def records(self) -> list[Json]:
        lines = self.log.read_text().splitlines(keepends=True)
        return [json.loads(line) for line in lines if line.endswith("\n")]

    def take(self, count: int) -> list[Json]:
        """The next records that have not been taken."""
        start, self.taken = self.taken, self.taken + count
        wait_for(f"{count} more records", lambda: len(self.records()) >= self.taken)
        return self.records()[start : self.taken]


@contextlib.contextmanager
def simulator(flags: str) -> Iterator[str]:
    address = free_address()
    with running(BINARY, "simulate", "--listen", address, *flags.split(), ready=f"http://{address}/health"):
        yield address


@contextlib.contextmanager
def mock_server(handler: type[BaseHTTPRequestHandler]) -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.socket.listen(128)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def tokenclock(*arguments: str | Path, env: dict[str, str] | None = None) -> Iterator[Sidecar]:
    """Runs `serve` or `demo`."""
    with tempfile.TemporaryDirectory() as folder:
        address, admin, log = free_address(), free_address(), Path(folder, "requests.jsonl")
        flags = ["--listen", address, "--admin-listen", admin, "--request-log", str(log)]
        output = Path(folder, "output.txt")
        with running(BINARY, *arguments, *flags, ready=f"http://{admin}/healthz", env=env, saved=output) as process:
            yield Sidecar(address, admin, log, output, process)


@dataclass
class Prometheus:
    address: str

    def api(self, route: str, **parameters: str) -> Any:
        return json.loads(get(f"http://{self.address}/api/v1/{route}?{urllib.parse.urlencode(parameters)}"))["data"]

    def values(self, query: str) -> list[float]:
        return [float(series["value"][1]) for series in self.api("query", query=query)["result"]]


@contextlib.contextmanager
def prometheus(
    target: str,
    native: bool = False,
    rules: Path | None = None,
    program: str | Path = "prometheus",
    feature: str | None = None,
    job: Json | None = None,
) -> Iterator[Prometheus]:
    """Runs a Prometheus that scrapes `target` every second. `job` holds more settings of that scrape."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "2s"},
            "rule_files": [str(rules)] if rules else [],
            "scrape_configs": [{"job_name": "tokenclock", "static_configs": [{"targets": [target]}]} | (job or {})],
        }
        config, address = Path(folder, "prometheus.yml"), free_address()
        config.write_text(json.dumps(settings))
        flags = [f"--config.file={config}", f"--storage.tsdb.path={folder}/data", f"--web.listen-address={address}"]
        features = ["exemplar-storage", "native-histograms" if native else None, feature]
        flags += [f"--enable-feature={name}" for name in features if name]
        with running(program, *flags, ready=f"http://{address}/-/ready"):
            server = Prometheus(address)
            wait_for("the first scrape", lambda: server.values("up") == [1])
            yield server


def promtool_accepts(sidecar: Sidecar) -> None:
    result = subprocess.run(["promtool", "check", "metrics"], input=get(f"http://{sidecar.admin}/metrics"), check=False)
    check(result.returncode == 0, "promtool accepts the scrape")
