//! Past a measuring limit, the request is still counted, as unmeasured with its reason.

use base::config::{Limits, Size};
use serde_json::json;
use tokenclock_core::dialect::{Asks, Decoder, Dialect, Facts, Request, by_name};
use tokenclock_core::framing::Parsed;

use crate::grpc::{PPL, batch};
use crate::rig::*;
use crate::wire::gzip;

fn limited(change: fn(&mut Limits)) -> Setup {
    let mut setup = Setup::default();
    change(&mut setup.config.limits);
    setup
}

#[test]
fn each_limit_has_its_reason() {
    let long = "x".repeat(100_000);
    let choices = json!({"choices": [{"index": 0}, {"index": 1}, {"index": 2}]}).to_string();
    for (setup, request, event, reason) in [
        (
            limited(|l| l.request_body = Size::kib(64)),
            json!({"messages": long}),
            "{}",
            "request_too_large",
        ),
        (limited(|l| l.nesting = 2), json!({"messages": [[1]]}), "{}", "nesting_too_deep"),
        (limited(|l| l.sequences = 2), json!({"n": 3}), "{}", "too_many_sequences"),
        (limited(|l| l.sequences = 2), json!({}), &choices, "too_many_sequences"),
        (limited(|l| l.event = Size::kib(64)), json!({}), &content(&long), "event_too_large"),
        (limited(|l| l.memory = Size::kib(64)), json!({}), &content(&long), "memory_budget"),
        (Setup::default(), json!("not an object"), "{}", "malformed_request"),
    ] {
        let mut rig = setup.post(CHAT, request.to_string());
        rig.typed("text/event-stream")
            .bytes(1, format!("data: {event}"))
            .bytes(2, "\n\ndata: [DONE]\n\n");
        rig.end().assert(json!({"outcome": "ok", "unmeasured": reason, "ttft_ms": null}));
        assert_eq!(rig.budget.held(), 0);
    }
    let mut rig = limited(|l| l.batch = 2).call(PPL);
    rig.ask(0, batch(&[1, 2, 3])).end().assert(json!({"unmeasured": "too_many_sequences"}));
}

#[test]
fn other_encodings_and_bombs_are_unmeasured() {
    for (encoding, reason) in [
        ("br", "unsupported_encoding"),
        ("gzip, br", "unsupported_encoding"),
        ("gzip", "event_too_large"),
    ] {
        let mut rig = limited(|l| l.decompressed = Size::kib(64)).post(CHAT, STREAM);
        rig.head(200, &[("content-type", "text/event-stream"), ("content-encoding", encoding)]);
        rig.bytes(1, gzip(&[b'\n'; 1 << 20]))
            .end()
            .assert(json!({"outcome": "ok", "unmeasured": reason}));
    }
}

#[test]
fn a_prompt_is_not_held_once_read_and_embeddings_never_are() {
    let request = json!({"model": "m", "input": "x".repeat(1 << 20)}).to_string();
    for (setup, most_held) in [(Setup::default(), 64 * 1024), (Setup::with_tokenizer(), 1 << 20)] {
        let mut rig = setup.open("POST", "/v1/embeddings");
        for piece in request.as_bytes().chunks(8192) {
            rig.observer.request_data(piece, at(0));
            rig.observer.catch_up();
            assert!(rig.budget.held() <= most_held);
        }
        rig.so_far();
        rig.typed("application/json").bytes(1, format!(r#"{{"data":[{}"#, "0.25,".repeat(100_000)));
        assert_eq!(rig.budget.held(), 0);
        rig.bytes(2, r#"1],"usage":{"prompt_tokens":7}}"#)
            .end()
            .assert(json!({"model": "m", "input_tokens": 7}));
    }
}

#[test]
fn names_from_traffic_are_cut_and_made_valid() {
    let request =
        [&b"{\"stream\":true,\"model\":\"a\\\"\\n\xFF"[..], "é".repeat(1000).as_bytes(), b"\"}"]
            .concat();
    let finish = r#"{"choices":[{"index":0,"finish_reason":"the user's own words"}]}"#;
    let found = Setup::default().post(CHAT, request).events(&[(1, finish)]).end();
    let model = found
        .assert(json!({"sequences": [{"finish_reason": "other"}]}))
        .record()
        .model
        .clone()
        .unwrap();
    assert!(model.starts_with("a\"\n\u{fffd}é") && model.len() <= 512, "{model}");
}

#[test]
fn a_panic_in_a_dialect_stays_inside_the_observer() {
    struct Panicking(Box<dyn Decoder>);

    impl Decoder for Panicking {
        fn request(&mut self, request: Request) -> Asks {
            self.0.request(request)
        }

        fn event(&mut self, _: &[u8], _: &mut dyn Facts) -> Parsed {
            panic!("on purpose")
        }
    }

    let decoder =
        |path: &str| Box::new(Panicking((by_name("openai_chat").unwrap().decoder)(path))) as _;
    let dialect = Box::leak(Box::new(Dialect { decoder, ..*by_name("openai_chat").unwrap() }));
    let mut rig = Setup { dialect: Some(dialect), ..Setup::default() }.post(CHAT, STREAM);
    let found = rig.events(&[(1, content("a")), (2, content("b"))]).end();
    found.assert(json!({"outcome": "ok", "unmeasured": "internal_error", "model": "m"}));
}

#[test]
fn a_small_body_cannot_make_for_a_long_parse_or_a_large_tree() {
    let setup = Setup { headers: vec![("content-encoding", "gzip")], ..Setup::default() };
    let bomb = gzip(format!(r#"{{"prompt":["{}"]}}"#, "1".repeat(3 << 20)).as_bytes());
    setup
        .post(CHAT, bomb)
        .events(&[(1, DONE)])
        .end()
        .assert(json!({"unmeasured": "request_too_large"}));
    let choices = format!(r#"{{"choices":[{}{{}}]}}"#, "{},".repeat(70_000));
    streamed(CHAT, STREAM, &[(1, choices)])
        .assert(json!({"unmeasured": "malformed_reply", "sequences": []}));
}

#[test]
fn a_decompressor_is_charged_to_the_budget() {
    use std::io::Write;

    let event = format!("data: {}\n\n", content("a"));
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(event.as_bytes()).and_then(|()| gzip.flush()).unwrap();
    for (encoding, bytes, kib) in [
        ("gzip", gzip.get_ref().clone(), 96),
        ("zstd", zstd::encode_all(event.as_bytes(), 0).unwrap(), 64),
    ] {
        let mut rig = post(CHAT, STREAM);
        rig.head(200, &[("content-encoding", encoding)]).bytes(100, bytes);
        assert_eq!((rig.budget.held(), rig.so_far().first_tokens), (kib * 1024, vec![100.0]));
    }
}
