"""The aiohttp or httpx client of rollout.py. It starts at a line on standard input, and stops at its end."""

from __future__ import annotations

import asyncio
import json
import sys

import aiohttp
import httpx
from harness import Json


async def fetch(
    pool: aiohttp.ClientSession | httpx.AsyncClient, url: str, body: Json, sender: str
) -> tuple[int, bytes]:
    headers = {"x-request-id": sender}
    if isinstance(pool, httpx.AsyncClient):
        whole = await pool.post(url, json=body, headers=headers)
        return whole.status_code, whole.content
    async with pool.post(url, json=body, headers=headers) as reply:
        return reply.status, await reply.read()


async def main(library: str, lanes: list[Json]) -> None:
    result: Json = {"sent": 0, "failures": []}
    pool = aiohttp.ClientSession() if library == "aiohttp" else httpx.AsyncClient(trust_env=False)

    async def ask(lane: Json) -> None:
        result["sent"] += 1
        body = {"model": "m", "prompt": "Hello", "max_tokens": lane["tokens"], "stream": True}
        try:
            status, text = await fetch(pool, lane["url"], body, f"{library}-{lane['name']}")
            if status != 200 or not text.endswith(b"[DONE]\n\n"):
                result["failures"].append(f"{lane['name']}: {status} without an end")
        except (aiohttp.ClientError, httpx.HTTPError) as error:
            result["failures"].append(f"{lane['name']}: {type(error).__name__}")

    async def user(lane: Json, stopped: asyncio.Task[str]) -> None:
        await ask(lane)
        if lane["think"] is None:
            await stopped
            await ask(lane)
        while not stopped.done():
            if lane["think"]:
                await asyncio.sleep(lane["think"])
            await ask(lane)

    async with pool:
        print("ready", flush=True)
        sys.stdin.readline()
        stopped = asyncio.create_task(asyncio.to_thread(sys.stdin.read))
        await asyncio.gather(*(user(lane, stopped) for lane in lanes))
    print(json.dumps(result))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], json.loads(sys.argv[2])))
