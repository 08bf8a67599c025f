"""The official OpenAI and Anthropic clients hold a conversation with tools. Each turn gets its session and its reason."""

from __future__ import annotations

import json
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from typing import Any

import anthropic
import openai
from harness import Json, Sidecar, check, get, mock_server, tokenclock

SECRET = "marmalade"
SYSTEM = f"You look after the {SECRET}. " + " ".join(f"Rule {number} holds." for number in range(900))
SCHEMA = {"type": "object", "properties": {"jar": {"type": "string"}}}
# What the server says it had cached of each turn, as a share, and the miss that this makes.
TURNS = [(0.0, None), (0.98, None), (0.0, "unknown"), (0.0, "prefix_changed")]


class Model(BaseHTTPRequestHandler):
    """Calls a tool in every turn."""

    def do_POST(self) -> None:
        tokens = len(self.rfile.read(int(self.headers["content-length"]))) // 4
        cached = int(tokens * float(self.headers["x-cached"]))
        call = {"id": "c", "type": "function", "function": {"name": "open", "arguments": "{}"}}
        chat = {
            "choices": [
                {"index": 0, "message": {"role": "assistant", "tool_calls": [call]}, "finish_reason": "tool_calls"}
            ]
        }
        counts = {"prompt_tokens": tokens, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": cached}}
        use = {"type": "tool_use", "id": "c", "name": "open", "input": {}}
        usage = {"input_tokens": tokens - cached, "cache_read_input_tokens": cached, "output_tokens": 5}
        message = {"type": "message", "role": "assistant", "content": [use], "stop_reason": "tool_use", "usage": usage}
        body = json.dumps(message if "messages" in self.path else {**chat, "usage": counts}).encode()
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        pass


def openai_turn(url: str, system: str, history: list[Any], headers: dict[str, str]) -> list[Any]:
    tools: list[Any] = [{"type": "function", "function": {"name": "open", "parameters": SCHEMA}}]
    messages: list[Any] = [{"role": "system", "content": system}, *history]
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    reply = client.chat.completions.create(model="a", messages=messages, tools=tools, extra_headers=headers)
    return [reply.choices[0].message, {"role": "tool", "tool_call_id": "c", "content": f"More {SECRET}."}]


def anthropic_turn(url: str, system: str, history: list[Any], headers: dict[str, str]) -> list[Any]:
    tools: list[Any] = [{"name": "open", "input_schema": SCHEMA}]
    client = anthropic.Anthropic(base_url=url, api_key="none")
    reply = client.messages.create(
        model="b", system=system, messages=history, tools=tools, max_tokens=9, extra_headers=headers
    )
    result = {"type": "tool_result", "tool_use_id": "c", "content": f"More {SECRET}."}
    return [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]


def converse(sidecar: Sidecar, turn: Callable[[str, str, list[Any], dict[str, str]], list[Any]]) -> None:
    history: list[Any] = [{"role": "user", "content": f"Open a jar, {turn.__name__}. " + "Take care. " * 300}]
    records: list[Json] = []
    for cached, miss in TURNS:
        system = ("It is noon. " if miss == "prefix_changed" else "") + SYSTEM
        history += turn(sidecar.url, system, history, {"x-cached": str(cached)})
        records += sidecar.take(1)
    found = [(record["session"], record["turn"], record["cache"]["miss"]) for record in records]
    expected = [(records[0]["session"], number, miss) for number, (_, miss) in enumerate(TURNS, 1)]
    check(found == expected and records[3]["cache"]["changed_at"] == "system", f"{turn.__name__}: {found}")


def main() -> None:
    with mock_server(Model) as server, tokenclock("serve", "--upstream", server) as sidecar:
        converse(sidecar, openai_turn)
        converse(sidecar, anthropic_turn)
        shown = [get(f"http://{sidecar.admin}/{route}").decode() for route in ("metrics", "live.json", "timeline.json")]
        check(SECRET not in "".join([*shown, sidecar.log.read_text(), sidecar.output.read_text()]), "no text leaves")


if __name__ == "__main__":
    main()
