//! What the fuzz targets share. Beyond not panicking, each checks that where its input is cut
//! changes nothing.

use std::fmt::Debug;
use std::slice::Chunks;
use std::sync::{Arc, Mutex};

use http::{Request, StatusCode};
use tokenclock::base::budget::Budget;
use tokenclock::base::clock::{Arrival, Stamp};
use tokenclock::config::Config;
use tokenclock::dialect::Prompt;
use tokenclock::meter::{ChunkSamples, Measurement};
use tokenclock::observe::{Description, Observer, Origin, Recorder, Settings, Tracker};
use tokenclock::record::Record;

pub const LIMIT: usize = 600;

/// The first byte chooses the size of the pieces. Returns the result of the uncut input.
pub fn however_cut<T: PartialEq + Debug>(
    data: &[u8],
    parse: impl Fn(Chunks<u8>) -> T,
) -> Option<T> {
    let (size, input) = data.split_first()?;
    let whole = parse(input.chunks(usize::MAX));
    assert_eq!(parse(input.chunks(usize::from(*size) + 1)), whole);
    Some(whole)
}

#[derive(Clone, Default)]
struct Records(Arc<Mutex<(usize, Vec<Record>)>>);

impl Recorder for Records {
    fn open(&self, _: &Origin, _: &Description, _: Stamp) -> Box<dyn Tracker> {
        self.0.lock().expect("no panic").0 += 1;
        Box::new(self.clone())
    }
}

impl Tracker for Records {
    fn describe(&mut self, _: &Description) {}

    fn count_tokens(&mut self, prompt: Option<Prompt>) -> bool {
        prompt.and_then(|prompt| prompt.texts());
        true
    }

    fn chunk(&mut self, _: ChunkSamples, _: Arrival) {}

    fn close(self: Box<Self>, mut measurement: Measurement) {
        measurement.tokenize(|text| Some(text.len() as u64));
        self.0.lock().expect("no panic").1.push(Record {
            start: String::new(),
            end: None,
            ..measurement.into_record()
        });
    }
}

/// Runs one exchange, cut and uncut. Each part is request bytes, or else reply bytes.
pub fn exchange(path: &str, content_type: &str, parts: &[(bool, Vec<u8>)], size: u8) {
    let run = |size: usize| {
        let mut config = Config::default();
        (config.limits.sequences, config.limits.batch) = (8, 4);
        let (settings, records) = (
            Arc::new(Settings::new(&config, &Budget::new(1 << 30), true).expect("valid settings")),
            Records::default(),
        );
        let (head, ()) = Request::post(path)
            .header("content-type", content_type)
            .body(())
            .expect("a valid head")
            .into_parts();
        let mut observer =
            Observer::new(&settings, &(Arc::new(records.clone()) as _), &head, Arrival::default());
        observer.reply_head(StatusCode::OK, &head.headers, Stamp::default());
        for (step, (is_request, bytes)) in (1..).zip(parts) {
            let at = Stamp::from_nanos(step * 30_000_000);
            for piece in bytes.chunks(size) {
                if *is_request {
                    observer.request_data(piece, at)
                } else {
                    observer.reply_data(piece, at)
                }
            }
        }
        observer.reply_end(None, Stamp::from_nanos(1 << 40));
        let (opened, records) = std::mem::take(&mut *records.0.lock().expect("no panic"));
        assert_eq!(opened, records.len(), "every request is recorded exactly once");
        records
    };
    assert_eq!(run(usize::from(size) + 1), run(usize::MAX));
}
