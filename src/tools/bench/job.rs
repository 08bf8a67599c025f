//! One request that is to be sent.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::tools::traffic::{Passage, Writer};

#[derive(Clone, Default)]
pub struct Job {
    pub system: Option<String>,
    pub prompt: String,
    pub model: Option<String>,
    pub stream: bool,
    pub sequences: u32,
    pub session: Option<String>,
    pub facts: Facts,
    /// The later turns of its session, the next one last.
    pub then: Vec<FollowUp>,
}

/// A turn that waits for the reply before it. Its prompt is written only then, since a session's together are large.
#[derive(Clone)]
pub struct FollowUp {
    pub job: Job,
    pub pause: Option<Duration>,
    pub prompt: Vec<Passage>,
    pub writer: Writer<'static>,
}

/// The next of some follow-ups, after a reply that ended at `now`.
pub fn follow(mut then: Vec<FollowUp>, now: Duration) -> Option<Job> {
    let FollowUp { mut job, pause, prompt, writer } = then.pop()?;
    job.facts.due = pause.map(|pause| now + pause).or(job.facts.due.max(Some(now)));
    Some(Job { prompt: writer.write(prompt), then, ..job })
}

/// What its record needs to know of a job, long after the prompt has gone.
#[derive(Clone, Default)]
pub struct Facts {
    /// From the start of the level. `None` where there is no schedule.
    pub due: Option<Duration>,
    pub prompt_tokens: Option<u64>,
    pub limit: u32,
    pub labels: BTreeMap<String, String>,
    pub gives_up_after: Option<Duration>,
}
