//! The causes that `watch` names, on captures of a made-up engine whose every step is known.

use record::{Part, Record};
use serde_json::json;

use crate::packets::{self, Connection, ETHERNET, PORT, Packet};
use crate::watch::{Watched, watch, watch_bytes};

/// An engine with steps of 20 ms, on two ports as ranks that wait for each other. Its prompts take 0.1 ms a word. Each
/// request is its id, its arrival and its words, and gets 150 tokens.
fn engine(requests: &[(String, f64, usize)]) -> Vec<Packet> {
    let open = |(number, (id, ms, words)): (usize, &(String, f64, usize))| {
        let mut connection =
            Connection::open(40_000 + number as u16, PORT + u16::from(id.starts_with("rank")), *ms);
        connection.ask(*ms, id, *words);
        connection.begin_reply(ms + 0.5);
        (connection, 0)
    };
    let mut streams: Vec<_> = requests.iter().enumerate().map(open).collect();
    let mut now = 0.0;
    while streams.iter().any(|(_, tokens)| *tokens < 150) {
        let batch: Vec<_> =
            (0..streams.len()).filter(|it| requests[*it].1 < now && streams[*it].1 < 150).collect();
        now += 20.0
            + batch
                .iter()
                .filter(|it| streams[**it].1 == 0)
                .map(|it| 0.1 * requests[*it].2 as f64)
                .sum::<f64>();
        for number in batch {
            let (connection, tokens) = &mut streams[number];
            connection.token(now, *tokens);
            *tokens += 1;
            if *tokens == 150 {
                connection.end_reply(now, 150);
            }
        }
    }
    let mut packets: Vec<_> =
        streams.into_iter().flat_map(|(connection, _)| connection.packets).collect();
    packets.sort_by(|a, b| a.ms.total_cmp(&b.ms));
    packets
}

fn steady_traffic(culprit: &str) -> Vec<(String, f64, usize)> {
    let mut requests: Vec<_> = (0..40)
        .map(|it| (format!("r{it}"), 1.0 + 500.0 * it as f64, 100 + 37 * (it % 7)))
        .collect();
    requests.push((culprit.into(), 15_100.0, 12_000));
    requests
}

#[test]
fn a_prompt_on_one_port_is_the_culprit_of_a_stall_on_another() {
    let watched =
        watch_bytes(&packets::file(&engine(&steady_traffic("rank-1")), ETHERNET), "--port 8001");
    let victim = watched.records.iter().find(|it| it.request_id.as_deref() == Some("r29")).unwrap();
    assert_eq!(victim.stalls[0].by.as_deref(), Some("rank-1"));
    assert_eq!(watched.summary["culprits"][0]["request_id"], "rank-1");
}

#[test]
fn the_prefill_of_a_request_that_was_not_seen_is_neither_a_pause_nor_another_requests() {
    let mut without_request = engine(&steady_traffic("unseen"));
    without_request.retain(|packet| !packet.has("unseen"));
    let mut begun_later = engine(&[
        ("early".into(), 1.0, 30_000),
        ("a".into(), 500.0, 100),
        ("b".into(), 600.0, 100),
    ]);
    begun_later.retain(|packet| packet.ms > 400.0);
    for (packets, reason, stood_still) in
        [(without_request, "lost_packets", 1200.0), (begun_later, "missed_start", 2400.0)]
    {
        let Watched { records, summary, .. } = watch(&packets);
        assert_eq!(summary["unmeasured"], json!({reason: 1}));
        let most = |of: fn(&Record) -> f64| records.iter().map(of).fold(0.0, f64::max);
        assert_eq!(most(|it| it.time_ms.unwrap()[Part::Pause]), 0.0, "{reason}");
        assert!(records.iter().all(|it| it.queue_for.is_none()), "{reason}");
        assert!(most(|it| it.engine_ms.map_or(0.0, |work| work.prefill)) < 100.0, "{reason}");
        assert!(most(|it| it.time_ms.unwrap()[Part::Unknown]) > 0.9 * stood_still, "{reason}");
    }
}
