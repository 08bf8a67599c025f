"""Real vLLM's other routes: tokens, batches, invocations, pooling and transcription. Counts are vLLM's own."""

from __future__ import annotations

import io
import json
import math
import wave
from pathlib import Path

from engines import MODEL
from harness import CACHE, Json, Sidecar, check, events, post, tokenclock
from huggingface_hub import snapshot_download
from openai import OpenAI
from vllm_server import vllm

HELLO = [{"role": "user", "content": "Tell me about the sea."}]
LIMIT: Json = {"max_tokens": 12, "ignore_eos": True}
STREAM: Json = {"stream": True, "stream_options": {"include_usage": True}}


def model(name: str) -> Path:
    folder = CACHE / name.split("/")[1]
    if not (folder / "model.safetensors").exists():
        snapshot_download(name, local_dir=folder, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    return folder


def compare(sidecar: Sidecar, protocol: str, usage: Json, streams: bool) -> None:
    [record] = sidecar.take(1)
    ours = [record["protocol"], record["outcome"], record["unmeasured"], record["input_tokens"]]
    ours.append((record["usage"] or {}).get("output_tokens"))
    theirs = [protocol, "ok", None, usage.get("prompt_tokens"), usage.get("completion_tokens") or None]
    is_timed = record["ttft_ms"] is not None and record["sequences"][0]["tpot_ms"] is not None
    check(ours == theirs and is_timed == streams, f"{record['path']}: {ours} beside {theirs}, timed: {is_timed}")


def serve(flags: str, weights: Path | None, calls: list[tuple[str, str, Json]]) -> None:
    with vllm(flags, weights) as upstream, tokenclock("serve", "--upstream", upstream) as sidecar:
        for path, protocol, body in calls:
            _, reply = post(sidecar.url + path, {"model": MODEL} | body)
            last = events(reply)[-1] if "stream" in body else json.loads(reply)
            compare(sidecar, protocol, last["usage"], "stream" in body)


def tone(seconds: int) -> bytes:
    with io.BytesIO() as file:
        with wave.open(file, "wb") as sound:
            sound.setparams((1, 2, 16000, 0, "NONE", ""))
            samples = (int(9000 * math.sin(step / 9)) for step in range(16000 * seconds))
            sound.writeframes(b"".join(sample.to_bytes(2, "little", signed=True) for sample in samples))
        return file.getvalue()


def transcribe() -> None:
    with vllm("", model("openai/whisper-tiny")) as upstream, tokenclock("serve", "--upstream", upstream) as sidecar:
        audio = OpenAI(base_url=f"{sidecar.url}/v1", api_key="none").audio.transcriptions
        settings: Json = {"model": MODEL, "language": "en"}
        extra = {"stream_include_usage": True, "max_completion_tokens": 12}
        audio.create(file=("a.wav", tone(2)), extra_body={"max_completion_tokens": 12}, **settings)
        compare(sidecar, "openai_transcription", {}, False)
        # vLLM cuts the longer one into pieces.
        for seconds in (2, 40):
            file = ("a.wav", tone(seconds))
            with audio.with_streaming_response.create(file=file, stream=True, extra_body=extra, **settings) as reply:
                compare(sidecar, "openai_transcription", events(reply.read())[-1]["usage"], True)


def main() -> None:
    tokens: Json = {"token_ids": [504, 3426, 314], "sampling_params": LIMIT}
    generation: list[tuple[str, str, Json]] = [
        ("/invocations", "openai_chat", {"messages": HELLO} | LIMIT | STREAM),
        ("/invocations", "openai_completions", {"prompt": "Once"} | LIMIT),
        ("/v1/chat/completions/batch", "openai_chat_batch", {"messages": [HELLO, HELLO]} | LIMIT),
        ("/inference/v1/generate", "vllm_tokens", tokens | STREAM),
        ("/inference/v1/generate", "vllm_tokens", tokens),
    ]
    serve("--enable-scale-out", None, generation)
    documents = ["The sea is deep.", "Paris is a city."]
    pooling: list[tuple[str, str, Json]] = [
        ("/v1/rerank", "rerank", {"query": "sea", "documents": documents}),
        ("/invocations", "rerank", {"query": "sea", "documents": documents}),
        ("/score", "score", {"queries": "sea", "documents": documents}),
        ("/classify", "classify", {"input": documents}),
        ("/pooling", "pooling", {"input": documents}),
    ]
    serve("", model("cross-encoder/ms-marco-MiniLM-L6-v2"), pooling)
    transcribe()


if __name__ == "__main__":
    main()
