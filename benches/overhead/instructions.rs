//! Instructions for each chunk, in user space and on all threads, as callgrind counts them. Unlike CPU
//! time, that does not move with the machine's noise.

use std::process::Command;
use std::rc::Rc;
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::events::Events;
use crate::load::{Load, PACED, Run};
use crate::support::raw::Server;
use crate::support::{BINARY, Sidecar};
use crate::table::{Bench, heading, number};
use crate::trial::drive;

/// Callgrind is some fifty times slower, and must still read each chunk by itself.
const GENTLE: Load = Load { streams: 100, gap: Duration::from_millis(60), ..PACED };

async fn in_all(load: Load) -> f64 {
    let (server, counts) = (Server::new().await, tempfile::NamedTempFile::new().unwrap());
    let mut valgrind = Command::new("valgrind");
    let output = format!("--callgrind-out-file={}", counts.path().display());
    valgrind.args(["--tool=callgrind", "--quiet", &output, BINARY]);
    let mut sidecar = Sidecar::start_with(valgrind, server.address, load.settings);
    let run = Run::new(load, None);
    drive(Rc::clone(&run), server.listener, sidecar.address).await;
    assert_eq!(run.lost(), 0);
    sidecar.process.signal(Signal::SIGTERM);
    sidecar.process.exit().await;
    let counts = std::fs::read_to_string(counts.path()).unwrap();
    counts.lines().find_map(|line| line.strip_prefix("summary: ")?.parse().ok()).unwrap()
}

impl Bench {
    pub async fn instructions(&mut self) {
        if Command::new("valgrind").arg("--version").output().is_err() {
            return println!("valgrind is not installed, so instructions are not counted.");
        }
        heading("100 streams", &["Instructions a chunk", "Target"]);
        for (name, events, settings, most) in [
            ("Not measuring", Events::ChangingField, "measure=false", None),
            ("A changing field", Events::ChangingField, "", Some(9000.0)),
            ("Anthropic", Events::Anthropic, "", Some(9000.0)),
            ("Responses", Events::Responses, "", Some(9000.0)),
            ("Ollama", Events::Ollama, "", Some(9000.0)),
            ("Logprobs", Events::Logprobs, "", None),
        ] {
            if !self.wants(name) {
                continue;
            }
            // The difference leaves out the start, and what each request costs once.
            let [short, long] = [20, 120].map(|chunks| Load { chunks, events, settings, ..GENTLE });
            let chunks = (long.chunks - short.chunks) * GENTLE.streams;
            let each = (in_all(long).await - in_all(short).await) / chunks as f64;
            let verdict =
                most.map(|most| self.judge(name, format!("≤ {most}"), Some(each <= most)));
            println!("| {name} | {} | {} |", number(each), verdict.unwrap_or_default());
        }
    }
}
