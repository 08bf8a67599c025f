//! Transcription and speech.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use tokenclock_core::meter::Ending;

use crate::rig::{DONE, Setup, at, post, usage};
use crate::script::Script;

const TRANSCRIPTIONS: &str = "/v1/audio/transcriptions";
const FORM: &str = "multipart/form-data; boundary=b";
const WAV_HEADER: &[u8] =
    b"RIFF\xff\xff\xff\xffWAVEfmt \x10\0\0\0sixteen of thesedata\xff\xff\xff\xff";

fn part(name: &str, value: &str) -> String {
    format!("--b\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{value}\r\n")
}

fn transcribe(stream: &str) -> Script {
    let parts = [part("file", "RIFF\r\n--"), part("model", "whisper"), part("stream", stream)];
    Script::post(TRANSCRIPTIONS, parts.concat() + "--b--\r\n").sent_with("content-type", FORM)
}

fn chunk(text: &str, reason: Option<&str>) -> String {
    let choice = json!({"delta": {"content": text}, "finish_reason": reason});
    json!({"object": "transcription.chunk", "choices": [choice]}).to_string()
}

#[test]
fn a_transcription_goes_on_after_the_finish_of_its_first_piece() {
    let events = [
        (100, chunk("a", None)),
        (110, chunk("b", Some("stop"))),
        (120, chunk("c", None)),
        (130, chunk("d", Some("length"))),
        (131, usage(9, 4)),
        (132, DONE.into()),
    ];
    transcribe("True").events(&events).assert(json!({
        "protocol": "openai_transcription", "model": "whisper", "stream": true, "outcome": "ok",
        "input_tokens": 9, "sequences": [{"ttft_ms": 100, "tpot_ms": 10, "finish_reason": "length"}],
    }));
    transcribe("true").events(&events[..3]).assert(json!({"outcome": "truncated"}));
    transcribe("true").events(&events[..4]).assert(json!({"outcome": "ok"}));
}

#[test]
fn a_transcripts_segments_and_its_end_repeat_its_text() {
    let usage =
        json!({"type": "tokens", "input_tokens": 9, "output_tokens": 2, "total_tokens": 11});
    let events = [
        (100, json!({"type": "transcript.text.delta", "delta": "a"})),
        (120, json!({"type": "transcript.text.delta", "delta": "b"})),
        (150, json!({"type": "transcript.text.segment", "id": "seg_0", "text": "ab"})),
        (200, json!({"type": "transcript.text.done", "text": "ab", "usage": usage})),
    ];
    transcribe("true").events(&events).assert(json!({
        "outcome": "ok", "input_tokens": 9, "response_id": null,
        "sequences": [{"chunks": 2, "output_tokens": 2, "tpot_ms": 20}],
    }));
    let refusal = json!({"error": {"type": "BadRequestError"}});
    transcribe("true").events(&[(9, refusal)]).assert(json!({"outcome": "rejected"}));
}

#[test]
fn a_whole_transcript_is_json_or_plain_text() {
    let expected = json!({
        "stream": false, "outcome": "ok", "unmeasured": null, "duration_ms": 500, "usage": null,
    });
    let reply = json!({"text": "a", "usage": {"type": "duration", "seconds": 3}});
    transcribe("false").json(reply).assert(expected.clone());
    transcribe("false").typed("text/plain").bytes(500, "[Music] data").run().assert(expected);
}

#[test]
fn an_upload_is_not_held_whatever_its_size() {
    let mut setup = Setup { headers: vec![("content-type", FORM)], ..Setup::default() };
    setup.config.limits.request_body = base::config::Size::kib(1);
    let mut rig = setup.open("POST", TRANSCRIPTIONS);
    rig.observer.request_data(part("file", &"\r\n-".repeat(1 << 20)).as_bytes(), at(0));
    assert_eq!(rig.budget.held(), 0);
    rig.observer.request_data((part("model", "whisper") + "--b--").as_bytes(), at(0));
    let found = rig.typed("application/json").bytes(9, r#"{"text":""}"#).end();
    found.assert(json!({"model": "whisper", "unmeasured": null}));
}

fn speak() -> Script {
    Script::post("/v1/audio/speech", r#"{"model":"tts","input":"Hi"}"#)
}

#[test]
fn first_audio_comes_after_the_wav_header_and_has_no_tokens() {
    let found = speak()
        .typed("audio/wav")
        .bytes(5, WAV_HEADER)
        .bytes(200, "data: pcm")
        .bytes(450, [0; 99])
        .run();
    found.assert(json!({
        "protocol": "openai_speech", "model": "tts", "stream": true, "outcome": "ok", "ttft_ms": 200,
        "sequences": [{"chunks": 2, "max_gap_ms": 250, "tpot_ms": null, "output_tokens": null}],
    }));
    assert_eq!((found.gaps, found.token_gaps), (vec![250.0], vec![]));
    speak().typed("audio/pcm").bytes(70, "RIFT").run().assert(json!({"ttft_ms": 70}));
    speak().typed("audio/wav").bytes(5, WAV_HEADER).run().assert(json!({"outcome": "truncated"}));
}

#[test]
fn audio_of_a_known_length_is_no_stream() {
    let headers = [
        ("content-type", "audio/mpeg"),
        ("content-length", "3"),
        ("x-vllm-omni-input-tokens", "4"),
    ];
    speak().head(&headers).bytes(500, "ID3").run().assert(json!({
        "stream": false, "outcome": "ok", "duration_ms": 500, "ttft_ms": null, "input_tokens": 4,
    }));
}

#[test]
fn speech_also_comes_in_events() {
    let delta = |audio: &[u8]| json!({"type": "speech.audio.delta", "audio": BASE64_STANDARD.encode(audio)});
    let done =
        json!({"type": "speech.audio.done", "usage": {"input_tokens": 4, "output_tokens": 90}});
    let found = speak().events(&[
        (5, delta(WAV_HEADER)),
        (200, delta(b"a")),
        (300, delta(b"b")),
        (301, done),
    ]);
    found.assert(json!({
        "outcome": "ok", "ttft_ms": 200, "input_tokens": 4,
        "sequences": [{"chunks": 2, "output_tokens": 90, "tpot_ms": null, "withheld": {"tpot": null}}],
    }));
    let error = json!({"type": "speech.audio.error", "error": {"message": "no memory"}});
    speak().events(&[(9, delta(b"a")), (20, error)]).assert(json!({"outcome": "upstream_error"}));
    speak().events(&[(9, delta(b"a"))]).assert(json!({"outcome": "truncated"}));
}

#[test]
fn an_empty_reply_lasts_until_its_end() {
    let found =
        post("/pooling", "{}").typed("application/octet-stream").stop(900, Ending::BodyEnded);
    found.assert(json!({"outcome": "ok", "duration_ms": 900}));
}

#[test]
fn text_is_no_speech_and_segments_alone_are_a_transcript() {
    let found = speak().typed("text/plain").bytes(9, "oops").run();
    found.assert(json!({"unmeasured": "unsupported_format", "ttft_ms": null}));
    let segment = json!({"type": "transcript.text.segment", "text": "ab"});
    transcribe("true").events(&[(70, segment)]).assert(json!({"ttft_ms": 70}));
}
