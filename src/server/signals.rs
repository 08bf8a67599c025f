//! SIGTERM and SIGINT drain, a second one exits at once, and SIGHUP reopens the log and reloads.

use std::io;
use std::process::ExitCode;

use tokio::signal::unix::{Signal, SignalKind, signal};

use super::{Reloader, Server};

pub struct Signals {
    terminate: Signal,
    interrupt: Signal,
    hang_up: Signal,
}

impl Signals {
    pub fn listen() -> io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            hang_up: signal(SignalKind::hangup())?,
        })
    }

    pub async fn stop(&mut self) {
        self.stop_or(|| ()).await;
    }

    /// Returns at SIGTERM or SIGINT, and calls `hung_up` at each SIGHUP until then.
    pub async fn stop_or(&mut self, hung_up: impl Fn()) {
        loop {
            tokio::select! {
                _ = self.hang_up.recv() => hung_up(),
                _ = self.terminate.recv() => return,
                _ = self.interrupt.recv() => return,
            }
        }
    }

    /// Runs the server until it is told to stop, and then until it has drained.
    pub async fn supervise(
        mut self,
        server: Server,
        mut reloader: Option<Reloader>,
        before_drain: impl FnOnce(),
    ) -> ExitCode {
        loop {
            tokio::select! {
                _ = self.hang_up.recv() => {
                    server.telemetry.reopen_log();
                    if let Some(reloader) = &mut reloader {
                        reloader.reload(&server);
                    }
                }
                () = tokio::time::sleep(Reloader::LOOK_EVERY) => {
                    if let Some(reloader) = &mut reloader {
                        reloader.look(&server);
                    }
                }
                _ = self.terminate.recv() => break,
                _ = self.interrupt.recv() => break,
            }
        }
        before_drain();
        tracing::info!("draining; signal again to exit at once");
        let (done, drained) = tokio::sync::oneshot::channel::<()>();
        let telemetry = std::sync::Arc::clone(&server.telemetry);
        std::thread::spawn(|| {
            server.drain();
            drop(done);
        });
        tokio::select! {
            _ = drained => ExitCode::SUCCESS,
            () = self.stop() => {
                telemetry.flush_in_haste();
                ExitCode::FAILURE
            }
        }
    }
}
