"""The dashboard, the rules, the Compose file and the manifests pass their own tools' checks."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml
from harness import BINARY, CACHE, ROOT, Json, check

DASHBOARD = ROOT / "grafana/dashboards/tokenclock.json"
NODE = CACHE / "node"
CUSTOM_RESOURCES = {
    "podmonitor.yml": ("PodMonitor", "@kubernetes-models/prometheus-operator/monitoring.coreos.com/v1"),
    "keda.yml": ("ScaledObject", "@kubernetes-models/keda/keda.sh/v1alpha1"),
}


def passes(*command: str | Path, env: dict[str, str] | None = None) -> bool:
    return subprocess.run(command, cwd=ROOT, check=False, env=os.environ | (env or {})).returncode == 0


def type_checks(source: str) -> bool:
    with tempfile.NamedTemporaryFile("w", suffix=".mts", dir=NODE) as file:
        file.write(source)
        file.flush()
        flags = "--strict --skipLibCheck --noEmit --target es2022 --module esnext --moduleResolution bundler"
        return passes("tsc", *flags.split(), file.name)


def dashboard_is_valid() -> None:
    generated = subprocess.check_output(
        [sys.executable, "-c", "import generate; print(generate.dashboard(), end='')"], cwd=ROOT / "grafana"
    )
    check(generated == DASHBOARD.read_bytes(), "the dashboard is what generate.py writes")
    source = f'import type {{ Dashboard }} from "@grafana/schema";\nexport const d: Dashboard = {DASHBOARD.read_text()}'
    check(type_checks(source), "the dashboard type-checks against @grafana/schema")


def dashboard_follows_the_linter(dashboard: Json) -> None:
    """Checks the rules of grafana/dashboard-linter that apply to a Prometheus dashboard."""
    source = {"type": "prometheus", "uid": "${datasource}"}
    variables = {variable["name"]: variable for variable in dashboard["templating"]["list"]}
    check(
        not dashboard["editable"] and variables["datasource"]["label"] == "Data source",
        "it is uneditable, with a data source variable",
    )
    for name in ("job", "instance"):
        expected = {"label": name.title(), "datasource": source, "multi": True, "allValue": ".+", "refresh": 2}
        check(variables[name] | expected == variables[name], f"the {name} variable follows the rules")
    panels = [panel for panel in dashboard["panels"] if panel["type"] != "row"]
    described = all(
        p["title"] and p["description"] and p["targets"] and p["fieldConfig"]["defaults"]["unit"] for p in panels
    )
    check(
        described and all(panel["datasource"] == source for panel in panels),
        "panels have titles, descriptions, units and targets",
    )
    queries = " ".join(target["expr"] for panel in panels for target in panel["targets"])
    selectors = re.findall(r"(\w*\(?)\b((?:tokenclock|gen_ai_server)_\w+)(\{.*?\})?(\[.*?\])?", queries)
    check(
        all('job=~"$job", instance=~"$instance"' in labels for _, _, labels, _ in selectors),
        "selectors name the job and instance",
    )
    counters = [(call, window) for call, name, _, window in selectors if name.endswith("_total") or window]
    check(set(counters) == {("rate(", "[$__rate_interval]")}, "counters are rated over $__rate_interval")


def compose_is_valid() -> None:
    composed = json.loads(
        subprocess.check_output(["docker-compose", "-f", ROOT / "config/compose.yml", "config", "--format", "json"])
    )
    check(
        passes(BINARY, "check", "--skip-ports", env=composed["services"]["tokenclock"]["environment"]),
        "Compose's settings are valid",
    )


def manifests_are_valid() -> None:
    folder = ROOT / "config/kubernetes"
    check(
        passes("kubernetes-validate", "--strict", folder / "vllm.yml"),
        "the workload validates against the Kubernetes schema",
    )
    for name, (kind, module) in CUSTOM_RESOURCES.items():
        resource = json.dumps(yaml.safe_load((folder / name).read_text()))
        source = f'import type {{ I{kind} }} from "{module}";\nexport const resource: I{kind} = {resource}'
        check(type_checks(source), f"{name} type-checks against its resource definition")
    with tempfile.NamedTemporaryFile("w") as config:
        config.write(next(yaml.safe_load_all((folder / "vllm.yml").read_text()))["data"]["tokenclock.toml"])
        config.flush()
        check(passes(BINARY, "check", "--skip-ports", "--config", config.name), "the sidecar's settings are valid")


def main() -> None:
    dashboard_is_valid()
    dashboard_follows_the_linter(json.loads(DASHBOARD.read_text()))
    check(passes("promtool", "check", "config", "config/prometheus/prometheus.yml"), "the scrape file is valid")
    check(passes("promtool", "test", "rules", "config/prometheus/rules_test.yml"), "the rules pass their tests")
    compose_is_valid()
    manifests_are_valid()


if __name__ == "__main__":
    main()
