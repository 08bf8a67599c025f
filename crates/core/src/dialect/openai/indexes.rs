//! Some servers count chunks in a choice's `index`. That shows only as the stream goes on.

/// Maps the index of each event's only choice to its sequence.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Indexes {
    /// One sequence was asked for. With the index of its output, once there is some.
    Undecided(Option<u32>),
    /// The indexes rise from chunk to chunk, and this is the latest.
    CountChunks(u32),
    NameSequences,
}

/// What a choice does, as far as it bears on its index.
#[derive(Clone, Copy, PartialEq)]
pub enum Act {
    Opens,
    Outputs,
    Finishes,
    Nothing,
}

impl Indexes {
    /// `None` if indexes that were taken for a count turn out to name sequences.
    pub fn sequence(&mut self, index: u32, act: Act) -> Option<u32> {
        *self = match (*self, act) {
            (Self::Undecided(None), Act::Outputs) if index == 0 => Self::Undecided(Some(0)),
            (Self::Undecided(_), Act::Outputs) if index > 0 => Self::CountChunks(index),
            (Self::Undecided(_), Act::Opens) if index > 0 => Self::NameSequences,
            (Self::Undecided(_), Act::Outputs) => Self::NameSequences,
            (Self::Undecided(_), Act::Finishes) if index == 0 => Self::NameSequences,
            (Self::CountChunks(latest), Act::Outputs) if index < latest => return None,
            (Self::CountChunks(_), Act::Outputs) => Self::CountChunks(index),
            (unchanged, _) => unchanged,
        };
        Some(if *self == Self::NameSequences { index } else { 0 })
    }
}
