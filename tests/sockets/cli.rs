//! Starting, and failing to start, from the command line.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use crate::support::{ANY_PORT, Process, Scrape, command, eventually, get, run, text};

#[test]
fn a_mistake_gives_one_line_and_a_non_zero_exit() {
    let busy = std::net::TcpListener::bind(ANY_PORT).unwrap();
    let busy = format!("--admin-listen {}", busy.local_addr().unwrap());
    for (flags, cause) in [
        (&*busy, "already in use"),
        ("--set timeouts.connect=fast", "\"fast\" is not a duration"),
        ("--set timeout.connect=1s", "unknown key"),
        ("--config /no/such.toml", "cannot read /no/such.toml"),
        ("--request-log /no/such/log", "cannot open the request log /no/such/log"),
        ("--set tls.cert_file=/no/cert --set tls.key_file=/no/key", "/no/cert"),
        ("--workers two", "--workers"),
    ] {
        for name in ["check", "serve"] {
            let output = run(&format!("{name} --upstream localhost:1 --listen {ANY_PORT} {flags}"));
            let said = text(&output.stderr);
            assert!(
                output.status.code() == Some(2)
                    && said.lines().count() == 1
                    && said.contains(cause),
                "{said}"
            );
        }
    }
}

#[test]
fn the_printed_example_and_a_first_release_configuration_pass_the_check() {
    let example = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&example, run("check --example").stdout).unwrap();
    // Written for the first release. It must always load, so it never changes.
    let released = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples/config-v1.toml");
    for file in [example.path().to_str().unwrap(), released] {
        let output = command()
            .args(["check", "--skip-ports"])
            .env("TOKENCLOCK_CONFIG", file)
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", text(&output.stderr));
    }
}

#[tokio::test]
async fn the_demo_says_where_to_look_and_measures_varied_traffic() {
    let arguments = ["demo", "--listen", ANY_PORT, "--admin-listen", ANY_PORT];
    let mut demo = Process::start(command().args(arguments).stdout(Stdio::piped()));
    let mut lines = BufReader::new(demo.child.stdout.take().unwrap()).lines().map(Result::unwrap);
    let metrics = lines.find(|line| line.contains("Metrics")).unwrap();
    assert!(lines.next().unwrap().contains("curl"));
    let admin = metrics.split('/').nth(2).unwrap().parse().unwrap();
    for labels in [
        "protocol=ppl outcome=ok",
        "protocol=openai_chat outcome=ok",
        "outcome=cancelled",
        "outcome=upstream_error",
    ] {
        let count = || {
            Scrape(text(&get(admin, "/metrics", "").1))
                .find(&format!("tokenclock_requests_total {labels}"))
        };
        eventually(labels, || count().filter(|count| *count > 0.0)).await;
    }
    assert!(text(&get(admin, "/", "").1).contains("<title>tokenclock</title>"));
    demo.signal(nix::sys::signal::Signal::SIGINT);
    assert!(demo.exit().await.success());
}
