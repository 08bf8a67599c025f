"""Installs and starts llama.cpp and Ollama, serving SmolLM2-135M-Instruct. About 2 GB, kept in the cache."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from harness import CACHE, free_address, running
from huggingface_hub import snapshot_download

MODEL = "smollm2"
HUB_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEIGHTS = CACHE / "smollm2"
GGUF = CACHE / "smollm2-q8.gguf"


def program(folder: str, package: str, name: str) -> Path:
    """The two engines get a prefix each, because their libraries clash."""
    prefix = CACHE / folder
    if not prefix.exists():
        subprocess.run(["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", package], check=True)
    return prefix / "bin" / name


@contextlib.contextmanager
def ollama() -> Iterator[str]:
    binary, address = program("ollama", "ollama=0.24.0=cpu*", "ollama"), free_address()
    env = {"HOME": str(CACHE), "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1", "OLLAMA_CONTEXT_LENGTH": "2048"}

    def call(*arguments: str | Path) -> str:
        return subprocess.run(
            [binary, *arguments], env=os.environ | env, check=True, capture_output=True, text=True
        ).stdout

    with running(binary, "serve", ready=f"http://{address}/api/version", env=env):
        if not GGUF.exists():
            # conda-forge's llama.cpp has no converter, so Ollama converts the weights for both.
            files = ["model.safetensors", "config.json", "generation_config.json", "*token*.json"]
            snapshot_download(HUB_NAME, local_dir=WEIGHTS, allow_patterns=files)
            (CACHE / "Modelfile").write_text(f"FROM {WEIGHTS}\nPARAMETER num_thread 1\n")
            call("create", MODEL, "-f", CACHE / "Modelfile")
            converted = next(
                line[5:] for line in call("show", "--modelfile", MODEL).splitlines() if line.startswith("FROM ")
            )
            subprocess.run([llama_program("llama-quantize"), converted, GGUF, "Q8_0"], check=True, capture_output=True)
        yield address


def llama_program(name: str) -> Path:
    return program("llama", "llama.cpp=9222=cpu*", name)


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
