//! Segments with any flags, numbers and payloads. Every request that opens must end once, and a stream that is only
//! repeated and cut up differently must give the same number of requests.

#![no_main]

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use base::budget::Budget;
use base::config::{Config, Size};
use base::time::Stamp;
use capture::{Captured, Ports, Segment, Watcher};
use record::Unmeasured;
use tokenclock_core::observe::Settings;
use tokenclock_core::pipeline::{Event, Feed, Progress};

/// Random bytes would seldom be HTTP, so the input chooses among these too.
const TEXTS: [&[u8]; 8] = [
    b"POST /v1/completions HTTP/1.1\r\ncontent-length: 15\r\n\r\n",
    b"{\"stream\":true}",
    b"POST /api/chat HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n",
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n",
    b"22\r\ndata: {\"choices\":[{\"text\":\"a\"}]}\n\n\r\n",
    b"0\r\n\r\n",
    b"HTTP/1.1 101 \r\n\r\n",
    b"",
];

fn segment(client: u8, from_server: bool, seq: u32, payload: &[u8]) -> Segment {
    let ends: [SocketAddr; 2] =
        [([10, 0, 0, client], 8000 + u16::from(client)).into(), ([10, 0, 0, 9], 8000).into()];
    let (from, to) = (ends[usize::from(from_server)], ends[usize::from(!from_server)]);
    let (syn, fin, rst, ack, window_scale) = Default::default();
    Segment {
        at: Stamp::default(),
        from,
        to,
        seq,
        ack,
        window: 9,
        window_scale,
        reports_duplicate: false,
        syn,
        fin,
        rst,
        payload: payload.into(),
        cut: 0,
    }
}

/// The requests whose heads were read.
fn requests_in(segments: Vec<Segment>, memory: Size) -> u64 {
    let mut config = Config::default();
    config.limits.memory = memory;
    let (settings, feed) =
        (Settings::new(&config, &Budget::new(1 << 20)).expect("defaults"), Arc::<Feed>::default());
    let mut watcher = Watcher::new(
        Ports(vec!["8000".parse().expect("a port")]),
        Arc::new(settings),
        Arc::clone(&feed),
    );
    for segment in segments {
        watcher.advance(segment.at);
        watcher.take(Captured::Segment(segment));
    }
    watcher.forget_all(Unmeasured::MissedEnd, Stamp::from_nanos(u64::MAX / 2));
    let open = |event: &Event| match event {
        Event::Request(_, Progress::Started(_)) => 1,
        Event::Request(_, Progress::Measured(it))
            if it.figures.unmeasured != Some(Unmeasured::InternalError) =>
        {
            -1
        }
        _ => 0,
    };
    assert_eq!(feed.take(Vec::new()).iter().map(open).sum::<i32>(), 0);
    watcher.seen().requests
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let (mut next, mut at, mut wild) = ([[u32::MAX - 99; 2]; 4], Stamp::default(), Vec::new());
    for &[who, text, shift, acknowledged, flags, wait] in data.as_chunks::<6>().0 {
        let (client, side) = (who % 4, usize::from(who & 4 != 0));
        let next = &mut next[usize::from(client)];
        let payload = TEXTS
            .get(usize::from(text))
            .copied()
            .unwrap_or(&data[data.len().min(text.into()) / 2..]);
        let moved = |seq: u32, by: u8| {
            seq.wrapping_add_signed(i32::from(by.cast_signed()).pow(if who & 8 == 0 {
                1
            } else {
                4
            }))
        };
        at = at + Duration::from_micros(u64::from(wait).pow(3));
        wild.push(Segment {
            at,
            ack: (flags & 1 == 0).then_some(moved(next[1 - side], acknowledged)),
            window: u16::from(flags >> 5).pow(5),
            window_scale: Some(wait % 15),
            reports_duplicate: wait % 2 == 0,
            syn: flags & 2 != 0,
            fin: flags & 4 != 0,
            rst: flags & 8 != 0,
            cut: u32::from(flags & 16),
            ..segment(client, side == 1, moved(next[side], shift), payload)
        });
        next[side] = next[side].wrapping_add(payload.len() as u32);
    }
    requests_in(wild, Size::kib(128));

    let stream = [TEXTS[0], TEXTS[1]].concat().repeat(3);
    let part = |from: usize, length: usize| {
        let from = from % stream.len();
        segment(
            1,
            false,
            (u32::MAX - 99).wrapping_add(from as u32),
            &stream[from..stream.len().min(from + length)],
        )
    };
    let pieces = data
        .as_chunks::<2>()
        .0
        .iter()
        .take(500)
        .map(|[from, length]| part((*from).into(), (*length).into()));
    let opening = Segment { syn: true, ..part(0, 0) };
    let all = [opening].into_iter().chain(pieces).chain([part(0, stream.len())]);
    assert_eq!(requests_in(all.collect(), Size::kib(8192)), 3);
});
