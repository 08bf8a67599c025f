//! Feeds an observer by hand, and collects what comes out of the pipeline behind it.

use std::sync::Arc;
use std::time::Duration;

use base::budget::Budget;
use base::config::Config;
use base::time::Stamp;
use http::{HeaderMap, Request, StatusCode};
use record::{Outcome, Record, millis};
use serde_json::{Value, json};
use tokenclock_core::dialect::Dialect;
use tokenclock_core::meter::{Ending, Latency, Sample};
use tokenclock_core::observe::{Observer, Settings};
use tokenclock_core::pipeline::{self, Completed, Event, Feed, Identity, Pipeline, Progress, Sink};

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
pub const STREAM: &str = r#"{"model":"m","stream":true}"#;
pub const DONE: &str = "[DONE]";

pub fn at(ms: impl Into<f64>) -> Stamp {
    Stamp::default() + Duration::from_secs_f64(ms.into() / 1e3)
}

/// Times are in milliseconds.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Found {
    pub records: Vec<Record>,
    pub first_tokens: Vec<f64>,
    pub first_answers: Vec<f64>,
    pub gaps: Vec<f64>,
    pub token_gaps: Vec<(f64, u64)>,
    pub doubtful_token_gaps: u64,
    /// What a tokenizer was given. The rig's own counts words.
    pub prompts: Vec<String>,
    pub texts: Vec<String>,
    pub other_traffic: Vec<Outcome>,
    pub excused: bool,
}

impl Found {
    /// The only record.
    pub fn record(&self) -> &Record {
        assert_eq!(self.records.len(), 1, "{:#?}", self.records);
        &self.records[0]
    }

    /// Checks the members of the only record that `expected` names.
    #[track_caller]
    pub fn assert(&self, expected: Value) -> &Self {
        assert_like(self.record(), &expected);
        self
    }

    #[track_caller]
    pub fn assert_all(&self, expected: Value) {
        assert_like(&self.records, &expected);
    }
}

impl Sink for Found {
    type Notes = ();

    fn samples(&mut self, _: &mut pipeline::Request<()>, samples: &[Sample], _: u64) {
        for sample in samples {
            let (each, count) = (millis(sample.each()), sample.count);
            match (sample.of, sample.is_doubtful) {
                (Latency::FirstToken, _) => self.first_tokens.push(each),
                (Latency::FirstAnswer, _) => self.first_answers.push(each),
                (Latency::ChunkGap, _) => self.gaps.extend(vec![each; count as usize]),
                (Latency::TokenGap(_), is_doubtful) => {
                    self.token_gaps.push((each, count.into()));
                    self.doubtful_token_gaps += u64::from(is_doubtful) * u64::from(count);
                }
            }
        }
    }

    fn completed(&mut self, _: &mut pipeline::Request<()>, completed: Completed) {
        match completed.is_generation {
            true => self.records.push(completed.record),
            false => self.other_traffic.push(Outcome::Ok),
        }
    }

    fn traffic(&mut self, event: Event) {
        if let Event::OtherTraffic(outcome, _) = event {
            self.other_traffic.push(outcome);
        }
    }
}

#[track_caller]
fn assert_like(found: &impl serde::Serialize, expected: &Value) {
    fn is_like(found: &Value, expected: &Value) -> bool {
        match (found, expected) {
            (Value::Object(found), Value::Object(expected)) => expected
                .iter()
                .all(|(key, value)| found.get(key).is_some_and(|own| is_like(own, value))),
            (Value::Array(found), Value::Array(expected)) => {
                found.len() == expected.len()
                    && found.iter().zip(expected).all(|(a, b)| is_like(a, b))
            }
            (Value::Number(found), Value::Number(expected)) => found.as_f64() == expected.as_f64(),
            _ => found == expected,
        }
    }
    let found = json!(found);
    assert!(is_like(&found, expected), "\nexpected {expected}\n   found {found}");
}

/// How an exchange is set up. It starts at time zero.
#[derive(Clone, Default)]
pub struct Setup {
    pub config: Config,
    pub tokenizes: bool,
    pub headers: Vec<(&'static str, &'static str)>,
    pub dialect: Option<&'static Dialect>,
}

impl Setup {
    pub fn with_tokenizer() -> Self {
        Self { tokenizes: true, ..Self::default() }
    }

    pub fn open(&self, method: &str, path: &str) -> Rig {
        let mut config = self.config.clone();
        config.tokenizer = self.tokenizes.then(Default::default);
        config.explain.enabled = false;
        let budget = Budget::new(config.limits.memory.bytes());
        let settings = Arc::new(Settings::new(&config, &budget).unwrap());
        let pipeline = Pipeline::new(Arc::new(config), Identity::default(), Found::default());
        let feed = Arc::<Feed>::default();
        let (mut head, ()) =
            Request::builder().method(method).uri(path).body(()).unwrap().into_parts();
        head.headers = header_map(&self.headers);
        let observer = match self.dialect {
            None => Observer::new(&settings, &feed, &head, at(0).into()),
            dialect => Observer::with_dialect(dialect, &settings, &feed, &head, at(0).into()),
        };
        Rig { observer, budget, feed, pipeline, now: at(0) }
    }

    pub fn post(&self, path: &str, body: impl AsRef<[u8]>) -> Rig {
        let mut rig = self.open("POST", path);
        rig.observer.request_data(body.as_ref(), at(0));
        rig.observer.request_end();
        rig.observer.catch_up();
        rig
    }

    /// Starts a gRPC call whose reply has begun.
    pub fn call(mut self, path: &str) -> Rig {
        self.headers.push(("content-type", "application/grpc"));
        let mut rig = self.open("POST", path);
        rig.head(200, &self.headers);
        rig
    }
}

pub fn header_map(headers: &[(&str, &str)]) -> HeaderMap {
    headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
}

pub struct Rig {
    pub observer: Observer,
    pub budget: Arc<Budget>,
    feed: Arc<Feed>,
    pipeline: Pipeline<Found>,
    now: Stamp,
}

impl Rig {
    pub fn head(&mut self, status: u16, headers: &[(&str, &str)]) -> &mut Self {
        self.observer.reply_head(
            StatusCode::from_u16(status).unwrap(),
            &header_map(headers),
            self.now,
        );
        self
    }

    pub fn typed(&mut self, content_type: &str) -> &mut Self {
        self.head(200, &[("content-type", content_type)])
    }

    pub fn bytes(&mut self, ms: impl Into<f64>, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.now = at(ms);
        self.observer.reply_data(bytes.as_ref(), self.now);
        self.observer.catch_up();
        self
    }

    /// Starts an SSE reply, and sends each payload at its time.
    pub fn events(&mut self, events: &[(u32, impl AsRef<str>)]) -> &mut Self {
        self.typed("text/event-stream");
        for (ms, data) in events {
            self.bytes(*ms, format!("data: {}\n\n", data.as_ref()));
        }
        self
    }

    pub fn so_far(&mut self) -> Found {
        self.observer.catch_up();
        for mut event in self.feed.take(Vec::new()) {
            self.tokenize(&mut event);
            self.pipeline.handle(event);
        }
        self.pipeline.sink.clone()
    }

    /// Stands in for the driver's tokenizers.
    fn tokenize(&mut self, event: &mut Event) {
        let found = &mut self.pipeline.sink;
        match event {
            Event::Request(_, Progress::Asked(_, asked)) => {
                found
                    .prompts
                    .extend(asked.prompt.take().and_then(|it| it.texts()).into_iter().flatten());
            }
            Event::Request(_, Progress::Measured(measurement)) => measurement.tokenize(|text| {
                found.texts.push(text.into());
                Some(text.split_whitespace().count() as u64)
            }),
            Event::Request(_, Progress::Unfollowed) => found.excused = true,
            _ => {}
        }
    }

    /// Ends the body in good order, at the time of its last bytes.
    pub fn end(&mut self) -> Found {
        self.end_call(0)
    }

    pub fn end_call(&mut self, status: u32) -> Found {
        self.observer
            .reply_end(Some(&header_map(&[("grpc-status", &status.to_string())])), self.now);
        self.so_far()
    }

    pub fn stop(&mut self, ms: u32, ending: Ending) -> Found {
        self.observer.end(ending, at(ms));
        self.so_far()
    }
}

pub fn post(path: &str, body: &str) -> Rig {
    Setup::default().post(path, body)
}

/// A whole streamed exchange.
pub fn streamed(path: &str, body: &str, events: &[(u32, impl AsRef<str>)]) -> Found {
    post(path, body).events(events).end()
}

/// A whole exchange whose JSON reply arrives after 500 ms, with a tokenizer at hand.
pub fn unary(path: &str, body: &str, reply: &str) -> Found {
    Setup::with_tokenizer().post(path, body).typed("application/json").bytes(500, reply).end()
}

/// A chat event for choice 0.
pub fn delta(delta: &str) -> String {
    format!(r#"{{"choices":[{{"index":0,"delta":{delta}}}]}}"#)
}

pub fn content(text: &str) -> String {
    delta(&json!({"content": text}).to_string())
}

pub fn usage(input: u32, output: u32) -> String {
    json!({"choices": [], "usage": {"prompt_tokens": input, "completion_tokens": output}})
        .to_string()
}
