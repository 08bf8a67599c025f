//! Fits an engine's [`CostModel`]. The curves' shape lasts, so that what one stream showed at night still holds at
//! noon. The speed, a factor on all of it, follows the latest steps. If prompts change their cost apart from that, the
//! prefill curve is learnt anew.

use std::collections::{BTreeMap, VecDeque};
use std::ops::{Range, RangeInclusive};

use super::drift::{Change, Drift};
use super::fit::{LeastSquares, dot, median};
use super::tuning::*;
use record::{Batch, CostModel, Curve, PrefillCosts, PromptWork};

const SEQUENCES: [f64; 11] = [1., 2., 4., 8., 16., 32., 64., 128., 256., 512., 1024.];
const TOKENS: [f64; 12] = [0., 4., 16., 64., 128., 256., 512., 1024., 2048., 4096., 8192., 16384.];
/// When more loads than this have been seen, the one that was seen longest ago is forgotten.
const MOST_LOADS: usize = 160;

// The places of the terms in a row. A curve has a term for its slope between each two knots.
const FIXED: usize = 0;
const CONTEXT: usize = 1;
const DECODE_SLOPES: usize = 2;
const PROMPT_STEP: usize = DECODE_SLOPES + SEQUENCES.len() - 1;
const PROMPT: usize = PROMPT_STEP + 1;
const ATTENTION: usize = PROMPT + 1;
const PREFILL_SLOPES: usize = ATTENTION + 1;
const TERMS: usize = PREFILL_SLOPES + TOKENS.len() - 1;

/// One observation for the fit: a stretch of about eight steps, and all the work that the engine did in it.
#[derive(Clone, Default)]
pub struct Row {
    terms: [f64; TERMS],
    pub ms: f64,
    /// The part of that which was taken for prefill.
    pub prefill_ms: f64,
    /// The sum of its steps' prompt tokens, and of their squares.
    tokens: f64,
    tokens_squared: f64,
    /// Its number among all rows, and the engine's speed at the time.
    number: u64,
    speed: f64,
}

impl Row {
    pub fn rounds(&self) -> f64 {
        self.terms[FIXED]
    }

    pub fn prompts(&self) -> f64 {
        self.terms[PROMPT]
    }

    pub fn add_decoding(&mut self, rounds: f64, batch: Batch) {
        self.terms[FIXED] += rounds;
        self.terms[CONTEXT] += rounds * batch.context;
        self.add_rise(DECODE_SLOPES, &SEQUENCES, 1.0..batch.sequences, rounds);
    }

    /// The prompts of one step, which also decoded so many `sequences`.
    pub fn add_prefill(&mut self, work: PromptWork, sequences: f64) {
        self.terms[PROMPT_STEP] += 1.0;
        self.terms[PROMPT] += work.prompts;
        self.terms[CONTEXT] += work.context;
        self.terms[ATTENTION] += work.attention;
        self.add_rise(PREFILL_SLOPES, &TOKENS, sequences..sequences + work.tokens, 1.0);
        self.tokens += work.tokens;
        self.tokens_squared += work.tokens.powi(2);
    }

    /// The size of the step that its typical prompt token was read in.
    fn step_tokens(&self) -> f64 {
        self.tokens_squared / self.tokens.max(1e-9)
    }

    fn add_rise(&mut self, slopes: usize, knots: &[f64], over: Range<f64>, times: f64) {
        for (number, pair) in knots.windows(2).enumerate() {
            let end = if number + 2 == knots.len() { f64::MAX } else { pair[1] };
            self.terms[slopes + number] +=
                times * (over.end.min(end) - over.start.max(pair[0])).max(0.0);
        }
    }

    fn sequences(&self) -> f64 {
        1.0 + self.terms[DECODE_SLOPES..PROMPT_STEP].iter().sum::<f64>() / self.rounds().max(1.0)
    }

    /// A step's time jumps just past a power of two, so no class of batch sizes spans one.
    fn load(&self) -> Load {
        let class = |size: f64, each_doubling: f64| (size.log2() * each_doubling).ceil() as i16;
        // By its work and not by its time, or rows that ran long by chance would be kept in a class of their own.
        match self.tokens > TOKENS_PER_STEP * self.rounds() / 8.0 {
            true => Load::Prompts(class(self.step_tokens(), 2.0), class(self.sequences(), 0.5)),
            false => Load::Decoding(
                class(self.sequences() - 0.25, 4.0),
                class(self.terms[CONTEXT] / self.rounds() + 256.0, 1.5),
                self.step_tokens() > 0.0,
            ),
        }
    }

    /// What it took, over what the curves say.
    fn slowness(&self, factors: &[f64; TERMS]) -> f64 {
        self.ms / self.speed / dot(&self.terms, factors).max(1e-6)
    }

    /// The same for what its prompts added. A step is added to both, since less than that is lost in the jitter.
    fn slowness_of_prompts(&self, factors: &[f64; TERMS]) -> f64 {
        let modelled = self.modelled_prefill_ms(factors);
        (self.prefill_ms + self.round_ms()) / (modelled + self.round_ms()).max(1e-6)
    }

    /// What one of its rounds took to decode.
    fn round_ms(&self) -> f64 {
        (self.ms - self.prefill_ms) / self.rounds().max(1.0)
    }

    fn modelled_prefill_ms(&self, factors: &[f64; TERMS]) -> f64 {
        let mut prompts = self.terms;
        prompts[..PROMPT_STEP].fill(0.0);
        self.speed * dot(&prompts, factors)
    }
}

/// A class of like rows: by prompt tokens and sequences, or by sequences, context and whether there was any prompt.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Load {
    Prompts(i16, i16),
    Decoding(i16, i16, bool),
}

#[derive(Clone, Default)]
struct LikeRows {
    kept: VecDeque<Row>,
    offered: u64,
    latest: u64,
}

#[derive(Clone, Default)]
pub struct Curves {
    loads: BTreeMap<Load, LikeRows>,
    rows: u64,
    unfitted: usize,
    factors: [f64; TERMS],
    drift: Drift,
    prompts_drift: Drift,
    speed: Option<f64>,
    /// Rows from before prompts first changed their cost apart from that. Empty if they never have.
    first_prompts: Vec<Row>,
    /// At the present speed, and for a round of chunks, which may be several steps.
    pub model: Option<CostModel>,
    /// The tokens of the largest prompt that has cost under twice what the model says. See [`Self::check`].
    pub largest_prompt: f64,
}

impl Curves {
    pub fn speed(&self) -> f64 {
        self.speed.unwrap_or(1.0)
    }

    /// What the first prompts would take now, over what they took at the first speed.
    pub fn prefill_speed(&self) -> f64 {
        let change = |row: &Row| row.modelled_prefill_ms(&self.factors) / row.prefill_ms;
        self.speed() * median(self.first_prompts.iter().map(change)).unwrap_or(1.0)
    }

    pub fn knows_prefill(&self) -> bool {
        self.model.as_ref().is_some_and(|it| it.prefill.is_some())
    }

    /// Whether the decode curve has seen no batch of so many `sequences`.
    pub fn is_beyond(&self, sequences: f64) -> bool {
        self.model.as_ref().is_some_and(|it| sequences > it.sequences_seen[1] + 0.5)
    }

    pub fn has_enough_rows(&self) -> bool {
        self.rows >= TELLING_ROWS as u64
    }

    /// Notes what a prompt was found to cost. If its steps were `slower` than the model allows, the engine may have paused.
    /// Or the model is too cheap for this size, and would then never learn better, since no prompt is given more than it
    /// allows. So it has to earn that trust again.
    pub fn check(&mut self, tokens: f64, ms: f64, slower: bool) {
        let modelled = self.model.as_ref().and_then(|it| it.prompt_ms(tokens, 0.0, 0.0));
        // A prompt that costs less than a step says nothing about the curve for long ones.
        if slower && tokens > TOKENS_PER_STEP {
            self.largest_prompt = self.largest_prompt.min(tokens / (2.0 * MOST_OVER_MODEL));
        } else if modelled.is_none_or(|modelled| ms < 2.0 * modelled) {
            self.largest_prompt = self.largest_prompt.max(tokens);
        }
    }

    /// For a second pass over the same traffic, which begins at the first speed again.
    pub fn rewind(&mut self) {
        (self.speed, self.drift, self.prompts_drift) = Default::default();
        if !self.first_prompts.is_empty() {
            self.relearn_prompts(Vec::new());
            self.first_prompts.clear();
        }
        self.model = self.read_off();
    }

    pub fn learn(&mut self, mut row: Row) {
        self.rows += 1;
        (row.number, row.speed) = (self.rows, self.speed());
        let load = row.load();
        let ratio = self.against_older(&row, load..=load, Row::slowness);
        let ratio = ratio.filter(|_| row.prefill_ms < row.ms / 2.0);
        if let Some(change) = ratio.and_then(|it| self.drift.note(&row, it, SPEED_CHANGE)) {
            self.change_speed(&change);
            row.speed = self.speed();
        }
        let like_prompts = |size| Load::Prompts(size, i16::MIN)..=Load::Prompts(size, i16::MAX);
        let ratio = match load {
            Load::Prompts(size, _) if row.rounds() > 0.0 => {
                self.against_older(&row, like_prompts(size), Row::slowness_of_prompts)
            }
            _ => None,
        };
        let noise = 1.0 + 2.0 * PROMPT_ERROR;
        match ratio.and_then(|it| self.prompts_drift.note(&row, it, noise)) {
            Some(change) => self.relearn_prompts(change.rows),
            None => self.offer(row),
        }
        if self.loads.len() > MOST_LOADS {
            let oldest = self.loads.values().map(|like| like.latest).min();
            self.loads.retain(|_, like| Some(like.latest) != oldest);
        }
        if self.unfitted * 3 >= self.loads.len() {
            self.unfitted = 0;
            self.refit();
            self.model = self.read_off();
        }
    }

    /// Rows are replaced ever more rarely, so that a slow drift shows as speed and is not learnt as shape.
    fn offer(&mut self, row: Row) {
        let like = self.loads.entry(row.load()).or_default();
        (like.offered, like.latest) = (like.offered + 1, self.rows);
        if like.kept.len() < ROWS_PER_LOAD || like.offered.is_power_of_two() {
            self.unfitted += if like.kept.is_empty() { ROWS_PER_LOAD } else { 1 };
            like.kept.push_back(row);
            like.kept.drain(..like.kept.len().saturating_sub(ROWS_PER_LOAD));
        }
    }

    /// A row is compared only with older ones of like `loads`, so that the cost of a new load is never a change.
    fn against_older(
        &self,
        row: &Row,
        loads: RangeInclusive<Load>,
        slowness: fn(&Row, &[f64; TERMS]) -> f64,
    ) -> Option<f64> {
        let kept = self.loads.range(loads).flat_map(|(_, like)| &like.kept);
        let older = kept.filter(|it| it.number + TELLING_ROWS as u64 <= self.rows);
        let usual: Vec<_> = older.map(|it| slowness(it, &self.factors)).collect();
        let is_comparable = 2 * usual.len() >= ROWS_PER_LOAD;
        Some(slowness(row, &self.factors) / median(usual).filter(|_| is_comparable)?)
    }

    /// The older half of the rows with prompts, since the later ones may already show a change that was noticed only now.
    /// None under a small budget, where what a prompt adds to a step is known too roughly.
    fn oldest_prompts(&self) -> Vec<Row> {
        let is_telling = |it: &&Row| matches!(it.load(), Load::Prompts(..)) && it.prefill_ms > 0.0;
        let mut rows: Vec<_> = self.kept().filter(is_telling).cloned().collect();
        rows.sort_by_key(|it| it.number);
        let steps_added = |it: &Row| it.prefill_ms / it.terms[PROMPT_STEP] / it.round_ms();
        let are_large = median(rows.iter().map(steps_added)) > Some(2.0 * LIKE_NEXT_STEP);
        rows.truncate(if are_large { rows.len().div_ceil(2) } else { 0 });
        rows
    }

    fn change_speed(&mut self, change: &Change) {
        let speed = self.speed() * change.factor;
        for like in self.loads.values_mut() {
            let since = like.kept.iter_mut().filter(|it| it.number >= change.rows[0].number);
            since.for_each(|row| row.speed = speed);
            // If another model is being served now, no speed fits, and new rows have to replace the shape.
            like.offered = like.offered.min(ROWS_PER_LOAD as u64);
        }
        (self.speed, self.unfitted) = (Some(speed), MOST_LOADS);
        self.prompts_drift = Drift::default();
    }

    /// Replaces all rows that read prompts with these.
    fn relearn_prompts(&mut self, rows: Vec<Row>) {
        if self.first_prompts.is_empty() {
            self.first_prompts = self.oldest_prompts();
        }
        self.loads.retain(|load, _| matches!(load, Load::Decoding(_, _, false)));
        let largest = rows.iter().map(|row| row.tokens).fold(0.0, f64::max);
        rows.into_iter().for_each(|row| self.offer(row));
        (self.largest_prompt, self.unfitted) = (self.largest_prompt.min(largest), MOST_LOADS);
    }

    fn kept(&self) -> impl Iterator<Item = &Row> {
        self.loads.values().flat_map(|like| &like.kept)
    }

    /// Iteratively reweighted, so that a minority of wild rows does not bend the curves.
    fn refit(&mut self) {
        let spread = |row: &Row| (row.ms + (PREFILL_SPREAD - 1.0) * row.prefill_ms) / row.speed;
        let mut weights: Vec<_> = self.kept().map(|row| spread(row).powi(-2)).collect();
        let prior = self.prior();
        for _ in 0..4 {
            let mut sums = prior.clone();
            for (row, weight) in self.kept().zip(&weights) {
                sums.add(&row.terms, row.ms / row.speed, *weight);
            }
            self.factors = sums.solve(self.factors);
            let misses = self.kept().map(|row| {
                let (modelled, observed) = (dot(&row.terms, &self.factors), row.ms / row.speed);
                let spread = spread(row) * (modelled / observed).max(0.5);
                ((observed - modelled).abs() / spread, spread)
            });
            let misses: Vec<_> = misses.collect();
            let usual = median(misses.iter().map(|(miss, _)| *miss)).unwrap_or(0.0).max(0.005);
            let trust = |miss: f64| 1.0 / (1.0 + (miss / (3.0 * usual)).powi(2));
            weights = misses.iter().map(|(miss, spread)| trust(*miss) / spread.powi(2)).collect();
        }
    }

    /// Where the rows cannot tell, a curve is straight, and the terms beside the curves are zero. The decode curve is
    /// then flat below the smallest batch, since any rise there would be blamed on other streams without evidence.
    fn prior(&self) -> LeastSquares<TERMS> {
        let sum = |of: &dyn Fn(&Row) -> f64| self.kept().map(of).sum::<f64>();
        let round_ms = median(self.kept().map(Row::round_ms)).unwrap_or(0.0).max(1.0);
        let token_ms = sum(&|row| row.prefill_ms) / sum(&|row| row.tokens).max(1.0);
        let mut prior = LeastSquares::EMPTY;
        let mut believe = |parts: &[(usize, f64)], weight: f64| {
            let mut terms = [0.0; TERMS];
            parts.iter().for_each(|(term, size)| terms[*term] = *size);
            prior.add(&terms, 0.0, weight.powi(2));
        };
        let curves = [(DECODE_SLOPES, &SEQUENCES[..], 0.0), (PREFILL_SLOPES, &TOKENS, token_ms)];
        for ((slopes, knots, each_ms), smoothness) in
            curves.into_iter().zip([DECODE_SMOOTHNESS, PREFILL_SMOOTHNESS])
        {
            for (term, pair) in (slopes..).zip(knots[..knots.len() - 1].windows(2)) {
                let width = pair[1] - pair[0];
                let scale_ms = round_ms + PREFILL_SPREAD * each_ms * pair[1];
                believe(&[(term, width), (term + 1, -width)], smoothness / scale_ms);
            }
        }
        let fixed = [PROMPT_STEP, PROMPT].map(|term| (term, NO_FIXED_PROMPT_COST));
        for (term, weight) in
            [(CONTEXT, SIDE_TERMS), (ATTENTION, SIDE_TERMS)].into_iter().chain(fixed)
        {
            let usual = sum(&|row| row.terms[term]) / sum(&|row| row.ms);
            believe(&[(term, usual)], weight);
        }
        let smallest_batch = self.kept().map(Row::sequences).reduce(f64::min).unwrap_or(1.0);
        let mut unseen = Row::default();
        unseen.add_rise(DECODE_SLOPES, &SEQUENCES, 1.0..smallest_batch, 1.0 / round_ms);
        prior.add(&unseen.terms, 0.0, SIDE_TERMS.powi(2));
        prior
    }

    /// The 90th percentile of the steps' prompt tokens, weighted by those. The very largest is
    /// no guide, since a step's tokens are inferred.
    fn largest_usual_step(&self) -> f64 {
        let mut rows: Vec<_> = self.kept().collect();
        rows.sort_by(|a, b| b.step_tokens().total_cmp(&a.step_tokens()));
        let mut above = rows.iter().map(|row| row.tokens).sum::<f64>() / 10.0;
        let reaches = |row: &&Row| {
            above -= row.tokens;
            above <= 0.0
        };
        rows.into_iter().find(reaches).map_or(0.0, Row::step_tokens)
    }

    fn read_off(&self) -> Option<CostModel> {
        let curve = |start: f64, slopes: usize, knots: &[f64], seen: f64| {
            let rise = |ms: &mut f64, (pair, slope): (&[f64], &f64)| {
                *ms += slope * (pair[1] - pair[0]);
                (pair[0] <= seen).then_some([pair[1], *ms])
            };
            let points = knots.windows(2).zip(&self.factors[slopes..]).scan(start, rise);
            Curve([[knots[0], start]].into_iter().chain(points).collect())
        };
        let sequences = || self.kept().map(Row::sequences);
        let seen = [sequences().reduce(f64::min)?, sequences().reduce(f64::max)?];
        let step_tokens = self.largest_usual_step();
        let prompts = self.kept().filter(|row| row.step_tokens() > 0.0).count();
        let model = CostModel {
            decode: curve(self.factors[FIXED], DECODE_SLOPES, &SEQUENCES, seen[1]),
            context_token_ns: self.factors[CONTEXT] * 1e6,
            sequences_seen: seen,
            rows: self.rows,
            prefill: (prompts >= TELLING_PROMPTS).then(|| PrefillCosts {
                tokens: curve(0.0, PREFILL_SLOPES, &TOKENS, step_tokens),
                step_ms: self.factors[PROMPT_STEP],
                prompt_ms: self.factors[PROMPT],
                attention_ns: self.factors[ATTENTION] * 1e6,
                step_tokens_seen: Some(step_tokens),
            }),
        };
        Some(model.scaled(self.speed(), self.speed(), 1.0))
    }
}
