"""Real vLLM, over HTTP and gRPC. Each TPOT is within 10% of vLLM's own, or is withheld with its reason."""

from __future__ import annotations

import time

import grpc
from engines import MODEL
from harness import Json, Sidecar, check, close, events, get, post, tokenclock
from smg_grpc_proto import vllm_engine_pb2 as messages
from smg_grpc_proto import vllm_engine_pb2_grpc as stubs
from vllm_server import vllm

FLAGS = "--enable-per-request-metrics --enable-auto-tool-choice --tool-call-parser hermes"
CITY: Json = {"type": "object", "properties": {"city": {"enum": ["Paris", "Buenos Aires"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]
CHINESE = "春眠不觉晓，处处闻啼鸟。" * 3


def chat(text: str, **settings: object) -> Json:
    return {"messages": [{"role": "user", "content": text}], **settings}


STORY = "Tell a long story about rain."
# A name, a request, and whether its TPOT must be published.
CASES: list[tuple[str, Json, bool]] = [
    ("plain text", chat(STORY), True),
    ("a completion", {"prompt": "Once upon a time"}, True),
    ("a natural stop", chat("What is the capital of France?"), True),
    ("a stop string", {"prompt": "one two three four five", "stop": ["eleven twelve thirteen"]}, False),
    ("a stop string in chat", chat("Count from 1 to 20, with commas.", stop=["9, 10"]), False),
    ("Chinese text", {"prompt": CHINESE}, True),
    ("Chinese chat", chat(f"Repeat this: {CHINESE}"), True),
    ("a required tool", chat("The weather in Paris?", tools=TOOLS, tool_choice="required"), False),
    ("a named tool", chat("The weather in Paris?", tools=TOOLS, tool_choice=TOOLS[0]), False),
    ("text beside tools", chat(STORY, tools=TOOLS), False),
    ("logprobs", chat(STORY, logprobs=True, top_logprobs=2), False),
]


def ask(sidecar: Sidecar, body: Json) -> tuple[Json, list[Json]]:
    """Our record, and vLLM's events."""
    usual = {"model": MODEL, "max_tokens": 48, "temperature": 0, "stream": True}
    path = "chat/completions" if "messages" in body else "completions"
    _, reply = post(f"{sidecar.url}/v1/{path}", usual | {"stream_options": {"include_usage": True}} | body)
    return sidecar.take(1)[0], events(reply)


def own_tpot(last_event: Json) -> float:
    return float(last_event["metrics"]["generation_time_ms"] / (last_event["usage"]["completion_tokens"] - 1))


def agrees(name: str, sequence: Json, theirs: float, must_publish: bool) -> None:
    if sequence["tpot_ms"] is not None:
        close(f"TPOT of {name}", sequence["tpot_ms"], theirs, 0.1)
        return
    bounds, reason = sequence["bounds_ms"]["tpot"], sequence["withheld"]["tpot"]
    check(not must_publish and reason is not None, f"TPOT of {name} is withheld: {reason}")
    check(bounds[0] * 0.9 <= theirs <= bounds[1] * 1.1, f"its bounds {bounds} hold {theirs:.2f}")


def over_http(flags: str, all_are_exact: bool = False) -> None:
    with vllm(f"{FLAGS} {flags}") as upstream, tokenclock("serve", "--upstream", upstream) as sidecar:
        ask(sidecar, chat("Warm up."))
        is_batched = "--stream-interval" in flags
        for name, body, must_publish in CASES[:2] if is_batched else CASES:
            record, sent = ask(sidecar, body)
            agrees(f"{name} {flags}", record["sequences"][0], own_tpot(sent[-1]), must_publish or all_are_exact)
        if not flags:
            two_choices(sidecar)
            schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "nonsense"}}}
            record, _ = ask(sidecar, chat("Hello", response_format=schema))
            check(record["outcome"] == "rejected", "a bad schema is the client's fault")


def two_choices(sidecar: Sidecar) -> None:
    """vLLM states no times for several choices, so its histogram is the reference."""

    def total() -> float:
        lines = get(f"{sidecar.url}/metrics").decode().splitlines()
        return next(float(x.split()[-1]) for x in lines if x.startswith("vllm:request_decode_time_seconds_sum"))

    before = total()
    record, _ = ask(sidecar, chat(STORY, n=2, temperature=1, seed=1, ignore_eos=True))
    for sequence in record["sequences"]:
        agrees(f"choice {sequence['index']} of 2", sequence, (total() - before) * 1e3 / 2 / 47, False)


def over_grpc() -> None:
    with vllm("--grpc") as upstream, tokenclock("serve", "--upstream", upstream) as sidecar:
        engine = stubs.VllmEngineStub(grpc.insecure_channel(sidecar.address))
        for number in range(3):
            sampling = messages.SamplingParams(max_tokens=24, ignore_eos=True)
            request = messages.GenerateRequest(
                request_id=f"call-{number}", text=STORY, stream=True, sampling_params=sampling
            )
            times = [time.perf_counter() for reply in engine.Generate(request) if reply.chunk.token_ids]
            [record] = sidecar.take(1)
            [sequence] = record["sequences"]
            check((record["outcome"], sequence["output_tokens"]) == ("ok", 24), "gRPC: 24 tokens")
            close("gRPC: TPOT beside the client's", sequence["tpot_ms"], (times[-1] - times[0]) * 1e3 / 23, 0.1)


def main() -> None:
    over_http("")
    over_http("--stream-interval 4")
    over_http("--enable-force-include-usage", all_are_exact=True)
    over_grpc()


if __name__ == "__main__":
    main()
