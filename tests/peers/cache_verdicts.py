"""Cache verdicts before a mock that prints a real chat template, counts with its tokenizer, and never evicts.

So no miss may be called `evicted`, whatever breaks the prefix, and no turn that lost nothing may be called a miss.
"""

from __future__ import annotations

import json
import os
import random
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any

import jinja2
from harness import ROOT, Json, Sidecar, check, mock_server, post, tokenclock
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL = "HuggingFaceTB/SmolLM3-3B"
TOKENIZER = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
# The `generation` tags only mark the assistant's text for training.
SOURCE = Path(hf_hub_download(MODEL, "chat_template.jinja")).read_text()
TEMPLATE = jinja2.Environment(trim_blocks=True, lstrip_blocks=True).from_string(
    SOURCE.replace("{% generation %}", "").replace("{% endgeneration %}", "")
)
CODE = "".join(path.read_text() for path in sorted((ROOT / "src").rglob("*.rs")))
PROSE = "".join(path.read_text() for path in sorted((ROOT / "docs").glob("*.md")))
SEEN: list[list[int]] = []
Messages = list[Json]


def hoists_system_messages(messages: Messages) -> Messages:
    system = " ".join(it["content"] for it in messages if it["role"] == "system")
    return [{"role": "system", "content": system}, *(it for it in messages if it["role"] != "system")]


def drops_old_reasoning(messages: Messages) -> Messages:
    last = max(position for position, it in enumerate(messages) if it["role"] == "user")
    return [
        it | {"content": f"<think>{it['reasoning_content']}</think>"}
        if "reasoning_content" in it and position > last
        else it
        for position, it in enumerate(messages)
    ]


def shortens_old_results(messages: Messages) -> Messages:
    return [it | {"content": it["content"][:200]} if it["role"] == "tool" else it for it in messages[:-1]] + messages[
        -1:
    ]


def counts_the_messages(messages: Messages) -> Messages:
    return [messages[0] | {"content": f"{len(messages)} so far. {messages[0]['content']}"}, *messages[1:]]


def keeps_a_window(messages: Messages) -> Messages:
    return messages[:1] + messages[1:][-4:]


# What the server does to a request before its template, and the misses that this may be called.
SERVERS: dict[str, tuple[Callable[[Messages], Messages], set[str]]] = {
    "plain": (list, set()),
    "hybrid": (list, set()),
    "hoisting": (hoists_system_messages, {"rewritten"}),
    "thinking": (drops_old_reasoning, {"rewritten"}),
    "shortening": (shortens_old_results, {"unknown"}),
    "counting": (counts_the_messages, {"unknown"}),
    "windowed": (keeps_a_window, {"unknown"}),
}


class Model(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        messages = SERVERS[request["model"]][0](request["messages"])
        text = TEMPLATE.render(messages=messages, tools=request["tools"], add_generation_prompt=True, strftime_now=str)
        tokens = TOKENIZER.encode(text).ids
        block = 784 if request["model"] == "hybrid" else 16
        cached = max((len(os.path.commonprefix([tokens[:-1], it])) for it in SEEN), default=0) // block * block
        SEEN.append(tokens)
        usage = {
            "prompt_tokens": len(tokens),
            "completion_tokens": 1,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        body = json.dumps(
            {"choices": [{"index": 0, "message": {"content": "a"}, "finish_reason": "stop"}], "usage": usage}
        )
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_: Any) -> None:
        pass


def text(rng: random.Random) -> str:
    size, source = rng.randint(1500, 6000), rng.choice([CODE, PROSE, rng.randbytes(9000).hex()])
    start = rng.randrange(len(source) - size)
    return source[start : start + size]


def converse(sidecar: Sidecar, server: str, rng: random.Random) -> None:
    """Three agents take turns, so each has the others' text between two turns of its own."""
    tools = [{"type": "function", "function": {"name": "read", "description": text(rng)}}]
    agents = [[{"role": "system", "content": text(rng)}, {"role": "user", "content": text(rng)}] for _ in range(3)]
    for turn in range(8):
        for messages in agents:
            post(f"{sidecar.url}/v1/chat/completions", {"model": server, "messages": messages, "tools": tools})
            thought = {"reasoning_content": text(rng)} if server == "thinking" else {}
            messages.append({"role": "assistant", "content": "Reading."} | thought)
            messages += [{"role": "system", "content": f"Step {turn}."}] * (server == "hoisting")
            messages.append({"role": "user" if turn % 3 == 2 else "tool", "content": text(rng)})
    records = sorted(sidecar.take(24), key=lambda record: record["start"])
    check(
        [record["turn"] for record in records] == [number // 3 + 1 for number in range(24)],
        f"{server}: every turn is followed",
    )
    lost = [
        before["input_tokens"] - it["usage"]["cached_tokens"] for before, it in zip(records, records[3:], strict=False)
    ]
    misses = [record["cache"]["miss"] for record in records[3:]]
    found = all(miss for miss, tokens in zip(misses, lost, strict=True) if tokens > 1200)
    check(
        found and set(filter(None, misses)) == SERVERS[server][1],
        f"{server}: {sum(map(bool, misses))} misses, called {set(misses)}",
    )


def main() -> None:
    with mock_server(Model) as address, tokenclock("serve", "--upstream", address) as sidecar:
        for seed, server in enumerate(SERVERS):
            converse(sidecar, server, random.Random(seed))


if __name__ == "__main__":
    main()
