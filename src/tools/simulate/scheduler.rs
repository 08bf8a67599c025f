//! A batching engine in miniature: which requests each step works on, and how long it takes.
//! It reads no clock.

use std::collections::VecDeque;
use std::time::Duration;

use crate::config::Period;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Order {
    /// Running requests first; prompts fill the rest of each step
    Vllm,
    /// Prompts first, in steps of their own
    Sglang,
}

#[derive(Clone, Debug, clap::Args)]
pub struct Batching {
    /// Runs a batching engine with room for this many sequences. A step takes --token-gap
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..), value_name = "N")]
    pub slots: Option<u32>,
    /// Prompt tokens a second. A word is a token
    #[arg(long, default_value_t = 10_000, requires = "slots", value_parser = clap::value_parser!(u32).range(1..), value_name = "RATE")]
    pub prefill_rate: u32,
    /// The most prompt tokens in one step
    #[arg(long, default_value_t = 2048, requires = "slots", value_parser = clap::value_parser!(u32).range(1..), value_name = "N")]
    pub batch_tokens: u32,
    /// Tokens that the KV cache holds. When it is full, a request is preempted [default: no limit]
    #[arg(long, requires = "slots", value_name = "N")]
    pub kv_tokens: Option<u64>,
    /// Whose order of work to follow
    #[arg(long, default_value = "vllm", requires = "slots")]
    pub order: Order,
    /// How often the engine stops altogether [default: never]
    #[arg(long, requires = "slots", value_name = "DURATION")]
    pub pause_every: Option<Period>,
    /// How long each such pause lasts
    #[arg(long, default_value = "500ms", requires = "pause_every", value_name = "DURATION")]
    pub pause: Period,
    /// Writes each step, pause and preemption there, as one JSON line
    #[arg(long, requires = "slots", value_name = "FILE")]
    pub truth: Option<std::path::PathBuf>,
}

/// One sequence.
pub struct Job {
    pub number: u64,
    prompt: u64,
    limit: u32,
    made: u32,
    /// The tokens that it has in the cache.
    cached: u64,
}

impl Job {
    pub fn new(number: u64, prompt: u64, limit: u32) -> Self {
        Self { number, prompt: prompt.max(1), limit, made: 0, cached: 0 }
    }

    fn size(&self) -> u64 {
        self.prompt + u64::from(self.made)
    }

    /// The token that it made last is not in the cache yet, and needs no prefill.
    fn is_decoding(&self) -> bool {
        self.made > 0 && self.cached + 1 == self.size()
    }
}

/// What one step does.
#[derive(Default)]
pub struct Work {
    pub prefill: Vec<(u64, u64)>,
    pub decoding: usize,
    pub preempted: Vec<u64>,
    /// The jobs that get a token at its end, with that token's position.
    pub tokens: Vec<(u64, u32)>,
}

pub struct Scheduler {
    settings: Batching,
    queue: VecDeque<Job>,
    /// In the order of their admission.
    running: Vec<Job>,
}

impl Scheduler {
    pub fn new(settings: &Batching) -> Self {
        Self { settings: settings.clone(), queue: VecDeque::new(), running: Vec::new() }
    }

    pub fn add(&mut self, job: Job) {
        self.queue.push_back(job);
    }

    pub fn retain(&mut self, is_wanted: impl Fn(u64) -> bool) {
        self.queue.retain(|job| is_wanted(job.number));
        self.running.retain(|job| is_wanted(job.number));
    }

    pub fn is_idle(&self) -> bool {
        self.queue.is_empty() && self.running.is_empty()
    }

    /// A lone request always fits, so that none waits for ever.
    fn fits(&self, more: u64) -> bool {
        let needed = || self.running.iter().map(|job| job.size() + 1).sum::<u64>() + more;
        self.running.len() + usize::from(more > 0) <= 1
            || self.settings.kv_tokens.is_none_or(|room| needed() <= room)
    }

    pub fn step(&mut self) -> Work {
        let mut work = Work::default();
        while !self.fits(0) {
            let youngest = match self.settings.order {
                Order::Vllm => Some(self.running.len() - 1),
                Order::Sglang => {
                    (0..self.running.len()).rev().min_by_key(|at| self.running[*at].made)
                }
            };
            let job = self.running.remove(youngest.unwrap_or(0));
            work.preempted.push(job.number);
            self.queue.push_front(Job { cached: 0, ..job });
        }
        let mut budget = u64::from(self.settings.batch_tokens);
        let mut owed: u64 = self
            .running
            .iter()
            .filter(|job| !job.is_decoding())
            .map(|job| job.size() - job.cached)
            .sum();
        while work.preempted.is_empty()
            && owed < budget
            && self.running.len() < self.settings.slots.map_or(usize::MAX, |slots| slots as usize)
            && self.queue.front().is_some_and(|next| self.fits(next.size() + 1))
            && let Some(job) = self.queue.pop_front()
        {
            owed += job.size();
            self.running.push(job);
        }
        let decodes = owed == 0 || self.settings.order == Order::Vllm;
        for job in &mut self.running {
            if job.is_decoding() {
                work.decoding += usize::from(decodes);
                job.cached += u64::from(decodes);
            } else if budget > 0 {
                let taken = budget.min(job.size() - job.cached);
                budget -= taken;
                job.cached += taken;
                work.prefill.push((job.number, taken));
            }
            if job.cached == job.size() {
                work.tokens.push((job.number, job.made));
                job.made += 1;
            }
        }
        self.running.retain(|job| job.made < job.limit);
        work
    }

    /// `bare_step` is what a step takes without any prefill.
    pub fn time_of(&self, work: &Work, bare_step: Duration) -> Duration {
        let tokens: u64 = work.prefill.iter().map(|(_, tokens)| tokens).sum();
        bare_step + Duration::from_secs_f64(tokens as f64 / f64::from(self.settings.prefill_rate))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scheduler(order: Order, slots: u32, kv_tokens: Option<u64>) -> Scheduler {
        let pause = Period::secs(0);
        let slots = Some(slots);
        Scheduler::new(&Batching {
            slots,
            prefill_rate: 1,
            batch_tokens: 10,
            kv_tokens,
            order,
            pause_every: None,
            pause,
            truth: None,
        })
    }

    /// The jobs that get a token in each step.
    fn run(scheduler: &mut Scheduler, jobs: &[(u64, u32)]) -> Vec<String> {
        (0..)
            .zip(jobs)
            .for_each(|(number, (prompt, limit))| scheduler.add(Job::new(number, *prompt, *limit)));
        let step = || {
            (!scheduler.is_idle())
                .then(|| scheduler.step().tokens.iter().map(|(job, _)| job.to_string()).collect())
        };
        std::iter::from_fn(step).collect()
    }

    #[test]
    fn a_long_prompt_shares_its_steps_in_one_order_and_not_in_the_other() {
        assert_eq!(
            run(&mut scheduler(Order::Vllm, 2, None), &[(5, 4), (25, 1)]),
            ["0", "0", "01", "0"]
        );
        assert_eq!(
            run(&mut scheduler(Order::Sglang, 2, None), &[(5, 3), (25, 1)]),
            ["0", "", "1", "0", "0"]
        );
    }

    #[test]
    fn requests_queue_for_a_slot_and_are_preempted_for_room() {
        assert_eq!(run(&mut scheduler(Order::Vllm, 1, None), &[(1, 2), (1, 1)]), ["0", "0", "1"]);
        assert_eq!(
            run(&mut scheduler(Order::Vllm, 2, Some(8)), &[(2, 4), (2, 3)]),
            ["01", "01", "0", "0", "1"]
        );
    }
}
