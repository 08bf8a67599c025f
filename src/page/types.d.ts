// The JSON that the pages are given.

type Cause = "prefill" | "pause" | "alone" | "unknown";
type Stall = { at_ms: number; ms: number; cause: Cause; by: string | null };
type Parts = { proxy_ms: number | null; queue_ms: number | null; prefill_ms: number | null; source: string };

type Lane = {
  id: string | null;
  model: string | null;
  labels: Record<string, string>;
  start: number;
  duration_ms: number;
  outcome: string | null;
  stream: boolean;
  first_token_ms: number | null;
  ttft_ms: number | null;
  tpot_ms: number | null;
  parts: Parts | null;
  stalls: Stall[];
  stalled_others_ms: number;
  input_tokens: number | null;
  request_bytes: number | null;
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
  ended: number;
  failed: number;
  gave_up: number;
  queued_per_second: number;
  stalled_per_second: Record<Cause, number>;
};
type OpenRow = {
  request_id: string;
  labels: Record<string, string>;
  model: string | null;
  protocol: string;
  phase: string;
  age_ms: number;
  silent_ms: number;
  stalled: boolean;
};
type SlowRow = {
  request_id: string | null;
  labels: Record<string, string>;
  model: string | null;
  outcome: string;
  stream: boolean;
  longest_wait_ms: number;
  ttft_ms: number | null;
  cause: string | null;
};
type Overview = {
  version: string;
  upstream: string;
  listen: string;
  is_tls: boolean;
  measuring: boolean;
  explains: boolean;
  now: number;
  since: number;
  draining: boolean;
  upstream_problem: string | null;
  other_traffic: number;
  forwarded_routes: Record<string, number>;
  points: Point[];
  outcomes: Record<string, Record<string, number>>;
  oldest: OpenRow[];
  slowest: SlowRow[];
};

type Percentiles = { count: number; mean: number; p50: number; p90: number; p99: number; max: number };
type Brief = {
  request_id: string | null;
  start: string | null;
  model: string | null;
  labels: Record<string, string>;
  input_tokens: number | null;
  request_bytes: number | null;
};
type Summary = {
  requests: number;
  outcomes: Record<string, number>;
  start: string | null;
  seconds: number | null;
  ttft_ms: Percentiles | null;
  tpot_ms: Percentiles | null;
  abandoned_wait_ms: Percentiles | null;
  queue_ms: Percentiles | null;
  prefill_ms: Percentiles | null;
  stalled_ms: Record<Cause, number> | null;
  goodput: { share: number | null; per_second: number | null } | null;
  successes_per_second: number | null;
  culprits: (Brief & { stalled_others_ms: number })[];
  longest_waits: (Brief & { outcome: string; lost_ms: number; cause: string | null })[];
};
type Interval = {
  time: number;
  ttft_ms: number[] | null;
  tpot_ms: number[] | null;
  requests: number;
  failed: number;
  gave_up: number;
};
type ReportData = {
  title: string;
  report: Summary & { by: string | null; groups: Record<string, Summary> };
  interval_ms: number;
  intervals: Interval[];
  distributions: Record<string, [number, number][]>;
  lanes: Lane[];
};
type LoadData = {
  title: string;
  unit: string;
  verdict: string | null;
  levels: { load: number; verdict: { passes: boolean; queue_grows: boolean } | null; summary: Summary }[];
};
