"""What the plain manifests, the component and the chart render: where traffic goes, and how long a stop may take."""

from __future__ import annotations

import contextlib
import json
import os
import re
import subprocess
import tempfile
import textwrap
from collections.abc import Iterator
from pathlib import Path

import yaml
from engines import conda
from harness import ROOT, Json, check

CHART = ROOT / "config/helm/tokenclock"
MANUAL = (ROOT / "docs/kubernetes.md").read_text()
GRACE = "terminationGracePeriodSeconds"
PROBE = {"httpGet": {"path": "/health", "port": 8000}}
LABELS = {"tokenclock": "enabled", "team": "7"}
RESTRICTED = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}
SERVICE = {
    "apiVersion": "v1",
    "kind": "Service",
    "metadata": {"name": "engine", "labels": LABELS},
    "spec": {"ports": [{"port": 80}]},
}


def tool(name: str, *arguments: str | Path) -> list[str | Path]:
    packages = ["kubernetes-server", "kubernetes-client", "kubernetes-helm", "etcd", "actionlint"]
    return [conda("kubernetes", *packages) / "bin" / name, *arguments]


def output(command: list[str | Path], given: str | None = None) -> str:
    return subprocess.run(command, input=given, check=True, stdout=subprocess.PIPE, text=True).stdout


def deployment(name: str, pod: Json | None = None, engine: Json | None = None, labels: Json = LABELS) -> Json:
    container = {"name": "engine", "image": "engine", "securityContext": RESTRICTED} | (engine or {})
    template = {"metadata": {"labels": {"app": name}}, "spec": {"containers": [container]} | (pod or {})}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name, "labels": labels},
        "spec": {"selector": {"matchLabels": {"app": name}}, "template": template},
    }


def with_component(*resources: Json, base: str = "resources: [rendered.yaml]") -> str:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "base").mkdir()
        Path(folder, "base/rendered.yaml").write_text("\n---\n".join(map(json.dumps, resources)))
        Path(folder, "base/kustomization.yaml").write_text(base)
        component = os.path.relpath(ROOT / "config/kustomize", folder)
        settings = {"resources": ["base"], "components": [component]}
        Path(folder, "kustomization.yaml").write_text(json.dumps(settings))
        return output(tool("kubectl", "kustomize", folder))


def vllm_recipe() -> str:
    """The manual's recipe, on what vLLM's chart has: no labels of ours, and a Service that names the engine's port."""
    [labelling] = re.findall(r"# vllm/kustomization.yaml\n(.*?)```", MANUAL, re.DOTALL)
    ports = [{"name": "container-port", "containerPort": 8000}]
    workload = deployment("engine", engine={"ports": ports, "livenessProbe": PROBE}, labels={"release": "test"})
    service = SERVICE | {
        "metadata": {"name": "engine"},
        "spec": {"ports": [{"port": 80, "targetPort": "container-port"}]},
    }
    return with_component(workload, service, base=labelling)


def stand_alone_proxy(*flags: str) -> str:
    settings = "--set=proxy.enabled=true,upstream=http://engine,dashboard.enabled=true"
    return output(tool("helm", "template", "a", CHART, settings, *flags))


@contextlib.contextmanager
def parent_chart(name: str, engine: Json) -> Iterator[Path]:
    """A chart that is made as the manual says, with its text pasted into a Deployment and a Service."""
    section = MANUAL.split("## Helm")[1].split("\n## ")[0]
    pod, ports = re.findall(r"```yaml\n(.*?)```", section, re.DOTALL)
    [copy] = re.findall(r"^mkdir .*", section, re.MULTILINE)
    settings = "".join(f"\n      {key}: {json.dumps(value)}" for key, value in engine.items())
    pod = pod.replace("- name: engine", f"- name: engine{settings}").replace("labels:", f"labels:\n    app: {name}")
    with tempfile.TemporaryDirectory() as temporary:
        chart = Path(temporary, "mychart")
        subprocess.run(copy.replace("mychart", str(chart)), shell=True, cwd=ROOT, check=True)
        (chart / "Chart.yaml").write_text("{apiVersion: v2, name: mychart, version: 1.0.0}")
        (chart / "templates").mkdir()
        (chart / "templates/engine.yaml").write_text(
            f"apiVersion: apps/v1\nkind: Deployment\nmetadata: {{name: {name}}}\nspec:\n"
            f"  selector: {{matchLabels: {{app: {name}}}}}\n  template:\n{textwrap.indent(pod, '    ')}"
            f"---\napiVersion: v1\nkind: Service\nmetadata: {{name: {name}}}\nspec:\n"
            f"  selector: {{app: {name}}}\n{textwrap.indent(ports, '  ')}"
        )
        yield chart


def documented_sidecar(*flags: str) -> str:
    with parent_chart("engine", {"image": "engine", "securityContext": RESTRICTED}) as chart:
        return output(tool("helm", "template", "b", chart, *flags))


def of_kind(kind: str, rendered: str) -> dict[str, Json]:
    return {each["metadata"]["name"]: each for each in yaml.safe_load_all(rendered) if each and each["kind"] == kind}


def is_wired(what: str, rendered: str, port: int = 8080, admin_port: int = 9464) -> None:
    [service], [workload] = of_kind("Service", rendered).values(), of_kind("Deployment", rendered).values()
    pod = workload["spec"]["template"]["spec"]
    containers = pod.get("initContainers", []) + pod["containers"]
    [ours] = [container for container in containers if container["name"] == "tokenclock"]
    declared = [each["containerPort"] for each in ours["ports"]]
    target = service["spec"]["ports"][0]["targetPort"]
    check(target == port and declared == [port, admin_port], f"{what}: the Service targets {target!r}")
    asked = [ours[probe]["httpGet"]["port"] for probe in ("startupProbe", "livenessProbe", "readinessProbe")]
    asked.append(pod["containers"][0]["lifecycle"]["preStop"]["httpGet"]["port"])
    check(asked == [admin_port] * 4, f"{what}: our probes and the drain's hook ask {asked}")
    engines = [container for container in containers if container is not ours]
    probed = {
        it[probe]["httpGet"]["port"] for it in engines for probe in ("startupProbe", "livenessProbe") if probe in it
    }
    check(not probed & {port, admin_port}, f"{what}: no probe of the engine's depends on us")
    graces = [container["livenessProbe"].get(GRACE) for container in containers]
    check(pod[GRACE] == 300 and set(graces) == {15}, f"{what}: a rollout has {pod[GRACE]} s, and a restart {graces}")


def component_keeps_what_is_set() -> None:
    post_start = {"exec": {"command": ["warm-up"]}}
    own = {"livenessProbe": PROBE | {GRACE: 45}, "lifecycle": {"postStart": post_start}}
    bystander = deployment("bystander", engine={"livenessProbe": PROBE}, labels={"team": "7"})
    given = [deployment("long", {GRACE: 1800}, own), deployment("short", {GRACE: 20}), bystander]
    found = of_kind("Deployment", with_component(*given))
    long, short = (found[name]["spec"]["template"]["spec"] for name in ("long", "short"))
    check((long[GRACE], short[GRACE]) == (1800, 20), "the component keeps a Deployment's own grace period")
    [engine] = long["containers"]
    check(engine["livenessProbe"] == own["livenessProbe"], "it keeps a probe's own")
    check(engine["lifecycle"].get("postStart") == post_start and "preStop" in engine["lifecycle"], "it keeps postStart")
    check("livenessProbe" not in short["containers"][0], "it gives no probe to an engine that has none")
    check(
        all(found[name] | {"spec": None} == deployment(name) | {"spec": None} for name in ("long", "short")),
        "it leaves the labels as they were",
    )
    check(found["bystander"] == bystander, "it leaves a Deployment without the label alone")


def sidecar_of(rendered: str) -> Json:
    [workload] = of_kind("Deployment", rendered).values()
    return dict(workload["spec"]["template"]["spec"]["initContainers"][0])


def guaranteed_pods_stay_so() -> None:
    pinned = deployment("engine", engine={"resources": {"limits": {"cpu": "8", "memory": "64Gi"}}})
    for what, rendered in ("the component", with_component(pinned)), ("the chart", documented_sidecar()):
        resources = sidecar_of(rendered)["resources"]
        check(
            resources["requests"] == resources["limits"] and len(resources["limits"]) == 2,
            f"{what} keeps a pod Guaranteed",
        )
    check(of_kind("Deployment", with_component(pinned))["engine"]["metadata"] == pinned["metadata"], "no label is left")
    unpinned = deployment("engine", engine={"resources": {"limits": {"nvidia.com/gpu": "1"}}})
    check("cpu" not in sidecar_of(with_component(unpinned))["resources"]["limits"], "other pods get no CPU limit")


def chart_rolls_only_for_keys_that_need_a_restart() -> None:
    def with_config(config: str) -> Json:
        return sidecar_of(documented_sidecar("--set-json", f"tokenclock.config={json.dumps(config)}"))

    reloadable = "labels.models = ['m']\ntimeouts.total = '1h'\nstall.waiting = '2m'\nslo = [{name = 'a', ttft = '1s'}]"
    check(with_config("workers = 2") == with_config(f"workers = 2\n{reloadable}"), "a reloadable key rolls no pod")
    for key in "provider = 'p'", "labels.max_sets = 5", "timeouts.tokenizer = '1s'", "tls.cert_file = 'c'":
        check(with_config("workers = 2") != with_config(f"workers = 2\n{key}"), f"{key} rolls them")


def renderings() -> dict[str, str]:
    return {
        "the stand-alone proxy": stand_alone_proxy(),
        "the sidecar template": documented_sidecar(),
        "the component": with_component(deployment("engine", engine={"livenessProbe": PROBE}), SERVICE),
    }


def main() -> None:
    is_wired("the plain manifests", (ROOT / "config/kubernetes/vllm.yml").read_text())
    for what, rendered in renderings().items():
        is_wired(what, rendered)
    is_wired("the recipe for vLLM's chart", vllm_recipe())
    is_wired("the proxy on other ports", stand_alone_proxy("--set=port=81,adminPort=82"), 81, 82)
    moved = documented_sidecar("--set=tokenclock.port=81,tokenclock.adminPort=82")
    is_wired("the sidecar on other ports", moved, 81, 82)
    component_keeps_what_is_set()
    guaranteed_pods_stay_so()
    chart_rolls_only_for_keys_that_need_a_restart()
    for copy, original in (
        ("dashboard.json", "grafana/dashboards/tokenclock.json"),
        ("rules.yml", "config/prometheus/rules.yml"),
    ):
        is_same = (CHART / "files" / copy).read_bytes() == (ROOT / original).read_bytes()
        check(is_same, f"the chart's files/{copy} is a copy of {original}")


if __name__ == "__main__":
    main()
