//! The two sources of packets. Each tells the session up to which instant it has had them all.

use std::path::Path;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow};

use super::session::Session;
use crate::tools::input;
use base::time::{Moment, Stamp};
use capture::{Captured, FileSummary, LiveCapture, Ports};
use proxy::runtime::clock;
use proxy::runtime::diagnostics::warn_rarely;

/// Packets carry their own stamps, so they can gather in the kernel this long. That saves a wake-up for each.
const GATHER: Duration = Duration::from_millis(50);
/// A packet can be queued this long after its stamp, on another core.
const QUEUEING: Duration = Duration::from_millis(10);
/// tcpdump passes packets on once a second. A pipe that is quiet for longer than this has had no traffic.
const PIPE_DELAY: Duration = Duration::from_secs(2);

pub enum Packets {
    Live(LiveCapture),
    File(File),
}

/// A thread reads it, since nothing can interrupt a read from a quiet pipe.
pub struct File {
    name: String,
    is_pipe: bool,
    batches: Receiver<Vec<Captured>>,
    reader: JoinHandle<Result<FileSummary>>,
}

impl Packets {
    pub fn of_file(path: &Path, ports: &Ports) -> Result<Self> {
        let name = input::name(path);
        let file = if path == "-" { Path::new("/dev/stdin") } else { path };
        let is_pipe = match file.metadata() {
            Err(_) if path == "-" => true,
            found => !found.with_context(|| format!("cannot read {name}"))?.is_file(),
        };
        let ((sender, batches), path, ports) =
            (mpsc::sync_channel(2), path.to_owned(), ports.clone());
        let reader = std::thread::Builder::new().name("capture".into()).spawn(move || {
            capture::read_file(input::open(&path)?, &ports, |batch| sender.send(batch).is_ok())
                .with_context(|| format!("cannot read {}", input::name(&path)))
        })?;
        Ok(Self::File(File { name, is_pipe, batches, reader }))
    }

    /// Whether it is a file that ends by itself, too soon for anyone to open the live page.
    pub fn is_stored(&self) -> bool {
        matches!(self, Self::File(File { is_pipe: false, .. }))
    }

    pub fn start(&self) -> Moment {
        match self {
            Self::Live(_) => clock::moment(),
            Self::File(_) => Moment { now: Stamp::default(), wall: SystemTime::now() },
        }
    }

    /// Runs until the packets end, the session is stopped or the `duration` has passed, and then prints the summary.
    pub fn feed(self, session: Session, duration: Option<Duration>) -> Result<()> {
        match self {
            Self::Live(capture) => feed_live(capture, session, duration),
            Self::File(file) => file.feed(session, duration),
        }
    }
}

fn feed_live(
    mut capture: LiveCapture,
    mut session: Session,
    duration: Option<Duration>,
) -> Result<()> {
    let began = clock::now();
    loop {
        std::thread::sleep(GATHER);
        let is_last =
            session.is_stopped() || duration.is_some_and(|it| clock::now().since(began) >= it);
        let moment = clock::moment();
        let taken = capture.take(moment.now).map(|batch| session.add(batch));
        session.set_wall_clock(moment);
        session.run_until(if is_last { moment.now } else { moment.now - QUEUEING });
        if is_last || taken.is_err() {
            return session.finish("the live capture", None).and(taken);
        }
    }
}

impl File {
    fn feed(self, mut session: Session, duration: Option<Duration>) -> Result<()> {
        session.waits_for_sinks = true;
        let (began, mut heard) = (Instant::now(), Instant::now());
        let (mut latest, mut end) = (None::<Stamp>, None::<Stamp>);
        let has_ended = loop {
            match self.batches.recv_timeout(GATHER) {
                Err(RecvTimeoutError::Disconnected) => break true,
                Err(RecvTimeoutError::Timeout) => {}
                Ok(batch) => {
                    let times = || batch.iter().map(Captured::at);
                    if Some(session.now()) > latest
                        && latest.is_some()
                        && times().any(|at| at < session.now())
                    {
                        let detail = &"the pipe brought packets seconds late; run tcpdump with -U";
                        warn_rarely("requests go unexplained", detail);
                        session.abandon_explanations();
                    }
                    end = end.or(duration
                        .zip(times().min())
                        .map(|(it, first)| first + FileSummary::DISORDER + it));
                    if let Some(newest) = times().max() {
                        (latest, heard) = (latest.max(Some(newest)), Instant::now());
                    }
                    session.add(batch);
                }
            }
            // On a quiet pipe time has to go on, or a hung engine would never be noticed.
            let quiet = if self.is_pipe { heard.elapsed() } else { Duration::ZERO };
            let until = latest.map(|at| (at - FileSummary::DISORDER).max(at + quiet - PIPE_DELAY));
            session.run_until(
                until.into_iter().chain(end.filter(|_| until.is_some())).min().unwrap_or_default(),
            );
            let is_overdue = self.is_pipe && duration.is_some_and(|it| began.elapsed() >= it);
            if session.is_stopped() || is_overdue || (end.is_some() && until >= end) {
                break false;
            }
        };
        session.run_until(latest.into_iter().chain(end).min().unwrap_or_default());
        let read = has_ended.then(|| {
            self.reader.join().unwrap_or_else(|_| Err(anyhow!("cannot read {}", self.name)))
        });
        match read.transpose() {
            Ok(summary) => session.finish(&self.name, summary),
            // What came before the damage is still worth its records and its summary.
            Err(error) if session.has_had_packets() => {
                session.finish(&self.name, None).and(Err(error))
            }
            Err(error) => Err(error),
        }
    }
}
