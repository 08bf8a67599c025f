//! Whether one level of load is within the server's capacity, and what held it back.

use std::collections::BTreeMap;

use serde::Serialize;

use base::config::Slo;
use findings::Z_95;
use record::slo::{self, Latencies, Slowness, is_above};
use record::{Outcome, Record};

/// A load that is 4% more than the server can take makes waits grow by this much each second.
pub const ENDLESS_GROWTH: f64 = 0.04;
const ENOUGH_FOR_A_TREND: f64 = 20.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Limit {
    Queueing,
    Prefill,
    PrefillStalls,
    Pace,
    Errors,
    Sender,
    Doubt,
}

impl Limit {
    pub fn words(self) -> &'static str {
        match self {
            Self::Queueing => "queueing",
            Self::Prefill => "the prompts' own prefill",
            Self::PrefillStalls => "prefill stalls",
            Self::Pace => "the pace of tokens",
            Self::Errors => "failed requests",
            Self::Sender => "--concurrency or this machine, not the server",
            Self::Doubt => "figures whose bounds straddle a target, or that were not measured",
        }
    }
}

#[derive(Clone, Copy, Serialize)]
pub struct Verdict {
    pub passes: bool,
    pub met: u64,
    pub judged: u64,
    /// Where the true share that meets the targets lies, with 95% confidence.
    pub share_interval: [f64; 2],
    pub queue_grows: bool,
    pub limit: Option<Limit>,
}

pub struct Judge {
    targets: Slo,
    goal: f64,
    met: u64,
    misses: BTreeMap<Limit, u64>,
    waits: Trend,
}

/// The sums for a straight line through points. Here x is when a request was due, and y its wait, in seconds.
#[derive(Default)]
struct Trend {
    count: f64,
    x: f64,
    y: f64,
    xx: f64,
    xy: f64,
    yy: f64,
}

impl Trend {
    fn add(&mut self, x: f64, y: f64) {
        (self.count, self.x, self.y) = (self.count + 1.0, self.x + x, self.y + y);
        (self.xx, self.xy, self.yy) = (self.xx + x * x, self.xy + x * y, self.yy + y * y);
    }
}

impl Judge {
    pub fn new(targets: Slo, goal: f64) -> Self {
        Self { targets, goal, met: 0, misses: BTreeMap::new(), waits: Trend::default() }
    }

    pub fn add(&mut self, record: &Record, due_seconds: f64) {
        let delay = record.schedule_delay_ms.unwrap_or(0.0);
        let wait = record.first_wait_ms().map(|wait| wait + delay);
        if let Some(wait) = wait {
            self.waits.add(due_seconds, wait / 1e3);
        }
        // A user would have waited from when the request was due.
        let duration = record.duration_ms.unwrap_or(0.0) + delay;
        let is_late = Latencies { ttft: wait, duration, ..Latencies::default() }
            .miss(&self.targets)
            .is_some();
        let limit = match slo::verdict(&self.targets, record) {
            _ if !matches!(record.outcome, Outcome::Ok | Outcome::Cancelled) => Limit::Errors,
            Some(true) if is_late => Limit::Sender,
            Some(true) => return self.met += 1,
            Some(false) => self.limit(record),
            // Were such requests left out, a level would pass on its easy ones.
            None if record.outcome == Outcome::Ok
                && (record.stream || self.targets.duration.is_some()) =>
            {
                Limit::Doubt
            }
            None => return,
        };
        *self.misses.entry(limit).or_default() += 1;
    }

    fn limit(&self, record: &Record) -> Limit {
        let wait = record.first_wait_ms().unwrap_or(0.0);
        let streamed = record.duration_ms.unwrap_or(wait) - wait;
        let stalled = record.stalled_ms.unwrap_or_default().prefill;
        let has_long_gap =
            record.sequences.iter().any(|each| is_above(each.max_gap_ms, self.targets.max_gap));
        let waited =
            Latencies { ttft: Some(wait), duration: wait + streamed, ..Latencies::default() };
        match waited.miss(&self.targets) {
            Some(Slowness::BeforeFirstToken) => {
                let prefill = record.ttft_parts.and_then(|parts| parts.prefill_ms);
                if is_above(prefill, self.targets.ttft) { Limit::Prefill } else { Limit::Queueing }
            }
            _ if stalled > 0.2 * streamed || stalled > 0.0 && has_long_gap => Limit::PrefillStalls,
            _ => Limit::Pace,
        }
    }

    /// Whether the level would surely fail, even if all the rest of its `planned` requests did well.
    pub fn is_lost(&self, planned: u64) -> bool {
        let missed = self.misses.values().sum::<u64>();
        missed >= 10 && wilson(planned.saturating_sub(missed), planned)[1] < self.goal
    }

    /// By least squares, and only where the slope stands three standard errors above zero.
    fn queue_grows(&self) -> bool {
        let Trend { count, x, y, xx, xy, yy } = self.waits;
        let [xx, xy, yy] = [xx - x * x / count, xy - x * y / count, yy - y * y / count];
        let slope = xy / xx;
        let error = ((yy - slope * xy).max(0.0) / (count - 2.0) / xx).sqrt();
        count >= ENOUGH_FOR_A_TREND && slope > ENDLESS_GROWTH && slope > 3.0 * error
    }

    pub fn verdict(&self) -> Verdict {
        let met = self.met;
        let queue_grows = self.queue_grows();
        let judged = met + self.misses.values().sum::<u64>();
        let passes = judged > 0 && met as f64 >= self.goal * judged as f64 && !queue_grows;
        let commonest =
            self.misses.iter().max_by_key(|(_, count)| **count).map(|(limit, _)| *limit);
        let limit = commonest.or(queue_grows.then_some(Limit::Queueing)).filter(|_| !passes);
        Verdict { passes, met, judged, share_interval: wilson(met, judged), queue_grows, limit }
    }
}

/// Wilson's interval for a share.
fn wilson(part: u64, whole: u64) -> [f64; 2] {
    let part = part as f64;
    let whole = whole as f64;
    let square = Z_95 * Z_95;
    let reach = Z_95 * (part * (whole - part) / whole.max(1.0) + square / 4.0).sqrt();
    [-reach, reach].map(|reach| ((part + square / 2.0 + reach) / (whole + square)).clamp(0.0, 1.0))
}

#[cfg(test)]
mod tests {
    use super::*;
    use base::config::Period;
    use record::{ByCause, SequenceRecord};

    /// A hundred requests, one a second. Each has a TTFT, a TPOT, prefill stalls and a delay in ms.
    fn judge(figures: impl Fn(f64) -> [f64; 4]) -> (bool, bool, Option<Limit>) {
        let targets =
            Slo { ttft: Some(Period::secs(10)), tpot: Some(Period::millis(50)), ..Slo::default() };
        let mut judge = Judge::new(targets, 0.99);
        for due in (0..100).map(f64::from) {
            let [ttft, tpot, prefill, delay] = figures(due);
            let record = Record {
                stream: true,
                ttft_ms: Some(ttft),
                duration_ms: Some(ttft + 10.0 * tpot),
                stalled_ms: Some(ByCause { prefill, ..ByCause::default() }),
                schedule_delay_ms: Some(delay),
                sequences: vec![SequenceRecord {
                    ttft_ms: Some(ttft),
                    tpot_ms: Some(tpot),
                    chunks: 11,
                    ..SequenceRecord::default()
                }],
                ..Record::default()
            };
            judge.add(&record, due);
        }
        let verdict = judge.verdict();
        (verdict.passes, verdict.queue_grows, verdict.limit)
    }

    #[test]
    fn a_level_fails_by_its_goal_or_its_queue_and_names_the_limit() {
        let one_miss = |due| [if due == 50.0 { 11e3 } else { 100.0 }, 20.0, 0.0, 0.0];
        assert_eq!(judge(one_miss), (true, false, None));
        assert_eq!(judge(|due| [80.0 * due, 20.0, 0.0, 0.0]), (false, true, Some(Limit::Queueing)));
        assert_eq!(
            judge(|_| [100.0, 60.0, 400.0, 0.0]),
            (false, false, Some(Limit::PrefillStalls))
        );
        assert_eq!(judge(|_| [100.0, 60.0, 0.0, 0.0]), (false, false, Some(Limit::Pace)));
        assert_eq!(judge(|_| [100.0, 20.0, 0.0, 11e3]), (false, false, Some(Limit::Sender)));
    }

    #[test]
    fn requests_whose_bounds_straddle_a_target_cannot_pass_a_level() {
        let mut judge = Judge::new(Slo { tpot: Some(Period::millis(30)), ..Slo::default() }, 0.99);
        for high in [20.0, 50.0, 50.0] {
            let mut sequence = SequenceRecord { ttft_ms: Some(9.0), ..SequenceRecord::default() };
            sequence.bounds_ms.tpot = Some([15.0, high]);
            judge
                .add(&Record { stream: true, sequences: vec![sequence], ..Record::default() }, 0.0);
        }
        let Verdict { passes, met, judged, limit, .. } = judge.verdict();
        assert_eq!((passes, met, judged, limit), (false, 1, 3, Some(Limit::Doubt)));
    }

    #[test]
    fn the_interval_is_wilsons() {
        assert_eq!(wilson(81, 263).map(|end| (end * 1e4).round()), [2553.0, 3662.0]);
        assert_eq!(wilson(0, 0), [0.0, 1.0]);
    }
}
