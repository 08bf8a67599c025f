//! The explainer beside an engine's own account: real vLLM's, and the simulated scheduler's.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde::Deserialize;
use tokenclock::base::clock::Arrival;
use tokenclock::engine::{Event, Explainer, Finding, Stalled};
use tokenclock::record::{Cause, millis};
use tokenclock::tools::simulate::Behaviour;
use tokenclock::tools::simulate::scheduler::{Job, Scheduler};

use crate::rig::at;

#[derive(Default, Deserialize)]
struct Trace {
    requests: Vec<Request>,
    steps: Vec<Step>,
    pauses: Vec<[f64; 2]>,
}

#[derive(Default, Deserialize)]
struct Request {
    id: String,
    bytes: u32,
    start_ms: f64,
    chunks_ms: Vec<f64>,
    end_ms: f64,
    scheduled_ms: Option<f64>,
    #[serde(default)]
    preempted_ms: Vec<f64>,
}

#[derive(Default, Deserialize)]
struct Step {
    from_ms: f64,
    to_ms: f64,
    #[serde(default)]
    prefill: BTreeMap<String, f64>,
}

#[derive(Default)]
struct Explained {
    stalls: HashMap<u64, Vec<Stalled>>,
    scheduled: HashMap<u64, f64>,
}

/// Feeds the events as they came, and asks for findings as often as the proxy does.
fn explain(mut events: Vec<(u64, Event)>) -> Explained {
    events.sort_by_key(|(_, event)| event.at());
    let (mut explainer, mut found, mut events) =
        (Explainer::default(), Explained::default(), events.into_iter().peekable());
    let (mut now, mut ended) = (at(0), HashMap::new());
    while events.peek().is_some() || !ended.is_empty() {
        now = now + Duration::from_millis(80);
        while let Some((key, event)) = events.next_if(|(_, event)| event.at() <= now) {
            explainer.handle(key, event);
            ended.extend(matches!(event, Event::Ended { .. }).then_some((key, event.at())));
        }
        for (key, finding) in explainer.advance(now) {
            match finding {
                Finding::Stalled(stall) => found.stalls.entry(key).or_default().push(stall),
                Finding::Scheduled(time) => {
                    _ = found.scheduled.insert(key, millis(time.since(at(0))))
                }
                Finding::Done => _ = ended.remove(&key).unwrap(),
            }
        }
        assert!(ended.values().all(|end| now.since(*end).as_millis() < 700), "a record is overdue");
    }
    found
}

fn stream(key: u64, bytes: u32, start: f64, chunks: &[f64], end: f64) -> Vec<(u64, Event)> {
    let chunks = chunks.iter().map(|ms| Event::Chunk(at(*ms).into()));
    let events = [Event::Asked { at: at(start), bytes, streams: true }].into_iter().chain(chunks);
    events.chain([Event::Ended { at: at(end), is_cut: false }]).map(|event| (key, event)).collect()
}

impl Trace {
    fn explained(&self) -> Explained {
        let events = |(key, it): (u64, &Request)| {
            stream(key, it.bytes, it.start_ms, &it.chunks_ms, it.end_ms)
        };
        explain((0..).zip(&self.requests).flat_map(events).collect())
    }

    /// `None` for a gap that is the machine's noise.
    fn truth(&self, request: &Request, from: f64, to: f64) -> Option<(Cause, Option<&str>)> {
        let within = |[start, end]: &[f64; 2]| (end.min(to) - start.max(from)).max(0.0);
        let overlap = |step: &Step| within(&[step.from_ms, step.to_ms]);
        let mut shares = BTreeMap::<&str, f64>::new();
        for step in self.steps.iter().filter(|step| overlap(step) > 0.0) {
            for (id, tokens) in &step.prefill {
                *shares.entry(id).or_default() +=
                    overlap(step) * tokens / step.prefill.values().sum::<f64>();
            }
        }
        if request.preempted_ms.iter().any(|ms| (from - 1.0..to).contains(ms)) {
            Some((Cause::Alone, None))
        } else if self.pauses.iter().map(within).sum::<f64>() * 2.0 >= to - from {
            Some((Cause::Pause, None))
        } else {
            let culprit = shares.iter().max_by(|a, b| a.1.total_cmp(b.1)).map(|(id, _)| *id);
            (shares.values().sum::<f64>() * 2.0 >= to - from).then_some((Cause::Prefill, culprit))
        }
    }

    /// The percent of stalled time with the right cause, of prefill stalls with the right culprit,
    /// and of requests with the right queue wait.
    fn score(&self) -> [f64; 3] {
        let mut bare: Vec<_> = self
            .steps
            .iter()
            .filter(|step| step.prefill.is_empty())
            .map(|step| step.to_ms - step.from_ms)
            .collect();
        bare.sort_by(f64::total_cmp);
        let (step, found) = (bare[bare.len() / 2], self.explained());
        let mut tallies = [[0.0; 2]; 3];
        let mut note = |which: usize, is_right: bool, weight: f64| {
            tallies[which][usize::from(is_right)] += weight
        };
        for (key, request) in (0..).zip(&self.requests) {
            for gap in request.chunks_ms.windows(2).filter(|gap| gap[1] - gap[0] >= 6.0 * step) {
                let Some((cause, culprit)) = self.truth(request, gap[0], gap[1]) else { continue };
                let ours = found
                    .stalls
                    .get(&key)
                    .and_then(|stalls| stalls.iter().find(|stall| stall.from == at(gap[0])));
                note(0, ours.is_some_and(|stall| stall.cause == cause), gap[1] - gap[0]);
                let named = ours.and_then(|stall| Some(&*self.requests[stall.by? as usize].id));
                if cause == Cause::Prefill {
                    note(1, named == culprit, gap[1] - gap[0]);
                }
            }
            if let Some((first, scheduled)) = request.chunks_ms.first().zip(request.scheduled_ms) {
                let slack = ((first - request.start_ms) / 5.0).max(2.0 * step);
                note(
                    2,
                    found.scheduled.get(&key).is_some_and(|ours| (ours - scheduled).abs() <= slack),
                    1.0,
                );
            }
        }
        tallies.map(|[wrong, right]| 100.0 * right / (right + wrong))
    }
}

/// Mixed traffic through the simulator's scheduler, on a clock of our own. A `noisy` run has long
/// prompts, bursts, pauses and too small a cache.
fn simulated(step_ms: f64, order: &str, is_noisy: bool, seed: u64) -> Trace {
    let rate = (200_000.0 / step_ms) as u32;
    let cache = if is_noisy { "--kv-tokens 20000" } else { "" };
    let flags = format!("--slots 16 --order {order} --prefill-rate {rate} {cache}");
    let (mut scheduler, mut random) = (
        Scheduler::new(&Behaviour::from_flags(&flags).unwrap().batching),
        StdRng::seed_from_u64(seed),
    );
    let (mut trace, mut now, mut next_arrival) = (Trace::default(), 0.0, 0.0);
    while trace.requests.len() < 400 || !scheduler.is_idle() {
        if scheduler.is_idle() {
            now = f64::max(now, next_arrival);
        } else if is_noisy && random.random_bool(0.002) {
            let from_ms = now;
            now += step_ms * random.random_range(8.0..40.0);
            trace.pauses.push([from_ms, now]);
        }
        while next_arrival <= now && trace.requests.len() < 400 {
            let is_long = is_noisy && random.random_bool(0.12);
            let words = random.random_range(if is_long { 2000..12_000 } else { 10..200 });
            let number = trace.requests.len();
            scheduler.add(Job::new(number as u64, words, random.random_range(20..300)));
            // Words differ in length, so bytes tell tokens only roughly.
            let bytes = 100 + (words as f64 * random.random_range(3.5..6.0)) as u32;
            trace.requests.push(Request {
                id: number.to_string(),
                bytes,
                start_ms: next_arrival,
                ..Request::default()
            });
            let is_burst = is_noisy && number % 100 > 80;
            next_arrival += step_ms * random.random_range(0.0..if is_burst { 2.0 } else { 50.0 });
        }
        let (work, from_ms) = (scheduler.step(), now);
        let bare = Duration::from_secs_f64(step_ms / 1e3 * random.random_range(0.7..1.4));
        now += millis(scheduler.time_of(&work, bare));
        for (number, _) in &work.prefill {
            trace.requests[*number as usize].scheduled_ms.get_or_insert(from_ms);
        }
        for number in &work.preempted {
            trace.requests[*number as usize].preempted_ms.push(from_ms);
        }
        for (number, _) in &work.tokens {
            let request = &mut trace.requests[*number as usize];
            request.end_ms = now + random.random_range(0.0..0.5);
            request.chunks_ms.push(request.end_ms);
        }
        let prefill = work
            .prefill
            .iter()
            .map(|(number, tokens)| (number.to_string(), *tokens as f64))
            .collect();
        trace.steps.push(Step { from_ms, to_ms: now, prefill });
    }
    trace
}

#[track_caller]
fn assert_right(name: &str, trace: &Trace) {
    let scores = trace.score();
    println!("| {name} | {:.1} | {:.1} | {:.1} |", scores[0], scores[1], scores[2]);
    assert!(scores.iter().all(|score| *score >= 90.0), "{name}: {scores:?}");
}

#[test]
fn real_vllm_is_explained_as_its_scheduler_tells_it() {
    for name in ["vllm-long-prompts", "vllm-small-cache"] {
        let file = std::fs::File::open(format!(
            "{}/tests/traces/{name}.json.gz",
            env!("CARGO_MANIFEST_DIR")
        ))
        .unwrap();
        assert_right(
            name,
            &serde_json::from_reader(std::io::BufReader::new(flate2::read::GzDecoder::new(file)))
                .unwrap(),
        );
    }
}

#[test]
fn both_orders_of_work_are_explained_at_any_step_time() {
    for (seed, (step_ms, order)) in
        (1..).zip([(5.0, "vllm"), (50.0, "vllm"), (5.0, "sglang"), (50.0, "sglang")])
    {
        assert_right(&format!("{order}, {step_ms} ms"), &simulated(step_ms, order, true, seed));
    }
}

#[test]
fn a_steady_run_has_hardly_any_stall() {
    for (step_ms, order) in [(5.0, "vllm"), (50.0, "sglang")] {
        let trace = simulated(step_ms, order, false, 7);
        let stalled: f64 = trace
            .explained()
            .stalls
            .values()
            .flatten()
            .map(|stall| millis(stall.to.since(stall.from)))
            .sum();
        let streamed: f64 =
            trace.requests.iter().map(|request| request.end_ms - request.chunks_ms[0]).sum();
        println!("{order}, steady: {:.3}% stalled", 100.0 * stalled / streamed);
        assert!(stalled < streamed * 0.005, "{stalled} of {streamed}");
    }
}

/// Streams that flow every 10 ms, but for a silence from 1,000 to 1,400.
fn with_silence(streams: u64) -> Vec<(u64, Event)> {
    let chunks: Vec<_> = (1..=100).chain(140..200).map(|step| f64::from(step * 10)).collect();
    (0..streams).flat_map(|key| stream(key, 200, 0.0, &chunks, 2000.0)).collect()
}

fn cause(events: Vec<(u64, Event)>) -> Vec<(Cause, Option<u64>)> {
    explain(events).stalls[&0].iter().map(|stall| (stall.cause, stall.by)).collect()
}

#[test]
fn a_silence_is_a_pause_only_where_the_wire_shows_that() {
    assert_eq!(cause(with_silence(3)), [(Cause::Pause, None)]);
    assert_eq!(cause(with_silence(1)), [(Cause::Unknown, None)]);

    let long_prompt = stream(9, 90_000, 995.0, &[1400.0], 1400.0);
    assert_eq!(cause([with_silence(3), long_prompt].concat()), [(Cause::Prefill, Some(9))]);
    let came_during_it = stream(9, 90_000, 1300.0, &[1410.0], 1410.0);
    assert_eq!(cause([with_silence(3), came_during_it].concat()), [(Cause::Pause, None)]);
    let gave_up = stream(9, 90_000, 995.0, &[], 1390.0);
    assert_eq!(cause([with_silence(3), gave_up].concat()), [(Cause::Prefill, Some(9))]);

    let not_streamed = vec![(9, Event::Asked { at: at(995), bytes: 90_000, streams: false })];
    assert_eq!(cause([with_silence(3), not_streamed].concat()), [(Cause::Unknown, None)]);
}

#[test]
fn a_late_read_of_ours_is_never_a_pause() {
    let mut events = with_silence(3);
    for (_, event) in events.iter_mut().filter(|(_, event)| event.at() == at(1400)) {
        *event = Event::Chunk(Arrival { earliest: at(1001), latest: at(1400) });
    }
    assert_eq!(cause(events), [(Cause::Unknown, None)]);
}

#[test]
fn a_stream_with_a_slower_pace_of_its_own_is_soon_left_alone() {
    let [fast, slow] =
        [10, 60].map(|gap| (1..=6000 / gap).map(|step| f64::from(step * gap)).collect::<Vec<_>>());
    let found =
        cause([stream(0, 200, 0.0, &slow, 6000.0), stream(1, 200, 0.0, &fast, 6000.0)].concat());
    assert_eq!(found, [(Cause::Alone, None); 3]);
}
