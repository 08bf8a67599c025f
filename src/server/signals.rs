//! SIGTERM and SIGINT drain, a second one exits at once, and SIGHUP reopens the log and reloads.

use std::io;
use std::process::ExitCode;

use tokio::signal::unix::{Signal, SignalKind, signal};

use super::{Reloader, Server};

pub struct Signals {
    terminate: Signal,
    interrupt: Signal,
    hang_up: Option<Signal>,
}

impl Signals {
    /// For `bench` and `simulate`. SIGHUP keeps its usual effect, so they end with their terminal, unless under `nohup`.
    pub fn for_stopping() -> io::Result<Self> {
        let terminate = signal(SignalKind::terminate())?;
        Ok(Self { terminate, interrupt: signal(SignalKind::interrupt())?, hang_up: None })
    }

    pub fn listen() -> io::Result<Self> {
        Ok(Self { hang_up: Some(signal(SignalKind::hangup())?), ..Self::for_stopping()? })
    }

    /// Returns true at SIGHUP, and false at SIGTERM or SIGINT.
    async fn is_next_hang_up(&mut self) -> bool {
        tokio::select! {
            Some(()) = async { self.hang_up.as_mut()?.recv().await } => true,
            _ = self.terminate.recv() => false,
            _ = self.interrupt.recv() => false,
        }
    }

    pub async fn stop(&mut self) {
        self.stop_or(|| ()).await;
    }

    /// Returns at SIGTERM or SIGINT, and calls `hung_up` at each SIGHUP until then.
    pub async fn stop_or(&mut self, hung_up: impl Fn()) {
        while self.is_next_hang_up().await {
            hung_up();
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
            match tokio::time::timeout(Reloader::LOOK_EVERY, self.is_next_hang_up()).await {
                Ok(true) => {
                    server.telemetry.reopen_log();
                    reloader.iter_mut().for_each(|reloader| reloader.reload(&server));
                }
                Ok(false) => break,
                Err(_) => reloader.iter_mut().for_each(|reloader| reloader.look(&server)),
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
