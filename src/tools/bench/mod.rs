//! The load generator. It sends through the proxy's own upstream path and measures with the
//! proxy's own framing, dialects and meter, so every figure has one definition.

mod collector;
mod dataset;
mod legacy;
mod options;
mod request;
mod schedule;
mod workload;

use std::fs::File;
use std::io::{BufWriter, Write};
use std::ops::Range;
use std::process::ExitCode;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use http::header::AUTHORIZATION;
use http::{HeaderValue, Uri};
use indicatif::{ProgressBar, ProgressStyle};
use tokio::task::JoinSet;

pub use options::Options;
pub use request::{Generation, Protocol};

use self::collector::{Collector, Finished};
use self::legacy::Legacy;
use self::schedule::Lateness;
use self::workload::Workload;
use crate::base::budget::Budget;
use crate::base::clock::Stamp;
use crate::config::{Config, UpstreamUrl};
use crate::observe::Settings;
use crate::proxy::{Proxy, Shared};
use crate::record::{Outcome, TokenSource};
use crate::server::Signals;
use crate::tokenizer::Tokenizer;
use crate::tools::report::{Counts, Tally};

/// The shell's convention for a process that was interrupted.
const INTERRUPTED: u8 = 130;

pub fn run(options: &Options) -> Result<ExitCode> {
    let tokenizer = || options.tokenizer.as_deref().map(Tokenizer::load).transpose();
    let (sender, tokenizer) = (Sender::new(options)?, tokenizer()?);
    let workload = Workload::new(options, tokenizer.as_ref())?;
    let create = |path: &std::path::Path| {
        File::create(path).with_context(|| format!("cannot write {}", path.display()))
    };
    let log = options.request_log.as_deref().map(create).transpose()?;
    crate::net::descriptors::raise_limit()?;

    // The bar hides itself where standard error is no terminal.
    let progress = ProgressBar::new((options.warmup + workload.requests) as u64)
        .with_style(ProgressStyle::with_template("{wide_bar} {pos}/{len} requests, {elapsed}")?);
    let collector = Collector::new(tokenizer.is_some(), progress.clone());
    let mut run = crate::base::threads::runtime()?.block_on(sender.run(&workload, &collector))?;
    progress.finish_and_clear();

    run.finished.retain(|finished| finished.number < workload.requests);
    let unfinished = workload.requests - run.finished.len();
    if unfinished > 0 {
        eprintln!(
            "interrupted: {unfinished} of {} requests did not finish, and are left out",
            workload.requests
        );
    }
    run.lateness.warning().inspect(|warning| eprintln!("{warning}"));
    let failures = summarise(options, &workload, tokenizer.as_ref(), run, log)?;
    Ok(if unfinished > 0 { INTERRUPTED } else { u8::from(failures > 0) }.into())
}

struct Sender<'a> {
    options: &'a Options,
    protocol: Protocol,
    path: Uri,
    authorization: Option<HeaderValue>,
    shared: Arc<Shared>,
}

struct Run {
    finished: Vec<Finished>,
    elapsed: Duration,
    lateness: Lateness,
}

impl<'a> Sender<'a> {
    fn new(options: &'a Options) -> Result<Self> {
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
        // A key for an OpenAI server that happens to be set is not for a ppl server to see.
        let key = std::env::var(&options.api_key_env)
            .ok()
            .filter(|key| protocol != Protocol::Ppl && !key.is_empty());
        let authorization =
            key.map(|key| HeaderValue::try_from(format!("Bearer {}", key.trim()))).transpose();
        let authorization = authorization
            .with_context(|| format!("{} cannot be sent as a header", options.api_key_env))?;

        let mut config =
            Config { upstream: Some(url), model: options.model.clone(), ..Config::default() };
        config.limits.sequences = config.limits.sequences.max(options.n.get() as usize);
        let mut settings = Settings::new(&config, &Budget::new(usize::MAX), false)?;
        settings.tolerance.keeps_late_reads = true;
        let shared = Shared::new(&Arc::new(config), settings, &Arc::default())?;
        Ok(Self { options, protocol, path: protocol.path(&path).parse()?, authorization, shared })
    }

    async fn run(&self, workload: &Workload, collector: &Arc<Collector>) -> Result<Run> {
        let mut signals = Signals::listen()?;
        let proxy = Rc::new(Proxy::new(&self.shared, Arc::new(Arc::clone(collector)), None));
        let (mut start, mut lateness, mut open) =
            (Stamp::now(), Lateness::default(), JoinSet::new());
        let send_all = async {
            let warmup = workload.requests..workload.requests + self.options.warmup;
            self.send(&proxy, workload, warmup, &mut open, &mut Lateness::default()).await;
            start = Stamp::now();
            self.send(&proxy, workload, 0..workload.requests, &mut open, &mut lateness).await;
        };
        tokio::select! {
            () = send_all => {}
            () = signals.stop() => {}
        }
        // Taken before the open requests are dropped, which would record them as our own failures.
        Ok(Run {
            finished: std::mem::take(&mut crate::base::threads::lock(&collector.finished)),
            elapsed: Stamp::now().since(start),
            lateness,
        })
    }

    async fn send(
        &self,
        proxy: &Rc<Proxy>,
        workload: &Workload,
        numbers: Range<usize>,
        open: &mut JoinSet<()>,
        lateness: &mut Lateness,
    ) {
        let (options, start) = (self.options, Stamp::now());
        let most_open = options.concurrency.map_or(usize::MAX, |most| most.get() as usize);
        for (number, offset) in numbers.zip(schedule::arrivals(options.request_rate, options.seed))
        {
            let request = self.request(workload, number);
            if Stamp::now() < start + offset {
                tokio::time::sleep_until((start + offset).deadline()).await;
            }
            while open.try_join_next().is_some() {}
            if open.len() >= most_open {
                open.join_next().await;
            }
            if options.request_rate.is_finite() {
                lateness.note(Stamp::now().since(start + offset));
            }
            open.spawn_local(crate::proxy::originate(Rc::clone(proxy), request));
            // Lets it connect and send now. Otherwise its clock would run while we prepare others.
            tokio::task::yield_now().await;
        }
        while open.join_next().await.is_some() {}
    }

    fn request(&self, workload: &Workload, number: usize) -> http::Request<bytes::Bytes> {
        let job = workload.job(number);
        let generation = Generation {
            id: number as u64,
            model: self.options.model.as_deref(),
            prompt: &job.prompt,
            limit: job.limit,
            sequences: self.options.n.get(),
            stream: true,
            early_stopping: self.options.early_stopping,
        };
        let mut request = generation.request(self.protocol, self.path.clone());
        let headers = request.headers_mut();
        headers.extend(self.authorization.clone().map(|key| (AUTHORIZATION, key)));
        if let Ok(id) = collector::request_id(number).try_into() {
            headers.insert("x-request-id", id);
        }
        request
    }
}

/// Writes the log, the original's lines and the summary. Returns how many requests failed.
fn summarise(
    options: &Options,
    workload: &Workload,
    tokenizer: Option<&Tokenizer>,
    run: Run,
    log: Option<File>,
) -> Result<usize> {
    let (mut legacy, mut tally) = (Legacy::default(), Tally::new(options.presentation.targets()));
    let (mut failures, mut without_input, mut first_failure) = (0, 0, None);
    let mut log = log.map(BufWriter::new);
    let mut logged = Ok(());
    legacy.elapsed = run.elapsed;
    for Finished { number, mut measurement, token_gaps } in run.finished {
        tokenizer.inspect(|tokenizer| measurement.tokenize(|text| tokenizer.count(text)));
        let (job, mut record) = (workload.job(number), measurement.into_record());
        if record.input_tokens.is_none() {
            record.input_tokens = job.prompt_tokens.and_then(|count| count.try_into().ok());
            record.input_token_source = record.input_tokens.map(|_| TokenSource::Tokenizer);
        }
        if let Some(log) = &mut log {
            logged = logged.and_then(|()| writeln!(log, "{}", serde_json::to_string(&record)?));
        }
        let record = options.presentation.token_source.filter(record);
        if record.outcome == Outcome::Ok {
            // The original counts a prompt with its own tokenizer, and so without a chat template.
            let counted =
                job.prompt_tokens.filter(|_| options.presentation.token_source != Counts::Server);
            let input = counted.or(record.input_tokens.map(u64::from));
            without_input += usize::from(input.is_none());
            legacy.add(&record, input, job.limit, &token_gaps);
        } else {
            failures += 1;
            let status = record.grpc_status.map(|code| format!(" (gRPC status {code})"));
            let status = status.or(record
                .status
                .filter(|code| *code != 200)
                .map(|code| format!(" (HTTP {code})")));
            first_failure.get_or_insert(format!(
                "{}{}",
                record.error.as_deref().unwrap_or_default(),
                status.unwrap_or_default()
            ));
        }
        tally.add(&crate::tools::report::Entry::new(record)?)?;
    }
    if without_input > 0 {
        eprintln!(
            "note: input token counts are unavailable for {without_input} requests, and show as 0; give --tokenizer"
        );
    }
    first_failure.inspect(|cause| {
        eprintln!("warning: {failures} requests failed, the first because {cause}")
    });
    eprint!("{legacy}");
    let report = tally.into_report(String::new());
    options.presentation.print(&report, || crate::tools::report::table::render(&report, true))?;
    logged
        .and(log.map_or(Ok(()), |mut log| log.flush()))
        .context("cannot write the request log")?;
    Ok(failures)
}
