//! `cargo bench --bench soak [-- SECONDS [SEED]]`: ten minutes of sabotage, then the books.

#![expect(clippy::unwrap_used, reason = "a benchmark fails by panicking")]

mod scenario;
#[path = "../../tests/support/mod.rs"]
mod support;

use std::time::Duration;

/// How much the last third's peak memory may exceed the middle third's.
const MOST_GROWTH: f64 = 1.1;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let mut numbers = std::env::args().skip(1).filter_map(|argument| argument.parse().ok());
    let (seconds, seed) = (numbers.next().unwrap_or(600), numbers.next().unwrap_or(1));
    let mut mebibytes = Vec::new();
    let sample = |sidecar: &support::Sidecar| {
        let resident = sidecar.scrape().find("process_resident_memory_bytes");
        mebibytes.extend(resident.map(|bytes| bytes / f64::from(1 << 20)));
    };
    let tally = scenario::run(seed, Duration::from_secs(seconds), sample).await;
    println!("seed {seed}, {seconds} s: {tally:?}");
    println!("every request has one outcome and one record; gauges are zero; descriptors are back");

    let third = mebibytes.len() / 3;
    assert!(third > 0, "memory is reported on Linux only");
    let peaks: Vec<f64> = mebibytes
        .rchunks_exact(third)
        .take(3)
        .map(|part| part.iter().copied().fold(0.0, f64::max))
        .collect();
    println!("peak memory by third: {:.1}, {:.1}, {:.1} MiB", peaks[2], peaks[1], peaks[0]);
    assert!(peaks[0] <= peaks[1] * MOST_GROWTH, "memory has not levelled off");
}
