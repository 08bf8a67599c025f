//! `watch` on capture files, whose every instant is known. `tests/peers/watching.py` tries it on a live kernel.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use record::{Outcome, Record, Unmeasured};
use serde_json::{Value, json};

use crate::packets::{self, Connection, Container, ETHERNET, Format, PORT, Packet};
use crate::support::{command, text, words};

pub struct Watched {
    pub records: Vec<Record>,
    pub summary: Value,
    errors: String,
    status: Option<i32>,
}

pub fn watch_bytes(capture: &[u8], flags: &str) -> Watched {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("capture"), capture).unwrap();
    let line = format!("watch --port {PORT} --file capture --request-log log --json {flags}");
    let output = command().args(words(&line)).current_dir(&folder).output().unwrap();
    let log = std::fs::read_to_string(folder.path().join("log")).unwrap_or_default();
    let mut records: Vec<Record> =
        log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    records.sort_by_key(|record| record.start.0);
    let summary = serde_json::from_slice(&output.stdout).unwrap_or_default();
    Watched { records, summary, errors: text(&output.stderr), status: output.status.code() }
}

pub fn watch(packets: &[Packet]) -> Watched {
    watch_bytes(&packets::file(packets, ETHERNET), "")
}

fn two_exchanges() -> Vec<Packet> {
    let mut connection = Connection::open(40_000, PORT, 1000.0);
    connection.exchange(1001.0, "first");
    connection.exchange(2000.0, "second");
    connection.hang_up(false, false, 3000.0);
    connection.packets
}

fn position(packets: &[Packet], text: &str) -> usize {
    packets.iter().position(|packet| packet.has(text)).unwrap()
}

fn figures(record: &Record) -> (Outcome, Option<Unmeasured>, [Option<f64>; 4], Option<u64>) {
    let [tpot, gap] = record.sequences.first().map_or([None; 2], |it| [it.tpot_ms, it.max_gap_ms]);
    (
        record.outcome,
        record.unmeasured,
        [record.ttft_ms, tpot, gap, record.duration_ms],
        record.total_output_tokens(),
    )
}

#[track_caller]
fn assert_exact(records: &[Record], count: usize, case: &str) {
    let exact = (Outcome::Ok, None, [100.0, 20.0, 20.0, 280.0].map(Some), Some(10));
    assert_eq!(records.iter().map(figures).collect::<Vec<_>>(), vec![exact; count], "{case}");
}

#[test]
fn every_container_link_and_address_family_gives_the_same_figures() {
    use Container::*;
    for (container, link_type, is_ipv6) in [
        (Pcap, 1, false),
        (PcapNanos, 113, true),
        (PcapBigEndian, 0, false),
        (Pcapng, 276, false),
        (Pcapng, 1, true),
        (Pcap, 101, true),
    ] {
        let format = Format { container, link_type, is_ipv6, ..ETHERNET };
        let watched = watch_bytes(&packets::file(&two_exchanges(), format), "");
        assert_exact(&watched.records, 2, &format!("{format:?}"));
        assert_eq!(watched.records[1].start.to_string(), "2030-01-01T00:00:02.000000Z");
        assert_eq!(watched.summary["requests"], 2);
    }
}

#[test]
fn packets_that_are_repeated_or_out_of_order_change_nothing() {
    let whole = two_exchanges();
    let later = |packet: &Packet, ms: f64| Packet { ms: packet.ms + ms, ..packet.clone() };
    let twice: Vec<_> = whole.iter().flat_map(|it| [it.clone(), later(it, 0.005)]).collect();
    assert_exact(&watch(&twice).records, 2, "seen on two interfaces");
    let translated =
        |it: &Packet| Packet { hosts: it.hosts.map(|host| host * host), ..later(it, 0.005) };
    let behind_nat: Vec<_> = whole.iter().flat_map(|it| [it.clone(), translated(it)]).collect();
    assert_exact(&watch(&behind_nat).records, 2, "seen before and after NAT");
    let mut resent = whole.clone();
    resent.extend(whole.iter().filter(|it| it.has("x")).map(|it| later(it, 205.0)));
    resent.sort_by(|a, b| a.ms.total_cmp(&b.ms));
    assert_exact(&watch(&resent).records, 2, "retransmitted needlessly");
    let mut random = StdRng::seed_from_u64(1);
    let mut shuffled = whole.clone();
    shuffled.sort_by_cached_key(|it| it.ms as u64 + random.random_range(0..200));
    assert_exact(&watch(&shuffled).records, 2, "written out of order");
}

#[test]
fn a_hole_withholds_what_follows_it_and_the_next_request_is_measured() {
    for (lost, ttft) in [
        ("w4x", Some(100.0)),
        ("w0x", None),
        ("200 OK", None),
        ("[DONE]", Some(100.0)),
        ("the \"}]}", None),
    ] {
        let mut packets = two_exchanges();
        packets.remove(position(&packets, lost));
        let Watched { records, summary, .. } = watch(&packets);
        let expected =
            (Outcome::Unknown, Some(Unmeasured::LostPackets), [ttft, None, None, None], None);
        assert_eq!(figures(&records[0]), expected, "{lost}");
        assert_exact(&records[1..], 1, lost);
        assert_eq!(summary["unmeasured"], json!({"lost_packets": 1}), "{lost}");
    }
    let mut packets = two_exchanges();
    packets.remove(position(&packets, "POST"));
    let watched = watch(&packets);
    assert_exact(&watched.records, 1, "without the head of the first request");
    assert_eq!(watched.summary["unmeasured"], json!({"lost_packets": 1}));
}

#[test]
fn a_segment_that_is_seen_only_when_it_is_resent_keeps_the_counts_and_not_the_times() {
    let mut connection = Connection::open(40_000, PORT, 0.0);
    connection.acknowledges = false;
    connection.exchange(1.0, "lossy");
    let lost = position(&connection.packets, "w4x");
    connection.packets[lost].ms += 210.0;
    let expected =
        (Outcome::Ok, Some(Unmeasured::LostPackets), [Some(100.0), None, None, None], Some(10));
    assert_eq!(figures(&watch(&connection.packets).records[0]), expected);
}

#[test]
fn a_connection_is_picked_up_at_its_next_request_and_a_reply_that_is_cut_off_has_no_total() {
    let packets = two_exchanges();
    let watched = watch(&packets[position(&packets, "w3x")..]);
    assert_exact(&watched.records, 1, "begun in mid-stream");
    assert_eq!(watched.summary["unmeasured"], json!({"missed_start": 1}));
    let stopped = watch_bytes(&packets::file(&packets, ETHERNET), "--duration 1200ms");
    let expected =
        (Outcome::Unknown, Some(Unmeasured::MissedEnd), [Some(100.0), None, None, None], None);
    assert_eq!(figures(&stopped.records[1]), expected);
}

#[test]
fn figures_are_withheld_only_where_the_client_held_the_server_back() {
    type Client = fn(&mut Connection, f64, usize);
    fn after_a_repeat(it: &mut Connection, ms: f64, token: usize, was_lost: bool) {
        it.acknowledges = token < 2;
        if token == 3 {
            let repeated = it.packets.iter().rfind(|packet| packet.has("w2x")).unwrap().clone();
            it.packets.push(Packet { ms: ms - 10.0, ..repeated.clone() });
            if was_lost {
                it.acknowledge(ms - 5.0)
            } else {
                it.report_duplicate(ms - 5.0, &repeated)
            }
        }
        if token > 4 && token % 2 == 1 {
            it.acknowledge(ms - 0.01)
        }
    }
    let cases: [(&str, bool, Client); 7] = [
        (
            "two segments in flight after a loss, which has shrunk the congestion window",
            true,
            |it, ms, token| after_a_repeat(it, ms, token, true),
        ),
        ("the same after a tail loss probe that found no loss", false, |it, ms, token| {
            after_a_repeat(it, ms, token, false)
        }),
        ("a window that shuts", true, |it, ms, token| {
            it.window = if token == 4 { 0 } else { 502 };
            it.acknowledge(ms - 15.0);
        }),
        (
            "a window that is too small for a token, and opens just before it",
            true,
            |it, ms, token| {
                it.acknowledges = false;
                it.window = if token == 0 { 1 } else { 502 };
                if token < 3 && token != 1 {
                    it.acknowledge(ms - 0.01)
                }
            },
        ),
        ("ten segments in flight until just before the next", true, |it, ms, token| {
            it.acknowledges = false;
            if token == 12 {
                it.acknowledge(ms - 0.01)
            }
        }),
        ("Nagle's algorithm and a delayed acknowledgement", true, |it, ms, token| {
            it.acknowledges = token != 3;
            if token == 4 {
                it.acknowledge(ms - 0.01)
            }
        }),
        (
            "a distant client whose acknowledgements happen to come just before tokens",
            false,
            |it, ms, token| {
                it.acknowledges = false;
                if token % 3 == 2 {
                    it.acknowledge(ms - 0.01)
                }
            },
        ),
    ];
    for (case, is_held, client) in cases {
        let mut connection = Connection::open(40_000, PORT, 0.0);
        connection.ask(1.0, "slow", 5);
        connection.begin_reply(2.0);
        for token in 0..15 {
            let ms = 101.0 + 20.0 * token as f64;
            client(&mut connection, ms, token);
            connection.token(ms, token);
        }
        connection.end_reply(381.0, 15);
        let (outcome, reason, [_, tpot, ..], tokens) =
            figures(&watch(&connection.packets).records[0]);
        assert_eq!((outcome, tokens), (Outcome::Ok, Some(15)), "{case}");
        assert_eq!(
            (reason, tpot),
            if is_held { (Some(Unmeasured::Backpressure), None) } else { (None, Some(20.0)) },
            "{case}"
        );
    }
}

#[test]
fn a_window_whose_scale_was_not_seen_is_not_taken_for_a_small_one() {
    let mut connection = Connection::open(40_000, PORT, 0.0);
    connection.acknowledges = false;
    connection.ask(1.0, "scaled", 5);
    connection.begin_reply(2.0);
    for token in 0..10 {
        let ms = 101.0 + 20.0 * token as f64;
        if token == 6 {
            // On a busy core, a client that reads late does so just before the server next writes.
            connection.acknowledge(ms - 0.05);
        }
        connection.token(ms, token);
    }
    connection.end_reply(281.0, 10);
    assert_exact(&watch(&connection.packets[3..]).records, 1, "without its handshake");
}

#[test]
fn outcomes_are_those_that_the_proxy_gives() {
    let mut packets = Vec::new();
    for (number, (by_server, is_reset)) in
        [(false, false), (false, true), (true, false), (true, true)].into_iter().enumerate()
    {
        let ms = 1000.0 * number as f64;
        let mut connection = Connection::open(40_000 + number as u16, PORT, ms);
        connection.ask(ms, "cut", 5);
        connection.begin_reply(ms + 1.0);
        connection.token(ms + 100.0, 0);
        connection.hang_up(by_server, is_reset, ms + 200.0);
        packets.extend(connection.packets);
    }
    let mut connection = Connection::open(41_000, PORT, 5000.0);
    connection.client(
        5000.0,
        "HEAD /health HTTP/1.1\r\n\r\n".to_owned() + &packets::request("pipelined", 5),
    );
    connection.server(
        5001.0,
        "HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\nHTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 429 Too",
    );
    connection.server(5002.0, " Many\r\ncontent-length: 2\r\n\r\n{}");
    connection.ask(6000.0, "until-close", 5);
    connection.server(6001.0, "HTTP/1.0 200 OK\r\ncontent-type: text/event-stream\r\n\r\n");
    connection.server(
        6100.0,
        packets::event(0) + &packets::last_events(1).replace("data: [DONE]\n\n", ""),
    );
    connection.hang_up(true, false, 6101.0);
    packets.extend(connection.packets);
    let outcomes: Vec<_> =
        watch(&packets).records.iter().map(|record| record.outcome.name()).collect();
    assert_eq!(outcomes, ["cancelled", "cancelled", "truncated", "truncated", "overloaded", "ok"]);
}

#[test]
fn a_late_reply_to_a_client_that_has_left_is_no_second_request() {
    let mut connection = Connection::open(40_000, PORT, 0.0);
    connection.ask(0.0, "gone", 5);
    connection.hang_up(false, false, 1000.0);
    let mut other = Connection::open(40_001, PORT, 20_000.0);
    other.exchange(20_000.0, "other");
    let mut packets = [std::mem::take(&mut connection.packets), other.packets].concat();
    connection.begin_reply(30_000.0);
    connection.token(30_100.0, 0);
    packets.extend(connection.packets);
    let watched = watch(&packets);
    assert_eq!((watched.records.len(), &watched.summary["unmeasured"]), (2, &json!({})));
}

#[test]
fn it_says_why_it_has_nothing_to_measure() {
    let exchange_of = |port, asked: &[u8], answered: &[u8]| {
        let mut connection = Connection::open(40_000, port, 0.0);
        connection.client(1.0, asked);
        connection.server(2.0, answered);
        connection.packets
    };
    let (tls, ping) = (b"\x16\x03\x01\x00\x01\x01", b"\0\0\x01\x06\0\0\0\0\0x");
    let mut one_way = two_exchanges();
    one_way.retain(|packet| packet.tcp.destination_port == PORT);
    let whole = |packets: &[Packet]| packets::file(packets, ETHERNET);
    for (capture, words, unmeasured) in [
        (whole(&exchange_of(PORT, tls, tls)), "is TLS", json!({"tls": 1})),
        (
            whole(&exchange_of(PORT, b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", ping)),
            "is HTTP/2",
            json!({"http2": 1}),
        ),
        (whole(&exchange_of(PORT, ping, ping)[3..]), "is HTTP/2", json!({"http2": 1})),
        (
            whole(&exchange_of(PORT, b"GET / HTTP/1.1\r\n\r\n", b"HTTP/1.1 204 \r\n\r\n")),
            "[routes]",
            json!({}),
        ),
        (whole(&exchange_of(9, b"x", b"y")), "no TCP packet of port 8000", json!({})),
        (whole(&one_way), "both directions", json!({"lost_packets": 2})),
        (
            packets::file(&two_exchanges(), Format { snapshot: 96, ..ETHERNET }),
            "-s 0",
            json!({"cut_packets": 2}),
        ),
    ] {
        let Watched { summary, .. } = watch_bytes(&capture, "");
        assert!(
            summary["findings"][0]["text"].as_str().unwrap().contains(words),
            "{words}: {summary}"
        );
        assert_eq!(summary["unmeasured"], unmeasured, "{words}");
    }
}

#[test]
fn a_damaged_file_gives_its_cause_and_what_came_before() {
    let whole = packets::file(&two_exchanges(), ETHERNET);
    let cut = watch_bytes(&whole[..whole.len() - 9], "");
    assert_exact(&cut.records, 2, "cut short");
    assert!(cut.summary.to_string().contains("middle of a packet"));
    let damaged = watch_bytes(&[&whole[..], &[0xFF; 5 << 20]].concat(), "");
    assert_exact(&damaged.records, 2, "damaged at its end");
    assert!(
        damaged.status == Some(2) && damaged.errors.contains("damaged after"),
        "{}",
        damaged.errors
    );
    let pcapng = packets::file(&[], Format { container: Container::Pcapng, ..ETHERNET });
    let too_short_a_block = [&pcapng[..], b"\x01\0\0\x80\x04\0\0\0\0\0\0\0"].concat();
    for (bytes, words) in [
        (
            &b"12:00:00.1 IP 10.0.0.1.40000 > 10.0.0.2.8000: Flags [S]"[..],
            "neither pcap nor pcapng",
        ),
        (b"", "empty"),
        (&too_short_a_block, "damaged"),
    ] {
        let refused = watch_bytes(bytes, "");
        assert!(refused.status == Some(2) && refused.errors.contains(words), "{}", refused.errors);
    }
}

#[test]
fn no_time_is_measured_across_a_clock_that_is_set_back() {
    let mut connection = Connection::open(40_000, PORT, 60_000.0);
    connection.exchange(60_001.0, "across");
    connection.exchange(61_000.0, "after");
    let step = position(&connection.packets, "w5x");
    connection.packets[step..].iter_mut().for_each(|packet| packet.ms -= 30_000.0);
    let records = watch(&connection.packets).records;
    assert_exact(&records[..1], 1, "after the step");
    assert_eq!(records[0].start.to_string(), "2030-01-01T00:00:31.000000Z");
    assert_eq!(figures(&records[1]).2, [Some(100.0), None, None, None]);
}

#[test]
fn requests_beyond_the_memory_limit_are_counted_and_not_followed() {
    let mut packets = Vec::new();
    for number in 0..3000 {
        let mut connection = Connection::open(10_000 + number, PORT, f64::from(number));
        connection.ask(f64::from(number), "never-answered", 5);
        packets.extend(connection.packets);
    }
    let watched = watch_bytes(&packets::file(&packets, ETHERNET), "--set limits.memory=4MiB");
    // Each open request is allowed 32 KiB of the limit.
    assert_eq!((watched.status, watched.records.len()), (Some(0), 128));
    assert_eq!(watched.summary["unmeasured"], json!({"memory_budget": 2872, "missed_end": 128}));
}
