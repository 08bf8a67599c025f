"""The clients of real_node.py, which run on the node: `users URL`, or `flood URL COUNT`.

They print a line once they are connected, and their result when standard input ends.
"""

from __future__ import annotations

import asyncio
import json
import resource
import sys

import aiohttp

# Longer than the Service takes to drop a pod that has crashed, and one that hangs. Each client that the event
# reaches then fails exactly once, unless something holds it on that pod.
PAUSE_AFTER_FAILURE = 4
PATIENCE = aiohttp.ClientTimeout(sock_read=25)


async def succeeds(pool: aiohttp.ClientSession, url: str, tokens: int) -> bool:
    body = {"model": "m", "prompt": "Hello", "max_tokens": tokens, "stream": True}
    try:
        async with pool.post(f"{url}/v1/completions", json=body) as reply:
            return (await reply.read()).endswith(b"[DONE]\n\n")
    except (TimeoutError, aiohttp.ClientError):
        return False


async def users(url: str) -> list[bool]:
    """Ten users with a kept-alive connection each. Five stream all the time, and five are idle until a line comes."""
    results: list[bool] = []
    pools = [
        aiohttp.ClientSession(timeout=PATIENCE, connector=aiohttp.TCPConnector(keepalive_timeout=600))
        for _ in range(10)
    ]
    assert all(await asyncio.gather(*(succeeds(pool, url, 2) for pool in pools)))
    print("connected", flush=True)
    woken = asyncio.create_task(asyncio.to_thread(sys.stdin.readline))

    async def stop() -> None:
        await woken
        await asyncio.to_thread(sys.stdin.read)

    async def user(pool: aiohttp.ClientSession, is_idle: bool) -> None:
        if is_idle:
            await woken
        async with pool:
            while not stopped.done():
                results.append(await succeeds(pool, url, 60))
                await asyncio.sleep(0 if results[-1] else PAUSE_AFTER_FAILURE)

    stopped = asyncio.create_task(stop())
    await asyncio.gather(*(user(pool, number % 2 == 1) for number, pool in enumerate(pools)))
    return results


async def flood(url: str, count: int) -> list[bool]:
    """So many requests at once, for replies that outlast the check. The result holds those that were refused."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * count, 2 * count))
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as pool:
        requests = [asyncio.create_task(succeeds(pool, url, 4000)) for _ in range(count)]
        print("connected", flush=True)
        await asyncio.to_thread(sys.stdin.read)
        return [request.result() for request in requests if not request.cancel()]


if __name__ == "__main__":
    mode, url, *more = sys.argv[1:]
    results = asyncio.run(users(url) if mode == "users" else flood(url, int(more[0])))
    print(json.dumps({"sent": len(results), "failed": results.count(False)}))
