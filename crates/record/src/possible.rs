//! Tells a damaged record from a sound one, by whether its figures could have been measured.

use super::request::{Record, SequenceRecord};

/// A year, in milliseconds. No request is longer, and no cost in smaller units comes near it.
const MOST: f64 = 3.2e10;

impl SequenceRecord {
    fn figures(&self) -> impl Iterator<Item = Option<f64>> {
        let bounds = self.bounds_ms.each().map(|(_, bounds)| bounds);
        [self.ttft_ms, self.first_answer_ms, self.tpot_ms, self.max_gap_ms, self.tokens_per_chunk]
            .into_iter()
            .chain(bounds.flatten().map(Some))
    }
}

impl Record {
    pub fn is_possible(&self) -> bool {
        self.figures().flatten().all(|figure| (0.0..MOST).contains(&figure))
    }

    /// Every fractional number that it holds. A test damages each in turn, so that none is forgotten here.
    fn figures(&self) -> impl Iterator<Item = Option<f64>> {
        let parts = self
            .ttft_parts
            .iter()
            .flat_map(|it| [it.proxy_ms, it.queue_ms, it.prefill_ms, it.other_ms]);
        let stated = self
            .server_timing
            .iter()
            .flat_map(|it| [it.queue_ms, it.prefill_ms, it.decode_ms, it.load_ms]);
        let costs = self.engine_costs.iter().flat_map(|it| {
            let always = [it.step_ms, it.context_token_ns, it.sequence_us].map(Some);
            let optional =
                [it.prompt_token_us, it.attention_ns, it.prompt_step_ms.map(f64::abs), it.speed];
            let mut curves = it.curves.clone();
            let curves: Vec<_> =
                curves.iter_mut().flat_map(|it| it.numbers()).map(|it| Some(*it)).collect();
            always.into_iter().chain(optional).chain(curves)
        });
        let sure = (self.duration_bounds_ms.into_iter().flatten())
            .chain(self.stalls.iter().flat_map(|stall| [stall.at_ms, stall.ms]))
            .chain(self.stalled_ms.iter().flat_map(|it| it.each()).map(|(_, ms)| ms))
            .chain(self.time_ms.iter().flat_map(|it| it.each()).map(|(_, ms)| ms))
            .chain(self.delayed_by.iter().map(|delay| delay.ms));
        [
            self.duration_ms,
            self.upstream_wait_ms,
            self.ttft_ms,
            self.schedule_delay_ms,
            self.stalled_others_ms,
            self.delay_caused_ms,
            self.engine_saturation,
            self.between_hops_ms,
        ]
        .into_iter()
        .chain(self.sequences.iter().flat_map(SequenceRecord::figures))
        .chain(self.engine_ms.iter().flat_map(|work| [Some(work.prefill), work.decode]))
        .chain(self.cache.iter().flat_map(|cache| [cache.idle_ms, cache.lost_ms]))
        .chain(self.stalls.iter().map(|stall| stall.lost_ms))
        .chain(self.hops.iter().flat_map(|hop| [Some(hop.duration_ms), hop.ttft_ms]))
        .chain(parts)
        .chain(stated)
        .chain(costs)
        .chain(sure.map(Some))
    }
}
