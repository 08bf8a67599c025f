//! The same reply in other forms, and cut in other places, gives the same result.

use std::io::Write;

use flate2::Compression;
use flate2::write::{GzEncoder, ZlibEncoder};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::captures::{self, Capture};
use crate::grpc::{PPL, batch, response};
use crate::rig::*;
use crate::wire::{frame, gzip};

fn reshape(json: &str, change: fn(&mut Value) -> String) -> String {
    serde_json::from_str(json).map_or_else(|_| json.into(), |mut value| change(&mut value))
}

fn pretty(value: &mut Value) -> String {
    format!("{value:#}")
}

/// Adds an unknown member to every object, and spells absent members as null.
fn padded(value: &mut Value) -> String {
    fn pad(value: &mut Value) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(pad),
            Value::Object(members) => {
                members.values_mut().for_each(pad);
                members.insert("zzz".into(), json!({"choices": [{"text": "}]"}], "error": 1}));
                for name in [
                    "usage",
                    "error",
                    "tool_calls",
                    "logprobs",
                    "finish_reason",
                    "n",
                    "timings",
                    "choices",
                ] {
                    members.entry(name).or_insert(Value::Null);
                }
            }
            _ => {}
        }
    }
    pad(value);
    value.to_string()
}

/// Rewrites each JSON value of a chunk, whatever its framing.
fn each_value(text: &str, change: fn(&mut Value) -> String) -> String {
    let line = |line: &str| match line.strip_prefix("data: ") {
        Some(data) => reshape(data, change).lines().map(|part| format!("data: {part}\n")).collect(),
        None => reshape(line, change) + "\n",
    };
    text.lines().map(line).collect()
}

#[test]
fn line_ends_marks_comments_and_json_styles_change_nothing() {
    type Form = fn(&str) -> String;
    let forms: [(&str, Form); 6] = [
        ("CRLF", |text| text.replace('\n', "\r\n")),
        ("CR", |text| text.replace('\n', "\r")),
        ("no space", |text| text.replace("data: ", "data:")),
        ("comments", |text| text.replace("data: ", ": ping\n\nid: 1\n:\ndata: ")),
        ("pretty, multi-line", |text| each_value(text, pretty)),
        ("unknown and null members", |text| each_value(text, padded)),
    ];
    for name in captures::names().into_iter().filter(|name| !Capture::load(name).is_grpc()) {
        let clean = Capture::load(name).whole();
        for (form, rewrite) in forms {
            let mut capture = Capture::load(name);
            capture.chunks.iter_mut().for_each(|chunk| chunk.text = rewrite(&chunk.text));
            capture.chunks[0].text.insert(0, '\u{feff}');
            capture.request.body =
                capture.request.body.map(|body| format!("\u{feff}{}", rewrite(&body)));
            let mut found = capture.whole();
            for (record, clean) in found.records.iter_mut().zip(&clean.records) {
                // The one figure that a request's style does change.
                let sent = capture.request.body.as_ref().map(|body| body[3..].trim().len() as u64);
                let expected = clean.request_bytes.and(sent);
                assert_eq!(record.request_bytes, expected, "{name}, {form}");
                record.request_bytes = clean.request_bytes;
            }
            assert_eq!(found, clean, "{name}, {form}");
        }
    }
}

#[test]
fn content_types_are_read_in_any_case_and_with_parameters() {
    let events = format!("data: {}\n\ndata: [DONE]\n\n", content("a"));
    for (path, clean, other, body) in [
        (CHAT, "text/event-stream", "Text/Event-Stream ; Charset=UTF-8", &*events),
        (CHAT, "application/json", "APPLICATION/JSON;charset=utf-8", &usage(1, 2)),
        (
            "/api/generate",
            "application/x-ndjson",
            "Application/X-NDJSON; a=b",
            r#"{"response":"a","done":true}"#,
        ),
    ] {
        let result = |content_type| post(path, STREAM).typed(content_type).bytes(9, body).end();
        assert_eq!(
            &result(other),
            result(clean).assert(json!({"outcome": "ok", "unmeasured": null}))
        );
    }
}

#[test]
fn random_cuts_change_nothing_in_sse_ndjson_or_whole_json() {
    let mut random = StdRng::seed_from_u64(1);
    for name in captures::names() {
        let capture = Capture::load(name);
        let whole = capture.whole();
        for odds in [2, 7, 40, 300] {
            assert_eq!(capture.replay(|_| random.random_ratio(1, odds)), whole, "{name}");
        }
    }
}

fn cut_randomly<'a>(mut bytes: &'a [u8], random: &mut StdRng) -> Vec<&'a [u8]> {
    let next = || {
        bytes
            .split_off(..random.random_range(1..30).min(bytes.len()))
            .filter(|piece| !piece.is_empty())
    };
    std::iter::from_fn(next).collect()
}

#[test]
fn random_cuts_change_nothing_in_grpc_plain_or_compressed() {
    let messages =
        [response(1, 0, "a"), response(2, 0, "é"), response(2, 1, ""), response(1, 2, "")];
    let mut random = StdRng::seed_from_u64(2);
    for round in 0..200 {
        let framed = |message: &[u8]| {
            if round % 2 == 0 { frame(0, message) } else { frame(1, &gzip(message)) }
        };
        let mut rig =
            Setup { headers: vec![("grpc-encoding", "gzip")], ..Setup::default() }.call(PPL);
        for piece in cut_randomly(&framed(&batch(&[1, 2]).0), &mut random) {
            rig.observer.request_data(piece, at(0));
        }
        let body: Vec<_> = messages.iter().flat_map(|message| framed(&message.0)).collect();
        cut_randomly(&body, &mut random).into_iter().for_each(|piece| _ = rig.bytes(9, piece));
        rig.end().assert_all(json!([
            {"request_id": "2", "outcome": "ok", "sequences": [{"output_tokens": 2}]},
            {"request_id": "1", "outcome": "upstream_error", "sequences": [{"output_tokens": 1}]},
        ]));
    }
}

#[test]
fn a_compressed_stream_is_timed_at_each_flush_wherever_it_is_cut() {
    let events = [content("a"), content("b"), content("c"), DONE.into()]
        .map(|data| format!("data: {data}\n\n"));
    let (mut gzipped, mut deflated) = (
        GzEncoder::new(Vec::new(), Compression::best()),
        ZlibEncoder::new(Vec::new(), Compression::best()),
    );
    let mut flushes = [Vec::new(), Vec::new()];
    for event in events {
        gzipped.write_all(event.as_bytes()).and_then(|()| gzipped.flush()).unwrap();
        deflated.write_all(event.as_bytes()).and_then(|()| deflated.flush()).unwrap();
        flushes[0].push(std::mem::take(gzipped.get_mut()));
        flushes[1].push(std::mem::take(deflated.get_mut()));
    }
    let mut random = StdRng::seed_from_u64(3);
    for (encoding, flushes) in ["gzip", "deflate"].into_iter().zip(&flushes).cycle().take(100) {
        let setup = Setup { headers: vec![("content-encoding", "gzip")], ..Setup::default() };
        let mut rig = setup.post(CHAT, gzip(STREAM.as_bytes()));
        rig.head(200, &[("content-type", "text/event-stream"), ("content-encoding", encoding)]);
        for (ms, flush) in [100, 110, 130, 130].into_iter().zip(flushes) {
            cut_randomly(flush, &mut random).into_iter().for_each(|piece| _ = rig.bytes(ms, piece));
        }
        assert_eq!(
            rig.end().assert(json!({"model": "m", "outcome": "ok", "ttft_ms": 100})).gaps,
            [10.0, 20.0]
        );
    }
}
