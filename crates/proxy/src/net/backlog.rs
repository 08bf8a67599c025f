//! Maps the segments that wait unread in a socket, so that each can be read with its own stamp.

use std::collections::VecDeque;

use base::time::Stamp;

/// Each segment costs some system calls to find. Any beyond this many are mapped once these have been read.
const MOST_SEGMENTS: usize = 64;

pub struct Backlog {
    /// The segments' lengths in bytes. The last segment is left out, since the kernel can still append to it.
    pub lengths: VecDeque<usize>,
    pub reaches_last: bool,
}

/// Finds where segments end, by a binary search for the places at which the stamp changes. `stamp_at(n)` peeks at the
/// stamp of the `n`th of the `total` unread bytes. `segments` is a guess at their number, which only speeds that up.
pub fn survey(
    total: usize,
    last: Stamp,
    segments: usize,
    mut stamp_at: impl FnMut(usize) -> Option<Stamp>,
) -> Option<Backlog> {
    let mut lengths = VecDeque::new();
    let mut start = 0;
    let mut guess = total / segments.max(1);
    while lengths.len() < MOST_SEGMENTS {
        let stamp = stamp_at(start + 1)?;
        if stamp >= last || start + 1 >= total {
            return Some(Backlog { lengths, reaches_last: true });
        }
        let mut inside = start + 1;
        let mut beyond = total;
        // Events are of nearly one size, so the end is most often near the guess.
        let mut hints =
            [0, 1, 8, -8].map(|off| (start + guess).saturating_add_signed(off)).into_iter();
        while beyond - inside > 1 {
            let hint = hints.find(|hint| (inside + 1..beyond).contains(hint));
            let probe = hint.unwrap_or(inside.midpoint(beyond));
            if stamp_at(probe)? == stamp { inside = probe } else { beyond = probe }
        }
        guess = inside - start;
        lengths.push_back(guess);
        start = inside;
    }
    Some(Backlog { lengths, reaches_last: false })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(lengths: &[usize]) -> (Backlog, usize) {
        let stamp_each =
            |(number, length): (usize, &usize)| vec![Stamp::from_nanos(number as u64); *length];
        let stamps: Vec<_> = lengths.iter().enumerate().flat_map(stamp_each).collect();
        let mut peeks = 0;
        let backlog = survey(stamps.len(), stamps[stamps.len() - 1], lengths.len(), |byte| {
            peeks += 1;
            Some(stamps[byte - 1])
        });
        (backlog.unwrap(), peeks)
    }

    #[test]
    fn every_boundary_is_found() {
        for lengths in [&[250][..], &[1, 1], &[250, 253, 247, 250], &[1, 9000, 2, 70, 1]] {
            let (backlog, _) = found(lengths);
            assert_eq!(backlog.lengths, &lengths[..lengths.len() - 1]);
            assert!(backlog.reaches_last);
        }
    }

    #[test]
    fn the_work_is_bounded_and_small_for_equal_events() {
        let (backlog, peeks) = found(&[30; 1000]);
        assert_eq!((backlog.lengths.len(), backlog.reaches_last), (MOST_SEGMENTS, false));
        assert_eq!(peeks, 3 * MOST_SEGMENTS);
    }
}
