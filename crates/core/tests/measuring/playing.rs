//! Plays exchanges through observers and a pipeline, on a clock of our own.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use base::budget::Budget;
use base::config::Config;
use base::time::Arrival;
use http::{Request, StatusCode};
use record::{Record, millis};
use tokenclock_core::meter::Ending;
use tokenclock_core::observe::{Observer, Settings};
use tokenclock_core::pipeline::{Feed, Identity, Pipeline};

use crate::rig::{CHAT, Found, at, header_map};

/// Times are milliseconds from the start of the run.
#[derive(Clone)]
pub struct Exchange {
    pub id: String,
    pub path: &'static str,
    pub headers: Vec<(&'static str, String)>,
    pub start: f64,
    pub body: String,
    /// When the body has all arrived, if that is later than its start.
    pub uploaded: f64,
    pub status: u16,
    pub reply_headers: Vec<(&'static str, &'static str)>,
    pub writes: Vec<(f64, String)>,
    /// When its client leaves.
    pub gives_up: Option<f64>,
    /// The spans in which tokenclock reads nothing. The kernel merges what comes meanwhile, and keeps the last stamp.
    pub freezes: Vec<Range<f64>>,
}

impl Exchange {
    pub fn new(id: &str, start: f64, body: impl ToString) -> Self {
        Self {
            id: id.into(),
            path: CHAT,
            headers: Vec::new(),
            start,
            body: body.to_string(),
            uploaded: start,
            status: 200,
            reply_headers: Vec::new(),
            writes: Vec::new(),
            gives_up: None,
            freezes: Vec::new(),
        }
    }

    pub fn event(&mut self, ms: f64, data: impl std::fmt::Display) {
        self.writes.push((ms, format!("data: {data}\n\n")));
    }

    /// When a write is read, and the window that it is then known to lie in.
    fn read(&self, written: f64) -> (f64, Arrival) {
        let Some(freeze) = self.freezes.iter().find(|freeze| freeze.contains(&written)) else {
            return (written, at(written).into());
        };
        let last = self
            .writes
            .iter()
            .map(|(ms, _)| *ms)
            .filter(|ms| freeze.contains(ms))
            .fold(written, f64::max);
        // A socket that has had no read knows of no instant at which it was empty.
        let is_first = self.writes.first().is_some_and(|(ms, _)| freeze.contains(ms));
        (
            freeze.end,
            Arrival { earliest: at(if is_first { 0.0 } else { freeze.start }), latest: at(last) },
        )
    }

    fn end(&self) -> f64 {
        self.gives_up
            .unwrap_or_else(|| self.writes.last().map_or(self.uploaded, |(ms, _)| self.read(*ms).0))
    }
}

pub fn play(exchanges: &[Exchange]) -> BTreeMap<String, Record> {
    let mut config = Config::default();
    config.labels.headers.insert("tenant".into(), "x-tenant".into());
    let settings = Arc::new(Settings::new(&config, &Budget::new(1 << 30)).unwrap());
    let (feed, mut pipeline) = (
        Arc::<Feed>::default(),
        Pipeline::new(Arc::new(config), Identity::default(), Found::default()),
    );
    // A step is the start, the body, a write, or the end.
    let steps = |(number, it): (usize, &Exchange)| {
        let times = [it.start, it.uploaded]
            .into_iter()
            .chain(it.writes.iter().map(|(ms, _)| it.read(*ms).0))
            .chain([it.end()]);
        times.enumerate().map(|(step, ms)| (ms, number, step)).collect::<Vec<_>>()
    };
    let mut steps: Vec<_> = exchanges.iter().enumerate().flat_map(steps).collect();
    steps.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (mut steps, mut observers, mut now) = (steps.into_iter().peekable(), HashMap::new(), 0.0);
    // When the pipeline last ran, which it cannot while the process is frozen.
    let mut last_chance = 0.0;
    while pipeline.sink.records.len() < exchanges.len() {
        now += 80.0;
        while let Some((ms, number, step)) = steps.next_if(|(ms, ..)| *ms <= now) {
            let it = &exchanges[number];
            let observer = observers.entry(number).or_insert_with(|| {
                let (mut head, ()) = Request::post(it.path)
                    .header("x-request-id", &it.id)
                    .body(())
                    .unwrap()
                    .into_parts();
                it.headers.iter().for_each(|(name, value)| {
                    _ = head.headers.insert(*name, value.parse().unwrap())
                });
                Observer::new(&settings, &feed, &head, at(ms).into())
            });
            match step {
                0 => observer.sent_upstream(at(ms)),
                1 => {
                    observer.request_data(it.body.as_bytes(), at(ms));
                    observer.request_end();
                    if it.status == 200 {
                        observer.reply_head(StatusCode::OK, &header_map(&it.reply_headers), at(ms));
                    }
                }
                _ if it.status != 200 => {
                    observer.reply_head(it.status.try_into().unwrap(), &header_map(&[]), at(ms))
                }
                _ if step - 2 < it.writes.len() => {
                    let (written, text) = &it.writes[step - 2];
                    observer.reply_data(text.as_bytes(), it.read(*written).1)
                }
                _ => observer.end(
                    if it.gives_up.is_some() { Ending::ClientLeft } else { Ending::BodyEnded },
                    at(ms),
                ),
            }
            observer.catch_up();
        }
        let known = pipeline.sink.records.len();
        pipeline.set_time(at(now), UNIX_EPOCH + Duration::from_secs_f64(1.8e9 + now / 1e3));
        feed.take(Vec::new()).into_iter().for_each(|event| pipeline.handle(event));
        let is_frozen = exchanges[0].freezes.iter().any(|freeze| freeze.contains(&now));
        if !is_frozen {
            pipeline.explain(false);
        }
        for record in &pipeline.sink.records[known..] {
            let ended = millis(record.ended().duration_since(UNIX_EPOCH).unwrap()) - 1.8e12;
            let waited = last_chance - ended;
            assert!(waited < 5000.0, "a record was still held {waited} ms after its end");
            crate::possible::assert_possible(record);
        }
        last_chance = if is_frozen { last_chance } else { now };
        assert!(
            steps.peek().is_some() || exchanges.iter().any(|it| now < it.end() + 8000.0),
            "a record is missing"
        );
    }
    pipeline
        .sink
        .records
        .into_iter()
        .map(|record| (record.request_id.clone().unwrap(), record))
        .collect()
}
