"""record.py FOLDER ENGINE RUN...: records vLLM on a GPU through the sidecar, with the scheduler's steps as the truth.

It needs an 80 GB GPU and `pip install vllm`, and downloads nothing: the models have the shapes of well-known ones, with
random weights, which cost the same to run. Each run leaves a trace, the request log, and both programs' metrics.
As root, it also leaves the request log of `watch`.
"""

from __future__ import annotations

import contextlib
import gzip
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers
from truth import settle

sys.path.insert(0, str(Path(__file__).parents[1]))
from harness import BINARY, ROOT, Json, free_address, get, post, running, tokenclock

PEERS = ROOT / "tests/peers"
WORDS = "time river stone light paper garden window market silver morning travel yellow number forest letter winter"


def shape(architecture: str, kind: str, sizes: list[int], **more: int | bool) -> Json:
    names = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
    usual = {"max_position_embeddings": 65536, "dtype": "bfloat16", "bos_token_id": None, "eos_token_id": None}
    return (
        {"architectures": [architecture], "model_type": kind}
        | dict(zip(names.split(), sizes, strict=True))
        | usual
        | more
    )


LLAMA_8B = shape("LlamaForCausalLM", "llama", [4096, 14336, 32, 32, 8, 128256])
QWEN_1_5B = shape("Qwen2ForCausalLM", "qwen2", [1536, 8960, 28, 12, 2, 151936], tie_word_embeddings=True)
EXPERTS = {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
QWEN_30B_A3B = shape("Qwen3MoeForCausalLM", "qwen3_moe", [2048, 6144, 48, 32, 4, 151936], **EXPERTS)
# Five layers of six attend only to the latest tokens, so the cost of context bends.
WINDOWS = {"head_dim": 256, "sliding_window": 1024, "query_pre_attn_scalar": 256}
GEMMA_12B = shape("Gemma3ForCausalLM", "gemma3_text", [3840, 15360, 48, 16, 8, 262208], **WINDOWS)
EAGLE_HEAD = LLAMA_8B | {"num_hidden_layers": 1}
# A head with random weights would never guess right, so vLLM is told how many drafts to accept.
SPECULATION = (
    "-sc.method eagle -sc.model {draft} -sc.num_speculative_tokens 3 "
    "-sc.rejection_sample_method synthetic -sc.synthetic_acceptance_length 2.4"
)
ENGINES = {
    "8b": (LLAMA_8B, ""),
    "8b-interval": (LLAMA_8B, "--stream-interval 10"),
    "8b-no-cache": (LLAMA_8B, "--no-enable-prefix-caching"),
    "8b-speculation": (LLAMA_8B, SPECULATION),
    "12b-windows": (GEMMA_12B, ""),
    "1.5b": (QWEN_1_5B, ""),
    "30b-a3b": (QWEN_30B_A3B, "--gpu-memory-utilization 0.95"),
}


@dataclass
class Run:
    # Options of `paced/load`.
    load: str
    limits: Json = field(default_factory=dict)
    pauses: bool = False
    # Another process takes part of the GPU from this second on.
    shared_from: int | None = None


RUNS = {
    "quiet": Run("rate=1.5"),
    "light": Run("rate=4"),
    "mixed": Run("rate=8"),
    "heavy": Run("rate=11"),
    "fast": Run("rate=20"),
    "few-slots": Run("rate=8", {"slots": 16}),
    # The same requests under three budgets, to check what `plan` promises for a change of it.
    **{f"budget-{size}": Run("rate=9 seed=budget", {"batch_tokens": size}) for size in (512, 2048, 8192)},
    "one-size": Run("rate=14 size=1500"),
    "few-slots-unstreamed": Run("rate=3.2 unary=0.5", {"slots": 5}),
    "small-cache": Run("rate=8", {"kv_tokens": 48000}),
    "unstreamed": Run("rate=8 unary=0.3"),
    "paused": Run("rate=6", pauses=True),
    "agents": Run("rate=2 long=0 agents=16", {"kv_tokens": 160000}),
    "shared-gpu": Run("rate=5 seconds=90", shared_from=45),
}
NEIGHBOUR = """
import sys, time, torch
start, matrix = time.time(), torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
time.sleep(max(0, float(sys.argv[1]) - time.time()))
while True:
    (matrix @ matrix @ matrix @ matrix).sum().item()
    time.sleep(0.002)
"""


def save_tokenizer(folder: Path, config: Json) -> None:
    """Every token is one word, so that a chunk's tokens can be counted by its spaces."""
    words = WORDS.split()
    words += [f"w{number}" for number in range(len(words), config["vocab_size"])]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token=words[-1]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for message in messages %}w20 {{ message.content }} w21 {% endfor %}w20"
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


@contextlib.contextmanager
def vllm(name: str, steps: Path, output: Path) -> Iterator[str]:
    (config, flags), address = ENGINES[name], free_address()
    with tempfile.TemporaryDirectory() as folder:
        model, draft, words = (Path(tempfile.mkdtemp(dir=folder)) for _ in range(3))
        (model / "config.json").write_text(json.dumps(config))
        (draft / "config.json").write_text(json.dumps(EAGLE_HEAD))
        save_tokenizer(words, config)
        command = f"""{sys.executable} -m vllm.entrypoints.cli.main serve {model} --tokenizer {words} --load-format dummy
            --served-model-name paced --host 127.0.0.1 --port {address.split(":")[1]} --max-model-len 45000
            --scheduler-cls logged.Logged --async-scheduling --disable-uvicorn-access-log {flags.format(draft=draft)}"""
        env = {"STEPS": str(steps), "PYTHONPATH": ":".join(sys.path[1:]), "VLLM_HOST_IP": "127.0.0.1"}
        env |= {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
        with running(*command.split(), ready=f"http://{address}/health", env=env, seconds=300, saved=output):
            yield address


def watching(address: str, log: Path) -> contextlib.AbstractContextManager[object]:
    """`watch` on the engine's port, as a second measurement of the same requests."""
    admin = free_address()
    flags = f"--port {address.split(':')[1]} --interface lo --admin-listen {admin} --set labels.headers.tenant=x-tenant"
    return running(BINARY, "watch", *flags.split(), "--request-log", log, ready=f"http://{admin}/healthz")


def leave(steps: Path, suffix: str, value: object) -> None:
    """Renames the file into place, so that the engine never reads half of it."""
    Path(f"{steps}.new").write_text(json.dumps(value))
    Path(f"{steps}.new").rename(f"{steps}.{suffix}")


def record(address: str, steps: Path, run: Run, stem: Path) -> None:
    leave(steps, "limits", run.limits)
    post(f"http://{address}/v1/completions", {"model": "paced", "prompt": "time", "max_tokens": 2})
    trace, options = Path(f"{stem}.json.gz"), f"seconds=70 seed={stem.name} steps={steps} {run.load}"
    with contextlib.ExitStack() as stack:
        sidecar = stack.enter_context(
            tokenclock("serve", "--upstream", address, "--set", "labels.headers.tenant=x-tenant")
        )
        if os.geteuid() == 0:
            stack.enter_context(watching(address, Path(f"{stem}.watch.jsonl")))
        Path(f"{stem}.vllm-before.prom").write_bytes(get(f"http://{address}/metrics"))
        if run.shared_from:
            neighbour = subprocess.Popen([sys.executable, "-c", NEIGHBOUR, str(time.time() + run.shared_from)])
            stack.callback(neighbour.kill)
        load = subprocess.Popen(
            [sys.executable, PEERS / "paced/load", sidecar.address.split(":")[1], trace, *options.split()]
        )
        while load.poll() is None:
            time.sleep(0.1)
            if run.pauses and random.random() < 0.015:
                leave(steps, "pause", random.uniform(80, 600))
        Path(f"{stem}.vllm.prom").write_bytes(get(f"http://{address}/metrics"))
        Path(f"{stem}.prom").write_bytes(get(f"http://{sidecar.admin}/metrics"))
        sidecar.process.terminate()
        sidecar.process.wait()
        shutil.copy(sidecar.log, f"{stem}.jsonl")
    engine = json.loads(Path(f"{steps}.engine").read_text()) | {"shared_from_s": run.shared_from}
    recorded = {"engine": engine} | json.loads(gzip.decompress(trace.read_bytes()))
    settle(recorded)
    trace.write_bytes(gzip.compress(json.dumps(recorded, separators=(",", ":")).encode()))


if __name__ == "__main__":
    folder, engine = Path(sys.argv[1]), sys.argv[2]
    folder.mkdir(parents=True, exist_ok=True)
    steps = Path(tempfile.mkdtemp()) / "steps"
    with vllm(engine, steps, folder / f"{engine}.txt") as address:
        print(engine, "is ready", flush=True)
        for run in sys.argv[3:]:
            record(address, steps, RUNS[run], folder / f"{engine}-{run}")
