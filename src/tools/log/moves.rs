//! Finds the turns that went to another replica than the turn before them. No one sidecar can see that.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use base::Generations;
use record::{EngineCosts, Miss, Record, to_the_microsecond, unix_millis};
use tokenclock_core::engine::cache::LEAST_MISS_TOKENS;

/// In each of two generations, which come to about 80 MB.
const MOST_SESSIONS: usize = 1 << 19;
/// By how much a turn may seem to begin before the last one ended, since two hosts' clocks differ.
const SKEW_MS: f64 = 250.0;

#[derive(Clone, Copy)]
struct LastTurn {
    instance: u64,
    end_ms: f64,
    prompt_tokens: u64,
}

/// By the hash of a session and its model.
#[derive(Default)]
pub struct Moves(Generations<u64, LastTurn>);

impl Moves {
    /// Records come in the order of their ends.
    pub fn follow(&mut self, record: &mut Record) {
        let Some((session, prompt_tokens)) =
            record.session.as_ref().zip(record.cache.as_ref().and(record.prompt_tokens()))
        else {
            return;
        };
        let session = FxBuildHasher.hash_one((session, &record.model));
        let turn = LastTurn {
            instance: FxBuildHasher.hash_one(&record.instance),
            end_ms: unix_millis(record.ended()),
            prompt_tokens,
        };
        let Some(last) = self.0.insert_within(MOST_SESSIONS, session, turn) else { return };
        let idle_ms = unix_millis(record.start.0) - last.end_ms;
        // A turn that overlaps the last, or is shorter, may be a subagent's, a compaction or another user's.
        if last.instance != turn.instance
            && idle_ms >= -SKEW_MS
            && prompt_tokens >= last.prompt_tokens
        {
            count_miss(record, last.prompt_tokens, idle_ms.max(0.0));
        }
    }
}

fn count_miss(record: &mut Record, reusable: u64, idle_ms: f64) {
    let (cached, prompt_tokens) = (record.cached_tokens(), record.prompt_tokens().unwrap_or(0));
    let costs = record.engine_costs.as_ref().map(EngineCosts::model);
    let Some(cache) = &mut record.cache else { return };
    // If the client changed its prompt, the last replica would have missed too.
    if reusable.saturating_sub(cached) <= LEAST_MISS_TOKENS
        || matches!(cache.miss, Some(Miss::PrefixChanged | Miss::Rewritten))
    {
        return;
    }
    // Before an engine's costs are known, its prefill is taken to grow with the tokens.
    let work = record
        .engine_ms
        .map(|work| work.prefill / prompt_tokens.saturating_sub(cached).max(1) as f64);
    let modelled = |from: u64| costs.as_ref()?.prompt_ms(prompt_tokens as f64, from as f64, 0.0);
    let lost = modelled(cached).zip(modelled(reusable)).map(|(miss, hit)| miss - hit);
    cache.lost_ms = lost
        .or(work.map(|each| each * (reusable - cached) as f64))
        .map(|ms| to_the_microsecond(ms.max(0.0)));
    (cache.cached_tokens, cache.reusable_tokens) =
        (cached.try_into().ok(), reusable.try_into().ok());
    cache.shared_tokens = cache.shared_tokens.max(cache.reusable_tokens.unwrap_or(0));
    (cache.miss, cache.idle_ms) = (Some(Miss::OtherEngine), Some(to_the_microsecond(idle_ms)));
}
