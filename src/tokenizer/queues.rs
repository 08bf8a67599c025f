//! Runs tokenizers on bounded queues, off the forwarding threads. Traffic never waits for a count.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, SyncSender, TrySendError};
use std::time::Duration;

use anyhow::Result;

use super::Tokenizer;
use base::budget::{Budget, Lease};
use base::config::Config;
use proxy::runtime::clock;
use record::TokenSource;
use tokenclock_core::dialect::Prompt;
use tokenclock_core::meter::Measurement;

/// Its argument is false if the queue was full. It then runs on the caller's thread, and must not count anything.
type Task = Box<dyn FnOnce(bool) + Send>;

pub struct TokenizerQueues {
    default: Option<Arc<Tokenizer>>,
    by_model: HashMap<String, Arc<Tokenizer>>,
    budget: Arc<Budget>,
    /// Apart from the outputs, so that one huge prompt delays no record.
    prompts: SyncSender<Task>,
    outputs: SyncSender<Task>,
    skipped: Arc<AtomicU64>,
    /// A count that would start later than this is skipped.
    patience: Duration,
}

/// The counting that is under way for one request.
pub struct Counting {
    tokenizer: Arc<Tokenizer>,
    /// Receives the prompt's count, which is `None` if it has no text. Once the `Arc` is dropped, a count that has not begun is skipped.
    input: Option<(Receiver<Option<u64>>, Arc<()>)>,
}

impl TokenizerQueues {
    pub fn for_config(config: &Config, budget: &Arc<Budget>) -> Result<Option<Self>> {
        let mut loaded: HashMap<&str, Arc<Tokenizer>> = HashMap::new();
        for source in config.tokenizer.iter().chain(config.tokenizers.values()) {
            if config.measure && !loaded.contains_key(&**source) {
                loaded.insert(source, Arc::new(Tokenizer::load(source)?));
            }
        }
        if loaded.is_empty() {
            return Ok(None);
        }
        let get = |source: &String| loaded.get(&**source).cloned();
        let by_model = config
            .tokenizers
            .iter()
            .filter_map(|(model, source)| Some((model.clone(), get(source)?)));
        let default = config.tokenizer.as_ref().and_then(get);
        let (capacity, patience) = (config.limits.tokenizer_queue, config.timeouts.tokenizer.0);
        Self::new(default, by_model.collect(), capacity, patience, budget).map(Some)
    }

    pub fn new(
        default: Option<Arc<Tokenizer>>,
        by_model: HashMap<String, Arc<Tokenizer>>,
        capacity: usize,
        patience: Duration,
        budget: &Arc<Budget>,
    ) -> Result<Self> {
        Ok(Self {
            default,
            by_model,
            budget: Arc::clone(budget),
            prompts: queue("count-prompts", capacity)?,
            outputs: queue("count-outputs", capacity)?,
            skipped: Arc::default(),
            patience,
        })
    }

    pub fn skipped(&self) -> u64 {
        self.skipped.load(Relaxed)
    }

    /// Starts on the prompt at once, so that it need not be kept. `None` if the model has no tokenizer.
    pub fn begin(&self, model: Option<&str>, prompt: Option<Prompt>) -> Option<Counting> {
        let tokenizer =
            model.and_then(|model| self.by_model.get(model)).or(self.default.as_ref())?;
        let input = prompt.map(|prompt| self.count_prompt(Arc::clone(tokenizer), prompt));
        Some(Counting { tokenizer: Arc::clone(tokenizer), input })
    }

    fn count_prompt(
        &self,
        tokenizer: Arc<Tokenizer>,
        prompt: Prompt,
    ) -> (Receiver<Option<u64>>, Arc<()>) {
        let ((sender, receiver), wanted) = (mpsc::sync_channel(1), Arc::new(()));
        let is_wanted = Arc::downgrade(&wanted);
        let mut lease = Lease::new(&self.budget);
        // A JSON prompt is charged to the budget already.
        let has_room = matches!(prompt, Prompt::Json(_)) || lease.cover(prompt.size());
        let task = move |is_queued: bool| {
            let _lease = lease;
            if !is_queued || is_wanted.strong_count() == 0 {
                return;
            }
            let Some(texts) = prompt.texts() else {
                _ = sender.send(None);
                return;
            };
            if let count @ Some(_) = texts.iter().map(|text| count_safely(&tokenizer, text)).sum() {
                _ = sender.send(count);
            }
        };
        if has_room {
            submit(&self.prompts, Box::new(task));
        }
        (receiver, wanted)
    }

    /// Adds what can be counted in time, and calls `publish` exactly once.
    pub fn finish(
        &self,
        counting: Counting,
        mut measurement: Measurement,
        publish: impl FnOnce(Measurement) + Send + 'static,
    ) {
        let deadline = clock::now() + self.patience;
        let skipped = Arc::clone(&self.skipped);
        let task = move |is_queued: bool| {
            let has_time = is_queued && clock::now() < deadline;
            let skip = || _ = skipped.fetch_add(1, Relaxed);
            measurement.tokenize(|text| {
                let count = has_time.then(|| count_safely(&counting.tokenizer, text)).flatten();
                if count.is_none() {
                    skip();
                }
                count
            });
            let figures = &mut measurement.figures;
            if let Some((input, _)) =
                counting.input.as_ref().filter(|_| figures.input_tokens.is_none())
            {
                let wait = if has_time { deadline.since(clock::now()) } else { Duration::ZERO };
                let count = input.recv_timeout(wait).inspect_err(|_| skip());
                let count = count.ok().flatten().and_then(|count| count.try_into().ok());
                figures.input_tokens = count;
                figures.input_token_source = count.map(|_| TokenSource::Tokenizer);
            }
            publish(measurement);
        };
        submit(&self.outputs, Box::new(task));
    }

    /// Waits until the requests that have ended are published. Counts that are overdue take no time.
    pub fn flush(&self) {
        let (done, wait) = mpsc::channel();
        if self.outputs.send(Box::new(move |_| _ = done.send(()))).is_ok() {
            _ = wait.recv();
        }
    }
}

fn count_safely(tokenizer: &Tokenizer, text: &str) -> Option<u64> {
    catch_unwind(AssertUnwindSafe(|| tokenizer.count(text))).ok()?
}

fn queue(name: &str, capacity: usize) -> Result<SyncSender<Task>> {
    let (sender, receiver) = mpsc::sync_channel::<Task>(capacity);
    proxy::runtime::threads::spawn_background(name, receiver, |task| task(true))?;
    Ok(sender)
}

fn submit(queue: &SyncSender<Task>, task: Task) {
    if let Err(TrySendError::Full(task) | TrySendError::Disconnected(task)) = queue.try_send(task) {
        task(false);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tokenclock_core::dialect::{Ask, Content, Fact, Sort, Text, TextSize, Tokens};
    use tokenclock_core::meter::{Ending, Meter, Tolerance};

    const WORDS: &str = r#"{"pre_tokenizer":{"type":"Whitespace"},
        "model":{"type":"WordLevel","vocab":{"?":0},"unk_token":"?"}}"#;

    fn one_chunk_of_three_words(budget: &Arc<Budget>) -> Measurement {
        let at = base::time::Stamp::default().into();
        let index = 0;
        let mut meter = Meter::new(at, 1, Tolerance::default());
        meter.asked(&Ask { stream: true, ..Ask::default() });
        meter.keep_text(100, budget);
        meter.apply(Fact::Text { index, text: Text::Plain(b"one two three") }, at);
        meter.apply(
            Fact::Output {
                index,
                content: Content::Shown(Sort::Text, TextSize::default()),
                tokens: Tokens::Unstated,
            },
            at,
        );
        meter.finish(Ending::Marked, at, true)
    }

    #[test]
    fn a_full_queue_falls_back_to_chunks_without_waiting() {
        let budget = Budget::new(0);
        let tokenizer = Arc::new(Tokenizer::parse(WORDS.as_bytes()).unwrap());
        let queues =
            TokenizerQueues::new(Some(tokenizer), HashMap::new(), 1, Duration::ZERO, &budget)
                .unwrap();
        let (release, held) = mpsc::channel::<()>();
        // One task keeps the thread busy, and the next fills the queue.
        queues.outputs.send(Box::new(move |_| _ = held.recv())).unwrap();
        queues.outputs.send(Box::new(|_| {})).unwrap();

        let (publish, published) = mpsc::channel();
        let counting = queues.begin(None, None).unwrap();
        queues
            .finish(counting, one_chunk_of_three_words(&budget), move |r| publish.send(r).unwrap());
        let sequence = published.try_recv().unwrap().into_figures().sequences.remove(0);
        assert_eq!(
            (sequence.token_source, sequence.output_tokens),
            (Some(TokenSource::Chunks), Some(1))
        );
        assert_eq!(queues.skipped(), 1);
        drop(release);
    }
}
