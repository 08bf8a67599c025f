// The Node client of rollout.py, with `fetch` or with an `agent`. It starts at a line on standard input, and stops at its end.

import { once } from "node:events";
import http from "node:http";
import { text } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";

const [library, lanes] = process.argv.slice(2);
const agent = new http.Agent({ keepAlive: true });
const result = { sent: 0, failures: [] };

async function withFetch(url, headers, body) {
  const reply = await fetch(url, { method: "POST", headers, body });
  return [reply.status, await reply.text()];
}

async function withAgent(url, headers, body) {
  const reply = await new Promise((resolve, reject) => {
    http.request(url, { method: "POST", headers, agent }, resolve).on("error", reject).end(body);
  });
  return [reply.statusCode, await text(reply)];
}

async function ask(lane) {
  result.sent += 1;
  const headers = { "content-type": "application/json", "x-request-id": `${library}-${lane.name}` };
  const body = JSON.stringify({ model: "m", prompt: "Hello", max_tokens: lane.tokens, stream: true });
  try {
    const [status, reply] = await (library === "fetch" ? withFetch : withAgent)(lane.url, headers, body);
    if (status !== 200 || !reply.endsWith("[DONE]\n\n"))
      result.failures.push(`${lane.name}: ${status} without an end`);
  } catch (error) {
    result.failures.push(`${lane.name}: ${error.cause?.code ?? error.code ?? error.message}`);
  }
}

async function user(lane, stopped) {
  await ask(lane);
  if (lane.think === null) {
    await stopped;
    await ask(lane);
  }
  while (!process.stdin.readableEnded) {
    if (lane.think) await sleep(lane.think * 1000);
    await ask(lane);
  }
}

console.log("ready");
await once(process.stdin, "data");
const stopped = once(process.stdin, "end");
await Promise.all(JSON.parse(lanes).map((lane) => user(lane, stopped)));
console.log(JSON.stringify(result));
agent.destroy();
