//! What became of some requests, in the log or in the twin.

use crate::tools::bench::ENDLESS_GROWTH;
use base::config::{Period, Slo};
use record::{Figure, QueueFor, Record, millis};

/// Milliseconds. Only a stream has the first three.
#[derive(Clone, Copy, Default)]
pub struct Figures {
    pub ttft: Option<f64>,
    pub tpot: Option<f64>,
    pub max_gap: Option<f64>,
    pub duration: f64,
}

impl Figures {
    pub fn of(record: &Record) -> Option<Self> {
        let [ttft, tpot, max_gap] = Figure::ALL
            .map(|figure| record.sequences.first()?.sample(figure).filter(|_| record.stream));
        Some(Self { ttft, tpot, max_gap, duration: record.duration_ms? })
    }
}

#[derive(Clone, Copy)]
pub struct Served {
    /// As a share of its segment's span, and the milliseconds of that span.
    pub arrived: [f64; 2],
    pub figures: Figures,
    pub seen: Option<Figures>,
    pub gave_up: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Target {
    FirstToken,
    Pace,
}

impl Served {
    fn miss(&self, slo: &Slo) -> Option<Target> {
        let above = |ms: Option<f64>, target: Option<Period>| {
            ms.zip(target).is_some_and(|(ms, target)| ms > millis(target.0))
        };
        let Figures { ttft, tpot, max_gap, duration } = self.figures;
        let is_long = above(Some(duration), slo.duration);
        let waited = above(ttft, slo.ttft) || is_long && ttft > Some(duration / 2.0);
        waited
            .then_some(Target::FirstToken)
            .or((is_long || above(tpot, slo.tpot) || above(max_gap, slo.max_gap))
                .then_some(Target::Pace))
    }
}

#[derive(Default)]
pub struct Outcomes {
    pub served: Vec<Served>,
    /// The time that requests queued, by `QueueFor`.
    pub queued_ms: [f64; QueueFor::ALL.len()],
    /// The time that streams spent in steps, and that part of it which was prefill.
    pub streamed_ms: [f64; 2],
    /// The sums of prompt tokens in a step and of their squares. Their ratio is the step that a typical token is in.
    pub prompt_steps: [f64; 2],
    /// The most that ran at once, and the most tokens that they held.
    pub most_running: usize,
    pub most_tokens: u64,
}

/// The mean, p50, p90 and p99.
pub fn statistics(values: impl Iterator<Item = f64>) -> Option<[f64; 4]> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    let at = |percent: usize| {
        values.get((values.len() * percent).div_ceil(100).saturating_sub(1)).copied()
    };
    Some([values.iter().sum::<f64>() / values.len() as f64, at(50)?, at(90)?, at(99)?])
}

impl Outcomes {
    /// Over the successes, as in a report.
    pub fn statistics(&self, figure: fn(&Figures) -> Option<f64>) -> Option<[f64; 4]> {
        statistics(self.served.iter().filter(|it| !it.gave_up).filter_map(|it| figure(&it.figures)))
    }

    /// The share of requests that meet the targets. One that left content says nothing.
    pub fn met(&self, slo: &Slo) -> f64 {
        let judged =
            self.served.iter().filter(|it| it.figures.ttft.is_some() || slo.duration.is_some());
        let [met, missed] = judged.fold([0.0; 2], |[met, missed], it| match it.miss(slo) {
            Some(_) => [met, missed + 1.0],
            None => [met + f64::from(!it.gave_up), missed],
        });
        met / (met + missed).max(1.0)
    }

    /// Whether the last quarter of the arrivals wait so much longer than the first that it would never end.
    pub fn queue_grows(&self) -> bool {
        let wait =
            |quarter: std::ops::Range<f64>| {
                let within = self.served.iter().filter(|it| quarter.contains(&it.arrived[0]));
                statistics(within.map(|it| {
                    it.figures.ttft.unwrap_or(it.figures.duration) / it.arrived[1].max(10e3)
                }))
                .map(|[_, median, ..]| median)
            };
        wait(0.0..0.25)
            .zip(wait(0.75..f64::MAX))
            .is_some_and(|(early, late)| late - early > 0.75 * ENDLESS_GROWTH)
    }

    pub fn typical_prompt_step(&self) -> f64 {
        self.prompt_steps[1] / self.prompt_steps[0].max(1.0)
    }

    /// What most requests missed, if any did.
    pub fn commonest_miss(&self, slo: &Slo) -> Option<Target> {
        let count =
            |target: &Target| self.served.iter().filter(|it| it.miss(slo) == Some(*target)).count();
        [Target::Pace, Target::FirstToken]
            .into_iter()
            .max_by_key(count)
            .filter(|target| count(target) > 0)
    }
}
