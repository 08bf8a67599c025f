//! Plays a benchmark's requests through the explainer, and makes their records.

use std::time::UNIX_EPOCH;

use super::Timed;
use record::{
    LOG_VERSION, Outcome, Record, SequenceRecord, Time, TokenSource, Unmeasured, from_millis,
    to_the_microsecond,
};
use tokenclock_core::engine::{
    Asked, BYTES_PER_TOKEN, Chunk, Ended, Event, Explainer, Fate, Prompt, Statement,
};
use tokenclock_core::pipeline::UNKNOWN_MODEL;

/// As often as `serve` explains.
const TICK_MS: f64 = 80.0;
/// After so long without an event, every request that has ended has its statement, and the clock can jump.
const QUIET_MS: f64 = 10_000.0;

/// The first pass learns the engine's costs, so that the second knows them from the first request on.
pub fn records(requests: &[Timed]) -> Vec<Record> {
    let player = Player::new(requests);
    let mut explainer = Explainer::default();
    player.play(&mut explainer, |_| ());
    let mut records = Vec::new();
    player.play(&mut explainer.with_hindsight(), |statement| {
        if !requests[statement.request.tag].is_warm_up {
            records.push(player.record(&statement));
        }
    });
    records.sort_by_key(Record::ended);
    records
}

struct Player<'a> {
    requests: &'a [Timed],
    /// The explainer's clock begins with the first request.
    zero: f64,
    is_streamed: bool,
    interval: Option<u32>,
    /// In order: a time, a request, and which of its events. The first is its start, and the last its end.
    events: Vec<(f64, usize, usize)>,
    /// In order, for counting the requests that were open.
    starts: Vec<f64>,
    ends: Vec<f64>,
}

/// The files do not say how many tokens a chunk had. But with a stream interval, every reply is one token, then chunks
/// of that many, and then the rest.
fn stream_interval(requests: &[Timed]) -> Option<u32> {
    let counts = |it: &Timed| {
        Some((it.usage.output_tokens?.checked_sub(1)?, it.chunks.len().checked_sub(1)? as u32))
    };
    let counts: Vec<_> =
        requests.iter().filter_map(counts).filter(|(_, chunks)| *chunks > 0).collect();
    let fits = |interval: &u32| {
        counts.iter().filter(|(tokens, chunks)| tokens.div_ceil(*interval) == *chunks).count()
    };
    (1..=256).rev().max_by_key(fits).filter(|interval| 10 * fits(interval) >= 9 * counts.len())
}

impl<'a> Player<'a> {
    fn new(requests: &'a [Timed]) -> Self {
        let zero = requests.iter().map(|it| it.start).fold(f64::MAX, f64::min);
        let events = |(number, it): (usize, &'a Timed)| {
            let times = [0.0]
                .into_iter()
                .chain(it.chunks.iter().copied())
                .chain([it.duration.unwrap_or(0.0)]);
            times.enumerate().map(move |(event, ms)| (it.start - zero + ms, number, event))
        };
        let mut events: Vec<_> = requests.iter().enumerate().flat_map(events).collect();
        events.sort_by(|a, b| a.0.total_cmp(&b.0));
        let times = |is_meant: &dyn Fn(usize, usize) -> bool| {
            events.iter().filter(|it| is_meant(it.1, it.2)).map(|it| it.0).collect()
        };
        Self {
            starts: times(&|_, event| event == 0),
            ends: times(&|number, event| event > requests[number].chunks.len()),
            is_streamed: requests.iter().any(|it| !it.chunks.is_empty()),
            interval: stream_interval(requests),
            requests,
            zero,
            events,
        }
    }

    fn play(&self, explainer: &mut Explainer<usize>, mut take: impl FnMut(Statement<usize>)) {
        let (mut tickets, mut now) = (vec![0; self.requests.len()], 0.0);
        for &(at, number, event) in &self.events {
            let quiet_from = now + QUIET_MS;
            while now + TICK_MS < at {
                now = if now < quiet_from { now + TICK_MS } else { at - TICK_MS / 2.0 };
                explainer.advance(now, false, || ()).into_iter().for_each(&mut take);
            }
            if event == 0 {
                tickets[number] = explainer.open(number);
            }
            explainer.tell(tickets[number], at, self.event(&self.requests[number], event));
        }
        explainer.advance(now + QUIET_MS, true, || ()).into_iter().for_each(take);
    }

    /// A request that failed before any output is taken to be like the others.
    fn streams(&self, request: &Timed) -> bool {
        !request.chunks.is_empty() || (self.is_streamed && request.outcome != Outcome::Ok)
    }

    fn event(&self, request: &Timed, event: usize) -> Event {
        let bytes = |tokens: Option<u32>| f64::from(tokens.unwrap_or(0)) * BYTES_PER_TOKEN;
        let (usage, chunks) = (request.usage, request.chunks.len());
        if event == 0 {
            let size = bytes(usage.input_tokens);
            let prompt = Prompt {
                age: 0.0,
                size,
                shared: bytes(usage.cached_tokens).min(size),
                has_more: usage.input_tokens.is_none(),
            };
            let model = request.model.as_deref().unwrap_or(UNKNOWN_MODEL).into();
            return Event::Asked(Box::new(Asked {
                model,
                prompt,
                sequences: 1,
                streams: self.streams(request) && !request.lacks_chunks,
            }));
        }
        if event > chunks {
            let fate = match request.outcome {
                Outcome::Ok => Fate::Served,
                Outcome::Rejected | Outcome::Overloaded => Fate::Refused,
                _ if request.duration.is_none() => Fate::Refused,
                _ => Fate::Cut,
            };
            return Event::Ended(Ended { fate, input_tokens: usage.input_tokens });
        }
        // Without an interval, the tokens after the first are spread evenly.
        let later = usage.output_tokens.map_or(0, |all| all as usize).max(chunks) - 1;
        let made = |chunk: usize| match self.interval {
            Some(interval) => (chunk * interval as usize).min(later),
            None => chunk * later / (chunks - 1),
        };
        let tokens = if event == 1 { 1 } else { made(event - 1) - made(event - 2) };
        Event::Chunk(Chunk {
            tokens: tokens.clamp(1, u16::MAX.into()) as u16,
            sequences: 1,
            ..Chunk::default()
        })
    }

    fn record(&self, statement: &Statement<usize>) -> Record {
        let id_of =
            |number: &usize| self.requests[*number].id.clone().unwrap_or(number.to_string());
        let request = &self.requests[statement.request.tag];
        let time = |ms: f64| Time::to_the_microsecond(UNIX_EPOCH + from_millis(request.start + ms));
        let start = request.start - self.zero;
        let until_start = |times: &[f64]| times.partition_point(|at| *at <= start);
        let sequences: Vec<_> = sequence(request).into_iter().collect();
        let mut record = Record {
            v: LOG_VERSION,
            start: time(0.0),
            end: request.duration.map(time),
            protocol: "imported".into(),
            model: request.model.clone(),
            stream: self.streams(request),
            status: request.status,
            unmeasured: (self.is_streamed && request.lacks_chunks)
                .then_some(Unmeasured::NotRecorded),
            request_id: Some(id_of(&statement.request.tag)),
            outcome: request.outcome,
            error: match request.outcome {
                Outcome::Unreachable => Some("the benchmark could not connect".into()),
                Outcome::Timeout => Some("the benchmark stopped waiting".into()),
                outcome => (outcome.is_error() && request.status.is_none())
                    .then(|| "the benchmark recorded an error".into()),
            },
            duration_ms: request.duration.map(to_the_microsecond),
            upstream_wait_ms: Some(0.0),
            ttft_ms: sequences.first().and_then(|it| it.ttft_ms),
            in_flight_at_start: until_start(&self.starts)
                .saturating_sub(until_start(&self.ends) + 1) as u64,
            usage: (request.outcome == Outcome::Ok).then_some(request.usage),
            input_tokens: request.usage.input_tokens,
            input_token_source: request.usage.input_tokens.map(|_| TokenSource::Server),
            sequences_requested: 1,
            sequences,
            ..Record::default()
        };
        statement.write_into(&mut record, start, id_of);
        record
    }
}

fn sequence(request: &Timed) -> Option<SequenceRecord> {
    let (first, last) = request.chunks.first().zip(request.chunks.last())?;
    let (chunks, stated) =
        (request.chunks.len() as u64, request.usage.output_tokens.map(u64::from));
    let later_tokens = stated.unwrap_or(chunks).saturating_sub(1) as f64;
    let has_pace = request.outcome == Outcome::Ok && chunks > 1 && later_tokens > 0.0;
    let gaps = request.chunks.windows(2).map(|pair| pair[1] - pair[0]);
    Some(SequenceRecord {
        ttft_ms: Some(to_the_microsecond(*first)),
        tpot_ms: has_pace.then(|| to_the_microsecond((last - first) / later_tokens)),
        max_gap_ms: gaps.reduce(f64::max).map(to_the_microsecond),
        tokens_per_chunk: stated
            .filter(|_| has_pace)
            .map(|_| (100.0 * later_tokens / (chunks - 1) as f64).round() / 100.0),
        output_tokens: stated.or(Some(chunks)),
        token_source: Some(if stated.is_some() {
            TokenSource::Server
        } else {
            TokenSource::Chunks
        }),
        chunks,
        ..SequenceRecord::default()
    })
}
