//! Replays reads that were recorded on Linux 7.3, from a proxy that was stopped and continued while
//! a server wrote to it over loopback. Times are in microseconds. After a line that names it, each
//! connection has:
//!
//! - `write BYTES BEFORE AFTER`: the server's own clock around one write, which is the truth.
//! - `read BYTES EXTENT STAMP READ_AT QUIET_UNTIL SHOWS_PACE`, and the three `Totals` just after it.
//! - `ack AT`: we acknowledged.

use super::*;

const RECORDED: &str = include_str!("../../../../../tests/traces/reads.txt");
/// Loopback's own delay, and the error in comparing two processes' clocks.
const SLACK: Span = Span::from_micros(500);

fn at(micros: &str) -> Stamp {
    Stamp::from_nanos(micros.parse::<u64>().unwrap() * 1000)
}

/// For each write: when it was made, and when its last byte is said to have arrived.
fn replay(connection: &str) -> Vec<(Arrival, Arrival)> {
    let mut arrivals = Arrivals::default();
    let mut writes = Vec::new();
    let mut found = Vec::new();
    let (mut written, mut taken) = (0, 0);
    for line in connection.lines().skip(1) {
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["write", bytes, before, after] => {
                written += bytes.parse::<usize>().unwrap();
                writes.push((written, Arrival { earliest: at(before), latest: at(after) }));
            }
            ["ack", when] => arrivals.acknowledged(at(when)),
            ["read", count, extent, stamp, read_at, quiet, shows_pace, segments, bytes, closed] => {
                let extents =
                    [Extent::All, Extent::Buffer, Extent::Segment, Extent::MergedSegments];
                let read = Read {
                    count: count.parse().unwrap(),
                    extent: extents.into_iter().find(|it| format!("{it:?}") == extent).unwrap(),
                    stamp: Some(at(stamp)),
                    read_at: at(read_at),
                    quiet_until: at(quiet),
                };
                let totals = Some(Totals {
                    segments: segments.parse().unwrap(),
                    bytes: bytes.parse().unwrap(),
                    is_closed: closed == "true",
                });
                arrivals.note(read, shows_pace == "true", || totals);
                let Timing { all, end_is_exact } = arrivals.timing(|| totals);
                taken += read.count;
                for (end, truth) in
                    writes[found.len()..].iter().take_while(|(end, _)| *end <= taken)
                {
                    let is_exact = *end == taken && end_is_exact;
                    found.push((*truth, if is_exact { all.latest.into() } else { all }));
                }
            }
            _ => panic!("{line}"),
        }
    }
    assert_eq!(found.len(), writes.len());
    found
}

#[test]
fn every_window_holds_its_write_and_most_are_points() {
    let mut points = 0;
    for connection in RECORDED.split("connection ").skip(1) {
        for (truth, window) in replay(connection) {
            let holds =
                window.earliest <= truth.latest + SLACK && truth.earliest <= window.latest + SLACK;
            assert!(holds, "{}: {window:?} misses {truth:?}", connection.lines().next().unwrap());
            points += usize::from(window.width() <= SLACK);
        }
    }
    assert_eq!(points, 142);
}

#[test]
fn a_read_without_a_stamp_is_a_window() {
    let (read_at, quiet_until) = (at("384000"), at("180000"));
    let read = Read { count: 9, extent: Extent::All, stamp: None, read_at, quiet_until };
    let mut arrivals = Arrivals::default();
    arrivals.note(read, true, || None);
    let Timing { all, end_is_exact } =
        arrivals.timing(|| Some(Totals { segments: 1, bytes: 9, is_closed: false }));
    assert_eq!((all, end_is_exact), (Arrival { earliest: quiet_until, latest: read_at }, false));
}

#[test]
fn a_socket_that_is_never_emptied_keeps_its_windows_narrow() {
    let mut arrivals = Arrivals::default();
    for micros in ["1000", "2000", "3000", "4000"] {
        let stamp = Some(at(micros));
        let read_at = at("9000");
        let read = Read { count: 9, extent: Extent::Buffer, stamp, read_at, quiet_until: at("0") };
        arrivals.note(read, true, || None);
    }
    assert_eq!(arrivals.rough_timing().all, Arrival { earliest: at("2000"), latest: at("4000") });
}

fn ms(millis: u64) -> Stamp {
    Stamp::from_nanos(millis * 1_000_000)
}

/// Returns whether it is to be acknowledged.
fn read_late(arrivals: &mut Arrivals, stamp: u64, lateness: u64) -> bool {
    let read_at = ms(stamp + lateness);
    let read = Read {
        count: 9,
        extent: Extent::All,
        stamp: Some(ms(stamp)),
        read_at,
        quiet_until: ms(stamp),
    };
    arrivals.note(read, true, || None)
}

/// Writes are 10 ms apart, so one that is read 9 ms late is followed at once by the next.
fn after_reads(count: u64, lateness: u64) -> Arrivals {
    let mut arrivals = Arrivals::default();
    for number in 1..=count {
        read_late(&mut arrivals, 10 * number, lateness);
    }
    arrivals
}

#[test]
fn only_a_peer_that_keeps_waiting_for_our_reads_is_taken_to_have_no_backlog() {
    assert!(!after_reads(5, 9).may_have_backlog(ms(75)));
    assert!(after_reads(5, 6).may_have_backlog(ms(75)), "its writes keep their own pace");
    assert!(after_reads(2, 9).may_have_backlog(ms(45)), "once may be chance");
    assert!(after_reads(5, 9).may_have_backlog(ms(99)), "the kernel has acknowledged by now");
}

#[test]
fn a_write_that_may_have_waited_for_an_acknowledgement_that_we_left_out_is_a_window() {
    let mut arrivals = after_reads(4, 9);
    assert!(!read_late(&mut arrivals, 50, 9));
    assert!(read_late(&mut arrivals, 90, 0));
    let Timing { all, end_is_exact } = arrivals.rough_timing();
    assert_eq!((all, end_is_exact), (Arrival { earliest: ms(50), latest: ms(90) }, false));
}

/// Each read has a stamp, a time, and its number of segments.
fn having_read(reads: &[(u64, u64, u32)]) -> Arrivals {
    let mut arrivals = Arrivals::default();
    let mut totals = Totals { segments: 0, bytes: 0, is_closed: false };
    for &(stamp, read_at, segments) in reads {
        let [stamp, read_at] = [stamp, read_at].map(|micros| Stamp::from_nanos(micros * 1000));
        let quiet_until = stamp - Span::from_micros(300);
        let read = Read { count: 1, extent: Extent::All, stamp: Some(stamp), read_at, quiet_until };
        totals = Totals { segments: totals.segments + segments, bytes: totals.bytes + 1, ..totals };
        arrivals.note(read, true, || Some(totals));
        arrivals.timing(|| Some(totals));
    }
    arrivals
}

#[test]
fn bytes_that_come_just_after_a_late_read_of_many_segments_may_have_waited_for_it() {
    let after =
        |segments| having_read(&[(10_000, 12_000, segments), (12_050, 12_100, 1)]).rough_timing();
    assert_eq!((after(40).all.earliest, after(40).end_is_exact), (at("10000"), false));
    assert!(after(2).end_is_exact);
}

#[test]
fn a_skipped_write_casts_doubt_on_a_waking_and_a_stall_does_not() {
    let arrivals = having_read(&[(10_000, 10_050, 1), (20_000, 20_050, 1), (30_000, 30_050, 1)]);
    let doubts = ["40000", "50000", "400000"].map(|now| arrivals.may_hide_a_write(at(now)));
    assert_eq!(doubts, [false, true, false]);
}
