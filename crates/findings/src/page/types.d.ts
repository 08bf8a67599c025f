// The JSON that the pages are given.

type Cause = "prefill" | "pause" | "alone" | "unknown";
type Stall = { at_ms: number; ms: number; cause: Cause; by: string | null };
type Ledger = Record<string, number>;
/** Which requests it leads to. `choice.js` has its keys. */
type Link = Record<string, string>;
type Finding = { topic: string; text: string; link: Link | null };
type Tile = { title: string; value: string; note: string; is_bad: boolean; link: Link | null };
type Table = {
  id: string;
  title: string;
  headings: string[];
  rows: string[][];
  names: number;
  links: (Link | null)[];
  bars: (Ledger | null)[];
  note: string;
};

type Lane = {
  id: string | null;
  about: string;
  keys: Record<string, string>;
  turn: number | null;
  start: number;
  duration_ms: number;
  silent_ms: number | null;
  stream: boolean;
  first_token_ms: number | null;
  queue_ms: number | null;
  prefill_ms: number | null;
  stalls: Stall[];
  /** With the parts of its ledger. */
  amounts: Record<string, number>;
  hops: [string, string | null, number][];
  story: (string | { request: string })[][];
};

type Point = {
  time: number;
  ttft_ms: number[] | null;
  itl_ms: number[] | null;
  itl_chunk_share: number | null;
  tokens_per_chunk: number | null;
  tokens_per_second: number;
  chunks_per_second: number;
  in_flight: number;
  waiting: number;
  stalled: number;
  time_ms: Ledger;
  work_ms: Record<string, number>;
};
type Overview = {
  version: string;
  upstream: string;
  url: string | null;
  watching: string | null;
  measuring: boolean;
  now: number;
  since: number;
  other_traffic: number;
  forwarded_routes: Record<string, number>;
  points: Point[];
  outcomes: Record<string, number>;
  problem: string | null;
  findings: Finding[];
  tiles: Tile[];
  tables: Table[];
  minute_since_ms: number;
  tables_since_ms: number;
  command: string | null;
};

type Percentiles = { p50: number; p90: number; p99: number };
type Summary = {
  ttft_ms: Percentiles | null;
  tpot_ms: Percentiles | null;
  goodput: { per_second: number | null } | null;
  successes_per_second: number | null;
};
type Interval = {
  time: number;
  ttft_ms: number[] | null;
  tpot_ms: number[] | null;
  requests: number;
  failed: number;
  refused: number;
  gave_up: number;
  output_tokens: number;
  time_ms: Ledger | null;
  work_ms: Record<string, number>;
};
type Side = { name: string; findings: Finding[]; time_ms: Ledger | null; requests: number };
type Saved = { title: string; cautions: string[]; runbook: Record<string, string> };
type ReportData = Saved & {
  command: string | null;
  start: string | null;
  seconds: number | null;
  requests: number;
  findings: Finding[];
  tiles: Tile[];
  tables: Table[];
  comparison: { sentences: string[]; sides: Side[]; tables: Table[] } | null;
  interval_ms: number;
  intervals: Interval[];
  distributions: Record<string, [number, number][]>;
  base_lanes?: Lane[];
  lanes: Lane[];
};
type LoadData = Saved & {
  command: string | null;
  lanes: Lane[];
  unit: string;
  verdict: string | null;
  tables: Table[];
  levels: { load: number; summary: Summary; link: Link | null }[];
};

type Estimate = { value: number | null; low: number; high: number };
type Statistics = { mean: Estimate; p99: Estimate };
type Prediction = { ttft_ms: Statistics | null; tpot_ms: Statistics | null; met: Estimate | null };
type PlanData = Saved & {
  load: number;
  opening: string[];
  closing: string[];
  proof: string;
  tables: Table[];
  curve: { load: number; predicted: Prediction }[];
  headroom: number | null;
};
