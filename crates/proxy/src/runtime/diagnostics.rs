//! Messages for the operator, on standard error. None may hold text that came from traffic.
//!
//! A thread of its own writes them, since standard error can be a pipe that nobody reads.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use crate::runtime::clock;
use base::time::Stamp;

const MOST_WAITING: usize = 256;

static QUEUE: OnceLock<SyncSender<Message>> = OnceLock::new();
static DROPPED: AtomicU64 = AtomicU64::new(0);

thread_local!(static IS_PANIC_EXPECTED: Cell<bool> = const { Cell::new(false) });

enum Message {
    Line(Vec<u8>),
    /// Dropped once every line before it is written.
    Flush(#[expect(dead_code, reason = "only its drop matters")] mpsc::Sender<()>),
}

/// Takes each line in one write, as `tracing` gives it.
struct Queued;

impl Write for Queued {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if QUEUE.get_or_init(start_writing).try_send(Message::Line(line.into())).is_err() {
            DROPPED.fetch_add(1, Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn install() {
    tracing_subscriber::fmt().with_writer(|| Queued).with_target(false).init();
    // A panic's message can quote the data that caused it, so only its place is reported.
    std::panic::set_hook(Box::new(|panic| {
        if !IS_PANIC_EXPECTED.get() {
            let place = panic.location().map(ToString::to_string).unwrap_or_default();
            warn_rarely("internal error; please report it", &place);
        }
    }));
}

/// The thread starts with the first line, since growing the descriptor table is quick only while
/// the process has one thread.
fn start_writing() -> SyncSender<Message> {
    let (queue, messages) = mpsc::sync_channel(MOST_WAITING);
    let write_all = move || {
        for message in messages {
            if let Message::Line(line) = message
                && io::stderr().write_all(&line).is_err()
            {
                DROPPED.fetch_add(1, Relaxed);
            }
        }
    };
    _ = std::thread::Builder::new().name("diagnostics".into()).spawn(write_all);
    queue
}

/// Waits a moment for the lines so far to be written.
pub fn flush() {
    let (done, wait) = mpsc::channel();
    if QUEUE.get().is_some_and(|queue| queue.try_send(Message::Flush(done)).is_ok()) {
        _ = wait.recv_timeout(Duration::from_secs(1));
    }
}

/// The lines that standard error did not take.
pub fn dropped() -> u64 {
    DROPPED.load(Relaxed)
}

/// Whether `attempt` runs without a panic, which is not reported.
pub fn completes(attempt: impl FnOnce()) -> bool {
    IS_PANIC_EXPECTED.set(true);
    let result = catch_unwind(AssertUnwindSafe(attempt));
    IS_PANIC_EXPECTED.set(false);
    result.is_ok()
}

/// Warns at most once every ten seconds for each `what`, since traffic can repeat it at any rate.
pub fn warn_rarely(what: &'static str, detail: &dyn Display) {
    static NEXT_ALLOWED: Mutex<BTreeMap<&str, Stamp>> = Mutex::new(BTreeMap::new());
    let now = clock::now();
    let mut next_allowed = base::lock(&NEXT_ALLOWED);
    if next_allowed.get(what).is_none_or(|next| *next <= now) {
        next_allowed.insert(what, now + Duration::from_secs(10));
        drop(next_allowed);
        tracing::warn!("{what}: {detail}");
    }
}
