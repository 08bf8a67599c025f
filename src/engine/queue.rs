//! Why an engine does not let a prompt in although it has time for it: all its slots are taken, or its memory.
//!
//! Neither limit is stated. But an engine that is short of slots always runs the same number of sequences, and
//! one that is short of memory always holds about the same context.

use super::costs::Batch;
use crate::record::QueueFor;

/// The peaks fade by half in about ten minutes of 20 ms rounds, in case the engine's settings have changed.
const FADING: f64 = 0.999_98;

/// How much of others' waiting has been charged so far: to each running sequence, and to each byte of context.
#[derive(Clone, Copy, Default)]
pub struct Holding {
    per_sequence: f64,
    per_byte: f64,
}

impl Holding {
    /// What one who held `context` has cost each waiting request, since the later of two readings.
    pub fn since(self, [a, b]: [Self; 2], context: f64) -> f64 {
        self.per_sequence - a.per_sequence.max(b.per_sequence)
            + context * (self.per_byte - a.per_byte.max(b.per_byte))
    }
}

#[derive(Default)]
pub struct Gate {
    peak: Batch,
    /// Positive if the waits that told were for memory, negative if for slots.
    leaning: f64,
    /// The share of long waits that ended just when someone left. A wait for anything else does not.
    belief: Option<f64>,
    rounds_since_room: u32,
    pub holding: Holding,
}

impl Gate {
    /// `held` is all that a round held. `made_room` if a sequence has just left it, or prompts are being let in.
    pub fn note(&mut self, held: Batch, made_room: bool) {
        self.peak.sequences = held.sequences.max(self.peak.sequences * FADING);
        self.peak.context = held.context.max(self.peak.context * FADING);
        self.rounds_since_room =
            if made_room { 0 } else { self.rounds_since_room.saturating_add(1) };
    }

    /// A stream was put aside, which engines do for memory.
    pub fn note_preemption(&mut self) {
        self.leaning += 0.3 * (1.0 - self.leaning);
    }

    /// It runs as many sequences as it ever has, so it may have no slot free.
    pub fn is_at_peak(&self, held: Batch) -> bool {
        held.sequences > self.peak.sequences - 0.5
    }

    pub fn is_short_of_memory(&self) -> bool {
        self.leaning > 0.25
    }

    /// What the first prompt in the queue, of this `size`, waits for during a round of `ms`.
    pub fn refuses(&mut self, held: Batch, size: f64, ms: f64) -> Option<QueueFor> {
        let lacks_slots = held.sequences >= 0.95 * self.peak.sequences - 1.0;
        let lacks_memory = held.context + size >= 0.93 * self.peak.context;
        if lacks_slots != lacks_memory {
            self.leaning += 0.02 * (if lacks_memory { 1.0 } else { -1.0 } - self.leaning);
        }
        let is_memory = lacks_memory && (!lacks_slots || self.is_short_of_memory());
        if held.sequences == 0.0 || !(lacks_slots || lacks_memory) {
            self.peak = Batch {
                sequences: self.peak.sequences * 0.999,
                context: self.peak.context * 0.999,
            };
            None
        } else if is_memory {
            self.holding.per_byte += ms / held.context.max(1.0);
            Some(QueueFor::Memory)
        } else {
            self.holding.per_sequence += ms / held.sequences;
            Some(QueueFor::Slots)
        }
    }

    /// A prompt is let in after a long wait. Returns whether that wait was for room in the engine.
    pub fn admits(&mut self) -> bool {
        let follows_room = f64::from(u8::from(self.rounds_since_room <= 4));
        let belief =
            self.belief.map_or(follows_room, |belief| belief + 0.15 * (follows_room - belief));
        self.belief = Some(belief);
        belief > 0.6
    }

    /// The same for those who are still `waiting`.
    pub fn is_believed(&self, waiting: usize) -> bool {
        self.belief.map_or(waiting >= 3, |belief| belief > 0.6)
    }
}
