//! Says what a request got from the prefix cache, and why not more.

use super::prefixes::Kinship;
use super::statement::Statement;
use crate::framing::Section;
use crate::record::{Cache, Miss, Outcome, PartsSource, Record, to_the_microsecond};

/// Caches keep whole blocks, and a reply is not always cached with its prompt. So less than this is no miss.
pub const LEAST_MISS_TOKENS: u64 = 256;

/// `start` is the request's, on the explainer's clock.
pub fn write_into<Tag>(
    record: &mut Record,
    kinship: &Kinship,
    statement: &Statement<Tag>,
    start: f64,
) {
    if let Some(turn) = &kinship.turn {
        (record.session, record.turn) = (Some(turn.session.to_string()), Some(turn.number));
    }
    if record.processed_input_tokens().is_none()
        && !record.has_output()
        && record.outcome != Outcome::Ok
    {
        return;
    }
    if let Some(turn) = &kinship.turn {
        _ = turn.served.set((statement.request.ended_at(), record.engine.clone()));
    }
    record.cache = kinship.is_whole.then(|| cache(record, kinship, statement, start));
}

fn cache<Tag>(record: &Record, kinship: &Kinship, statement: &Statement<Tag>, start: f64) -> Cache {
    let prompt = kinship.prompt;
    let usage = record.usage.unwrap_or_default();
    let counted = usage
        .input_tokens
        .filter(|_| !prompt.has_more)
        .map(|tokens| f64::from(tokens) / prompt.size.max(1.0));
    let tokens_per_byte = counted.unwrap_or(1.0 / statement.bytes_per_token);
    let earlier =
        kinship.earlier.as_ref().and_then(|turn| Some((turn.text_bytes, turn.served.get()?)));
    let earlier_bytes = earlier.map_or(0.0, |(bytes, _)| bytes.min(prompt.size));
    let [whole, shared, reusable] = [prompt.size, prompt.shared, prompt.shared.max(earlier_bytes)]
        .map(|bytes| bytes * tokens_per_byte);

    let account = &statement.request.account;
    let range =
        account.prefill_range_ms.filter(|_| record.engine.is_some()).map(|ms| ms.map(f64::from));
    let inferred = range.and_then(|[hit, miss, doubt]| {
        let extra = account.prefill_work_ms - hit;

        let lost = extra / (miss - hit).max(1e-9);
        (shared == 0.0 || miss - hit > 2.0 * doubt)
            .then(|| if extra > doubt { shared * (1.0 - lost).max(0.0) } else { shared })
    });
    let cached = usage.cached_tokens.map(f64::from).or(inferred);

    let is_much = |tokens: f64| tokens > (LEAST_MISS_TOKENS as f64).max(0.02 * reusable);
    let is_elsewhere = |(_, (_, engine)): (f64, &(f64, Option<String>))| {
        engine.as_ref().zip(record.engine.as_ref()).map(|(a, b)| a != b)
    };
    let miss = earlier.and_then(|earlier| {
        let changed = if kinship.changed_at.is_some() {
            reusable - shared.max(cached.unwrap_or(0.0))
        } else {
            0.0
        };
        let dropped = cached.map_or(0.0, |cached| shared - cached);
        if is_much(changed) && changed >= dropped {
            Some(Miss::PrefixChanged)
        } else {
            is_much(dropped).then(|| {
                if is_elsewhere(earlier) == Some(true) { Miss::OtherEngine } else { Miss::Evicted }
            })
        }
    });
    let got = cached.unwrap_or(shared);
    let prefill = record.engine_ms.map(|work| work.prefill).filter(|ms| *ms > 0.0);
    let cost = |from: f64| {
        statement
            .costs
            .and_then(|costs| costs.prefill_ms(whole - from, from))
            .unwrap_or(whole - from)
    };
    let place = |section| match section {
        Section::Tools => "tools".to_owned(),
        Section::System => "system".to_owned(),
        Section::Message(position) => format!("messages[{position}]"),
    };
    Cache {
        reusable_tokens: reusable as u32,
        cached_tokens: cached.map(|tokens| tokens as u32),
        source: if usage.cached_tokens.is_some() {
            PartsSource::Server
        } else {
            PartsSource::Inferred
        },
        changed_at: kinship.changed_at.filter(|_| miss == Some(Miss::PrefixChanged)).map(place),
        idle_ms: earlier.map(|(_, (ended, _))| to_the_microsecond((start - ended).max(0.0))),
        lost_ms: miss.and(prefill).map(|ms| {
            to_the_microsecond(ms * (1.0 - cost(reusable) / cost(got).max(1e-9)).max(0.0))
        }),
        shared_tokens: shared as u32,
        prompt_tokens: whole as u32,
        miss,
    }
}
