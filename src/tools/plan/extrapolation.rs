//! The costs of steps that are larger or smaller than any in the log, which no curve has seen.

use std::ops::Range;

use record::{CostModel, Curve};

/// Which of the costs that are possible to assume.
#[derive(Clone, Copy, PartialEq)]
pub enum Outlook {
    Cheap,
    Likely,
    Dear,
}

/// A GPU has spare compute while it decodes, so the first few hundred prompt tokens in a step are almost free. If the
/// log's `budget` kept its steps that small, a further token costs at least what the last ones added, and at most as
/// much as if none of the step had been free.
pub fn extend_prefill(costs: &mut CostModel, outlook: Outlook, budget: Option<u32>) {
    let step_ms = costs.decode.at(1.0);
    let Some(prefill) = &mut costs.prefill else { return };
    let Some(seen) = prefill.step_tokens_seen.filter(|seen| *seen > 0.0) else { return };
    // A step's tokens are inferred, so some come out above the budget.
    let seen = budget.map_or(seen, |budget| seen.min(budget.into()));
    let (ms, least) = (prefill.tokens.at(seen), slope_below(&prefill.tokens, seen));
    let most = least.max((step_ms + prefill.step_ms + prefill.prompt_ms + ms) / seen);
    let slope = [least, least.midpoint(most), most][outlook as usize];
    prefill.tokens.0.retain(|[tokens, _]| *tokens < seen);
    prefill.tokens.0.extend([[seen, ms], [2.0 * seen, ms + seen * slope]]);
}

/// The prefill curve goes by a step's tokens, of which each decoded sequence is one. If the log's prompts were all long, it
/// saw steps that only decoded and steps full of prompts, and the curve is a guess over the `unseen` sizes between those. At
/// best, the first tokens there are free, and a step's whole time is in proportion to its tokens.
pub fn reshape_small_prefill(costs: &mut CostModel, outlook: Outlook, unseen: Range<f64>) {
    let step_ms = costs.decode.at(1.0);
    let Some(curve) = costs.prefill.as_mut().map(|it| &mut it.tokens) else { return };
    let [low, high] = [unseen.start, unseen.end].map(|tokens| curve.at(tokens));
    // Steps that were not much slower than those without prompts have shown the free tokens already.
    if outlook == Outlook::Dear || high - low < step_ms {
        return;
    }
    let free_share = step_ms / (step_ms + high - low);
    let straight = free_share * (high - low);
    let knee = [
        unseen.start + free_share * (unseen.end - unseen.start),
        low + if outlook == Outlook::Cheap { 0.0 } else { straight / 2.0 },
    ];
    // A curve goes on as its last piece does, so the steep piece after the knee must not be the last.
    let beyond = [unseen.end + 1.0, curve.at(unseen.end + 1.0)];
    curve.0.retain(|[tokens, _]| !(unseen.start..=beyond[0]).contains(tokens));
    curve.0.extend([[unseen.start, low], knee, [unseen.end, high], beyond]);
    curve.0.sort_by(|a, b| a[0].total_cmp(&b[0]));
}

/// A further sequence costs what one more token costs a step, and something of its own. Prompts have shown the former, if
/// this engine `reads_prompts`. For a mixture of experts that is far below a straight line, since a large batch has already
/// loaded every expert. So if the slope has been falling, it most likely keeps falling at that rate, by at most half for
/// each doubling.
pub fn extend_decode(costs: &mut CostModel, outlook: Outlook, reads_prompts: bool) {
    let [_, seen] = costs.sequences_seen;
    let Some(prefill) = costs.prefill.as_ref().filter(|_| seen >= 2.0) else { return };
    let tokens = if reads_prompts { prefill.tokens.clone() } else { Curve::default() };
    let (ms, last_slope) = (costs.decode.at(seen), slope_below(&costs.decode, seen).max(0.0));
    let own = (last_slope - slope_below(&tokens, seen)).max(0.0);
    let flattening = (last_slope / slope_below(&costs.decode, seen / 4.0)).sqrt();
    let flattening = if seen >= 8.0 && flattening < 1.0 { flattening.max(0.5) } else { 1.0 };
    let point = |doublings: i32| {
        let sequences = seen * 2f64.powi(doublings);
        let as_tokens = tokens.at(sequences) - tokens.at(seen);
        let rises = (1..=doublings).map(|it| own * seen / 2.0 * (2.0 * flattening).powi(it));
        let (likely, straight) = (as_tokens + rises.sum::<f64>(), (sequences - seen) * last_slope);
        let dear = straight.max(as_tokens + (sequences - seen) * own);
        [sequences, ms + [as_tokens.min(straight), likely, dear][outlook as usize]]
    };
    costs.decode.0.retain(|[sequences, _]| *sequences < seen);
    costs.decode.0.extend((0..8).map(point));
}

/// Between half of this size and all of it.
fn slope_below(curve: &Curve, size: f64) -> f64 {
    2.0 * (curve.at(size) - curve.at(size / 2.0)) / size
}
