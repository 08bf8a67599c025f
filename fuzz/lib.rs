//! What the fuzz targets share. Beyond not panicking, each checks that where its input is cut
//! changes nothing.

use std::fmt::Debug;
use std::slice::Chunks;
use std::sync::Arc;
use std::time::Duration;

use base::budget::Budget;
use base::config::Config;
use base::time::{Arrival, Stamp};
use http::{Request, StatusCode};
use record::Record;
use tokenclock_core::meter::Sample;
use tokenclock_core::observe::{Observer, Settings};
use tokenclock_core::pipeline::{self, Completed, Event, Feed, Identity, Pipeline, Progress, Sink};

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

struct Records(Vec<Record>);

impl Sink for Records {
    type Notes = ();

    fn samples(&mut self, _: &mut pipeline::Request<()>, _: &[Sample], _: u64) {}

    fn completed(&mut self, _: &mut pipeline::Request<()>, completed: Completed) {
        self.0.push(completed.record);
    }
}

/// Takes what `feed` holds through a pipeline, with a tokenizer that counts bytes.
fn records(config: Config, feed: &Feed) -> Vec<Record> {
    let mut pipeline = Pipeline::new(Arc::new(config), Identity::default(), Records(Vec::new()));
    let mut opened = 0;
    for mut event in feed.take(Vec::new()) {
        match &mut event {
            Event::Request(_, Progress::Started(_)) => opened += 1,
            Event::Request(_, Progress::Asked(_, asked)) => {
                asked.prompt.take().and_then(|prompt| prompt.texts());
            }
            Event::Request(_, Progress::Measured(it)) => {
                it.tokenize(|text| Some(text.len() as u64))
            }
            _ => {}
        }
        pipeline.handle(event);
    }
    pipeline
        .set_time(Stamp::from_nanos(1 << 41), std::time::UNIX_EPOCH + Duration::from_secs(1 << 30));
    pipeline.explain(true);
    assert_eq!(opened, pipeline.sink.0.len(), "every request is recorded exactly once");
    pipeline.sink.0
}

/// Runs one exchange, cut and uncut. Each part is request bytes, or else reply bytes.
pub fn exchange(path: &str, content_type: &str, parts: &[(bool, Vec<u8>)], size: u8) {
    let run = |size: usize| {
        let mut config = Config::default();
        (config.limits.sequences, config.limits.batch) = (8, 4);
        config.tokenizer = Some(Default::default());
        let settings = Settings::new(&config, &Budget::new(1 << 30)).expect("valid settings");
        let feed = Arc::<Feed>::default();
        let (head, ()) = Request::post(path)
            .header("content-type", content_type)
            .body(())
            .expect("a valid head")
            .into_parts();
        let mut observer = Observer::new(&Arc::new(settings), &feed, &head, Arrival::default());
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
        records(config, &feed)
    };
    assert_eq!(run(usize::from(size) + 1), run(usize::MAX));
}
