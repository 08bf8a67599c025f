"""Real clients that keep their connections go through a rollout under load, and none of their requests fails.

A forwarder stands for the Service. Soon after the old pod begins to leave, it sends new connections to the new pod,
and leaves the open ones where they are. The clients never retry. Name rollouts on the command line to run only those.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from harness import Json, Sidecar, check, get, simulator, tokenclock, wait_for

HERE = Path(__file__).parent
CLIENTS: dict[str, list[str | Path]] = {
    "aiohttp": [sys.executable, HERE / "rollout_client.py"],
    "httpx": [sys.executable, HERE / "rollout_client.py"],
    "fetch": ["node", HERE / "rollout_client.mjs"],
    "agent": ["node", HERE / "rollout_client.mjs"],
}
ENGINE = "--first-token 20ms --token-gap 20ms --jitter 0.3 --slowdown 0"
DELAY = "2s"
ENDPOINT_LAG_SECONDS = 0.3
# Short streams end during the delay, and long ones outlast it. A user with no `think` asks once at the start, and
# then leaves the connection idle until the old engine has gone.
HABITS: dict[str, Json] = {
    "busy": {"tokens": 10, "think": 0},
    "quick": {"tokens": 10, "think": 0.02},
    "slow": {"tokens": 10, "think": 0.25},
    "long_busy": {"tokens": 250, "think": 0},
    "long_slow": {"tokens": 250, "think": 0.25},
    "idle": {"tokens": 10, "think": None},
}
USERS = 3


@dataclass
class Service:
    target: str
    connections: int = 0

    async def forward(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.connections += 1
        host, port = self.target.split(":")
        with contextlib.closing(writer), contextlib.suppress(OSError):
            pod_reader, pod_writer = await asyncio.open_connection(host, port)
            with contextlib.closing(pod_writer):
                await asyncio.gather(pipe(reader, pod_writer), pipe(pod_reader, writer))


async def pipe(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(65536):
        writer.write(data)
        await writer.drain()
    writer.write_eof()


@contextlib.contextmanager
def serving(service: Service) -> Iterator[list[Json]]:
    """Gives each habit a URL of its own, so that a client's pool never lends one habit's connection to another."""
    with asyncio.Runner() as runner, contextlib.ExitStack() as servers:
        lanes = []
        for name, habit in HABITS.items():
            server = runner.run(asyncio.start_server(service.forward, "127.0.0.1", 0))
            servers.callback(server.close)
            url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1/completions"
            lanes += [habit | {"name": name, "url": url}] * USERS
        loop = runner.get_loop()
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        try:
            yield lanes
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()


@contextlib.contextmanager
def load(lanes: list[Json]) -> Iterator[dict[str, Json]]:
    """Runs every client until the block ends, and then fills in what each of them saw."""
    results: dict[str, Json] = {}
    with contextlib.ExitStack() as stack:
        clients = {}
        for name, command in CLIENTS.items():
            client = subprocess.Popen(
                [*command, name, json.dumps(lanes)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
            )
            clients[name] = stack.enter_context(client)
            stack.callback(client.kill)
            assert client.stdout and client.stdout.readline() == b"ready\n", f"{name} did not start"
        for client in clients.values():
            assert client.stdin
            client.stdin.write(b"go\n")
        yield results
        for client in clients.values():
            assert client.stdin
            client.stdin.close()
        for name, client in clients.items():
            client.wait(60)
            assert client.stdout
            results[name] = json.load(client.stdout)


def drain(old: Sidecar, stop_engine: Callable[[], None]) -> None:
    """As a native sidecar: the hook, and then the engine stops. A real engine takes a while to exit."""
    get(f"http://{old.admin}/drained?delay={DELAY}&close=true")
    stop_engine()


def sigterm(old: Sidecar, stop_engine: Callable[[], None]) -> None:
    old.process.terminate()
    old.process.wait(30)
    stop_engine()


def senders(records: list[Json]) -> Counter[str]:
    return Counter(record["request_id"] for record in records)


def roll_out(leave: Callable[[Sidecar, Callable[[], None]], None]) -> bool:
    delay = ["--set", f"shutdown.delay={DELAY}"] if leave is sigterm else []
    with (
        contextlib.ExitStack() as old_engine,
        simulator(ENGINE) as new_engine,
        tokenclock("serve", "--upstream", f"http://{old_engine.enter_context(simulator(ENGINE))}", *delay) as old,
        tokenclock("serve", "--upstream", f"http://{new_engine}") as new,
    ):
        service = Service(old.address)
        with serving(service) as lanes, load(lanes) as results:
            short = sum(lane["tokens"] == 10 and lane["think"] is not None for lane in lanes) * len(CLIENTS)
            wait_for("the load", lambda: len(old.records()) >= 2 * short)
            connections = service.connections
            threading.Timer(ENDPOINT_LAG_SECONDS, setattr, (service, "target", new.address)).start()
            leave(old, old_engine.close)
            time.sleep(1)
        for sidecar in (old, new):
            if sidecar.process.poll() is None:
                sidecar.process.terminate()
            check(sidecar.process.wait(30) == 0, "a pod exited with 0")
        before, after = old.records(), new.records()
    # Node's fetch frees a connection a moment after its reply, so a user who asks at once may open a second.
    check(connections <= 1.25 * len(lanes) * len(CLIENTS), f"under load, clients kept their {connections} connections")
    for name, result in results.items():
        print(f"{name}: {len(result['failures'])} of {result['sent']} failed {dict(Counter(result['failures']))}")
    if any(result["failures"] for result in results.values()):
        return False
    everyone = {f"{client}-{habit}" for client in CLIENTS for habit in HABITS}
    check(set(senders(before)) == everyone, "the old pod served every client in every habit")
    check({name.split("-")[0] for name in senders(after)} == set(CLIENTS), "every client moved to the new pod")
    outcomes, sent = Counter(record["outcome"] for record in before + after), sum(r["sent"] for r in results.values())
    check(outcomes == {"ok": sent}, f"the two logs have all {sent} requests: {dict(outcomes)}")
    return True


def main() -> None:
    failed = []
    for leave in (drain, sigterm):
        if leave.__name__ in sys.argv or len(sys.argv) == 1:
            print(f"-- {leave.__name__}", flush=True)
            if not roll_out(leave):
                failed.append(leave.__name__)
    check(not failed, f"no request failed in any rollout {failed or ''}")


if __name__ == "__main__":
    main()
