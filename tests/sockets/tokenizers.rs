//! Tokenizers in the running proxy. `tests/peers/tokenizer_counts.py` compares real ones with Python's.

use record::TokenSource;

use crate::support::raw::*;
use crate::support::{Sidecar, command, run, text};

/// Splits at white space, and asks for a start token, padding and truncation, which must be ignored.
pub const WORDS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples/words");

/// A unigram SentencePiece model that knows only single letters.
fn letters_model() -> Vec<u8> {
    let piece = |text: &str, kind: u8| {
        let fields =
            [&[0x0A, text.len() as u8], text.as_bytes(), &[0x15, 0, 0, 0x80, 0xBF, 0x18, kind]]
                .concat();
        [vec![0x0A, fields.len() as u8], fields].concat()
    };
    [piece("<unk>", 2), piece("▁", 1), piece("a", 1), piece("b", 1)].concat()
}

#[tokio::test]
async fn each_model_gets_its_tokenizer_and_the_server_keeps_the_last_word() {
    let (server, folder) = (Server::new().await, tempfile::tempdir().unwrap());
    let letters = folder.path().join("letters.model");
    std::fs::write(&letters, letters_model()).unwrap();
    let sidecar = Sidecar::start(
        server.address,
        &format!(
            "timeouts.tokenizer=30s tokenizer={WORDS} tokenizers.letters={}",
            letters.display()
        ),
    );
    let usage =
        "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":10,\"completion_tokens\":42}}\n\n";
    for (model, last) in [("any", ""), ("letters", ""), ("any", usage)] {
        let body =
            serde_json::json!({"model": model, "messages": [{"role": "user", "content": "a b"}]});
        let (mut client, mut upstream) = server
            .exchange(sidecar.address, &post("/v1/chat/completions", "", &body.to_string()))
            .await;
        let events = [TOKEN, &TOKEN.replace("\"a\"", "\"b a b\""), last, DONE].concat();
        upstream.pass(&mut client, &format!("{SSE_HEAD}{}", chunk(&events))).await;
    }
    let counts = sidecar.records(3).await.into_iter().map(|record| {
        let sequence = &record.sequences[0];
        (
            record.input_tokens,
            sequence.output_tokens,
            sequence.tokenizer_tokens,
            sequence.token_source.unwrap(),
        )
    });
    let expected = [
        (Some(2), Some(3), Some(3), TokenSource::Tokenizer),
        (Some(4), Some(7), Some(7), TokenSource::Tokenizer),
        (Some(10), Some(42), Some(3), TokenSource::Server),
    ];
    assert_eq!(counts.collect::<Vec<_>>(), expected);
}

#[test]
fn a_tokenizer_that_does_not_load_stops_the_start_with_its_name_and_cause() {
    let folder = tempfile::tempdir().unwrap();
    for (name, content, cause) in [
        ("missing.json", None, "No such file"),
        ("", None, "the folder has none of"),
        ("config.json", Some("{\"a\":1}"), "not a tokenizer.json"),
        ("noise.model", Some("noise"), "neither JSON nor a SentencePiece model"),
        ("lfs.model", Some("version https://git-lfs.github.com/spec/v1"), "Git LFS pointer"),
    ] {
        let path = folder.path().join(name);
        content.inspect(|content| std::fs::write(&path, content).unwrap());
        let output = run(&format!(
            "serve --upstream localhost:1 --listen 0 --admin-listen 0 --tokenizer {}",
            path.display()
        ));
        let said = text(&output.stderr);
        assert!(
            !output.status.success()
                && said.contains(path.to_str().unwrap())
                && said.contains(cause),
            "{said}"
        );
    }
}

#[tokio::test]
async fn a_hub_name_is_downloaded_with_the_users_token() {
    let (hub, home) = (Server::new().await, tempfile::tempdir().unwrap());
    let mut check = command();
    check.args(["check", "--upstream", "localhost:1", "--skip-ports", "--tokenizer", "owner/name"]);
    check
        .env_clear()
        .env("HF_ENDPOINT", format!("http://{}", hub.address))
        .env("HF_HOME", home.path())
        .env("HF_TOKEN", "t");
    let output = tokio::task::spawn_blocking(move || check.output().unwrap());
    let mut download = hub.accept().await;
    let head = download.head().await;
    assert!(
        head.starts_with("GET /owner/name/resolve/main/tokenizer.json ")
            && head.contains("Bearer t"),
        "{head}"
    );
    let file = std::fs::read_to_string(format!("{WORDS}/tokenizer.json")).unwrap();
    download.send(format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{file}", file.len())).await;
    assert!(output.await.unwrap().status.success());
}

#[tokio::test]
async fn an_image_is_not_kept_for_the_tokenizer() {
    let server = Server::new().await;
    let settings = format!("timeouts.tokenizer=30s tokenizer={WORDS} limits.memory=64KiB");
    let sidecar = Sidecar::start(server.address, &settings);
    let image = "A".repeat(1 << 20);
    let parts =
        serde_json::json!([{"image_url": {"url": image}}, {"type": "text", "text": "a b c"}]);
    let body =
        serde_json::json!({"messages": [{"role": "user", "images": [image], "content": parts}]});
    let request = post("/v1/chat/completions", "", &body.to_string());
    let (mut client, mut upstream) = server.exchange(sidecar.address, &request).await;
    upstream.pass(&mut client, &format!("{SSE_HEAD}{}", chunk(&[TOKEN, DONE].concat()))).await;
    assert_eq!(sidecar.record().await.input_tokens, Some(3));
}

#[tokio::test]
async fn a_saved_login_follows_a_redirect_within_the_hub() {
    let (hub, cache) = (Server::new().await, tempfile::tempdir().unwrap());
    std::fs::create_dir(cache.path().join("huggingface")).unwrap();
    std::fs::write(cache.path().join("huggingface/token"), "saved\n").unwrap();
    let check = |offline| {
        let mut check = command();
        check
            .args(["check", "--skip-ports", "--tokenizer", "a/b", "--upstream"])
            .arg(hub.address.to_string());
        check.env_clear().env("HF_ENDPOINT", format!("http://{}", hub.address));
        crate::support::Process::start(
            check
                .env("XDG_CACHE_HOME", cache.path())
                .env("HF_HUB_OFFLINE", offline)
                .stdout(std::process::Stdio::null()),
        )
    };
    assert_eq!(check("ON").exit().await.code(), Some(2));
    let mut online = check("0");
    let file = std::fs::read_to_string(std::path::Path::new(WORDS).join("tokenizer.json")).unwrap();
    for (status, body) in [("307 Moved\r\nlocation: /moved", ""), ("200 OK", &file)] {
        let mut download = hub.accept().await;
        assert!(download.head().await.contains("authorization: Bearer saved\r\n"));
        download
            .send(format!(
                "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
                body.len()
            ))
            .await;
    }
    assert!(online.exit().await.success());
}
