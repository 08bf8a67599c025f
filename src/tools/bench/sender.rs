//! Sends jobs when they are due, through the proxy's own upstream path.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use http::header::AUTHORIZATION;
use http::{HeaderName, HeaderValue, Uri};
use tokio::sync::mpsc::Receiver;
use tokio::task::JoinSet;

use super::collector::{Collector, Message};
use super::job::{self, FollowUp, Job};
use super::schedule::Lateness;
use super::{Generation, Options, Protocol};
use crate::driver::{Clock, Driver};
use crate::server::Signals;
use crate::tap::Tap;
use crate::tokenizer::{Tokenizer, TokenizerQueues};
use crate::tools::report::Counts;
use crate::tools::traffic::MOST_SEQUENCES;
use base::budget::Budget;
use base::caution;
use base::config::{Config, UpstreamUrl};
use proxy::runtime::clock;
use proxy::{Proxy, Shared};
use tokenclock_core::observe::Settings;
use tokenclock_core::pipeline::{Identity, Pipeline};

pub struct Sender<'a> {
    options: &'a Options,
    protocol: Protocol,
    path: Uri,
    authorization: Option<HeaderValue>,
    proxy: Rc<Proxy>,
    driver: Arc<Driver<Collector>>,
    results: mpsc::Sender<Message>,
}

/// How a level's requests are numbered.
#[derive(Clone, Copy)]
pub enum Numbering {
    WarmUp,
    From(u64),
}

impl Numbering {
    pub fn first(self) -> u64 {
        if let Self::From(first) = self { first } else { 0 }
    }

    /// Also sent as `x-request-id`, so that a proxy's log can be joined to ours. Ours leaves out the warm-up.
    fn request_id(self, number: u64) -> String {
        format!("bench-{}{number}", if let Self::WarmUp = self { "warmup-" } else { "" })
    }
}

/// One level's sending.
#[derive(Default)]
pub struct Sending {
    pub sent: u64,
    pub elapsed: Duration,
    pub lateness: Lateness,
    pub was_interrupted: bool,
    /// What the server said of the first request that it refused.
    pub refusal: Option<String>,
}

impl<'a> Sender<'a> {
    /// Needs a runtime.
    pub fn new(
        options: &'a Options,
        tokenizer: Option<Arc<Tokenizer>>,
        results: mpsc::Sender<Message>,
    ) -> Result<Self> {
        let (url, path) = UpstreamUrl::with_path(&options.target)
            .map_err(|cause| anyhow!("--target: {cause}"))?;
        let is_url =
            options.target.to_lowercase().starts_with("http") && options.target.contains("://");
        let implied = match () {
            () if path.ends_with("/completions") && !path.ends_with("/chat/completions") => {
                Protocol::Completions
            }
            () if is_url || !path.is_empty() => Protocol::Chat,
            () => Protocol::Ppl,
        };
        let protocol = options.protocol.unwrap_or(implied);
        let is_several = options.n.get() > 1;
        ensure!(
            !(is_several && options.presentation.token_source == Counts::Server),
            "--token-source server cannot be used with --n above 1: servers state one total for all of a request's sequences"
        );
        ensure!(
            !(is_several && protocol == Protocol::Ppl),
            "ppl has one sequence for each request, so --n must be 1"
        );
        ensure!(
            options.extra_body.is_none() || protocol != Protocol::Ppl,
            "--extra-body is JSON, which a ppl request is not"
        );
        // A key for an OpenAI server that happens to be set is not for a ppl server to see.
        let authorization = match protocol {
            Protocol::Ppl => None,
            _ => authorization(options.api_key_env.as_deref(), &url)?,
        };

        let most_sequences =
            if options.replay.is_some() { MOST_SEQUENCES } else { options.n.get() };
        let mut config =
            Config { upstream: Some(url), model: options.model.clone(), ..Config::default() };
        config.limits.sequences = config.limits.sequences.max(most_sequences as usize);
        let mut settings = Settings::new(&config, &Budget::new(usize::MAX))?;
        settings.tolerance.keeps_late_reads = true;
        settings.tokenized.outputs_only = tokenizer.is_some();
        // Nobody waits for a record here, so every output is counted.
        let count_all = |tokenizer| {
            TokenizerQueues::new(
                Some(tokenizer),
                Default::default(),
                1 << 16,
                Duration::MAX,
                &settings.budget,
            )
        };
        let tokenizers = tokenizer.map(count_all).transpose()?;
        let shared = Arc::new(Shared::new(config)?);
        let config = Arc::clone(&shared.config);
        let for_tap = Arc::clone(&config);
        let pipeline =
            Pipeline::new(Arc::clone(&config), Identity::default(), Collector(results.clone()));
        let driver =
            Driver::start(pipeline, 1, Clock::System, tokenizers, move || Arc::clone(&config))?;
        let proxy = Proxy::new(shared, Tap::new(Arc::new(settings), for_tap, driver.feed(0), None));
        let path = protocol.path(&path).parse()?;
        Ok(Self { options, protocol, path, authorization, proxy, driver, results })
    }

    /// Waits for `prepared`, sends until the jobs end or `has_enough` is set, and waits for the replies.
    pub async fn run(
        &self,
        signals: &mut Signals,
        prepared: impl Future,
        jobs: Receiver<Job>,
        numbering: Numbering,
        has_enough: &AtomicBool,
    ) -> Sending {
        let mut sending = Sending::default();
        let mut open = JoinSet::new();
        let mut start = clock::now();
        let send_all = async {
            prepared.await;
            start = clock::now();
            self.send(jobs, numbering, has_enough, &mut open, &mut sending).await;
        };
        let was_interrupted = tokio::select! {
            () = send_all => false,
            _ = signals.stop() => true,
        };
        let elapsed = clock::now().since(start);
        // Before the open requests are dropped, which would record them as our own failures.
        self.driver.flush(Duration::MAX);
        _ = self.results.send(Message::EndOfLevel);
        Sending { elapsed, was_interrupted, ..sending }
    }

    async fn send(
        &self,
        mut jobs: Receiver<Job>,
        numbering: Numbering,
        has_enough: &AtomicBool,
        open: &mut JoinSet<(Option<String>, Vec<FollowUp>)>,
        sending: &mut Sending,
    ) {
        let start = clock::now();
        let most_open = self.options.concurrency.map_or(usize::MAX, |most| most.get() as usize);
        // `ready` is ordered by when its jobs are due. It holds the turns whose earlier reply has come, and one job
        // from `jobs`, whose key is `next`.
        let (mut ready, mut next, mut is_dry, mut serial) =
            (BTreeMap::<_, Job>::new(), None, false, 0u64);
        let mut make_ready = |ready: &mut BTreeMap<_, _>, job: Job| {
            serial += 1;
            let key = (job.facts.due.unwrap_or_default(), serial);
            ready.insert(key, job);
            key
        };
        loop {
            let first =
                ready.keys().next().map(|(due, _)| start + *due).filter(|_| open.len() < most_open);
            // A timer would round a moment that has passed up to the next millisecond.
            let until_due = async {
                if let Some(due) = first.filter(|due| clock::now() < *due) {
                    tokio::time::sleep_until(clock::deadline(due)).await;
                }
            };
            tokio::select! {
                biased;
                Some(ended) = open.join_next() => {
                    let (refusal, then) = ended.unwrap_or_default();
                    sending.refusal = sending.refusal.take().or(refusal);
                    if let Some(job) = job::follow(then, clock::now().since(start)).filter(|_| !has_enough.load(Relaxed)) {
                        make_ready(&mut ready, job);
                    }
                }
                job = jobs.recv(), if next.is_none() && !is_dry => {
                    next = job.map(|job| make_ready(&mut ready, job));
                    is_dry = next.is_none();
                }
                () = until_due, if first.is_some() => {
                    let Some((key, mut job)) = ready.pop_first() else { continue };
                    next.take_if(|next| *next == key);
                    let time_is_up = job.facts.due.is_none() && self.options.duration.is_some_and(|most| clock::now() >= start + most.0);
                    if time_is_up || has_enough.load(Relaxed) {
                        jobs.close();
                        (is_dry, ready) = (true, BTreeMap::new());
                        continue;
                    }
                    let number = numbering.first() + sending.sent;
                    let id = numbering.request_id(number);
                    let reply = proxy::originate(Rc::clone(&self.proxy), self.request(&job, number, &id), job.facts.gives_up_after);
                    let delay = job.facts.due.map(|due| clock::now().since(start + due));
                    let then = std::mem::take(&mut job.then);
                    if let Some(delay) = delay { sending.lateness.note(delay); }
                    sending.sent += 1;
                    open.spawn_local(async { (reply.await, then) });
                    _ = self.results.send(Message::Sent(id, job.facts, delay));
                    // Lets it connect and send now. Otherwise its clock would run while we prepare others.
                    tokio::task::yield_now().await;
                }
                else => return,
            }
        }
    }

    fn request(&self, job: &Job, number: u64, id: &str) -> http::Request<bytes::Bytes> {
        let options = self.options;
        let generation = Generation {
            id: number,
            model: options.model.as_deref().or(job.model.as_deref()),
            system: job.system.as_deref(),
            prompt: &job.prompt,
            limit: job.facts.limit,
            sequences: job.sequences,
            stream: job.stream,
            early_stopping: options.early_stopping,
            extra: options.extra_body.as_ref(),
        };
        let mut request = generation.request(self.protocol, self.path.clone());
        let labels = job.facts.labels.iter().filter_map(|(label, value)| {
            let chosen = options.label_header.iter().find(|(name, _)| name == label);
            let usual = || HeaderName::try_from(format!("x-{}", label.replace('_', "-"))).ok();
            Some((
                chosen.map(|(_, header)| header.clone()).or_else(usual)?,
                HeaderValue::from_bytes(value.as_bytes()).ok()?,
            ))
        });
        let key = self.authorization.clone().map(|key| (AUTHORIZATION, key));
        let id = id.try_into().ok().map(|id| (HeaderName::from_static("x-request-id"), id));
        let session = job
            .session
            .as_ref()
            .and_then(|id| Some((HeaderName::from_static("x-session-id"), id.try_into().ok()?)));
        for (name, value) in
            labels.chain(session).chain(key).chain(options.header.iter().cloned()).chain(id)
        {
            request.headers_mut().insert(name, value);
        }
        request
    }
}

/// A key that merely happens to be set is never sent where others could read it.
fn may_send_key(url: &UpstreamUrl, is_named: bool) -> bool {
    is_named || url.is_tls || url.is_loopback()
}

fn authorization(variable: Option<&str>, url: &UpstreamUrl) -> Result<Option<HeaderValue>> {
    let name = variable.unwrap_or("OPENAI_API_KEY");
    let Some(key) = std::env::var(name).ok().filter(|key| !key.is_empty()) else { return Ok(None) };
    if !may_send_key(url, variable.is_some()) {
        caution!("note: {name} is not sent over plain HTTP; give --api-key-env {name} to send it");
        return Ok(None);
    }
    let value = HeaderValue::try_from(format!("Bearer {}", key.trim()));
    value.map(Some).with_context(|| format!("{name} cannot be sent as a header"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_goes_only_where_it_is_safe_or_asked_for() {
        for (url, is_named, expected) in [
            ("http://models.example:8000", false, false),
            ("http://10.0.0.1", false, false),
            ("http://10.0.0.1", true, true),
            ("https://models.example", false, true),
            ("http://localhost:8000", false, true),
            ("http://[::1]:8000", false, true),
        ] {
            assert_eq!(may_send_key(&url.parse().unwrap(), is_named), expected, "{url}");
        }
    }
}
