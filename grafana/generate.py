"""Writes dashboards/tokenclock.json. Edit this file, then run `python3 grafana/generate.py`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

Json = dict[str, Any]
Query = tuple[str, str]

OUTPUT = Path(__file__).parent / "dashboards/tokenclock.json"
SOURCE = {"type": "prometheus", "uid": "${datasource}"}
TARGET = 'job=~"$job", instance=~"$instance"'
MODEL = "gen_ai_request_model"
SELECTED = f'{TARGET}, {MODEL}=~"$model"'
FAILED = 'outcome!~"ok|cancelled|rejected|unknown"'

TTFT = "gen_ai_server_time_to_first_token_seconds"
TPOT = "gen_ai_server_time_per_output_token_seconds"
DURATION = "gen_ai_server_request_duration_seconds"
CHUNK_GAP = "tokenclock_inter_chunk_latency_seconds"
TOKEN_GAP = "tokenclock_inter_token_latency_seconds"
ABANDONED = "tokenclock_abandoned_wait_seconds"
REQUESTS = "tokenclock_requests_total"
SLO = "tokenclock_slo_requests_total"


def rate(metric: str, by: str = "", where: str = SELECTED) -> str:
    return f"sum{f' by ({by}) ' if by else ''}(rate({metric}{{{where}}}[$__rate_interval]))"


def samples(metric: str, where: str = SELECTED) -> str:
    """The rate of a histogram's samples, whether it is stored as a native or a classic one."""
    return f"$histogram_count({rate(metric, where=where)}) or {rate(metric + '_count', where=where)}"


def mean(metric: str) -> str:
    return f"($histogram_sum({rate(metric)}) or {rate(metric + '_sum')}) / ({samples(metric)})"


def gauge(metric: str, by: str) -> str:
    return f"sum by ({by}) ({metric}{{{SELECTED}}})"


def quantile(share: float, metric: str, by: str = "", where: str = SELECTED) -> str:
    """From the native histogram if Prometheus stores it, and otherwise from the classic one."""
    classic = rate(f"{metric}_bucket", f"le, {by}" if by else "le", where)
    return f"histogram_quantile({share}, {rate(metric, by, where)}) or histogram_quantile({share}, {classic})"


def percentiles(metric: str, where: str = SELECTED) -> list[Query]:
    return [(quantile(percent / 100, metric, where=where), f"p{percent}") for percent in (50, 90, 99)]


def panel(kind: str, title: str, description: str, unit: str, queries: list[Query]) -> Json:
    targets = [
        {"refId": chr(ord("A") + position), "datasource": SOURCE, "expr": query, "legendFormat": legend, "range": True}
        for position, (query, legend) in enumerate(queries)
    ]
    defaults = {"unit": unit, "min": 0}
    return {
        "type": kind,
        "title": title,
        "description": description,
        "datasource": SOURCE,
        "targets": targets,
        "fieldConfig": {"defaults": defaults, "overrides": []},
    }


def lines(title: str, description: str, unit: str, *queries: Query, exemplars: bool = False) -> Json:
    result = panel("timeseries", title, description, unit, list(queries))
    result["targets"][-1]["exemplar"] = exemplars
    return result | {
        "options": {
            "legend": {"showLegend": True, "displayMode": "list", "placement": "bottom"},
            "tooltip": {"mode": "multi"},
        }
    }


def heatmap(title: str, description: str, metric: str) -> Json:
    """One query for each kind of histogram. Where both are stored, the native one stands back."""
    native = f"{rate(metric)} unless on () count({metric}_bucket{{{SELECTED}}})"
    result = panel(
        "heatmap", title, description, "short", [(rate(f"{metric}_bucket", "le"), "{{le}}"), (native, "native")]
    )
    result["targets"][0]["format"] = "heatmap"
    color = {"mode": "scheme", "scheme": "Oranges", "steps": 64, "scale": "exponential", "exponent": 0.5}
    return result | {
        "options": {
            "calculate": False,
            "yAxis": {"unit": "s"},
            "color": color,
            "cellGap": 1,
            "filterValues": {"le": 1e-9},
        }
    }


def waiting() -> list[Json]:
    met = rate(SLO, "slo", f'{SELECTED}, result="met"')
    return [
        lines(
            "Time to first token",
            "From a stream's arrival to its first chunk. Requests that gave up first are under Abandoned waits.",
            "s",
            *percentiles(TTFT),
            exemplars=True,
        ),
        lines(
            "Time per output token",
            "Each successful sequence's average pace after its first token. Without a count it is per chunk: see Chunks taken for tokens.",
            "s",
            *percentiles(TPOT),
            exemplars=True,
        ),
        lines("Inter-chunk latency", "The pauses that a reader sees.", "s", *percentiles(CHUNK_GAP)),
        lines(
            "Abandoned waits",
            "Streams given up before any chunk. They leave no TTFT sample, so overload shows here.",
            "reqps",
            (samples(ABANDONED), "abandoned"),
        ),
        lines(
            "Goodput",
            "Requests per second that met each SLO. Empty until an SLO is configured.",
            "reqps",
            (met, "{{slo}}"),
        ),
        lines(
            "Errors",
            "The share of requests that failed through no fault of the client.",
            "percentunit",
            (f"{rate(REQUESTS, where=f'{SELECTED}, {FAILED}')} / {rate(REQUESTS)}", "failed"),
        ),
        lines(
            "Streams in flight",
            "Open requests by phase, and those that have been silent too long.",
            "short",
            (gauge("tokenclock_requests_in_flight", "phase"), "{{phase}}"),
            (f"sum(tokenclock_stalled_streams{{{SELECTED}}})", "hung"),
        ),
        lines(
            "Oldest wait",
            "The age of the oldest stream with no first token. It climbs as soon as an engine hangs.",
            "s",
            (f"max(tokenclock_oldest_waiting_seconds{{{SELECTED}}})", "oldest"),
        ),
    ]


def causes() -> list[Json]:
    queue, caused = "tokenclock_queue_wait_seconds", "tokenclock_delay_caused_seconds_total"

    return [
        lines(
            "Where time goes",
            "Seconds of requests' time, each second. The two own parts are what they would have taken alone.",
            "short",
            (f"{rate('tokenclock_request_time_seconds_total', 'part')} > 0", "{{part}}"),
        ),
        lines(
            "Stalled time by cause",
            "Seconds that streams lost in stalls, each second. prefill: another request's prompt. pause: the whole engine. alone: preempted or held back.",
            "short",
            (rate("tokenclock_stall_seconds_total", "cause"), "{{cause}}"),
        ),
        lines(
            "Queue against prefill",
            "The mean queue wait, and the rest of the mean TTFT. A long queue needs more capacity; a long prefill, shorter prompts or a cache.",
            "s",
            (mean(queue), "queue"),
            (f"clamp_min({mean(TTFT)} - {mean(queue)}, 0)", "prefill"),
            (quantile(0.99, queue), "queue p99"),
        ),
        lines(
            "Who causes delay",
            "Seconds that others lost, each second, by whose request it was. For tenants, add a label named tenant under [labels.headers].",
            "short",
            (f"topk(10, {rate(caused, f'tenant, {MODEL}')})", "{{tenant}} {{" + MODEL + "}}"),
        ),
    ]


def engines() -> list[Json]:
    work = "tokenclock_engine_work_seconds_total"

    def cost(per: str) -> str:
        return f'tokenclock_engine_cost_seconds{{{TARGET}, per="{per}"}}'

    def speed(title: str, per: str) -> Json:
        yesterday = f"quantile(0.5, {cost(per)} offset 1d) or quantile(0.5, {cost(per)})"
        words = "Load does not move this, so a line above the others is a slower engine. The median is yesterday's, or today's in the first day."
        return lines(title, words, "s", (cost(per), "{{instance}} {{engine}}"), (yesterday, "median"))

    return [
        lines(
            "Saturation of each engine",
            "Near 100%, more traffic would mostly queue, whether for work, slots or memory.",
            "percentunit",
            (f"tokenclock_engine_saturation_ratio{{{TARGET}}}", "{{instance}} {{engine}}"),
        ),
        lines(
            "Whose work fills it",
            "In engines, by tenant.",
            "short",
            (f"topk(10, {rate(work, 'tenant')})", "{{tenant}}"),
        ),
        speed("The cost of a step", "step"),
        speed("The cost of a prompt token", "prompt_token"),
    ]


def balance() -> list[Json]:
    requests = "tokenclock_requests_total"
    queued = rate("tokenclock_request_time_seconds_total", "instance", f'{SELECTED}, part="queue"')
    return [
        lines(
            "Each pod's share of the requests",
            "A router that is balanced gives pods of one size similar shares.",
            "percentunit",
            (f"{rate(requests, 'instance')} / on () group_left {rate(requests)}", "{{instance}}"),
        ),
        lines(
            "Requests that queue, by pod",
            "The mean number in the engine's queue. A queue on one pod alone points to the router, or to a slow pod.",
            "short",
            (queued, "{{instance}}"),
        ),
        lines(
            "Prefill and decoding, by pod",
            "The seconds of work that requests add each second. Equal shares of requests can still be unequal work.",
            "percentunit",
            (rate("tokenclock_engine_work_seconds_total", "instance"), "{{instance}}"),
        ),
    ]


def cache() -> list[Json]:
    lost = "tokenclock_cache_lost_seconds_total"
    return [
        lines(
            "Missed tokens",
            "Tokens of a session's last turn that were read again, each second.",
            "short",
            (rate("tokenclock_cache_missed_tokens_total", "reason"), "{{reason}}"),
        ),
        lines(
            "Prefill lost to misses",
            "Seconds of the engine's time, each second.",
            "short",
            (rate(lost, "reason"), "{{reason}}"),
        ),
        lines(
            "Whose turns miss",
            "The same time, by tenant.",
            "short",
            (f"topk(10, {rate(lost, 'tenant, reason')})", "{{tenant}} {{reason}}"),
        ),
    ]


def distributions() -> list[Json]:
    return [
        heatmap("Time to first token", "Sequences per second, by their wait for a first chunk.", TTFT),
        heatmap(
            "Inter-token latency, or inter-chunk",
            "Tokens per second, by the gap before each. Where the server does not state a chunk's tokens, the chunk counts as one: see Chunks taken for tokens, and Tokens per chunk.",
            TOKEN_GAP,
        ),
        heatmap("Request duration", "Requests per second, by duration, failures included.", DURATION),
    ]


def throughput() -> list[Json]:
    tokens = [
        (rate(f"tokenclock_{name}_tokens_total"), name.replace("_", " "))
        for name in ("input", "cached_input", "output", "reasoning")
    ]
    met = rate(SLO, "slo", f'{SELECTED}, result="met"')
    return [
        lines(
            "Tokens per second",
            "Tokens count when their request ends. Chunks count as they arrive.",
            "short",
            *tokens,
            (rate("tokenclock_output_chunks_total"), "chunks"),
        ),
        lines(
            "Outcomes",
            "Requests per second, by how they ended.",
            "reqps",
            (f"{rate(REQUESTS, 'outcome')} > 0", "{{outcome}}"),
        ),
        lines(
            "SLO attainment",
            "The share of judged requests that met each SLO.",
            "percentunit",
            (f"{met} / {rate(SLO, 'slo')}", "{{slo}}"),
        ),
    ]


def breakdown(label: str, noun: str) -> list[Json]:
    legend = "{{" + label + "}}"
    return [
        lines("p90 time to first token", f"For each {noun}.", "s", (quantile(0.9, TTFT, label), legend)),
        lines("p90 time per output token", f"For each {noun}.", "s", (quantile(0.9, TPOT, label), legend)),
        lines(
            "Output tokens per second",
            f"For each {noun}.",
            "short",
            (rate("tokenclock_output_tokens_total", label), legend),
        ),
        lines(
            "Requests in flight", f"For each {noun}.", "short", (gauge("tokenclock_requests_in_flight", label), legend)
        ),
    ]


def trust() -> list[Json]:
    tokens, all_requests = "tokenclock_output_tokens_total", rate(REQUESTS, where=TARGET)
    sizes, from_chunks = "tokenclock_tokens_per_chunk", f'{SELECTED}, token_source="chunks"'
    return [
        lines(
            "Token source",
            "Where output counts come from. Chunks are a lower bound: set a tokenizer, or have clients ask for usage.",
            "percentunit",
            (f"{rate(tokens, 'token_source')} / scalar({rate(tokens)})", "{{token_source}}"),
        ),
        lines(
            "Chunks taken for tokens",
            "The share of each figure's samples in which a chunk stands for a token. Those read too high by the tokens per chunk.",
            "percentunit",
            (f"({samples(TOKEN_GAP, from_chunks)}) / ({samples(TOKEN_GAP)})", "inter-token latency"),
            (f"({samples(TPOT, from_chunks)}) / ({samples(TPOT)})", "time per output token"),
        ),
        lines(
            "Tokens per chunk",
            "The mean, over the sequences whose tokens were counted.",
            "short",
            (mean(sizes), "mean"),
        ),
        lines(
            "Withheld samples",
            "Figures of all models that were too uncertain to publish. For late_read, give tokenclock more CPU. For unplaced_tokens, have the engine state running usage (vLLM: --enable-force-include-usage).",
            "ops",
            (rate("tokenclock_withheld_samples_total", "figure, reason", TARGET), "{{figure}}: {{reason}}"),
        ),
        lines(
            "Unmeasured requests",
            "The share of all models' requests with figures missing, by reason.",
            "percentunit",
            (f"{rate('tokenclock_unmeasured_total', where=TARGET)} / {all_requests}", "all"),
            (f"({rate('tokenclock_unmeasured_total', 'reason', TARGET)} > 0) / scalar({all_requests})", "{{reason}}"),
        ),
        lines(
            "Forward delay",
            "The time that chunks spend in tokenclock, which its figures exclude. Slow clients raise it too.",
            "s",
            *percentiles("tokenclock_forward_delay_seconds", TARGET),
        ),
        lines(
            "Request delay",
            "The time that requests spend in tokenclock, connecting included. It is part of their TTFT.",
            "s",
            *percentiles("tokenclock_request_delay_seconds", TARGET),
        ),
    ]


def layout(rows: list[tuple[str, int, list[Json]]]) -> list[Json]:
    placed: list[Json] = []
    top = 0
    for title, across, panels in rows:
        placed.append(
            {
                "type": "row",
                "title": title,
                "collapsed": False,
                "panels": [],
                "gridPos": {"x": 0, "y": top, "w": 24, "h": 1},
            }
        )
        width = 24 // across
        for position, item in enumerate(panels):
            placed.append(
                item
                | {
                    "gridPos": {
                        "x": position % across * width,
                        "y": top + 1 + position // across * 7,
                        "w": width,
                        "h": 7,
                    }
                }
            )
        top = placed[-1]["gridPos"]["y"] + 7
    return [{"id": number} | item for number, item in enumerate(placed, 1)]


def variable(name: str, query: str) -> Json:
    everything = {"selected": True, "text": "All", "value": "$__all"}
    return {
        "name": name,
        "label": name.title(),
        "type": "query",
        "datasource": SOURCE,
        "query": query,
        "refresh": 2,
        "sort": 1,
        "multi": True,
        "includeAll": True,
        "allValue": ".+",
        "current": everything,
    }


def native_function(name: str) -> Json:
    """A hidden variable that holds the name of a function of native histograms, where the store has it.

    VictoriaMetrics refuses a whole query that names one. It stores only classic series, so any function
    can stand in: it is given nothing. It is told from Prometheus by its habit of dropping NaN.
    """
    has_it = f'label_replace(count(vector(NaN)), "function", "{name}", "", "")'
    lacks_it = 'label_replace(absent(vector(NaN)), "function", "abs", "", "")'
    return {
        "name": name,
        "type": "query",
        "hide": 2,
        "skipUrlSync": True,
        "datasource": SOURCE,
        "query": f"query_result({has_it} or {lacks_it})",
        "regex": r'/function="(\w+)"/',
        "refresh": 2,
        "current": {"selected": True, "text": name, "value": name},
    }


def dashboard() -> str:
    variables = [
        {"name": "datasource", "label": "Data source", "type": "datasource", "query": "prometheus"},
        variable("job", "label_values(tokenclock_build_info, job)"),
        variable("instance", 'label_values(tokenclock_build_info{job=~"$job"}, instance)'),
        variable("model", f"label_values(tokenclock_requests_in_flight{{{TARGET}}}, {MODEL})"),
        native_function("histogram_count"),
        native_function("histogram_sum"),
    ]
    rows = [
        ("Are users waiting?", 4, waiting()),
        ("Why are they waiting?", 4, causes()),
        ("How full and how fast are the engines?", 4, engines()),
        ("Why does the prefix cache miss?", 3, cache()),
        ("Distributions", 3, distributions()),
        ("Throughput and outcomes", 3, throughput()),
        ("By model", 4, breakdown(MODEL, "model")),
        ("Is the load balanced?", 3, balance()),
        ("By pod", 4, breakdown("instance", "pod")),
        ("How far to trust these figures", 4, trust()),
    ]
    settings = {
        "uid": "tokenclock",
        "title": "tokenclock",
        "tags": ["llm"],
        "editable": False,
        "schemaVersion": 42,
        "graphTooltip": 1,
        "refresh": "10s",
    }
    return (
        json.dumps(
            settings
            | {"time": {"from": "now-30m", "to": "now"}, "templating": {"list": variables}, "panels": layout(rows)},
            indent=1,
        )
        + "\n"
    )


if __name__ == "__main__":
    # The chart has a copy and not a link, so that its folder can be copied by itself.
    for output in (OUTPUT, OUTPUT.parents[2] / "config/helm/tokenclock/files/dashboard.json"):
        output.write_text(dashboard())
