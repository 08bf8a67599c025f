"""The proxy's token counts equal those of Python's `tokenizers` and `sentencepiece`."""

from __future__ import annotations

import json
import random
import tempfile
import threading
import urllib.request
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import sentencepiece
from engines import HUB_NAME
from harness import ROOT, check, tokenclock
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

PIECES = [
    *"Hello world it's don't THE unbelievably naïve Straße 1234567 3.14 a_b(x){y} http://a.b/c?d=e".split(),
    *"你好，世界 東京タワー 안녕하세요 Привет Ελλάδα مرحبا שלום नमस्ते สวัสดี 🦀 👩‍👩‍👧 🇫🇷 ﬁ ① ＡＢＣ ｶﾞ ™ ▁".split(),
    *[
        "e\u0301",
        "\u00a0",
        "\u200b",
        "\u3000",
        "\n",
        "\n\n",
        "\r\n",
        "\t",
        "  ",
        "    ",
        '"',
        "\\",
        "<|im_end|>",
        "</s>",
        "<unk>",
    ],
]


def sample_texts() -> list[str]:
    chooser = random.Random(1)
    mixed = [
        "".join(chooser.choice(PIECES) + chooser.choice(["", " ", " "]) for _ in range(chooser.randint(1, 60)))
        for _ in range(300)
    ]
    return PIECES + mixed + [" ".join(mixed[:40])]


class Parrot(BaseHTTPRequestHandler):
    """Streams the prompt back, three characters at a time and with no usage."""

    def do_POST(self) -> None:
        text = json.loads(self.rfile.read(int(self.headers["content-length"])))["prompt"]
        events = [json.dumps({"choices": [{"index": 0, "text": text[at : at + 3]}]}) for at in range(0, len(text), 3)]
        self.wfile.write(b"HTTP/1.0 200 OK\r\ncontent-type: text/event-stream\r\n\r\n")
        self.wfile.write("".join(f"data: {event}\n\n" for event in [*events, "[DONE]"]).encode())


def compare(upstream: str, name: str, source: str, count: Callable[[str], int]) -> None:
    texts = sample_texts()
    with tokenclock("serve", "--upstream", upstream, "--tokenizer", source) as sidecar:
        found: list[tuple[int, int]] = []
        for number, text in enumerate(texts, 1):
            with urllib.request.urlopen(
                f"{sidecar.url}/v1/completions", json.dumps({"prompt": text}).encode()
            ) as reply:
                reply.read()
            # In small batches, because an overloaded tokenizer falls back to counting chunks.
            if number % 10 == 0 or number == len(texts):
                records = sidecar.take(number - len(found))
                found += [(record["input_tokens"], record["sequences"][0]["output_tokens"]) for record in records]
    wrong = [
        (text, ours, count(text)) for text, ours in zip(texts, found, strict=True) if ours != (count(text), count(text))
    ]
    check(not wrong, f"{name}: {len(texts) - len(wrong)} of {len(texts)} texts count the same {wrong[:3] or ''}")


def train_byte_fallback_bpe(folder: str) -> str:
    """A small model with Llama's settings. The project's own source serves as its corpus."""
    lines = [line for path in sorted(Path(ROOT, "src").rglob("*.rs")) for line in path.read_text().splitlines()]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines + PIECES[:20] * 20),
        model_prefix=f"{folder}/bpe",
        model_type="bpe",
        vocab_size=2000,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        user_defined_symbols=["<|im_end|>"],
        minloglevel=2,
    )
    return f"{folder}/bpe.model"


def counter_for(model: str) -> Callable[[str], int]:
    processor = sentencepiece.SentencePieceProcessor(model_file=model)
    return lambda text: len(processor.encode(text))


def main() -> None:
    server = ThreadingHTTPServer(("127.0.0.1", 0), Parrot)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    upstream = f"127.0.0.1:{server.server_port}"
    with tempfile.TemporaryDirectory() as folder:
        # Downloaded outside the shared cache, so that the proxy fetches its own copy by name.
        smol = Tokenizer.from_file(hf_hub_download(HUB_NAME, "tokenizer.json", cache_dir=folder)).compile()
        compare(upstream, "SmolLM2", HUB_NAME, lambda text: len(smol.encode(text, add_special_tokens=False)))
        t5 = hf_hub_download("google-t5/t5-small", "spiece.model", cache_dir=folder)
        for name, model in [("T5", t5), ("byte-fallback BPE", train_byte_fallback_bpe(folder))]:
            compare(upstream, name, model, counter_for(model))


if __name__ == "__main__":
    main()
