use std::io::Write;

use flate2::Compression;
use flate2::write::{DeflateEncoder, GzEncoder, ZlibEncoder};

use super::json::Shape;
use super::*;
use base::budget::Budget;
use record::Unmeasured;

const LIMIT: usize = 200;

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// Runs `parse` on the input in pieces of every size, and returns the one result that all give.
fn however_cut<T: PartialEq + std::fmt::Debug>(
    input: &[u8],
    parse: impl Fn(std::slice::Chunks<u8>) -> T,
) -> T {
    let whole = parse(input.chunks(input.len()));
    for size in 1..input.len() {
        assert_eq!(parse(input.chunks(size)), whole, "in pieces of {size}");
    }
    whole
}

fn sse(input: &[u8]) -> Result<Vec<String>, Unmeasured> {
    however_cut(input, |pieces| {
        let mut parser = SseEvents::new(LIMIT, &Budget::new(0));
        let mut events = Vec::new();
        for piece in pieces {
            parser.push(piece, |event| {
                events.push(match event {
                    SseEvent::Data(data) => text(data),
                    SseEvent::Error(data) => format!("Error {}", text(data)),
                    other => format!("{other:?}"),
                });
                Ok(())
            })?;
        }
        Ok(events)
    })
}

#[test]
fn sse_follows_the_standard() {
    let input = b"\xEF\xBB\xBFdata:a\r\n\r\n:\n: ping\n\ndata: b\rdata:  c\r\rid: 1\nevent: x\ndata\n\ndata: cut";
    assert_eq!(sse(input).unwrap(), ["a", "b\n c", ""]);
}

#[test]
fn sse_reports_errors_and_junk() {
    let input = b"event: error\ndata: {}\n\nerror: {}\n\n<html>\ndata: a\n\n";
    assert_eq!(sse(input).unwrap(), ["Error {}", "Error {}", "Junk", "a"]);
}

#[test]
fn sse_limits_lines_and_events() {
    let long_line = format!("data: {}\n\n", "x".repeat(LIMIT));
    assert_eq!(sse(long_line.as_bytes()), Err(Unmeasured::EventTooLarge));
    assert_eq!(sse("data: xxxxxxxxx\n".repeat(30).as_bytes()), Err(Unmeasured::EventTooLarge));
}

type Skimmed = (String, Option<String>, Shape);

fn json(input: &str) -> Result<Vec<Skimmed>, Unmeasured> {
    let policy = |name: &[u8]| match name {
        b"drop" => Keep::Nothing,
        b"p" | b"q" => Keep::Aside,
        _ => Keep::All,
    };
    let limits = JsonLimits { value: LIMIT, kept: LIMIT, aside: 40, depth: 4 };
    however_cut(input.as_bytes(), |pieces| {
        let mut parser = JsonValues::new(policy, limits, &Budget::new(0));
        let mut values = Vec::new();
        for piece in pieces {
            parser.push(piece, |value| {
                values.push((text(value.kept), value.aside.as_deref().map(text), value.shape));
                Ok(())
            })?;
        }
        Ok(values)
    })
}

#[test]
fn json_values_are_split_by_nesting() {
    let values = json("\u{feff}{\"a\":\"}\\\"\\\\\"}\r\n[1,\n{\"drop\":2}]{}").unwrap();
    let kept: Vec<_> = values.into_iter().map(|value| value.0).collect();
    assert_eq!(kept, [r#"{"a":"}\"\\"}"#, "[1,\n{\"drop\":2}]", "{}"]);
}

#[test]
fn json_members_are_dropped_or_set_aside() {
    let values = json(r#"{"drop":[{"a":","}], "p" :[[1,20],[-3]],"a":{"p":1},"q":null}"#).unwrap();
    let kept = r#"{"drop":null, "p" :true,"a":{"p":1},"q":null}"#;
    let aside = r#"{"p":[[1,20],[-3]],"q":null}"#;
    let shape = Shape { items: 2, strings: 0, numbers: 3 };
    assert_eq!(values, [(kept.into(), Some(aside.into()), shape)]);
}

#[test]
fn json_keeps_the_shape_of_what_is_too_long_to_set_aside() {
    let values = json(&format!(r#"{{"p":["{}","b"]}}"#, "a".repeat(50))).unwrap();
    let shape = Shape { items: 2, strings: 2, numbers: 0 };
    assert_eq!(values, [(r#"{"p":true}"#.into(), None, shape)]);
}

#[test]
fn json_faults_are_named() {
    assert_eq!(json("<html>"), Err(Unmeasured::MalformedReply));
    assert_eq!(json("{a:1}"), Err(Unmeasured::MalformedReply));
    assert_eq!(json(r#"{"drop":[[[[1]]]]}"#), Err(Unmeasured::NestingTooDeep));
    let long = format!(r#"{{"drop":"{}"}}"#, "x".repeat(LIMIT));
    assert_eq!(json(&long), Err(Unmeasured::EventTooLarge));
}

fn grpc(encoding: Encoding, messages: &[(u8, &[u8])]) -> Result<Vec<String>, Unmeasured> {
    let framed = |(flag, body): &(u8, &[u8])| {
        [&[*flag][..], &u32::try_from(body.len()).unwrap().to_be_bytes(), body].concat()
    };
    however_cut(&messages.iter().flat_map(framed).collect::<Vec<_>>(), |pieces| {
        let mut parser = GrpcMessages::new(encoding, LIMIT, &Budget::new(1 << 20));
        let mut seen = Vec::new();
        for piece in pieces {
            parser.push(piece, |message| {
                seen.push(text(message?));
                Ok(())
            })?;
        }
        Ok(seen)
    })
}

fn gzip(plain: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(plain).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn grpc_messages_may_be_empty_or_compressed_one_by_one() {
    let messages = [(0, &b"a"[..]), (0, b""), (1, &gzip(b"bcd")), (1, &gzip(b"e")), (0, b"")];
    assert_eq!(grpc(Encoding::Gzip, &messages).unwrap(), ["a", "", "bcd", "e", ""]);
}

#[test]
fn grpc_faults_are_named() {
    assert_eq!(grpc(Encoding::Other, &[(0, b"a")]).unwrap(), ["a"]);
    assert_eq!(grpc(Encoding::Other, &[(1, b"a")]), Err(Unmeasured::UnsupportedEncoding));
    assert_eq!(grpc(Encoding::Identity, &[(1, b"a")]), Err(Unmeasured::MalformedReply));
    assert_eq!(grpc(Encoding::Identity, &[(0, &[0; LIMIT + 1])]), Err(Unmeasured::EventTooLarge));
    assert_eq!(grpc(Encoding::Gzip, &[(1, &gzip(&[0; 1 << 20]))]), Err(Unmeasured::EventTooLarge));
}

#[test]
fn every_flavour_of_compression_is_read() {
    let mut zlib = ZlibEncoder::new(Vec::new(), Compression::default());
    let mut raw = DeflateEncoder::new(Vec::new(), Compression::default());
    zlib.write_all(b"one two").unwrap();
    raw.write_all(b"one two").unwrap();
    let bodies = [
        ("GZIP", [gzip(b"one"), gzip(b" two")].concat()),
        ("zstd", [&b"one"[..], b" two"].map(|text| zstd::encode_all(text, 3).unwrap()).concat()),
        ("deflate", zlib.finish().unwrap()),
        ("deflate", raw.finish().unwrap()),
    ];
    for (name, body) in bodies {
        let plain = however_cut(&body, |pieces| {
            let mut inflater =
                Inflater::new(Encoding::named(name.as_bytes()), LIMIT, &Budget::new(1 << 20))
                    .unwrap()
                    .unwrap();
            let mut plain = Vec::new();
            for piece in pieces {
                let collect = |bytes: &[u8]| {
                    plain.extend_from_slice(bytes);
                    Ok(())
                };
                inflater.push(piece, collect).unwrap();
            }
            plain
        });
        assert_eq!(text(&plain), "one two", "{name}");
    }
}

#[test]
fn a_zstd_window_is_charged_to_the_budget_and_a_bomb_stops_at_the_limit() {
    let bomb = zstd::encode_all(&vec![0; 16 << 20][..], 3).unwrap();
    let inflate = |limit, budget| {
        let mut inflater = Inflater::new(Encoding::Zstd, limit, &Budget::new(budget))?.unwrap();
        bomb.chunks(8).try_for_each(|piece| inflater.push(piece, |_| Ok(())))
    };
    assert_eq!(inflate(16 << 20, 9 << 20), Ok(()));
    assert_eq!(inflate(16 << 20, 1 << 20), Err(Unmeasured::MemoryBudget));
    assert_eq!(inflate(1 << 20, 9 << 20), Err(Unmeasured::EventTooLarge));
}

fn form(body: &str) -> Result<Vec<(Option<String>, usize)>, Unmeasured> {
    however_cut(body.as_bytes(), |pieces| {
        let mut parser = FormFields::new("multipart/form-data; Boundary=\"b\"", &["model"])?;
        let mut found = Vec::new();
        for piece in pieces {
            parser.push(piece, |form| {
                found.push((form.field("model").map(str::to_owned), form.length));
                Ok(())
            })?;
        }
        Ok(found)
    })
}

#[test]
fn a_forms_fields_are_found_before_and_after_a_file() {
    let model = "--b\r\ncontent-disposition: form-data; name=model\r\n\r\nwhisper\r\n";
    let file = "--b\r\nContent-Disposition: form-data; filename=\"model\"; name=\"file\"\r\n\
        Content-Type: audio/wav\r\n\r\nRIFF\r\n\r\n--a\r\n-\r\n";
    for body in [format!("{model}{file}--b--"), format!("preamble\r\n{file}{model}--b--")] {
        let expected = Ok(vec![(Some("whisper".into()), body.len())]);
        assert_eq!(
            (form(&body), form(&format!("{body}\r\n--b--\r\n"))),
            (expected.clone(), expected)
        );
    }
    assert_eq!(form(&format!("{file}--b--")), Ok(vec![(None, file.len() + 5)]));
    assert_eq!(form(model), Ok(vec![]));
}

#[test]
fn a_form_buffers_no_long_field_or_header() {
    let long = "x".repeat(9000);
    for start in ["--b\r\nname: ", "--b\r\ncontent-disposition: form-data; name=model\r\n\r\n"] {
        let mut parser = FormFields::new("multipart/form-data; boundary=b", &["model"]).unwrap();
        let pushed = parser.push(format!("{start}{long}").as_bytes(), |_| Ok(()));
        assert_eq!(pushed, Err(Unmeasured::EventTooLarge));
    }
}
