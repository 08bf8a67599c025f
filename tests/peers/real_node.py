"""Follows docs/kubernetes.md on a real node, and compares each way of installing with no tokenclock at all.

`node/cluster` runs the node in namespaces of its own, and needs root and cgroup v1. The engine is our simulator in an
image that has vLLM's name. Name ways or checks on the command line to run only those. All of it takes a quarter of an hour.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import BINARY, CACHE, ROOT, Json, check, wait_for
from workloads import MANUAL, PROBE, deployment, parent_chart, tool

CLUSTER = ROOT / "tests/peers/node/cluster"
ENVIRONMENT = os.environ | {
    "CLUSTER_DIR": str(CACHE / "cluster"),
    "PATH": f"{Path(tool('helm')[0]).parent}:{os.environ['PATH']}",
}
LOAD_SECONDS = 8
ENGINE: Json = {
    "image": "vllm/vllm-openai:v0.35.0",
    "env": [{"name": "LOAD_SECONDS", "value": str(LOAD_SECONDS)}],
    "securityContext": {},
    "startupProbe": PROBE | {"periodSeconds": 2, "failureThreshold": 60},
}
GUARANTEED = {"resources": {"limits": {"cpu": "100m", "memory": "256Mi"}}}


def cluster(*arguments: str | Path, given: str | None = None, folder: Path = ROOT) -> str:
    command = [CLUSTER, *arguments]
    return subprocess.run(
        command, input=given, env=ENVIRONMENT, cwd=folder, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def run(line: str, given: str | None = None, folder: Path = ROOT) -> str:
    return cluster("exec", "bash", "-ec", line, given=given, folder=folder)


def from_manual(start: str) -> str:
    [line] = re.findall(f"^{re.escape(start)}.*", MANUAL, re.MULTILINE)
    return str(line)


def pods(selector: str = "app=vllm") -> list[Json]:
    return list(json.loads(run(f"kubectl get pods -l {selector} -o json"))["items"])


def is_ready(pod: Json) -> bool:
    return any(it["type"] == "Ready" and it["status"] == "True" for it in pod["status"].get("conditions", []))


def settle(count: int = 2) -> None:
    run("kubectl rollout status deploy/vllm --timeout=240s")
    wait_for(f"{count} ready pods", lambda: [is_ready(pod) for pod in pods()] == [True] * count, 240)


def signal(container: Json, name: str) -> None:
    run(f"ctr -n k8s.io task kill --all --signal {name} {container['containerID'].split('/')[-1]}")


def service(labels: Json) -> Json:
    spec = {"selector": {"app": "vllm"}, "ports": [{"port": 8000}]}
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "vllm", "labels": labels}, "spec": spec}


def without_us() -> tuple[str, str]:
    """Each way installs the Deployment `vllm`, and gives the Service that clients use, and that which chooses a pod."""
    usual = {"readinessProbe": PROBE | {"periodSeconds": 5}, "lifecycle": {"preStop": {"sleep": {"seconds": 10}}}}
    for resource in (deployment("vllm", engine=ENGINE | usual, labels={}), service({})):
        run("kubectl apply -f -", json.dumps(resource))
    return "vllm", "vllm"


def plain_manifests() -> tuple[str, str]:
    run(from_manual("kubectl apply -f config/kubernetes/vllm.yml"))
    run(f"kubectl set env deploy/vllm -c vllm LOAD_SECONDS={LOAD_SECONDS}")
    return "vllm-api", "vllm-api"


def kustomize(engine: Json = ENGINE) -> tuple[str, str]:
    [snippet] = re.findall(r"```yaml\n(components:.*?)```", MANUAL, re.DOTALL)
    labels = {"tokenclock": "enabled"}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        shutil.copytree(ROOT / "config/kustomize", folder / "tokenclock")
        resources = deployment("vllm", engine=engine, labels=labels), service(labels)
        (folder / "vllm.yaml").write_text("\n---\n".join(map(json.dumps, resources)))
        (folder / "kustomization.yaml").write_text(
            "resources: [vllm.yaml]\n" + snippet.replace("registry.example.com/", "")
        )
        run("kubectl apply -k .", folder=folder)
    return "vllm", "vllm"


def helm_sidecar(engine: Json = ENGINE, config: str | None = None) -> tuple[str, str]:
    with parent_chart("vllm", engine) as chart:
        (chart / "values.yaml").write_text(json.dumps({"tokenclock": {"config": config}} if config else {}))
        run(f"helm upgrade --install llm {chart}")
    return "vllm", "vllm"


def stand_alone_proxy(flags: str = "") -> tuple[str, str]:
    without_us()
    run(f"{from_manual('helm install llm')} {flags}")
    return "llm-tokenclock", "vllm"


@contextlib.contextmanager
def installed(way: Callable[[], tuple[str, str]], replicas: int = 2) -> Iterator[tuple[str, str]]:
    """Gives the URL for clients, and the Service that chooses a pod."""
    try:
        front, chooser = way()
        run(f"kubectl scale deploy/vllm --replicas={replicas}")
        settle(replicas)
        run("kubectl wait --for=condition=Available deploy --all --timeout=120s")
        spec = json.loads(run(f"kubectl get service {front} -o json"))["spec"]
        yield f"http://{spec['clusterIP']}:{spec['ports'][0]['port']}", chooser
    finally:
        run("helm uninstall llm --ignore-not-found; kubectl delete deploy --all")
        run(
            "kubectl delete pods --all --force 2>&1; kubectl delete service/vllm{,-api} configmap/tokenclock --ignore-not-found"
        )


@contextlib.contextmanager
def clients(*arguments: str) -> Iterator[tuple[Callable[[], None], Json]]:
    """Gives a function that wakes the idle users, and their result, which is filled in when the block ends."""
    command: list[str | Path] = [CLUSTER, "exec", sys.executable, ROOT / "tests/peers/node_clients.py", *arguments]
    result: Json = {}
    with subprocess.Popen(
        command, env=ENVIRONMENT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout and process.stdout.readline() == "connected\n"
        yield lambda: print(file=process.stdin, flush=True), result
        result |= json.loads(process.communicate()[0])


def failures(url: str, chooser: str, event: str) -> int:
    """Connects every user to one pod, and counts their failures through an event on it."""
    victim = pods()[0]
    name, engine = victim["metadata"]["name"], victim["status"]["containerStatuses"][0]
    select = f"""kubectl patch service {chooser} -p '{{"spec": {{"selector": {{"victim": %s}}}}}}'; sleep 2"""
    run(f"kubectl label pod {name} victim=yes --overwrite; " + select % '"yes"')
    with clients("users", url) as (wake, result):
        run(select % "null" + f"; kubectl label pod {name} victim-")
        if event == "rollout":
            run("kubectl rollout restart deploy/vllm")
        else:
            signal(engine, "SIGKILL" if event == "crash" else "SIGSTOP")
        time.sleep(4)
        wake()
        if event == "hang":
            time.sleep(30)
            check(sorted(map(is_ready, pods())) == [False, True], "the hung pod is unready")
        else:
            settle()
    print(f"{event}: {result['failed']} of {result['sent']} failed", flush=True)
    return int(result["failed"])


def three_events(way: Callable[[], tuple[str, str]]) -> list[int]:
    print(f"== {way.__name__}", flush=True)
    with installed(way) as (url, chooser):
        return [failures(url, chooser, event) for event in ("rollout", "crash", "hang")]


def broken_settings() -> None:
    with installed(plain_manifests, 1):
        [pod] = pods()
        run("""kubectl patch configmap tokenclock -p '{"data": {"tokenclock.toml": "upstraem = 1"}}'""")
        # A change to the pod makes the kubelet fetch the ConfigMap now.
        run(f"kubectl annotate pod {pod['metadata']['name']} fetch=now")
        wait_for("the failed reload", lambda: "cannot reload" in run("kubectl logs deploy/vllm -c tokenclock"))
        signal(pod["status"]["initContainerStatuses"][0], "SIGKILL")
        # The engine's liveness probe gives up after a minute.
        time.sleep(100)
        [status] = [pod["status"] for pod in pods()]
        restarts = [status[kind][0]["restartCount"] for kind in ("initContainerStatuses", "containerStatuses")]
        check(restarts[0] > 1 and restarts[1] == 0, f"the engine outlives a sidecar that cannot start: {restarts}")


def guaranteed_pods_and_upgrades() -> None:
    with installed(lambda: kustomize(ENGINE | GUARANTEED), 1):
        check(pods()[0]["status"]["qosClass"] == "Guaranteed", "the component keeps a pod Guaranteed")
    with installed(lambda: helm_sidecar(ENGINE | GUARANTEED), 1):
        check(pods()[0]["status"]["qosClass"] == "Guaranteed", "the chart keeps a pod Guaranteed")
        for config, rolls in ("workers = 2\n[[slo]]\nname = 'a'\nttft = '1s'", False), ("workers = 1", True):
            before = pods()[0]["metadata"]["name"]
            helm_sidecar(ENGINE | GUARANTEED, config)
            settle(1)
            check((pods()[0]["metadata"]["name"] != before) == rolls, f"whether {config!r} rolls the pods: {rolls}")


def small_container() -> None:
    with installed(lambda: stand_alone_proxy("--set resources.limits.memory=128Mi"), 1) as (url, _):
        with clients("flood", url, "3000") as (_, result):
            time.sleep(20)
        [proxy] = pods("app.kubernetes.io/component=tokenclock-proxy")
        restarts = proxy["status"]["containerStatuses"][0]["restartCount"]
        check(
            restarts == 0 and 0 < result["failed"] < 2100,
            f"in 128Mi, {result['failed']} of 3,000 are refused, with {restarts} restarts",
        )


def explained_from_kubectl_logs() -> None:
    """The first command of docs/fleet.md that names a request, after each default install of a sidecar."""
    [command] = re.findall("^kubectl logs .*--request acme-41", (ROOT / "docs/fleet.md").read_text(), re.MULTILINE)
    body = {"model": "m", "max_tokens": 20, "stream": True, "messages": [{"role": "user", "content": "Hello " * 50}]}
    for way in (plain_manifests, kustomize, helm_sidecar):
        with installed(way) as (url, _):
            ask = f"curl -sf --noproxy '*' {url}/v1/chat/completions -H 'x-request-id: acme-41' --json @-"
            run(ask, json.dumps(body))
            time.sleep(8)
            story = run(command.replace("| tokenclock", f"| {BINARY}"))
            check("It ended as ok" in story, f"{way.__name__}: {story}")
            has_key = '"session":"k-' in run(command.split("|")[0])
            check(has_key == (way is helm_sidecar), f"{way.__name__}: whether sessions have shared ids: {has_key}")


def watched_with_kubectl_debug() -> None:
    """The command of docs/watch.md, on a pod that has no sidecar, while a tenant's long prompt stalls the others."""
    [command] = re.findall("^kubectl debug .*?[^\\\\]$", (ROOT / "docs/watch.md").read_text(), re.MULTILINE | re.DOTALL)
    words = "word " * 15_000
    body = {"model": "m", "max_tokens": 5, "stream": True, "messages": [{"role": "user", "content": words}]}
    with installed(without_us, 1) as (url, _), clients("users", url) as (wake, result), ThreadPoolExecutor() as pool:
        wake()
        [pod], began = pods(), time.monotonic()
        command = command.replace("POD", pod["metadata"]["name"]).replace("registry.example.com/", "")
        watching = pool.submit(run, command)
        time.sleep(15)
        run(f"curl -sf --noproxy '*' {url}/v1/chat/completions -H 'x-request-id: staged' --json @-", json.dumps(body))
        said, seconds = watching.result(), time.monotonic() - began
        [after] = pods()
    check(
        bool(re.search(r"^Culprits.*\nstaged ", said, re.MULTILINE)) and seconds < 60, f"after {seconds:.0f} s: {said}"
    )
    is_same = after["status"]["containerStatuses"] == pod["status"]["containerStatuses"]
    check(is_same and result["failed"] == 0, f"nothing restarted, and none of {result['sent']} requests failed")


def main() -> None:
    def chosen(step: Callable[[], object]) -> bool:
        return step.__name__ in sys.argv or len(sys.argv) == 1

    cluster("fetch")
    cluster("images", BINARY)
    try:
        cluster("up")
        cluster("gpus", "8")
        ways: list[Callable[[], tuple[str, str]]] = [plain_manifests, kustomize, helm_sidecar, stand_alone_proxy]
        direct = three_events(without_us) if any(map(chosen, ways)) else []
        for way in filter(chosen, ways):
            ours = three_events(way)
            holds = ours[0] == 0 and all(own <= theirs for own, theirs in zip(ours, direct, strict=True))
            check(holds, f"{way.__name__}: a rollout, a crash and a hang fail {ours} requests, and {direct} without us")
        steps = (
            broken_settings,
            guaranteed_pods_and_upgrades,
            small_container,
            explained_from_kubectl_logs,
            watched_with_kubectl_debug,
        )
        for step in filter(chosen, steps):
            step()
    finally:
        cluster("down")


if __name__ == "__main__":
    main()
