//! The results of a sweep or a capacity search. Their JSON form is public.

use serde::Serialize;

use super::Options;
use super::verdict::{Limit, Verdict};
use findings::link::ANY;
use findings::tables::Table;
use findings::text::number;
use findings::{Link, Percentiles, Summary};
use record::{Time, unix_millis};

#[derive(Serialize)]
pub struct Point {
    /// The rate, or a replay's speed.
    pub load: f64,
    pub request_rate: Option<f64>,
    pub verdict: Option<Verdict>,
    pub summary: Summary,
}

impl Point {
    /// Levels run one after the other, so their requests are told apart by time.
    pub fn link(&self) -> Option<Link> {
        let start = unix_millis(Time::parse(self.summary.start.as_deref()?)?.0);
        Some(Link::to("outcome", ANY).started(start..start + 1e3 * self.summary.seconds? - 1.0))
    }
}

#[derive(Serialize)]
pub struct Capacity {
    /// `None` if no level passed.
    pub request_rate: Option<f64>,
    pub speed: Option<f64>,
    pub goal: f64,
    /// The lowest load that failed.
    pub fails_at: Option<f64>,
    pub share_interval: Option<[f64; 2]>,
    /// Whether that whole interval is at or above the goal.
    pub is_confident: bool,
    pub limit: Option<Limit>,
}

#[derive(Serialize)]
pub struct Sweep {
    v: u32,
    pub unit: &'static str,
    pub capacity: Option<Capacity>,
    pub levels: Vec<Point>,
}

impl Sweep {
    pub fn new(options: &Options) -> Self {
        let unit = if options.replay.is_some() { "× speed" } else { "requests/s" };
        Self { v: 1, unit, capacity: None, levels: Vec::new() }
    }

    pub fn conclude(&mut self, options: &Options, passed: Option<f64>, fails_at: Option<f64>) {
        let find = |load| self.levels.iter().find(|level| Some(level.load) == load);
        let share_interval = find(passed).and_then(|level| Some(level.verdict?.share_interval));
        self.capacity = Some(Capacity {
            request_rate: find(passed).and_then(|level| level.request_rate),
            speed: passed.filter(|_| options.replay.is_some()),
            goal: options.goal,
            is_confident: share_interval.is_some_and(|[low, _]| low >= options.goal),
            limit: find(fails_at).and_then(|level| level.verdict?.limit),
            fails_at,
            share_interval,
        });
    }

    /// One line on the latest level.
    pub fn progress(&self) -> Option<String> {
        let level = self.levels.last()?;
        let [_, requests, _, met, _, ttft, _, tpot, result] = row(level);
        let judgement = level.verdict.map(|_| format!(", {met} met the targets: {result}"));
        Some(format!(
            "{:.2} {}: {requests} requests, p99 TTFT {ttft} ms and TPOT {tpot} ms{}",
            level.load,
            self.unit,
            judgement.unwrap_or_default()
        ))
    }

    pub fn table(&self) -> Table {
        let headings = [
            self.unit, "Requests", "Failed", "Met", "TTFT p50", "TTFT p99", "TPOT p50", "TPOT p99",
            "Result",
        ];
        let mut levels: Vec<_> = self.levels.iter().collect();
        levels.sort_by(|a, b| a.load.total_cmp(&b.load));
        let note =
            "Times are in ms. A p99 marked * has too few samples to be more than the largest."
                .into();
        Table {
            note,
            links: levels.iter().map(|level| level.link()).collect(),
            ..Table::new(
                "levels",
                "Levels",
                &headings,
                0,
                levels.into_iter().map(|level| row(level).into()).collect(),
            )
        }
    }

    pub fn text(&self) -> String {
        self.table().text()
            + &self.answer().map(|answer| format!("\n\nCapacity: {answer}")).unwrap_or_default()
    }

    /// A headline, and then how sure it is.
    pub fn answer(&self) -> Option<String> {
        let capacity = self.capacity.as_ref()?;
        let limit = match (capacity.fails_at, capacity.limit) {
            (Some(load), Some(limit)) => {
                format!("At {load:.2} {} it fails, limited by {}.", self.unit, limit.words())
            }
            (Some(load), None) => format!("At {load:.2} {} no request could be judged.", self.unit),
            (None, _) => {
                "No level failed: the capacity is higher, or the levels were too short to reach it."
                    .into()
            }
        };
        let Some([low, high]) = capacity.share_interval.map(|ends| ends.map(|end| end * 100.0))
        else {
            return Some(format!("none found\n{limit}"));
        };
        let speed =
            capacity.speed.map(|speed| format!(", at {speed:.2} × speed")).unwrap_or_default();
        let doubt = if capacity.is_confident {
            ""
        } else {
            " That spans the goal; longer levels would settle it."
        };
        Some(format!(
            "{} requests/s{speed}\n{limit}\nWith 95% confidence, {low:.1}% to {high:.1}% of requests meet the targets at that capacity, for a goal of {}%.{doubt}",
            number(capacity.request_rate),
            (capacity.goal * 1e5).round() / 1e3,
        ))
    }
}

fn row(Point { load, verdict, summary, .. }: &Point) -> [String; 9] {
    let p50 = |found: Option<Percentiles>| number(found.map(|found| found.p50));
    let p99 = |found: Option<Percentiles>| {
        number(found.map(|found| found.p99))
            + if found.is_some_and(|found| found.count < 100) { "*" } else { "" }
    };
    let met = verdict
        .filter(|verdict| verdict.judged > 0)
        .map(|verdict| format!("{:.1}%", 100.0 * verdict.met as f64 / verdict.judged as f64));
    let result = verdict.map(|verdict| match verdict {
        Verdict { passes: true, .. } => "passes".into(),
        Verdict { queue_grows: true, .. } => "fails: the queue grows".into(),
        Verdict { limit, .. } => {
            limit.map_or("fails".into(), |limit| format!("fails: {}", limit.words()))
        }
    });
    [
        format!("{load:.2}"),
        summary.requests.to_string(),
        (summary.failures() + summary.refusals()).to_string(),
        met.unwrap_or_else(|| number(None)),
        p50(summary.ttft_ms),
        p99(summary.ttft_ms),
        p50(summary.tpot_ms),
        p99(summary.tpot_ms),
        result.unwrap_or_default(),
    ]
}
