//! What a thread knows of its own promptness: until when its sockets were surely empty.
//!
//! A thread sleeps only once it has read every socket that was ready. So bytes that it reads after
//! waking arrived after it last fell asleep, and just before it woke if it woke on time. It did
//! not if those bytes are old, or if its heartbeat is overdue.

use std::cell::Cell;

use crate::runtime::clock;
use base::time::{Span, Stamp};

/// If bytes had waited longer than this when the thread woke, something kept it from running.
const LATE: Span = Span::from_micros(500);
/// About how long waking takes.
const WAKING: Span = Span::from_micros(100);

/// Any longer freeze is sure to be noticed, even if new bytes come just as it ends.
const HEARTBEAT: Span = Span::from_millis(20);
/// Where reads have no stamps, nothing else shows a freeze.
const QUICK_HEARTBEAT: Span = Span::from_millis(2);
/// The runtime's timers are this coarse.
const TIMER_SLACK: Span = Span::from_millis(3);
/// A thread can be kept from running for this long without missing a beat.
pub const UNNOTICED_FREEZE: Span = Span::from_millis(23);

#[derive(Clone, Copy, Default)]
struct Wakeups {
    fell_asleep: Stamp,
    woke: Stamp,
    promptness: Promptness,
    /// Until this instant all sockets were empty, however late the thread woke.
    surely_quiet: Stamp,
    latest_reading: Stamp,
    next_beat: Option<Stamp>,
    has_missed_beat: bool,
}

#[derive(Clone, Copy, Default)]
enum Promptness {
    #[default]
    Unknown,
    /// The thread woke promptly. This is the earliest that the bytes which woke it can have arrived.
    OnTime(Stamp),
    Late,
}

thread_local!(static THREAD: Cell<Wakeups> = Cell::default());

/// The runtime calls this each time that the thread wakes.
pub fn note_waking() {
    THREAD.set(THREAD.get().woken(clock::now()));
}

/// Keeps this thread's heartbeat going, until there is no more need.
pub async fn beat_while(is_needed: impl Fn() -> bool, has_stamps: impl Fn() -> bool) {
    while is_needed() {
        let due = clock::now() + if has_stamps() { HEARTBEAT } else { QUICK_HEARTBEAT };
        THREAD.set(Wakeups { next_beat: Some(due), ..THREAD.get() });
        tokio::time::sleep_until(clock::deadline(due)).await;
        if clock::now() > due + TIMER_SLACK {
            THREAD.set(Wakeups {
                promptness: Promptness::Late,
                has_missed_beat: true,
                ..THREAD.get()
            });
        }
    }
    THREAD.set(Wakeups { next_beat: None, ..THREAD.get() });
}

/// A socket has shown that this waking may be late, although its newest bytes are fresh.
pub fn doubt_waking() {
    THREAD.set(Wakeups { promptness: Promptness::Late, ..THREAD.get() });
}

/// The latest reading of the clock, for when a new one would cost too much.
pub fn recently() -> Stamp {
    THREAD.get().latest_reading
}

/// The earliest that any byte of a read with this `stamp` can have arrived.
pub fn quiet_until(stamp: Stamp, read_at: Stamp) -> Stamp {
    let mut thread = THREAD.get();
    let quiet = thread.read(stamp, read_at);
    THREAD.set(thread);
    quiet
}

impl Wakeups {
    fn woken(self, now: Stamp) -> Self {
        // A sleep that a signal cut short looked at no socket, and so proves nothing.
        let was_on_time = matches!(self.promptness, Promptness::OnTime(_));
        let has_missed_beat = self.next_beat.is_some_and(|due| now > due + TIMER_SLACK);
        Self {
            surely_quiet: if was_on_time { self.woke } else { self.fell_asleep },
            fell_asleep: self.latest_reading,
            woke: now,
            promptness: if has_missed_beat || self.has_missed_beat {
                Promptness::Late
            } else {
                Promptness::Unknown
            },
            latest_reading: now,
            next_beat: self.next_beat,
            has_missed_beat,
        }
    }

    fn read(&mut self, stamp: Stamp, read_at: Stamp) -> Stamp {
        self.latest_reading = read_at;
        self.promptness = match self.promptness {
            _ if self.woke.after(stamp) > LATE => Promptness::Late,
            Promptness::Unknown => Promptness::OnTime(stamp.min(self.woke - WAKING)),
            known => known,
        };
        match self.promptness {
            Promptness::OnTime(quiet) => quiet.max(self.surely_quiet),
            _ => self.surely_quiet,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(micros: u64) -> Stamp {
        Stamp::from_nanos(micros * 1000)
    }

    fn after_a_prompt_read() -> Wakeups {
        let mut thread = Wakeups::default().woken(at(10_000));
        assert_eq!(thread.read(at(9950), at(10_020)), at(9900));
        thread
    }

    #[test]
    fn a_prompt_waking_bounds_an_arrival_closely() {
        let mut thread = after_a_prompt_read().woken(at(40_000));
        assert_eq!(thread.read(at(39_980), at(40_010)), at(39_900));
    }

    #[test]
    fn a_missed_beat_shows_a_freeze_that_ends_with_new_bytes() {
        let thread =
            Wakeups { next_beat: Some(at(30_000)), ..after_a_prompt_read() }.woken(at(40_000));
        let mut thread = Wakeups { next_beat: Some(at(60_000)), ..thread }.woken(at(40_010));
        assert_eq!(thread.read(at(39_990), at(40_020)), at(10_020));
    }

    #[test]
    fn one_old_stamp_shows_the_whole_waking_to_be_late() {
        let mut thread = after_a_prompt_read().woken(at(40_000));
        assert_eq!(thread.read(at(33_000), at(40_010)), at(10_000));
        assert_eq!(thread.read(at(39_990), at(40_020)), at(10_000));
    }

    #[test]
    fn an_interrupted_sleep_does_not_count_as_a_look_at_the_sockets() {
        let mut thread = after_a_prompt_read().woken(at(40_000)).woken(at(40_010));
        assert_eq!(thread.read(at(33_000), at(40_020)), at(10_020));
    }
}
