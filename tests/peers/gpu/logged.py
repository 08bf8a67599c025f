"""vLLM's own scheduler, which also writes each step to the file named by STEPS, in the form that `paced/load` joins.

Writing a number to $STEPS.pause stops the engine's loop for that many ms. JSON in $STEPS.limits lowers `slots`,
`batch_tokens` and `kv_tokens` while the engine is idle, which saves a restart for each setting.
"""

import json
import os
import time
from pathlib import Path

from vllm.v1.core.sched.async_scheduler import AsyncScheduler

STEPS = os.environ["STEPS"]


def taken(suffix):
    """The value that was left for the engine, once."""
    path = Path(STEPS + suffix)
    if not path.exists():
        return None
    value = json.loads(path.read_text())
    path.unlink()
    return value


class Logged(AsyncScheduler):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.log, self.planned, self.free_at, self.withheld = open(STEPS, "a", buffering=1), {}, 0.0, []

    def limit(self, slots=None, batch_tokens=None, kv_tokens=None):
        self.max_num_running_reqs = slots or self.scheduler_config.max_num_seqs
        self.max_num_scheduled_tokens = batch_tokens or self.scheduler_config.max_num_batched_tokens
        pool = self.kv_cache_manager.block_pool
        pool.free_blocks(self.withheld)
        spare = pool.get_num_free_blocks() - kv_tokens // self.block_size if kv_tokens else 0
        self.withheld = pool.get_new_blocks(spare)
        in_force = {"slots": self.max_num_running_reqs, "batch_tokens": self.max_num_scheduled_tokens}
        in_force["kv_tokens"] = pool.get_num_free_blocks() * self.block_size
        in_force["is_speculative"] = self.num_spec_tokens > 0
        Path(STEPS + ".engine").write_text(json.dumps(in_force))

    def schedule(self, *args, **kwargs):
        if not self.running and (limits := taken(".limits")) is not None:
            self.limit(**limits)
        if pause_ms := taken(".pause"):
            start = time.time()
            time.sleep(pause_ms / 1e3)
            self.free_at = time.time()
            print(json.dumps({"from": start, "to": self.free_at}), file=self.log)
        start, step = time.time(), super().schedule(*args, **kwargs)
        tokens, drafts = step.num_scheduled_tokens, step.scheduled_spec_decode_tokens
        row = {
            # Drafts are left out, since more than one new token would mark a prefill.
            "work": {
                name: [new - len(drafts.get(name, ())), self.requests[name].num_computed_tokens - new]
                for name, new in tokens.items()
            },
            "preempted": list(step.preempted_req_ids or ()),
            "running_waiting_kv": [len(self.running), len(self.waiting), round(self.kv_cache_manager.usage, 3)],
        }
        self.planned[id(step)] = start, row
        return step

    def update_from_output(self, step, *args, **kwargs):
        now, (start, row) = time.time(), self.planned.pop(id(step))
        if row["work"]:
            # A step is scheduled while the one before it runs, and starts when that one ends.
            print(json.dumps({"from": max(start, self.free_at), "to": now, **row}), file=self.log)
            self.free_at = now
        return super().update_from_output(step, *args, **kwargs)
