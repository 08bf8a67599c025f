"""The shipped SQL gives `report`'s figures on real ClickHouse and DuckDB, and their exports read back whole."""

from __future__ import annotations

import gzip
import json
import shutil
import tempfile
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

import chdb.session
import duckdb
from harness import ROOT, Json, check, close, summary

SQL = ROOT / "config/warehouse"
# The columns of the Collector's table that matter here.
OTEL_LOGS = "CREATE TABLE otel_logs (Timestamp DateTime64(9), Body String) ENGINE = MergeTree ORDER BY Timestamp"

Export = Callable[[str, Path], None]


def lines_of(logs: list[Path]) -> list[str]:
    return [line for log in logs for line in gzip.decompress(log.read_bytes()).decode().splitlines()]


def clickhouse(session: chdb.session.Session, logs: list[Path]) -> Export:
    """Half of the logs are there before the view is made, and then all come, with a message among them."""

    def deliver(bodies: list[str]) -> None:
        rows = "\n".join(json.dumps({"Body": body}) for body in bodies)
        session.query(f"INSERT INTO otel_logs (Body) FORMAT JSONEachRow\n{rows}")

    bodies = lines_of(logs)
    session.query(OTEL_LOGS)
    deliver(bodies[::2])
    for script in ("clickhouse.sql", "clickhouse-otel.sql"):
        session.query((SQL / script).read_text())
    deliver(["INFO draining", *bodies])

    def export(query: str, to: Path) -> None:
        to.write_bytes(session.query(query, "JSONEachRow").bytes())

    return export


def duck(folder: Path, logs: list[Path]) -> Export:
    for log in logs:
        shutil.copy(log, folder)
    shutil.copy(logs[0], folder / "again.jsonl.gz")
    database = duckdb.connect()
    database.execute(f"SET VARIABLE logs = '{folder}/*.jsonl.gz'")
    database.execute((SQL / "duckdb.sql").read_text())

    def export(query: str, to: Path) -> None:
        database.execute(f"COPY ({query.strip().removesuffix(';')}) TO '{to}' (FORMAT json)")

    return export


def busy_seconds(logs: list[Path]) -> float:
    """By counting the hundredths of a second in which each engine had a request open."""
    ticks = set()
    for record in map(json.loads, lines_of(logs)):
        start = datetime.fromisoformat(record["start"]).timestamp() * 100
        during = range(round(start), round(start + record["duration_ms"] / 10))
        ticks |= {(record["instance"], record["engine"], tick) for tick in during if record["engine"]}
    return len(ticks) / 100


def compare(name: str, export: Export, folder: Path, logs: list[Path]) -> None:
    def rows(query: str) -> list[Json]:
        export((SQL / f"queries/{query}.sql").read_text(), folder / f"{query}.json")
        return [json.loads(line) for line in (folder / f"{query}.json").read_text().splitlines()]

    pods = [log for log in logs if log.name.startswith("pod")]
    report = summary("report", *pods, "--by", "tenant")
    latencies = rows("latency")
    check({row["tenant"] for row in latencies} == set(report["groups"]), f"{name}: every tenant has its hour")
    for row in latencies:
        for figure, rank in [("ttft", "p50"), ("ttft", "p99"), ("tpot", "p50"), ("tpot", "p99")]:
            ours = report["groups"][row["tenant"]][f"{figure}_ms"][rank]
            close(f"{name}: {figure} {rank} of {row['tenant']}", row[f"{figure}_{rank}_ms"], ours, 0.001)
    replicas = {row["instance"]: (int(row["all_requests"]), round(row["queued_s"])) for row in rows("replicas")}
    ours = {pod: (it["requests"], round(it["queue_ms"] / 1000)) for pod, it in report["replicas"].items()}
    check(replicas == ours, f"{name}: replicas have the report's requests and queues")
    charges = rows("chargeback")
    close(f"{name}: seconds charged", sum(row["charged_s"] for row in charges), busy_seconds(pods), 0.001)
    for row in charges:
        work = report["tenants"][row["tenant"]]["engine_ms"] / 1000
        close(f"{name}: work of {row['tenant']}", row["work_s"], work, 0.001)
    rows("incident")
    check(
        summary("report", folder / "incident.json") == summary("report", *logs),
        f"{name}: an exported incident gives the report of the logs themselves",
    )


def main() -> None:
    for fleet in ("unbalanced", "round-robin"):
        logs = sorted((ROOT / "tests/fleets" / fleet).iterdir())
        with tempfile.TemporaryDirectory() as name, chdb.session.Session(f"{name}/clickhouse") as session:
            folder = Path(name)
            compare(f"ClickHouse, {fleet}", clickhouse(session, logs), folder, logs)
            compare(f"DuckDB, {fleet}", duck(folder, logs), folder, logs)


if __name__ == "__main__":
    main()
