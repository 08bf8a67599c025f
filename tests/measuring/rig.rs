//! Feeds an observer by hand, and collects what it finds.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::{HeaderMap, Request, StatusCode};
use serde_json::{Value, json};
use tokenclock::base::budget::Budget;
use tokenclock::base::clock::{Arrival, Stamp};
use tokenclock::config::Config;
use tokenclock::dialect::{Dialect, Prompt};
use tokenclock::meter::{ChunkSamples, Ending, Measurement};
use tokenclock::observe::{Description, Observer, Origin, Recorder, Settings, Tracker};
use tokenclock::record::{Outcome, Record, millis};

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

    fn add(&mut self, samples: ChunkSamples) {
        self.first_tokens.extend(samples.first_token.map(millis));
        self.first_answers.extend(samples.first_answer.map(millis));
        for (gap, count) in samples.chunk_gaps() {
            self.gaps.extend(std::iter::repeat_n(millis(gap), count as usize));
        }
        self.token_gaps.extend(samples.token_gaps().map(|gap| (millis(gap.each), gap.tokens)));
        self.doubtful_token_gaps += samples.doubtful.token_gaps;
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

#[derive(Clone)]
struct Collector {
    pub found: Arc<Mutex<Found>>,
    tokenizes: bool,
}

impl Recorder for Collector {
    fn open(&self, _: &Origin, _: &Description, _: Stamp) -> Box<dyn Tracker> {
        Box::new(self.clone())
    }

    fn other_traffic(&self, outcome: Outcome) {
        self.found.lock().unwrap().other_traffic.push(outcome);
    }
}

impl Tracker for Collector {
    fn describe(&mut self, _: &Description) {}

    fn count_tokens(&mut self, prompt: Option<Prompt>) -> bool {
        let texts = prompt.filter(|_| self.tokenizes).and_then(|prompt| prompt.texts());
        self.found.lock().unwrap().prompts.extend(texts.into_iter().flatten());
        self.tokenizes
    }

    fn chunk(&mut self, samples: ChunkSamples, _: Arrival) {
        self.found.lock().unwrap().add(samples);
    }

    fn excuse_silence(&mut self) {
        self.found.lock().unwrap().excused = true;
    }

    fn dismiss(self: Box<Self>, _: Measurement) {
        self.other_traffic(Outcome::Ok);
    }

    fn close(self: Box<Self>, mut measurement: Measurement) {
        measurement.last_samples().for_each(|samples| self.found.lock().unwrap().add(samples));
        measurement.tokenize(|text| {
            self.found.lock().unwrap().texts.push(text.into());
            Some(text.split_whitespace().count() as u64)
        });
        // The start is on the wall clock, which is not ours to assert.
        let record = Record { start: String::new(), end: None, ..measurement.into_record() };
        self.found.lock().unwrap().records.push(record);
    }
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
        let budget = Budget::new(self.config.limits.memory.bytes());
        let settings = Arc::new(Settings::new(&self.config, &budget, self.tokenizes).unwrap());
        let collector = Collector { found: Arc::default(), tokenizes: self.tokenizes };
        let (found, recorder) =
            (Arc::clone(&collector.found), Arc::new(collector) as Arc<dyn Recorder>);
        let (mut head, ()) =
            Request::builder().method(method).uri(path).body(()).unwrap().into_parts();
        head.headers = header_map(&self.headers);
        let observer = match self.dialect {
            None => Observer::new(&settings, &recorder, &head, at(0).into()),
            dialect => Observer::with_dialect(dialect, &settings, &recorder, &head, at(0).into()),
        };
        Rig { observer, found, budget, now: at(0) }
    }

    pub fn post(&self, path: &str, body: impl AsRef<[u8]>) -> Rig {
        let mut rig = self.open("POST", path);
        rig.observer.request_data(body.as_ref(), at(0));
        rig.observer.request_end();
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
    pub found: Arc<Mutex<Found>>,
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

    pub fn so_far(&self) -> Found {
        self.found.lock().unwrap().clone()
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
