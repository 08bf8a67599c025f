//! Says what a request got from the prefix cache, and why not more. Each reason needs its evidence, and a
//! miss that has none is `unknown`: chat templates and clients break prefixes in more ways than we can list.

use rustc_hash::FxHashMap;

use super::mix;
use super::sessions::{Comparison, Earlier, Place, Served};
use crate::engine::account::PrefillRange;
use crate::engine::statement::Statement;
use crate::framing::Section;
use record::{Cache, Miss, Outcome, PartsSource, Record, to_the_microsecond};

/// A reply is not always cached with its prompt, and templates end a prompt differently once it has been
/// answered. So a loss of less than this, or of less than the share, is no miss.
pub const LEAST_MISS_TOKENS: u64 = 256;
const LEAST_MISS_SHARE: f64 = 0.02;
/// What a template prints after the last message, which a block may also have to give up.
const TEMPLATE_TOKENS: f64 = 32.0;
/// How far a count of tokens may be off when it is worked out from bytes, as a share of it.
const ERROR_OF_BYTES: f64 = 0.3;
/// The largest block that hybrid models are known to cache by, and the largest that is usual.
const LARGEST_BLOCK: u32 = 2200;
const LARGEST_USUAL_BLOCK: u32 = 1100;
/// The greatest common divisor of so many hits is rarely a multiple of the block size.
const TELLING_HITS: u32 = 3;
/// No cache is taken to hold less text than this: about 32,000 tokens.
const SMALLEST_CACHE_BYTES: f64 = 128_000.0;
/// Running requests take a varying share of the cache, so it may hold this much less than it once did.
const CAPACITY_MARGIN: f64 = 0.7;
/// An engine may have been restarted with a smaller cache, so what it once held counts half after this long.
const CAPACITY_HALF_LIFE_MS: f64 = 3_600_000.0;
const MOST_MODELS: usize = 1024;

/// What each model's hits have shown of its cache.
#[derive(Default)]
pub struct MissJudge(FxHashMap<u64, Evidence>);

#[derive(Default)]
struct Evidence {
    /// The greatest common divisor of the stated hits, and their number.
    divisor: u32,
    hits: u32,
    /// The most text that a prompt has outlasted in the cache, and when that was.
    held_bytes: f64,
    held_at_ms: f64,
}

impl Evidence {
    fn note_stated_hit(&mut self, mut tokens: u32) {
        self.hits = self.hits.saturating_add(u32::from(tokens != self.divisor));
        while tokens > 0 {
            (self.divisor, tokens) = (tokens, self.divisor % tokens);
        }
    }

    /// The most tokens that rounding down to a whole block can lose. While that is in doubt, a request that shows
    /// a cause for its loss is believed, and another is given the benefit of the doubt.
    fn rounding(&self, shows_cause: bool) -> f64 {
        f64::from(match self.hits {
            TELLING_HITS.. => self.divisor.min(LARGEST_BLOCK),
            _ if shows_cause => 0,
            0 => LARGEST_USUAL_BLOCK,
            _ => self.divisor.min(LARGEST_BLOCK),
        })
    }

    fn capacity_bytes(&self, now_ms: f64) -> f64 {
        self.held_bytes * 0.5f64.powf((now_ms - self.held_at_ms).max(0.0) / CAPACITY_HALF_LIFE_MS)
    }

    fn note_outlasted(&mut self, bytes: f64, now_ms: f64) {
        if bytes > self.capacity_bytes(now_ms) {
            (self.held_bytes, self.held_at_ms) = (bytes, now_ms);
        }
    }

    /// Whether the engine has taken in enough other text to have pushed `lost_share` of the earlier turn out.
    fn may_have_displaced(&self, earlier: &Earlier, lost_share: f64, now_ms: f64) -> bool {
        let own = earlier.turn.text_bytes;
        let least = SMALLEST_CACHE_BYTES.max(CAPACITY_MARGIN * self.capacity_bytes(now_ms));
        earlier.bytes_since >= least && earlier.bytes_since - own >= 0.5 * lost_share * own
    }
}

/// A prompt in tokens.
struct Sizes {
    whole: f64,
    /// What the earlier turn had.
    earlier: f64,
    /// What any earlier prompt began with too.
    shared: f64,
    /// `earlier` is the server's own count.
    is_stated: bool,
}

impl Sizes {
    /// Prose and hex have very different numbers of tokens to a byte. So where the earlier turn's count is
    /// known, bytes only divide that count, and the rest of this one.
    fn new(record: &Record, comparison: &Comparison, bytes_per_token: f64) -> Self {
        let prompt = comparison.prompt;
        let stated = record.usage.and_then(|usage| usage.input_tokens).map(f64::from);
        let served =
            comparison.earlier.as_ref().and_then(|it| Some((&it.turn, it.turn.served.get()?)));
        let per_byte = stated
            .filter(|_| !prompt.has_more)
            .map_or(1.0 / bytes_per_token, |all| all / prompt.size.max(1.0));
        let old_bytes = served.map_or(0.0, |(turn, _)| turn.text_bytes.min(prompt.size));
        let old_stated = served.and_then(|(turn, served)| {
            Some(f64::from(served.input_tokens?) * old_bytes / turn.text_bytes.max(1.0))
        });
        let old = old_stated.unwrap_or(old_bytes * per_byte);
        let whole = stated.unwrap_or(old + (prompt.size - old_bytes) * per_byte);
        let earlier = old.min(whole);
        let new_tokens =
            if prompt.has_more { (prompt.size - old_bytes) * per_byte } else { whole - earlier };
        let shared = match prompt.shared - old_bytes {
            ..0.0 => earlier * prompt.shared / old_bytes,
            beyond => earlier + new_tokens * beyond / (prompt.size - old_bytes).max(1.0),
        };
        Self { whole, earlier, shared: shared.min(whole), is_stated: old_stated.is_some() }
    }
}

impl MissJudge {
    /// `start_ms` is the request's, on the explainer's clock.
    pub fn write_into<Tag>(
        &mut self,
        record: &mut Record,
        comparison: &Comparison,
        statement: &Statement<Tag>,
        start_ms: f64,
    ) {
        if let Some(turn) = &comparison.turn {
            (record.session, record.turn) = (Some(turn.session.to_string()), turn.number);
        }
        if record.processed_input_tokens().is_none()
            && !record.has_output()
            && record.outcome != Outcome::Ok
        {
            return;
        }
        if self.0.len() >= MOST_MODELS {
            self.0.clear();
        }
        let evidence = self.0.entry(mix(&record.model)).or_default();
        let usage = record.usage.unwrap_or_default();
        // Of a prompt that is all cached, engines compute the last token again, whatever their blocks.
        let is_in_blocks = |hit: &u32| *hit > 0 && Some(hit.saturating_add(1)) < usage.input_tokens;
        if let Some(hit) = usage.cached_tokens.filter(is_in_blocks) {
            evidence.note_stated_hit(hit);
        }
        record.cache =
            comparison.is_whole.then(|| cache(record, comparison, statement, evidence, start_ms));
        if let Some(turn) = &comparison.turn {
            let before = comparison.earlier.as_ref().and_then(|earlier| earlier.turn.served.get());
            let misses_without_reason = match record.cache.as_ref().and_then(|cache| cache.miss) {
                Some(Miss::Unknown) => true,
                Some(_) => before.is_some_and(|it| it.misses_without_reason),
                None => false,
            };
            let (ended_ms, engine) =
                (statement.request.ended_at.unwrap_or(start_ms), record.engine.clone());
            _ = turn.served.set(Served {
                ended_ms,
                engine,
                input_tokens: usage.input_tokens,
                misses_without_reason,
            });
        }
    }
}

/// From how long the prefill took, if that tells a hit from a miss.
fn inferred_hit<Tag>(record: &Record, statement: &Statement<Tag>, shared: f64) -> Option<f64> {
    let account = &statement.request.account;
    let PrefillRange { hit, miss, doubt } =
        account.prefill_range.filter(|_| record.engine.is_some())?;
    let extra = account.prefill_work_ms - hit;
    let lost = extra / (miss - hit).max(1e-9);
    (shared == 0.0 || miss - hit > 2.0 * doubt)
        .then(|| if extra > doubt { shared * (1.0 - lost).max(0.0) } else { shared })
}

fn cache<Tag>(
    record: &Record,
    comparison: &Comparison,
    statement: &Statement<Tag>,
    evidence: &mut Evidence,
    start_ms: f64,
) -> Cache {
    let sizes = Sizes::new(record, comparison, statement.bytes_per_token);
    let stated = record.usage.and_then(|usage| usage.cached_tokens).map(f64::from);
    let can_infer = !comparison.has_unseen_past || sizes.shared > 0.0;
    let cached =
        stated.or_else(|| inferred_hit(record, statement, sizes.shared).filter(|_| can_infer));
    let earlier = comparison.earlier.as_ref().and_then(|it| Some((it, it.turn.served.get()?)));
    let verdict = earlier.and_then(|(earlier, served)| {
        let has_moved =
            served.engine.as_ref().zip(record.engine.as_ref()).is_some_and(|(a, b)| a != b);
        let case = Case {
            earlier,
            served,
            sizes: &sizes,
            cached,
            is_stated: stated.is_some(),
            has_moved,
            met_full_cache: statement.request.account.met_full_cache,
            start_ms,
        };
        case.verdict(evidence)
    });

    let reusable = sizes.earlier.max(sizes.shared);
    let cost = |from: f64| {
        let modelled =
            statement.costs.as_ref().and_then(|it| it.model().prompt_ms(sizes.whole, from, 0.0));
        modelled.unwrap_or((sizes.whole - from).max(0.0))
    };
    let lost_share =
        (1.0 - cost(reusable) / cost(cached.unwrap_or(sizes.shared)).max(1e-9)).max(0.0);
    let prefill_ms = record.engine_ms.map(|work| work.prefill).filter(|ms| *ms > 0.0);
    Cache {
        reusable_tokens: (!comparison.has_unseen_past).then_some(reusable.round() as u32),
        cached_tokens: cached.map(|tokens| tokens.round() as u32),
        source: if stated.is_some() { PartsSource::Server } else { PartsSource::Inferred },
        miss: verdict.map(|(miss, _)| miss),
        changed_at: verdict.and_then(|(_, place)| place).map(name_of),
        idle_ms: earlier
            .map(|(_, served)| to_the_microsecond((start_ms - served.ended_ms).max(0.0))),
        lost_ms: verdict.and(prefill_ms).map(|ms| to_the_microsecond(ms * lost_share)),
        shared_tokens: sizes.shared.round() as u32,
        prompt_tokens: sizes.whole.round() as u32,
    }
}

/// A turn beside the one before it.
struct Case<'a> {
    earlier: &'a Earlier,
    served: &'a Served,
    sizes: &'a Sizes,
    cached: Option<f64>,
    /// `cached` is the server's own count.
    is_stated: bool,
    has_moved: bool,
    met_full_cache: bool,
    start_ms: f64,
}

impl Case<'_> {
    fn verdict(&self, evidence: &mut Evidence) -> Option<(Miss, Option<Place>)> {
        let (&Earlier { changed_at, rewritten, .. }, sizes) = (self.earlier, self.sizes);
        let intact = sizes.shared.min(sizes.earlier);
        let lost = sizes.earlier - self.cached.unwrap_or(intact);
        let error =
            if self.is_stated && !sizes.is_stated { ERROR_OF_BYTES } else { LEAST_MISS_SHARE };
        let rounding = if self.is_stated {
            evidence.rounding(changed_at.is_some() || rewritten.is_some())
        } else {
            0.0
        };
        if lost <= (LEAST_MISS_TOKENS as f64).max(error * sizes.earlier)
            || lost < rounding + TEMPLATE_TOKENS
        {
            if self.cached.is_some_and(|cached| cached > 0.5 * sizes.earlier) {
                evidence.note_outlasted(self.earlier.bytes_since, self.start_ms);
            }
            return None;
        }
        // We cannot see where a template prints the tools, the system prompt or a setting. A change in one of those can
        // therefore cost everything, and a change in a message only what comes after it.
        let explained = match changed_at {
            Some(Place::Section(Section::Message(_))) => sizes.earlier - intact + rounding,
            Some(_) => lost,
            None => 0.0,
        };
        let may_be_evicted = self.met_full_cache
            || !self.served.misses_without_reason
                && evidence.may_have_displaced(self.earlier, lost / sizes.earlier, self.start_ms);
        let rewritten = rewritten.filter(|it| {
            let share = 1.0 - it.intact_bytes / self.earlier.turn.text_bytes.max(1.0);
            2.0 * (share * sizes.earlier + rounding) >= lost
        });
        Some(match (changed_at, rewritten) {
            // Most templates ignore such a setting, so either explanation may be the true one.
            (Some(Place::Setting(setting)), _) if !setting.is_salt() && may_be_evicted => {
                (Miss::Unknown, None)
            }
            _ if 2.0 * explained >= lost => (Miss::PrefixChanged, changed_at),
            _ if self.has_moved => (Miss::OtherEngine, None),
            (_, Some(it)) => (Miss::Rewritten, Some(Place::Section(it.section))),
            _ if may_be_evicted => (Miss::Evicted, None),
            // A prefill that ran a little long, with nothing to suggest a miss, is more likely the noise in its timing.
            _ if !self.is_stated && 2.0 * lost < sizes.earlier => return None,
            _ => (Miss::Unknown, None),
        })
    }
}

fn name_of(place: Place) -> String {
    match place {
        Place::Section(Section::Tools) => "tools".to_owned(),
        Place::Section(Section::System) => "system".to_owned(),
        Place::Section(Section::Message(position)) => format!("messages[{position}]"),
        Place::Setting(setting) => setting.name.to_owned(),
    }
}
