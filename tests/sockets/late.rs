//! The proxy is stopped while bytes arrive. Its bounds must hold the times of our own writes.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use record::{Doubt, Outcome};

use crate::support::raw::*;
use crate::support::{Sidecar, eventually};

/// A write's bytes arrive between the clock readings around it.
async fn timed(end: &mut End, bytes: &str) -> [Instant; 2] {
    let before = Instant::now();
    end.send(bytes).await;
    [before, Instant::now()]
}

/// The least and the most milliseconds from one write to another.
fn between(from: [Instant; 2], to: [Instant; 2]) -> [f64; 2] {
    [to[0] - from[1], to[1] - from[0]].map(|span| span.as_secs_f64() * 1e3)
}

fn longest_gap(writes: &[[Instant; 2]]) -> [f64; 2] {
    let gaps = writes.windows(2).map(|pair| between(pair[0], pair[1]));
    gaps.fold([0.0; 2], |a, b| [b[0].max(a[0]), b[1].max(a[1])])
}

/// The bounds must hold the truth, and be no wider than the time in which it may have lain.
#[track_caller]
fn assert_overlap(bounds: Option<[f64; 2]>, [least, most]: [f64; 2], widest: f64) {
    let [low, high] = bounds.unwrap();
    assert!(low - 0.5 <= most && least <= high + 0.5, "{low} to {high} misses {least} to {most}");
    assert!(high - low <= widest + 0.5, "{low} to {high} is wider than {widest}");
}

async fn freeze(sidecar: &Sidecar) {
    sidecar.process.signal(Signal::SIGSTOP);
    let tasks = format!("/proc/{}/task", sidecar.process.child.id());
    let is_stopped = |task: std::fs::DirEntry| {
        std::fs::read_to_string(task.path().join("stat")).is_ok_and(|stat| stat.contains(") T "))
    };
    eventually("the stop", || {
        std::fs::read_dir(&tasks).unwrap().flatten().all(is_stopped).then_some(())
    })
    .await;
}

#[tokio::test]
async fn bounds_hold_the_truth_and_the_freeze_shows_as_ours() {
    for has_nagle in [false, true] {
        let server = Server::new().await;
        let sidecar = Sidecar::start(server.address, "");
        let mut client = End::connect(sidecar.address).await;
        let start = timed(&mut client, &chat("m")).await;
        let mut upstream = server.accept().await;
        upstream.0.get_ref().set_nodelay(!has_nagle).unwrap();
        upstream.message().await;
        upstream.pass(&mut client, SSE_HEAD).await;
        freeze(&sidecar).await;
        let mut writes = Vec::new();
        for _ in 0..12 {
            tokio::time::sleep(Duration::from_millis(10)).await;
            writes.push(timed(&mut upstream, &chunk(TOKEN)).await);
        }
        upstream.send(chunk(DONE)).await;
        sidecar.process.signal(Signal::SIGCONT);

        let sequence = sidecar.record().await.sequences.remove(0);
        let whole = start[0].elapsed().as_secs_f64() * 1e3;
        assert_overlap(sequence.bounds_ms.ttft, between(start, writes[0]), whole);
        assert_overlap(
            sequence.bounds_ms.tpot,
            between(writes[0], writes[11]).map(|span| span / 11.0),
            whole / 11.0,
        );
        assert_overlap(sequence.bounds_ms.max_gap, longest_gap(&writes), whole);
        assert_eq!(
            sequence.max_gap_ms.is_none(),
            sequence.withheld.max_gap == Some(Doubt::LateRead)
        );
        let scrape = sidecar.scrape();
        assert!(
            scrape.sum("tokenclock_forward_delay_seconds_bucket le=0.025")
                < scrape.sum("tokenclock_forward_delay_seconds_count")
        );
    }
}

#[tokio::test]
async fn tokens_that_nagles_algorithm_held_until_the_close_make_no_false_gap() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let (mut client, mut upstream) = server.exchange(sidecar.address, &chat("m")).await;
    upstream.0.get_ref().set_nodelay(false).unwrap();
    upstream.pass(&mut client, SSE_HEAD).await;
    let mut writes = Vec::new();
    // The kernel acknowledges a connection's first segments without waiting for a read.
    for number in 0..44 {
        if number == 40 {
            freeze(&sidecar).await;
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
        writes.push(timed(&mut upstream, &chunk(TOKEN)).await);
    }
    upstream.send(chunk(DONE)).await;
    drop(upstream);
    sidecar.process.signal(Signal::SIGCONT);
    let bounds = sidecar.record().await.sequences[0].bounds_ms.max_gap;
    assert_overlap(bounds, longest_gap(&writes), writes[0][0].elapsed().as_secs_f64() * 1e3);
}

/// Linux sends no acknowledgement for the second of two large segments of one size.
#[tokio::test]
async fn a_token_that_a_late_read_does_not_release_by_itself_makes_no_false_gap() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let (mut client, mut upstream) = server.exchange(sidecar.address, &chat("m")).await;
    upstream.pass(&mut client, SSE_HEAD).await;
    let mut writes = Vec::new();
    for (number, padding) in [0; 40].into_iter().chain([604, 600, 600, 0]).enumerate() {
        tokio::time::sleep(Duration::from_millis(5)).await;
        upstream.0.get_ref().set_nodelay(number < 42).unwrap();
        if number == 42 {
            freeze(&sidecar).await;
        }
        let event = chunk(&format!(":{}\n{TOKEN}", " ".repeat(padding)));
        writes.push(timed(&mut upstream, &event).await);
    }
    tokio::time::sleep(Duration::from_millis(5)).await;
    sidecar.process.signal(Signal::SIGCONT);
    tokio::time::sleep(Duration::from_millis(60)).await;
    upstream.send(chunk(DONE)).await;
    let bounds = sidecar.record().await.sequences[0].bounds_ms.max_gap;
    assert_overlap(bounds, longest_gap(&writes), writes[41][0].elapsed().as_secs_f64() * 1e3);
}

#[tokio::test]
async fn events_that_were_written_together_are_not_taken_for_a_late_read() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let (mut client, mut upstream) = server.streaming(sidecar.address).await;
    freeze(&sidecar).await;
    tokio::time::sleep(Duration::from_millis(30)).await;
    upstream.send(chunk(TOKEN).repeat(4) + &chunk(DONE)).await;
    sidecar.process.signal(Signal::SIGCONT);
    client.take(1).await;
    let sequence = sidecar.record().await.sequences.remove(0);
    assert_eq!(sequence.withheld, Default::default(), "{sequence:?}");
}

#[tokio::test]
async fn a_client_that_left_during_a_freeze_has_cancelled() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let (client, mut upstream) = server.streaming(sidecar.address).await;
    freeze(&sidecar).await;
    upstream.send([TOKEN, DONE].map(chunk).concat() + LAST_CHUNK).await;
    drop(client);
    sidecar.process.signal(Signal::SIGCONT);
    assert_eq!(sidecar.record().await.outcome, Outcome::Cancelled);
}

#[tokio::test]
async fn the_wait_of_a_pipelined_request_shows_as_ours() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let (mut client, mut upstream) = server.exchange(sidecar.address, &chat("m").repeat(2)).await;
    tokio::time::sleep(Duration::from_millis(120)).await;
    upstream.pass(&mut client, EMPTY_OK).await;
    server.accept().await.message().await;
    assert!(sidecar.scrape().sum("tokenclock_request_delay_seconds_sum") >= 0.12);
}
