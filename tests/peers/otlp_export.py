"""A scripted receiver, built on OpenTelemetry's own messages, checks what we send and when we retry."""

from __future__ import annotations

import contextlib
import gzip
import json
import re
import ssl
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import grpc
from harness import Sidecar, check, free_address, get, post, simulator, tokenclock, wait_for
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
GRPC_CODES = {503: grpc.StatusCode.UNAVAILABLE, 500: grpc.StatusCode.RESOURCE_EXHAUSTED}
PARTIAL = 206


@dataclass
class Receiver:
    address: str
    script: list[int] = field(default_factory=list)
    attempts: list[float] = field(default_factory=list)
    spans: list[Any] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)
    records: list[Any] = field(default_factory=list)
    keys: set[str | None] = field(default_factory=set)

    def take(self, path: str, key: str | None, body: bytes) -> tuple[int, bytes]:
        self.keys.add(key)
        if "metrics" in path:
            [ours] = ExportMetricsServiceRequest.FromString(body).resource_metrics
            self.metrics |= {metric.name: metric for metric in ours.scope_metrics[0].metrics}
            return 200, b""
        if "logs" in path:
            [logs] = ExportLogsServiceRequest.FromString(body).resource_logs
            self.records += [json.loads(log.body.string_value) for log in logs.scope_logs[0].log_records]
            return 200, b""
        self.attempts.append(time.monotonic())
        status = self.script.pop(0) if self.script else 200
        if status == PARTIAL:
            reply = ExportTraceServiceResponse()
            reply.partial_success.rejected_spans = 1
            return 200, reply.SerializeToString()
        if status == 200:
            self.spans += ExportTraceServiceRequest.FromString(body).resource_spans[0].scope_spans[0].spans
        return status, b""


@contextlib.contextmanager
def over_http(cert: Path, key: Path) -> Iterator[Receiver]:
    receiver = Receiver(free_address())

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = gzip.decompress(self.rfile.read(int(self.headers["content-length"])))
            status, reply = receiver.take(self.path, self.headers["x-key"], body)
            self.send_response_only(status)
            self.send_header("content-length", str(len(reply)))
            self.send_header("retry-after", "1")
            self.end_headers()
            self.wfile.write(reply)

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(cert, key)
    with ThreadingHTTPServer(("127.0.0.1", int(receiver.address.split(":")[1])), Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield receiver
        server.shutdown()


@contextlib.contextmanager
def over_grpc(cert: Path, key: Path) -> Iterator[Receiver]:
    receiver, server = Receiver(free_address()), grpc.server(ThreadPoolExecutor(2))
    for service in ("trace.v1.TraceService", "metrics.v1.MetricsService", "logs.v1.LogsService"):

        def export(body: bytes, context: Any, service: str = service) -> bytes:
            status, reply = receiver.take(service, dict(context.invocation_metadata()).get("x-key"), body)
            if status != 200:
                context.abort(GRPC_CODES[status], "scripted")
            return reply

        handlers = {"Export": grpc.unary_unary_rpc_method_handler(export)}
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(f"opentelemetry.proto.collector.{service}", handlers)]
        )
    server.add_secure_port(receiver.address, grpc.ssl_server_credentials([(key.read_bytes(), cert.read_bytes())]))
    server.start()
    yield receiver
    server.stop(0)


def ask(sidecar: Sidecar, name: str, words: int = 3, tokens: int = 2, flags: str = "01") -> None:
    body = {
        "model": "m",
        "stream": True,
        "max_tokens": tokens,
        "messages": [{"role": "user", "content": "secret " * words}],
    }
    headers = {"x-request-id": name, "traceparent": f"00-{TRACE}-{PARENT}-{flags}", "authorization": "Bearer secret"}
    status, _ = post(f"{sidecar.url}/v1/chat/completions", body, headers)
    if status != 200:
        raise AssertionError(f"{name} got {status}")


def await_count(sidecar: Sidecar, result: str, least: int) -> None:
    pattern = rf'tokenclock_otlp_items_total{{signal="traces",result="{result}"}} (\d+)'
    wait_for(
        f"{least} {result}",
        lambda: int(re.findall(pattern, get(f"http://{sidecar.admin}/metrics").decode())[0]) >= least,
    )


def exports(upstream: str, protocol: str, receiver: Receiver, cert: Path) -> None:
    settings = {"ENDPOINT": f"https://{receiver.address}", "PROTOCOL": protocol, "CERTIFICATE": str(cert)}
    settings |= {"COMPRESSION": "gzip", "HEADERS": "x-key=a%20b"}
    env = {f"OTEL_EXPORTER_OTLP_{name}": value for name, value in settings.items()} | {"OTEL_BSP_SCHEDULE_DELAY": "50"}
    env["OTEL_LOGS_EXPORTER"] = "otlp"
    slo = ["--set", 'slo=[{name="quick",ttft="900ms"}]', "--set", "otlp.keep_slo_misses=true"]
    # So that a busy machine withholds no sample.
    slo += ["--set", "tolerance.absolute=1s"]
    with tokenclock("serve", "--upstream", upstream, *slo, env=env) as sidecar:
        for status, result, attempts in [(503, "sent", 2), (500, "failed", 3), (PARTIAL, "rejected", 4)]:
            receiver.script.append(status)
            ask(sidecar, result)
            await_count(sidecar, result, 1)
            check(len(receiver.attempts) == attempts, f"{protocol}: after {status}, a span is {result}")
        least = 0.3 if protocol == "grpc" else 1
        check(receiver.attempts[1] - receiver.attempts[0] >= least, f"{protocol}: a retry waits")
        ask(sidecar, "unsampled", flags="00")
        with ThreadPoolExecutor() as pool:
            victim_done = pool.submit(ask, sidecar, "victim", tokens=80)
            time.sleep(0.7)
            ask(sidecar, "culprit", words=10_000, flags="00")
            victim_done.result()
        logged = sidecar.take(6)

    check(receiver.records == logged, f"{protocol}: each record comes as a log, unsampled, as the file has it")
    spans = {
        next(a.value.string_value for a in s.attributes if a.key == "tokenclock.request.id"): s for s in receiver.spans
    }
    check(
        set(spans) == {"sent", "victim", "culprit"}, f"{protocol}: sampled spans and SLO misses come, the last at exit"
    )
    victim = spans["victim"]
    check(
        [victim.name, victim.trace_id.hex(), victim.parent_span_id.hex()] == ["chat m", TRACE, PARENT],
        "under their parent",
    )
    check(
        victim.events and [link.span_id for link in victim.links] == [spans["culprit"].span_id],
        "a stall links to its culprit",
    )
    check(
        "secret" not in str(receiver.spans) and receiver.keys == {"a b"}, "with our header, and no prompt or credential"
    )
    [point] = receiver.metrics["gen_ai.server.time_to_first_token"].exponential_histogram.data_points
    check(point.count == sum(point.positive.bucket_counts) == 6, f"{protocol}: the exponential histogram is whole")


def a_dead_receiver_costs_only_spans(upstream: str) -> None:
    flags = ["--set", f"otlp.endpoint=http://{free_address()}", "--set", "otlp.queue_size=2"]
    with tokenclock("serve", "--upstream", upstream, *flags) as sidecar:
        for number in range(8):
            ask(sidecar, str(number))
        await_count(sidecar, "dropped", 4)
    check(
        sidecar.process.returncode == 0, "with a dead receiver, traffic flows, losses are counted and the exit is clean"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, simulator("--slots 8 --token-gap 20ms") as upstream:
        cert, key = Path(folder, "cert"), Path(folder, "key")
        make = f"openssl req -x509 -newkey rsa:2048 -nodes -keyout {key} -out {cert} -subj /CN=receiver"
        make += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
        subprocess.run(make.split(), check=True, capture_output=True)
        for protocol, start in (("http/protobuf", over_http), ("grpc", over_grpc)):
            with start(cert, key) as receiver:
                exports(upstream, protocol, receiver, cert)
        a_dead_receiver_costs_only_spans(upstream)


if __name__ == "__main__":
    main()
