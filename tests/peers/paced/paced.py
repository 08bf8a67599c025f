"""Real vLLM (frontend, async scheduler, KV and prefix cache) over a model that only takes a GPU's time.

It needs no weights and little CPU, so a hundred streams run on two cores, and every step's cost is known.
PACE multiplies all times: 1 is about Llama 8B on an H100. STEPS names a file for the truth, one JSON line a step.
Writing a number to $STEPS.pause stops the engine for that many ms; one in $STEPS.slow multiplies later steps.
GPU_TOKENS is what the cache would hold at 16 bits with all of the GPU's memory, half of which the weights take.
"""

import contextlib
import json
import os
import random
import time
from concurrent.futures import Future

import torch
from transformers import AutoTokenizer
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes

PACE, STEPS = float(os.environ.get("PACE", 3)), os.environ.get("STEPS", os.devnull)
WORDS = (
    "time river stone light paper garden window market silver morning travel yellow number forest letter winter".split()
)


def step_ms(work, rng):
    """`work` is (tokens computed, tokens already in the cache) for each request. Not a straight line, as on a GPU."""
    tokens = sum(new for new, _ in work)
    padded = -(-tokens // 8) * 8 if tokens <= 512 else tokens
    matmul = (5.5**3 + (0.024 * padded) ** 3) ** (1 / 3)
    attention = sum(55e-6 * (old + new) + 1.3e-6 * new * (old + new / 2) for new, old in work)
    return PACE * (1.0 + matmul + attention + 0.004 * len(work)) * rng.lognormvariate(0, 0.03)


class Scheduler(AsyncScheduler):
    def schedule(self, *args, **kwargs):
        planned = super().schedule(*args, **kwargs)
        rows = [(self.requests[name], new) for name, new in planned.num_scheduled_tokens.items()]
        planned.rows = [(r.request_id, new, r.num_computed_tokens - new, not r.is_prefill_chunk) for r, new in rows]
        planned.queue = [len(self.running), len(self.waiting), round(self.kv_cache_manager.usage, 3)]
        return planned


class Due(Future):
    def __init__(self, at, value):
        super().__init__()
        self.at, self.value = at, value

    def result(self, timeout=None):
        time.sleep(max(0, self.at - time.time()))
        return self.value


def asked(suffix, default):
    with contextlib.suppress(OSError, ValueError):
        return float(open(STEPS + suffix).read())
    return default


class Paced(Executor):
    def _init_executor(self):
        self.scheduler_config.async_scheduling = True
        self.scheduler_config.scheduler_cls = Scheduler
        encode = AutoTokenizer.from_pretrained(self.model_config.tokenizer).encode
        self.ids = [encode(" " + word, add_special_tokens=False)[0] for word in WORDS]
        self.rng, self.free_at, self.log = random.Random(os.getpid()), 0.0, open(STEPS, "a", buffering=1)

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        cache = self.cache_config
        dtype = torch.uint8 if cache.cache_dtype.startswith("fp8") else torch.bfloat16
        spec = FullAttentionSpec(block_size=cache.block_size, num_kv_heads=1, head_size=8, dtype=dtype)
        memory = 32 * int(os.environ.get("GPU_TOKENS", 1 << 25)) * (2 * (cache.gpu_memory_utilization or 1) - 1)
        return [
            {
                "get_kv_cache_spec": {"model.layers.0.attn": spec},
                "determine_available_memory": int(memory),
                "get_supported_kv_cache_layouts": ["LBHNC"],
                "get_supported_tasks": ("generate",),
                "compile_or_warm_up_model": CompilationTimes(0.0, 0.0),
            }.get(method)
        ]

    def execute_model(self, planned, non_block=False):
        start = max(time.time(), self.free_at)
        if pause := asked(".pause", 0):
            os.remove(STEPS + ".pause")
            print(json.dumps({"from": start, "to": (start := start + pause / 1e3)}), file=self.log)
        if planned.rows:
            self.free_at = start + asked(".slow", 1) * step_ms([row[1:3] for row in planned.rows], self.rng) / 1e3
            print(
                json.dumps(
                    {
                        "engine": self.parallel_config.data_parallel_index,
                        "from": start,
                        "to": self.free_at,
                        "work": {name: [new, old] for name, new, old, _ in planned.rows},
                        "preempted": list(planned.preempted_req_ids or ()),
                        "running_waiting_kv": planned.queue,
                    }
                ),
                file=self.log,
            )
        names = [row[0] for row in planned.rows]
        self.due = Due(
            self.free_at,
            ModelRunnerOutput(
                names,
                {name: i for i, name in enumerate(names)},
                [[self.rng.choice(self.ids)] * samples for *_, samples in planned.rows],
            ),
        )
        return self.due

    def sample_tokens(self, grammar_output, non_block=False):
        return self.due

    def check_health(self):
        pass

    @classmethod
    def supports_async_scheduling(cls):
        return True
