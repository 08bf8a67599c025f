//! Puts rows in the order of their arrivals, and links each turn of a session to the one whose reply it waited for.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::{Duration, SystemTime};

use anyhow::Result;

use super::prompts::{self, Prompts};
use super::rows::{MOST_TOKENS, Row};
use super::text::Passage;
use super::{DEFAULT_TOKENS, MOST_SEQUENCES};
use record::{Outcome, Record};

/// A log is in the order of its requests' ends. This many rows are held to sort it by their starts.
const SORTED_ROWS: usize = 32_768;
/// A turn that comes more requests than this after its chain's first begins a chain of its own.
const LINKED_TURNS: usize = 16_384;

pub struct RecordedTurn {
    pub record: Record,
    /// As it was recorded, from the first request.
    pub start: Duration,
    /// It is due this long after the reply before it. Without one, it is due at its start or at that reply, whichever
    /// is later.
    pub pause: Option<Duration>,
    pub prompt: Vec<Passage>,
    /// The mean length of the replies that succeeded, in the rows up to a little after this one.
    usual_output: u32,
}

impl RecordedTurn {
    pub fn sequences(&self) -> u32 {
        self.record.sequences_requested.clamp(1, MOST_SEQUENCES)
    }

    /// The output tokens to ask for in each sequence.
    pub fn limit(&self) -> u32 {
        let made = self.record.total_output_tokens().unwrap_or(0).div_ceil(self.sequences().into());
        let made = made.min(MOST_TOKENS.into()) as u32;
        match self.record.outcome {
            Outcome::Ok if made > 0 => made,
            // It had more to come. Clients allow far more than they get, so its `max_tokens` only caps our guess.
            _ => {
                let allowed = self.record.max_tokens.filter(|most| *most > made);
                (2 * made).max(self.usual_output).min(allowed.unwrap_or(u32::MAX))
            }
        }
    }

    pub fn gives_up_after(&self) -> Option<Duration> {
        self.record
            .duration_ms
            .filter(|_| self.record.outcome == Outcome::Cancelled)
            .map(record::from_millis)
    }
}

/// Never empty. Each turn waits for the one before it.
pub type Chain = Vec<RecordedTurn>;

#[derive(Default)]
pub struct Notes {
    left_out: u64,
    sized_by_bytes: u64,
    without_size: u64,
    out_of_order: u64,
}

impl Notes {
    /// Where the chains differ from their original.
    pub fn in_words(&self) -> Vec<String> {
        let notes = [
            (
                self.left_out,
                "were refused, failed in the trace or generated nothing, and are left out",
            ),
            (
                self.sized_by_bytes,
                "have no input count, so the request's size stands in, at four bytes a token",
            ),
            (self.without_size, "have neither an input count nor a size, so --input-len stands in"),
            (
                self.out_of_order,
                "lie too far out of order to be sent on time; sort the file by start",
            ),
        ];
        let note =
            |(count, what)| (count > 0).then(|| format!("note: {count} recorded requests {what}"));
        notes.into_iter().filter_map(note).collect()
    }
}

pub struct Chains<R> {
    rows: std::iter::Fuse<R>,
    /// It ends after so many turns, or with the first that starts so late.
    pub most_turns: u64,
    pub until: Duration,
    pub default_tokens: u64,
    pub notes: Notes,
    sorted: BTreeMap<(SystemTime, u64), Box<Row>>,
    read: u64,
    /// The first start and the latest.
    times: Option<[SystemTime; 2]>,
    taken: u64,
    /// The sequences that have succeeded, and their tokens.
    succeeded: u64,
    succeeded_tokens: u64,
    prompts: Prompts,
    linked: VecDeque<Chain>,
    linked_turns: usize,
    /// How many chains have been handed on, and the number of each session's latest that has not.
    handed_on: usize,
    by_session: HashMap<String, usize>,
}

impl<R: Iterator<Item = Result<Row>>> Chains<R> {
    pub fn new(rows: R) -> Self {
        let (notes, sorted, prompts, linked, by_session) = Default::default();
        Self {
            rows: rows.fuse(),
            most_turns: u64::MAX,
            until: Duration::MAX,
            default_tokens: DEFAULT_TOKENS.into(),
            notes,
            sorted,
            read: 0,
            times: None,
            taken: 0,
            succeeded: 0,
            succeeded_tokens: 0,
            prompts,
            linked,
            linked_turns: 0,
            handed_on: 0,
            by_session,
        }
    }

    pub fn next_chain(&mut self) -> Result<Option<Chain>> {
        while self.linked.front().is_none_or(|chain| {
            chain[0].record.session.is_some() && self.linked_turns < LINKED_TURNS
        }) && let Some(turn) = self.next_turn()?
        {
            self.link(turn);
        }
        let Some(chain) = self.linked.pop_front() else { return Ok(None) };
        if let Some(session) = chain[0]
            .record
            .session
            .as_ref()
            .filter(|it| self.by_session.get(*it) == Some(&self.handed_on))
        {
            self.by_session.remove(session);
        }
        self.handed_on += 1;
        self.linked_turns -= chain.len();
        Ok(Some(chain))
    }

    fn link(&mut self, mut turn: RecordedTurn) {
        self.linked_turns += 1;
        let number = turn.record.session.as_ref().and_then(|session| self.by_session.get(session));
        if let Some(chain) = number.and_then(|number| self.linked.get_mut(number - self.handed_on))
            && let Some(last) = chain.last()
        {
            let since = turn.record.start.0.duration_since(last.record.ended()).ok();
            // A turn that began before the last had ended did not wait for it.
            if turn.pause.is_some() || since.is_some() {
                turn.pause = turn.pause.or(since.filter(|_| last.record.duration_ms.is_some()));
                return chain.push(turn);
            }
        }
        self.by_session.extend(
            turn.record
                .session
                .clone()
                .map(|session| (session, self.handed_on + self.linked.len())),
        );
        self.linked.push_back(vec![turn]);
    }

    fn next_turn(&mut self) -> Result<Option<RecordedTurn>> {
        if self.taken >= self.most_turns {
            return Ok(None);
        }
        while self.sorted.len() < SORTED_ROWS
            && let Some(row) = self.rows.next().transpose()?
        {
            self.read += 1;
            if let Some(tokens) =
                row.record.total_output_tokens().filter(|_| row.record.outcome == Outcome::Ok)
            {
                self.succeeded += u64::from(row.record.sequences_requested.max(1));
                self.succeeded_tokens += tokens.min(MOST_TOKENS.into());
            }
            match is_generation(&row.record) {
                true => _ = self.sorted.insert((row.record.start.0, self.read), Box::new(row)),
                false => self.notes.left_out += 1,
            }
        }
        let Some(((start, _), mut row)) = self.sorted.pop_first() else { return Ok(None) };
        let [first, latest] = self.times.get_or_insert([start; 2]);
        self.notes.out_of_order += u64::from(start < *latest);
        *latest = start.max(*latest);
        let start = latest.duration_since(*first).unwrap_or_default();
        if start >= self.until {
            self.most_turns = 0;
            return Ok(None);
        }
        let tokens = row.record.prompt_tokens();
        self.notes.without_size += u64::from(tokens.is_none());
        self.notes.sized_by_bytes +=
            u64::from(tokens.is_some() && row.record.input_tokens.is_none());
        let prompt = self.prompts.next(
            self.taken,
            &row,
            tokens.unwrap_or(self.default_tokens).clamp(1, MOST_TOKENS.into()),
        );
        if row.is_addition {
            row.record.input_tokens = prompts::length(&prompt).try_into().ok();
        }
        self.taken += 1;
        let usual_output = self
            .succeeded_tokens
            .checked_div(self.succeeded)
            .map_or(DEFAULT_TOKENS, |mean| mean.max(1) as u32);
        Ok(Some(RecordedTurn { record: row.record, start, pause: row.pause, prompt, usual_output }))
    }
}

fn is_generation(record: &Record) -> bool {
    let dialect = tokenclock_core::dialect::by_name(&record.protocol);
    record.outcome != Outcome::Rejected && dialect.is_none_or(|it| it.operation.continues_text())
}

#[cfg(test)]
mod tests {
    use super::super::{Writer, rows};
    use super::*;

    /// For each turn: its start and its pause in ms, its tokens, and how many of them the turn before had.
    type Seen = (u128, Option<u128>, usize, usize);

    fn chains(text: &str) -> Vec<Vec<Seen>> {
        let mut chains =
            Chains::new(rows(Box::new(std::io::Cursor::new(text.to_owned())), None).unwrap());
        let describe = |chain: Chain| {
            let mut last = String::new();
            let describe = |turn: &RecordedTurn| {
                let text = Writer { seed: 1, level: 1, tokenizer: None }
                    .write(turn.prompt.iter().copied());
                let shared =
                    text.split(' ').zip(last.split(' ')).take_while(|(a, b)| a == b).count();
                last = text;
                (
                    turn.start.as_millis(),
                    turn.pause.map(|it| it.as_millis()),
                    last.split(' ').count(),
                    shared / 4 * 4,
                )
            };
            chain.iter().map(describe).collect()
        };
        std::iter::from_fn(|| chains.next_chain().unwrap()).map(describe).collect()
    }

    #[test]
    fn a_logged_turn_shares_what_its_prompt_shared_and_not_what_was_cached() {
        let line = |second: u32, tokens: u32, shared: u32| {
            let cache = format!(
                r#"{{"reusable_tokens":{shared},"cached_tokens":0,"source":"server","shared_tokens":{shared},"prompt_tokens":{tokens}}}"#
            );
            format!(
                r#"{{"v":1,"start":"2026-01-02T03:00:0{second}Z","protocol":"openai_chat","stream":true,"path":"/","outcome":"ok","duration_ms":1500,"in_flight_at_start":0,"sequences":[],"input_tokens":{tokens},"session":"s","cache":{cache}}}"#
            ) + "\n"
        };
        let log =
            [line(0, 400, 0), line(2, 600, 400), line(7, 800, 100), line(8, 900, 800)].concat();
        let first =
            vec![(0, None, 400, 0), (2000, Some(500), 600, 400), (7000, Some(3500), 800, 100)];
        let branch = vec![(8000, None, 900, 0)];
        assert_eq!(chains(&log), [first, branch]);
    }

    #[test]
    fn each_trace_gives_its_sessions() {
        let aiperf = r#"{"session_id":"a","timestamp":1000,"input_length":400,"output_length":20}
            {"session_id":"a","delay":2500,"input_length":80,"output_length":5}
            {"session_id":"b","timestamp":1200,"input_length":8,"output_length":5}"#;
        assert_eq!(
            chains(aiperf),
            [vec![(0, None, 400, 0), (2500, Some(2500), 500, 400)], vec![(200, None, 8, 0)]]
        );
        let bailian = r#"{"chat_id":4,"parent_chat_id":-1,"timestamp":2,"input_length":32,"output_length":2,"hash_ids":[7,9]}
            {"chat_id":9,"parent_chat_id":4,"timestamp":3.5,"input_length":48,"output_length":3,"hash_ids":[7,9,3]}"#;
        assert_eq!(chains(bailian), [[(0, None, 32, 0), (1500, None, 48, 32)]]);
        let weka = r#"{"id":"t","block_size":64,"hash_id_scope":"local","requests":[
            {"t":0.0,"type":"s","in":130,"out":9,"hash_ids":[1,2],"api_time":1.0},
            {"t":2.0,"type":"subagent","agent_id":"x","requests":[{"t":0.5,"type":"n","in":64,"out":3,"hash_ids":[8]}]},
            {"t":4.0,"type":"n","in":200,"out":9,"hash_ids":[1,2,3],"think_time":3.0}]}"#;
        assert_eq!(
            chains(weka),
            [vec![(0, None, 130, 0), (4000, Some(3000), 200, 128)], vec![(2500, None, 64, 0)]]
        );
        let guidellm = r#"{"timestamp":0,"input_length":8,"output_length":2,"duration":0.4} {"timestamp":2,"input_length":4,"output_length":2,"duration":1}"#;
        assert_eq!(chains(guidellm), [[(0, None, 8, 0)], [(2000, None, 4, 0)]]);
    }

    #[test]
    fn a_request_that_failed_is_as_long_as_the_others_and_not_as_it_was_allowed() {
        let served = super::super::rows::traced(SystemTime::UNIX_EPOCH, 9, 64).unwrap();
        let mut failed = served.clone();
        (failed.record.outcome, failed.record.max_tokens) =
            (Outcome::Overloaded, Some(i32::MAX as u32));
        (failed.record.usage, failed.record.sequences) = (None, Vec::new());
        let mut chains = Chains::new([failed, served].into_iter().map(Ok));
        assert_eq!(chains.next_chain().unwrap().unwrap()[0].limit(), 64);
    }
}
