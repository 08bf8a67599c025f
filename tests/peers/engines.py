"""Installs and starts llama.cpp and Ollama, serving SmolLM2-135M-Instruct. About 2 GB, kept in the cache."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

from harness import CACHE, free_address, running
from huggingface_hub import hf_hub_download

MODEL = "smollm2"
HUB_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = "model.safetensors config.json generation_config.json tokenizer.json tokenizer_config.json special_tokens_map.json".split()
WEIGHTS = CACHE / "smollm2"
GGUF = CACHE / "smollm2-q8.gguf"


def conda(folder: str, *packages: str, then: Callable[[Path], None] | None = None) -> Path:
    """A prefix for one engine, since their libraries clash. `then` finishes the installation."""
    prefix = CACHE / folder
    finished = prefix / ".installed"
    if not finished.exists():
        subprocess.run(["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", *packages], check=True)
        if then:
            then(prefix)
        finished.touch()
    return prefix


def pip_install(prefix: Path, *arguments: str | Path) -> None:
    command: list[str | Path] = ["uv", "pip", "install", "-q", "--python", prefix / "bin/python", *arguments]
    subprocess.run(command, env=os.environ | {"UV_NATIVE_TLS": "1"}, check=True)


def weights() -> Path:
    for name in FILES:
        if not (WEIGHTS / name).exists():
            hf_hub_download(HUB_NAME, name, local_dir=WEIGHTS)
    return WEIGHTS


@contextlib.contextmanager
def ollama() -> Iterator[str]:
    binary, address = conda("ollama", "ollama=0.24.0=cpu*") / "bin/ollama", free_address()
    env = {"HOME": str(CACHE), "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1", "OLLAMA_CONTEXT_LENGTH": "2048"}

    def call(*arguments: str | Path) -> str:
        return subprocess.run(
            [binary, *arguments], env=os.environ | env, check=True, capture_output=True, text=True
        ).stdout

    with running(binary, "serve", ready=f"http://{address}/api/version", env=env):
        if not GGUF.exists():
            # conda-forge's llama.cpp has no converter, so Ollama converts the weights for both.
            (CACHE / "Modelfile").write_text(f"FROM {weights()}\nPARAMETER num_thread 1\n")
            call("create", MODEL, "-f", CACHE / "Modelfile")
            converted = next(
                line[5:] for line in call("show", "--modelfile", MODEL).splitlines() if line.startswith("FROM ")
            )
            subprocess.run([llama_program("llama-quantize"), converted, GGUF, "Q8_0"], check=True, capture_output=True)
        yield address


def llama_program(name: str) -> Path:
    return conda("llama", "llama.cpp=9222=cpu*") / "bin" / name


@contextlib.contextmanager
def llama_cpp() -> Iterator[str]:
    if not GGUF.exists():
        with ollama():
            pass
    address = free_address()
    flags = f"--alias {MODEL} --host 127.0.0.1 --port {address.split(':')[1]} -c 4096 -np 2 -t 1 --offline --no-ui --cache-ram 0"
    # Without this, the converted model splits text differently from its tokenizer.json.
    flags += " --override-kv tokenizer.ggml.pre=str:smollm"
    with running(llama_program("llama-server"), "-m", GGUF, *flags.split(), ready=f"http://{address}/health"):
        yield address
