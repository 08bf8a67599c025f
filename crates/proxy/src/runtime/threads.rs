//! Threads and their runtimes.

use std::cell::Cell;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::task::Context;
use std::thread::JoinHandle;
use std::time::Duration;

use super::memory;
use crate::runtime::clock;
use base::time::Stamp;

/// A single-threaded runtime, whose tasks need no locks and never move.
pub fn runtime() -> io::Result<tokio::runtime::LocalRuntime> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .on_thread_unpark(super::wakeups::note_waking)
        .build_local(Default::default())
}

/// Has the task polled again once the runtime has looked at the sockets. If it simply woke itself, it
/// could take dozens of turns before a token or a new connection was even noticed.
pub fn resume_after_others(cx: &mut Context) {
    _ = pin!(tokio::task::yield_now()).poll(cx);
}

/// Lowers this thread's priority, so that on a shared core a token goes before a scrape or a count.
pub fn yield_to_traffic() {
    // Elsewhere a priority belongs to the whole process.
    #[cfg(target_os = "linux")]
    {
        _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), 10);
    }
}

/// Call often during long work. Even at low priority a thread may keep its core for milliseconds,
/// so this lets go of it at short intervals. Unlike yielding, that costs no share of a busy core.
pub fn breathe() {
    const SHIFT: Duration = Duration::from_micros(100);
    thread_local!(static SHIFT_ENDS: Cell<Stamp> = Cell::default());
    if clock::now() > SHIFT_ENDS.get() {
        std::thread::sleep(Duration::from_micros(1));
        SHIFT_ENDS.set(clock::now() + SHIFT);
    }
}

/// Starts a thread with a runtime of its own, which ends with the future that `setup` returns.
/// `setup` runs inside that runtime, and its error is returned here.
pub fn spawn<F: Future<Output = ()>>(
    name: &str,
    setup: impl FnOnce() -> io::Result<F> + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    let (report, started) = std::sync::mpsc::channel::<io::Result<()>>();
    let thread = std::thread::Builder::new().name(name.into()).spawn(move || {
        let run = || {
            let runtime = runtime()?;
            runtime.block_on(async {
                let main = setup()?;
                _ = report.send(Ok(()));
                main.await;
                io::Result::Ok(())
            })?;
            // A name look-up that hangs must not hold up the exit.
            runtime.shutdown_timeout(Duration::ZERO);
            Ok(())
        };
        _ = report.send(run());
    })?;
    started.recv().map_err(io::Error::other)??;
    Ok(thread)
}

/// Starts a thread that runs jobs at low priority, until their sender is dropped.
pub fn spawn_background<Job: Send + 'static>(
    name: &str,
    jobs: Receiver<Job>,
    work: fn(Job),
) -> io::Result<()> {
    let run = move || {
        yield_to_traffic();
        loop {
            match jobs.recv_timeout(memory::TIDY_EVERY) {
                Ok(job) => _ = catch_unwind(AssertUnwindSafe(|| work(job))),
                Err(RecvTimeoutError::Timeout) => memory::tidy_thread(),
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    };
    std::thread::Builder::new().name(name.into()).spawn(run).map(drop)
}
