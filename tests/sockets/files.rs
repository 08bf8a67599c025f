//! What the tools do to their users' files, and with their users' input.

use std::fs::{self, File};
use std::io::Write;
use std::process::Stdio;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::report::json_of;
use crate::support::raw::Server;
use crate::support::{Sidecar, command, eventually, run, simulator, text, words};

const LOG: &str = include_str!("../samples/requests-v1.jsonl");
const DATASET: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples/sharegpt.json");

#[test]
fn a_slip_on_the_command_line_destroys_no_file() {
    let (folder, (_simulator, address)) =
        (tempfile::tempdir().unwrap(), simulator("--first-token 1ms"));
    let bench = format!("bench --target http://{address} --requests 1 --output-len 1");
    let attempt = |line: &str, input: &str| {
        let input = File::open(folder.path().join(input)).unwrap();
        command().args(words(line)).current_dir(&folder).stdin(input).output().unwrap()
    };
    for name in ["a", "b"] {
        fs::write(folder.path().join(name), LOG).unwrap();
    }
    for _ in 0..2 {
        assert!(attempt(&format!("{bench} --request-log run --html page"), "b").status.success());
        assert!(attempt("report a --html page", "b").status.success());
    }
    let contents = || ["a", "run", "page"].map(|name| fs::read(folder.path().join(name)).unwrap());
    let before = contents();
    for (line, input) in [
        ("report --html a b".into(), "b"),
        ("report --html a".into(), "a"),
        ("report --html page missing".into(), "b"),
        ("simulate --listen 127.0.0.1:0 --slots 1 --truth a".into(), "b"),
        (format!("{bench} --request-log a"), "b"),
        (format!("{bench} --request-log page"), "b"),
        (format!("{bench} --request-log run --replay missing"), "b"),
        (format!("{bench} --request-log run --replay -"), "run"),
        (format!("{bench} --request-log run --html run"), "b"),
        (format!("{bench} --request-log new --html ./new"), "b"),
    ] {
        assert_eq!(attempt(&line, input).status.code(), Some(2), "{line}");
        assert!(contents() == before, "{line}");
    }
}

#[tokio::test]
async fn an_interrupt_ends_a_replay_from_a_quiet_pipe() {
    let server = Server::new().await;
    let line = format!("bench --target http://{} --replay -", server.address);
    let mut child = command()
        .args(words(&line))
        .stdin(Stdio::piped())
        .stderr(Stdio::null())
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    // More than a pipe holds, so that `bench` is known to be reading when this returns.
    let row = b"{\"timestamp\":0,\"input_length\":9,\"output_length\":2}\n";
    child.stdin.as_mut().unwrap().write_all(&row.repeat(4000)).unwrap();
    kill(Pid::from_raw(child.id().cast_signed()), Signal::SIGINT).unwrap();
    assert_eq!(eventually("the exit", || child.try_wait().unwrap()).await.code(), Some(130));
}

#[tokio::test]
async fn a_warm_up_sends_no_measured_prompt_and_repeats_are_warned_of() {
    let server = Server::new().await;
    let line = format!(
        "bench --target http://{} --dataset {DATASET} --warmup 2 --requests 3",
        server.address
    );
    let bench = tokio::task::spawn_blocking(move || run(&line));
    let mut bodies = Vec::new();
    for _ in 0..5 {
        bodies.push(server.accept().await.message().await.1);
    }
    assert!(bodies[..2].iter().all(|warming| !bodies[2..].contains(warming)), "{bodies:?}");
    assert!(text(&bench.await.unwrap().stderr).contains("2 prompts were sent more than once"));
}

#[test]
fn the_largest_group_has_a_row_however_late_it_comes() {
    let mut log = tempfile::NamedTempFile::new().unwrap();
    let mut record: serde_json::Value = serde_json::from_str(LOG.lines().next().unwrap()).unwrap();
    for number in 0..2600 {
        record["labels"]["tenant"] =
            if number < 2500 { number.to_string() } else { "big".into() }.into();
        record["request_id"] = number.to_string().into();
        writeln!(log, "{record}").unwrap();
    }
    let report = json_of(&format!("report --json --by tenant {}", log.path().display()));
    let groups = report["groups"].as_object().unwrap();
    assert_eq!((groups.len(), &groups["big"]["requests"]), (101, &100.into()));
    assert_eq!(groups["other"]["requests"], 2401);
    assert_eq!(groups["other"]["duration_ms"]["count"], 2401);
}

#[tokio::test]
async fn a_prompt_that_was_not_counted_in_time_is_counted_as_skipped() {
    let (_simulator, address) = simulator("--first-token 1ms");
    let settings = format!("tokenizer={} timeouts.tokenizer=1ms", crate::tokenizers::WORDS);
    let sidecar = Sidecar::start(address, &settings);
    run(&format!(
        "bench --target {} --requests 4 --input-len 100000 --output-len 1",
        sidecar.address
    ));
    let uncounted = sidecar.records(4).await.iter().filter(|it| it.input_tokens.is_none()).count();
    assert!(
        uncounted > 0
            && sidecar.scrape().sum("tokenclock_tokenizer_skipped_total") >= uncounted as f64
    );
}
