"""The official clients stream from real llama.cpp and Ollama through the proxy, under real Prometheus."""

from __future__ import annotations

import json
import statistics
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

import anthropic
import openai
from engines import MODEL, WEIGHTS, llama_cpp, ollama
from harness import BINARY, Json, Sidecar, check, close, prometheus, promtool_accepts, tokenclock, wait_for

PROMPT = "Continue this story. Once upon a time, the rain"


def latencies_agree(sidecar: Sidecar) -> None:
    client = openai.OpenAI(base_url=f"{sidecar.url}/v1", api_key="none", max_retries=0)
    # The client's own first call loads half of its library.
    client.models.list()
    first_tokens, gaps = [], []
    with prometheus(sidecar.admin) as classic, prometheus(sidecar.admin, native=True) as native:
        for number in range(15):
            start = time.perf_counter()
            chunks = client.chat.completions.create(
                model=MODEL, messages=[{"role": "user", "content": f"{number}. {PROMPT}"}], max_tokens=20, stream=True
            )
            times = [time.perf_counter() for chunk in chunks if chunk.choices and chunk.choices[0].delta.content]
            first_tokens.append((times[0] - start) * 1e3)
            gaps += [(later - earlier) * 1e3 for earlier, later in zip(times, times[1:], strict=False)]
        records = sidecar.take(15)
        check(
            all(r["ttft_ms"] <= own for r, own in zip(records, first_tokens, strict=True)),
            "no TTFT is above the client's",
        )

        def both_have_scraped() -> bool:
            return all(
                server.values('sum(tokenclock_requests_total{outcome="ok"})') == [15] for server in (classic, native)
            )

        wait_for("a scrape", both_have_scraped)
        for name, metric, own in [
            ("TTFT", "gen_ai_server_time_to_first_token_seconds", first_tokens),
            ("token latency", "tokenclock_inter_token_latency_seconds", gaps),
        ]:
            median = statistics.median(own)
            close(
                f"native median {name}, ms",
                native.values(f"histogram_quantile(0.5, sum({metric}))")[0] * 1e3,
                median,
                0.07,
            )
            # A classic quantile can be anywhere in its bucket.
            close(
                f"classic median {name}, ms",
                classic.values(f"histogram_quantile(0.5, sum by (le) ({metric}_bucket))")[0] * 1e3,
                median,
                0.3,
            )
            close(
                f"mean {name}, ms",
                classic.values(f"sum({metric}_sum) / sum({metric}_count)")[0] * 1e3,
                statistics.mean(own),
                0.05,
            )


def counts_agree(sidecar: Sidecar, server: str) -> None:
    def logged(api: str, input_tokens: int, output_tokens: int) -> None:
        [record] = sidecar.take(1)
        found = (
            record["outcome"],
            record["unmeasured"],
            record["input_tokens"],
            record["sequences"][0]["output_tokens"],
        )
        timed = (record["ttft_ms"] is not None) == record["stream"]
        check(
            found == ("ok", None, input_tokens, output_tokens) and timed,
            f"{server}, {api}: {input_tokens} tokens in, {output_tokens} out",
        )

    # Its overloads cannot be resolved through unpacked arguments.
    client: Any = openai.OpenAI(base_url=f"{sidecar.url}/v1", api_key="none", max_retries=0)
    asked: Json = {"model": MODEL, "max_tokens": 12, "messages": [{"role": "user", "content": PROMPT}]}
    streamed: Json = {"stream": True, "stream_options": {"include_usage": True}}
    *_, chunk = client.chat.completions.create(**asked, **streamed)
    logged("chat stream", chunk.usage.prompt_tokens, chunk.usage.completion_tokens)
    usage = client.chat.completions.create(**asked).usage
    logged("chat", usage.prompt_tokens, usage.completion_tokens)
    completion: Json = {"model": MODEL, "prompt": PROMPT, "max_tokens": 12}
    *_, chunk = client.completions.create(**completion, **streamed)
    logged("completions stream", chunk.usage.prompt_tokens, chunk.usage.completion_tokens)
    response: Json = {"model": MODEL, "input": PROMPT, "max_output_tokens": 12, "stream": True}
    *_, event = client.responses.create(**response)
    logged("responses stream", event.response.usage.input_tokens, event.response.usage.output_tokens)

    messages = anthropic.Anthropic(base_url=sidecar.url, api_key="none", max_retries=0).messages
    with messages.stream(**asked) as stream:
        final = stream.get_final_message()
    for api, message in [("messages stream", final), ("messages", messages.create(**asked))]:
        logged(
            api, message.usage.input_tokens + (message.usage.cache_read_input_tokens or 0), message.usage.output_tokens
        )

    if server == "Ollama":
        for path, body in [("/api/chat", asked), ("/api/generate", completion)]:
            last = last_line(sidecar.url + path, body | {"options": {"num_predict": 12}})
            logged(path, last["prompt_eval_count"], last["eval_count"])
    else:
        last = last_line(f"{sidecar.url}/completion", {"prompt": PROMPT, "n_predict": 12, "stream": True})
        logged("/completion", last["tokens_evaluated"], last["tokens_predicted"])


def last_line(url: str, body: Json, host: str | None = None) -> Json:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Host": host} if host else {})
    with urllib.request.urlopen(request, timeout=60) as reply:
        return dict(json.loads(reply.read().strip().splitlines()[-1].removeprefix(b"data: ")))


def bench_agrees(sidecar: Sidecar) -> None:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "bench.jsonl")
        flags = f"--target {sidecar.url} --model {MODEL} --requests 10 --concurrency 2 --input-len 24 --output-len 16"
        subprocess.run(
            [BINARY, "bench", *flags.split(), "--tokenizer", WEIGHTS, "--request-log", log],
            check=True,
            capture_output=True,
        )
        benched = [json.loads(line)["sequences"][0] for line in log.read_text().splitlines()]
    proxied = [record["sequences"][0] for record in sidecar.take(10)]
    check(
        all(sequence["output_tokens"] == 16 for sequence in benched + proxied), "bench gets the tokens that it asks for"
    )
    for figure in ("ttft_ms", "tpot_ms"):
        close(
            f"bench's mean {figure}",
            statistics.mean(s[figure] for s in benched),
            statistics.mean(s[figure] for s in proxied),
            0.02,
        )


def ollama_checks_host(upstream: str) -> None:
    for setting, expected in [("auto", 403), ("rewrite", 200)]:
        with tokenclock("serve", "--upstream", upstream, "--set", f"forwarding.host_header={setting}") as sidecar:
            try:
                last_line(f"{sidecar.url}/api/generate", {"model": MODEL}, host="models.example")
                status = 200
            except urllib.error.HTTPError as error:
                status = error.code
            check(status == expected, f"Ollama answers {expected} to a public Host with host_header={setting}")


def main() -> None:
    with llama_cpp() as upstream, tokenclock("serve", "--upstream", upstream, "--tokenizer", WEIGHTS) as sidecar:
        latencies_agree(sidecar)
        counts_agree(sidecar, "llama.cpp")
        bench_agrees(sidecar)
        promtool_accepts(sidecar)
    with ollama() as upstream, tokenclock("serve", "--upstream", upstream) as sidecar:
        counts_agree(sidecar, "Ollama")
        ollama_checks_host(upstream)


if __name__ == "__main__":
    main()
