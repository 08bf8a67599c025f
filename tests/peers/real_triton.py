"""Real Triton, with a decoupled Python model of known timing, over HTTP and gRPC."""

from __future__ import annotations

import contextlib
import queue
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy
from engines import conda, pip_install
from harness import Json, Sidecar, check, close, free_address, post, running, tokenclock
from tritonclient.grpc import InferenceServerClient, InferInput

CONFIG = """
backend: "python"
model_transaction_policy { decoupled: true }
input [{ name: "text_input", data_type: TYPE_STRING, dims: [1] }, { name: "stream", data_type: TYPE_BOOL, dims: [1] }]
output [{ name: "text_output", data_type: TYPE_STRING, dims: [-1] }]
instance_group [{ kind: KIND_CPU }]
"""


def home(prefix: Path) -> Path:
    return prefix / "lib/python3.12/site-packages/pytriton/tritonserver"


def install(prefix: Path) -> None:
    pip_install(prefix, "nvidia-pytriton==0.7.0")
    stub = home(prefix) / "python_backend_stubs/3.12/triton_python_backend_stub"
    Path(shutil.copy(stub, home(prefix) / "backends/python")).chmod(0o755)


@contextlib.contextmanager
def triton() -> Iterator[tuple[str, str]]:
    prefix, http, grpc = conda("triton", "python=3.12", then=install), free_address(), free_address()
    with tempfile.TemporaryDirectory() as repository:
        Path(repository, "llm/1").mkdir(parents=True)
        Path(repository, "llm/config.pbtxt").write_text(CONFIG)
        shutil.copy(Path(__file__).with_name("triton_model.py"), Path(repository, "llm/1/model.py"))
        flags = f"--model-repository {repository} --backend-directory {home(prefix)}/backends --allow-metrics false"
        flags += f" --http-address 127.0.0.1 --http-port {http.split(':')[1]}"
        flags += f" --grpc-address 127.0.0.1 --grpc-port {grpc.split(':')[1]}"
        env = {"PYTHONHOME": str(prefix), "LD_LIBRARY_PATH": f"{prefix}/lib", "PATH": f"{prefix}/bin:/usr/bin:/bin"}
        with running(
            home(prefix) / "bin/tritonserver", *flags.split(), ready=f"http://{http}/v2/health/ready", env=env
        ):
            yield http, grpc


def over_http(sidecar: Sidecar, model: str, text: str) -> Json:
    post(f"{sidecar.url}/v2/models/{model}/generate_stream", {"text_input": text, "stream": True})
    return sidecar.take(1)[0]


def over_grpc(sidecar: Sidecar, model: str, text: str) -> Json:
    inputs = [InferInput("text_input", [1], "BYTES"), InferInput("stream", [1], "BOOL")]
    inputs[0].set_data_from_numpy(numpy.array([text], dtype=object))
    inputs[1].set_data_from_numpy(numpy.array([True]))
    replies: queue.Queue[object] = queue.Queue()
    with InferenceServerClient(sidecar.address) as client:
        client.start_stream(lambda result, error: replies.put(result or error))
        client.async_stream_infer(model, inputs, request_id="a", enable_empty_final_response=True)
        return sidecar.take(1)[0]


def main() -> None:
    with triton() as (http, grpc), tokenclock("serve", "--upstream", http, "--grpc-upstream", grpc) as sidecar:
        for name, ask in [("HTTP", over_http), ("gRPC", over_grpc)]:
            record = ask(sidecar, "llm", "hello")
            check((record["outcome"], record["sequences"][0]["chunks"]) == ("ok", 10), f"{name}: ten chunks")
            close(f"{name}: TTFT", record["ttft_ms"], 200, 0.15)
            close(f"{name}: TPOT", record["sequences"][0]["tpot_ms"], 25, 0.1)
            check(ask(sidecar, "llm", "fail")["outcome"] == "upstream_error", f"{name}: a failure in mid-stream")
            check(ask(sidecar, "absent", "hello")["outcome"] == "rejected", f"{name}: an unknown model")


if __name__ == "__main__":
    main()
