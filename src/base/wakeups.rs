//! What a thread knows of its own promptness: until when its sockets were surely empty.
//!
//! A thread sleeps only once it has read every socket that was ready. So bytes that it reads after
//! waking arrived after it last fell asleep, and just before it woke if it woke on time.

use std::cell::Cell;
use std::time::Duration;

use super::clock::Stamp;

/// If bytes had waited longer than this when the thread woke, something kept it from running.
const LATE: Duration = Duration::from_micros(500);
/// About how long waking takes.
const WAKING: Duration = Duration::from_micros(100);

#[derive(Clone, Copy, Default)]
struct Wakeups {
    fell_asleep: Stamp,
    woke: Stamp,
    promptness: Promptness,
    /// Holds however late the thread woke.
    surely_quiet: Stamp,
    latest_reading: Stamp,
}

#[derive(Clone, Copy, Default)]
enum Promptness {
    #[default]
    Unknown,
    /// With the earliest that the bytes which woke it can have come.
    OnTime(Stamp),
    Late,
}

thread_local!(static THREAD: Cell<Wakeups> = Cell::default());

/// The runtime calls this each time that the thread wakes.
pub fn note_waking() {
    THREAD.set(THREAD.get().woken(Stamp::now()));
}

/// The latest reading of the clock, for when a new one would cost too much.
pub fn recently() -> Stamp {
    THREAD.get().latest_reading
}

/// The earliest that any byte of a read with this `stamp` can have arrived. `is_suspect` says that
/// the reader has its own reason to think that it is late.
pub fn quiet_until(stamp: Stamp, read_at: Stamp, is_suspect: bool) -> Stamp {
    let mut thread = THREAD.get();
    let quiet = thread.read(stamp, read_at, is_suspect);
    THREAD.set(thread);
    quiet
}

impl Wakeups {
    fn woken(self, now: Stamp) -> Self {
        // A sleep that a signal cut short looked at no socket, and so proves nothing.
        let was_on_time = matches!(self.promptness, Promptness::OnTime(_));
        Self {
            surely_quiet: if was_on_time { self.woke } else { self.fell_asleep },
            fell_asleep: self.latest_reading,
            woke: now,
            promptness: Promptness::Unknown,
            latest_reading: now,
        }
    }

    fn read(&mut self, stamp: Stamp, read_at: Stamp, is_suspect: bool) -> Stamp {
        self.latest_reading = read_at;
        self.promptness = match self.promptness {
            _ if self.woke.since(stamp) > LATE => Promptness::Late,
            Promptness::Unknown => Promptness::OnTime(stamp.min(self.woke - WAKING)),
            known => known,
        };
        match self.promptness {
            Promptness::OnTime(quiet) if !is_suspect => quiet.max(self.surely_quiet),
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
        assert_eq!(thread.read(at(9950), at(10_020), false), at(9900));
        thread
    }

    #[test]
    fn a_prompt_waking_bounds_an_arrival_closely_unless_the_reader_doubts_it() {
        let mut thread = after_a_prompt_read().woken(at(40_000));
        assert_eq!(thread.read(at(39_980), at(40_010), false), at(39_900));
        assert_eq!(thread.read(at(39_990), at(40_020), true), at(10_000));
    }

    #[test]
    fn one_old_stamp_shows_the_whole_waking_to_be_late() {
        let mut thread = after_a_prompt_read().woken(at(40_000));
        assert_eq!(thread.read(at(33_000), at(40_010), false), at(10_000));
        assert_eq!(thread.read(at(39_990), at(40_020), false), at(10_000));
    }

    #[test]
    fn an_interrupted_sleep_does_not_count_as_a_look_at_the_sockets() {
        let mut thread = after_a_prompt_read().woken(at(40_000)).woken(at(40_010));
        assert_eq!(thread.read(at(33_000), at(40_020), false), at(10_020));
    }
}
