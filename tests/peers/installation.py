"""A real API server takes the chart and the component under the restricted Pod Security level, the release
workflow is valid, and the wheel runs. Name checks on the command line to run only those."""

from __future__ import annotations

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import yaml
from harness import ROOT, check, free_address, get, running, wait_for
from workloads import CHART, output, renderings, tool


@contextlib.contextmanager
def api_server(folder: Path) -> Iterator[list[str | Path]]:
    """Gives the start of a kubectl command that reaches it."""
    store, peers, address, token = free_address(), free_address(), free_address(), secrets.token_hex()
    key = folder / "key.pem"
    output(["openssl", "genrsa", "-out", key, "2048"])
    (folder / "tokens").write_text(f"{token},tester,1,system:masters\n")
    etcd = f"--data-dir {folder}/etcd --listen-client-urls http://{store} --advertise-client-urls http://{store}"
    etcd += f" --listen-peer-urls http://{peers} --initial-advertise-peer-urls http://{peers} --initial-cluster default=http://{peers}"
    flags = f"--etcd-servers http://{store} --bind-address 127.0.0.1 --secure-port {address.split(':')[1]}"
    flags += f" --advertise-address 127.0.0.1 --endpoint-reconciler-type none --cert-dir {folder} --token-auth-file {folder}/tokens"
    flags += f" --service-account-key-file {key} --service-account-signing-key-file {key} --service-account-issuer https://{address}"
    kubectl = tool(
        "kubectl", f"--kubeconfig={os.devnull}", f"--cache-dir={folder}/cache", f"--server=https://{address}"
    )
    kubectl += [f"--token={token}", f"--certificate-authority={folder}/apiserver.crt"]
    with (
        running(*tool("etcd", *etcd.split()), ready=f"http://{store}/health"),
        running(*tool("kube-apiserver", *flags.split()), ready="Serving securely"),
    ):
        wait_for(
            "the API server",
            lambda: not subprocess.run([*kubectl, "get", "ns/default"], capture_output=True).returncode,
        )
        yield kubectl


def manifests(folder: Path) -> None:
    rendered = renderings()
    monitored = output(tool("helm", "template", "c", CHART, "--set=podMonitor.enabled=true,rules.enabled=true"))
    specs = {resource["kind"]: resource.get("spec") for resource in yaml.safe_load_all(monitored)}
    rules = yaml.safe_load((ROOT / "config/prometheus/rules.yml").read_text())
    check(
        specs["PrometheusRule"] == rules and len(specs["PodMonitor"]["podMetricsEndpoints"]) == 2,
        "the chart has the rules and both scrapes",
    )
    with api_server(folder) as kubectl:
        output([*kubectl, "label", "ns/default", "pod-security.kubernetes.io/warn=restricted"])
        create = [*kubectl, "create", "--dry-run=server", "--warnings-as-errors", "-f-"]
        for name, text in rendered.items():
            check("/healthz" in text and "created" in output(create, text), f"{name} is accepted as restricted")
        lax = rendered["the component"].replace("runAsNonRoot: true", "runAsNonRoot: false")
        check(
            subprocess.run(create, input=lax, text=True, capture_output=True).returncode != 0,
            "one that runs as root is not",
        )
    check(output(tool("actionlint", ROOT / ".github/workflows/release.yml")) == "", "the release workflow is valid")


def wheel(folder: Path) -> None:
    subprocess.run(["cargo", "package", "--workspace", "--locked", "--allow-dirty"], cwd=ROOT, check=True)
    # With --sdist, the wheel is built from the source distribution, which must therefore hold every crate.
    subprocess.run(["maturin", "build", "--locked", "--sdist", "--out", folder], cwd=ROOT, check=True)
    output([sys.executable, "-m", "venv", folder / "venv"])
    output([folder / "venv/bin/pip", "install", "--no-index", *folder.glob("*.whl")])
    admin = free_address()
    flags = ["demo", "--listen", free_address(), "--admin-listen", admin]
    with contextlib.chdir(folder), running(folder / "venv/bin/tokenclock", *flags, ready=f"http://{admin}/healthz"):
        wait_for("the demo's traffic", lambda: b"time_to_first_token_seconds_count" in get(f"http://{admin}/metrics"))
        check(b"Timeline" in get(f"http://{admin}/"), "the wheel runs the demo")


if __name__ == "__main__":
    for part in (manifests, wheel):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as temporary:
                part(Path(temporary))
