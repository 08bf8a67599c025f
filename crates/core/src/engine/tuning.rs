//! The numbers that were chosen by experiment, each with its unit and the case that needs it. Engines differ a
//! hundredfold in speed, so most are counted in steps. CONTRIBUTING.md says how to score a change.

// Telling engines apart.

/// Milliseconds. Chunks that are closer than this left the server in one write, or one pass of its event loop.
pub const TOGETHER_MS: f64 = 0.7;
/// The same as a share of a step, where that is less. With steps of 2 ms, any chunk is within 0.7 ms of another rank's.
pub const TOGETHER_SHARE: f64 = 0.07;
/// Chunks. A new stream is first compared with the engines after so many, and assigned to one after so many at most.
pub const SORTING_CHUNKS: usize = 12;
pub const MOST_SORTING_CHUNKS: usize = 64;
/// Milliseconds. A slow stream is placed after this long, since every record waits for it.
pub const LONGEST_SORTING_MS: f64 = 2000.0;
/// The mean distance of a stream's chunks from an engine's, where 0.5 is chance. Below this it surely belongs there.
pub const SURE_FIT: f64 = 0.1;
/// The same, below which it may belong there. Real vLLM on a busy CPU jitters that much.
pub const POSSIBLE_FIT: f64 = 0.3;
/// Tokens in a chunk from which the server may have a stream interval, and send only every few steps.
pub const MAY_BE_INTERVAL: f64 = 1.7;
/// Tokens in a chunk from which it surely has one, since speculative decoding accepts fewer.
pub const SURELY_INTERVAL: f64 = 6.0;
/// A share of the rounds. If more have their chunks in several bursts, there is an interval. With the shortest interval
/// and only two streams, half of them do.
pub const SCATTERED_ROUNDS: f64 = 0.4;
/// Rounds. A stream that falls this far behind its engine is sorted again: two ranks can coincide for a while.
pub const STRAY_ROUNDS: f64 = 8.0;
/// Milliseconds. An engine that has been idle for longer is no longer expected to get requests. Streams that were seen to
/// split into ranks are in doubt for at least as long, since the other rank may still get some.
pub const AT_WORK_MS: f64 = 10_000.0;

// Cutting time into steps.

/// A share of a step. A first token that is this near to the end of a step came of that step.
pub const STEP_SLACK: f64 = 1.0 / 3.0;
/// A share of a step. Sending its chunks can take most of it, but does not pause for longer than this.
pub const BURST_PAUSE: f64 = 1.0 / 7.0;
/// Rounds. A stream without a chunk for so many is left out of them. Fewer may be one character of several tokens.
pub const MISSED_ROUNDS: u64 = 5;
/// Rounds. A gap of so many is listed as a stall, and a wait of so many has a reason worth naming.
pub const STALL_ROUNDS: f64 = 4.0;
/// Tokens. A first chunk with more was held back after the prefill, as by a parser for reasoning.
pub const HELD_BACK_TOKENS: u16 = 16;
/// Milliseconds between counts of the open requests. Starts and ends of streams are counted at once.
pub const CENSUS_MS: f64 = 100.0;

// Fitting the curves.

/// Steps in a row of the fit, so that the jitter of their ends cancels. Where prompts are read elsewhere, each counts as one.
pub const ROW_STEPS: f64 = 8.0;
/// Rounds. A front end that had fallen behind sends no more than this in a row at over twice the engine's pace.
pub const CATCHING_UP_ROUNDS: f64 = 32.0;
/// Rows that are kept for each load, so that hours at one load do not outweigh the minutes at another.
pub const ROWS_PER_LOAD: usize = 6;
/// Rows that a fit needs before it is published, and that make up the recent speed.
pub const TELLING_ROWS: usize = 12;
/// Rows with prompts that a fit needs before it says what a prompt costs.
pub const TELLING_PROMPTS: usize = 4;
/// How much less exactly a prefill is known than as much decoding, since bytes stand for its tokens.
pub const PREFILL_SPREAD: f64 = 4.0;
/// The weight, against one row, of the belief that neighbouring slopes of the decode curve are alike. A busy engine
/// seldom runs one stream alone, so that end of the curve rests on it.
pub const DECODE_SMOOTHNESS: f64 = 0.45;
/// The same for the prefill curve, where prompts that all have one size need it.
pub const PREFILL_SMOOTHNESS: f64 = 0.15;
/// The same for the beliefs that context and attention cost nothing, and that the decode curve is flat below the smallest
/// batch. It only settles what the rows cannot tell apart.
pub const SIDE_TERMS: f64 = 0.02;
/// The same for the belief that a prompt has no fixed cost. A benchmark's prompts differ in bytes but not in tokens, so
/// their cost seems not to grow with their size. A prompt of four times that size would then be thought to cost the same.
pub const NO_FIXED_PROMPT_COST: f64 = 4.0;
/// A factor. A smaller change of speed is noise: on an A40, the same batch varies by 6%.
pub const SPEED_CHANGE: f64 = 1.08;

// Placing prefill.

/// Steps without prompts, before and after a step, that say how long it should have taken. Also the rounds after a stream has
/// joined that say whether there is a stream interval.
pub const NEARBY_STEPS: usize = 5;
/// Milliseconds. A slow engine is not awaited for all of those.
pub const LOOKAHEAD_MS: f64 = 500.0;
/// Milliseconds that a record may wait for what would explain it.
pub const LONGEST_WAIT_MS: f64 = 4000.0;
/// A share of a round. One with more excess is slow. Under a budget of 256 tokens, a prompt adds about a quarter.
pub const SLOW: f64 = 0.1;
/// A share. Chunked prefill fills its steps alike, so a step is no part of it if its excess is under this share of the
/// following steps'. Likewise, a run of steps with under this share of a prompt's cost is not its prefill.
pub const LIKE_NEXT_STEP: f64 = 0.35;
/// Steps in a row that may look idle inside one prompt's prefill, through jitter or tokens without text.
pub const HOLE_STEPS: usize = 3;
/// A share. The usual relative error of a prompt's modelled cost.
pub const PROMPT_ERROR: f64 = 0.12;
/// A factor. No prompt is blamed for more than this times its cost without a cache, nor is a cost trusted for a
/// prompt that is this much larger than any so far.
pub const MOST_OVER_MODEL: f64 = 3.0;
/// Tokens that take as long as a step, on a GPU. It only ranks prompts, until their cost is known.
pub const TOKENS_PER_STEP: f64 = 250.0;
/// Tokens in a step full of prompts, under SGLang's default on large GPUs.
pub const USUAL_BUDGET: f64 = 8192.0;
/// Steps of decoding that one step full of prompts usually takes: a budget of 2,048 tokens on a GPU.
pub const SHARED_STEPS: f64 = 6.0;
/// Steps' worth of time that nothing explains, from which it is called a pause. With a stream interval, rounds' worth.
pub const PAUSE_STEPS: f64 = 2.0;

// Queues.

/// Steps that a prompt can wait with nothing in its way: the one that runs, and the one that is already planned.
pub const PLANNED_STEPS: f64 = 2.25;
/// A share of a prompt's work, which tokenizing it may add to its wait.
pub const TOKENIZING: f64 = 0.15;
/// Steps. A prompt that is let in within so many of a departure was waiting for that room.
pub const ROOM_STEPS: f64 = 4.0;
/// Requests. With more than this waiting at once, there is a queue and not only a chance arrival. With fewer running,
/// the engine is taken to have memory to spare.
pub const SEVERAL: f64 = 2.5;
/// A share of the most that an engine has held. From there on it may be at its limit.
pub const NEAR_PEAK: f64 = 0.93;
/// Milliseconds in which a peak fades by half, in case the engine has been restarted with other limits. For the same reason,
/// no split into ranks is believed for longer.
pub const PEAK_HALF_LIFE_MS: f64 = 600_000.0;
/// Observations that a `RecentMajority` remembers, such as whether waits end when a request leaves.
pub const VERDICT_MEMORY: u8 = 8;
/// The same, for what lasts as long as a deployment: a stream interval, where prompts are read, and which limit comes first.
pub const LASTING_MEMORY: u8 = 64;
/// A share. A wait is for slots or memory if the request was kept out for over this share of its time behind prompts.
pub const SPARE_STEPS: f64 = 0.125;
/// Milliseconds over which saturation is averaged.
pub const SATURATION_MS: f64 = 15_000.0;
