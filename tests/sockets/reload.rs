//! New settings without a restart, a drain that ends under kept-alive traffic, and `/flowing`.

use nix::sys::signal::Signal;
use record::Outcome;

use crate::frames::*;
use crate::support::raw::*;
use crate::support::{Sidecar, command, eventually, run, text};

const SLO: &str = "[labels.headers]\ntenant = 'x-tenant'\n[[slo]]\nname = 'b'\nttft = '1h'\n";
const RELOADS: &str = "tokenclock_config_reloads_total";

#[tokio::test]
async fn a_changed_file_applies_to_open_connections_and_a_broken_one_changes_nothing() {
    let (server, file) = (Server::new().await, tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, SLO).unwrap();
    let mut with_file = command();
    with_file.env("TOKENCLOCK_CONFIG", file.path());
    let sidecar = Sidecar::start_with(with_file, server.address, "workers=1");
    let (mut client, mut upstream) = server.streaming(sidecar.address).await;

    let for_acme = "[[slo]]\nname = 'b'\nlabels = {tenant = 'acme'}\ngoal = 0.9\nttft = '1ns'\n";
    std::fs::write(
        &file,
        format!("provider = 'p'\n[routes]\n'/ask' = 'openai_chat'\n{for_acme}{SLO}"),
    )
    .unwrap();
    sidecar.reaches(&format!("{RELOADS} result=applied"), 1).await;
    let rest = format!("{}{}{LAST_CHUNK}", chunk(TOKEN), chunk(DONE));
    upstream.pass(&mut client, &rest).await;
    assert_eq!(sidecar.record().await.outcome, Outcome::Ok);

    std::fs::write(&file, "[[slo]\n").unwrap();
    sidecar.process.signal(Signal::SIGHUP);
    sidecar.reaches("tokenclock_config_last_reload_successful", 0).await;
    client.send(post("/ask", "x-tenant: acme\r\n", r#"{"model":"m","stream":true}"#)).await;
    let mut upstream = server.accept().await;
    upstream.message().await;
    upstream.send(format!("{SSE_HEAD}{rest}")).await;
    assert_eq!(sidecar.records(2).await[1].path, "/ask");

    let scrape = sidecar.scrape();
    let counted = |labels: &str| scrape.sum(&format!("tokenclock_slo_requests_total {labels}"));
    assert_eq!([counted("result=met"), counted("tenant=acme result=missed")], [1.0; 2]);
    assert_eq!(scrape.find("tokenclock_slo_goal_ratio tenant=acme"), Some(0.9));
    let said = sidecar.process.diagnostics();
    assert!(
        said.contains("need a restart: provider") && said.contains("old settings stay"),
        "{said}"
    );
}

#[tokio::test]
async fn connections_are_closed_only_while_a_closing_drain_waits() {
    let (server, mut grpc) = (Server::new().await, Grpc::new().await);
    let sidecar = Sidecar::start(server.address, &format!("grpc_upstream={}", grpc.address));
    let channel = Channel::connect(sidecar.address).await;
    let (reply, mut call) = (channel.call(PPL, PPL_REQUEST).await, grpc.accept().await);
    let until_closing_is = async |wanted: bool| loop {
        let (mut client, mut upstream) = server.exchange(sidecar.address, GET).await;
        upstream.send(EMPTY_OK).await;
        if client.head().await.contains("connection: close") == wanted {
            break;
        }
    };
    for hangs_up in [true, false] {
        let mut hook = End::connect(sidecar.admin).await;
        hook.send("GET /drained?delay=1ms&close=true HTTP/1.1\r\nhost: h\r\n\r\n").await;
        soon(until_closing_is(true)).await;
        if !hangs_up {
            call.succeed(PPL_TOKEN);
            assert!(hook.head().await.starts_with("HTTP/1.1 200"));
        }
        drop(hook);
        soon(until_closing_is(false)).await;
    }
    assert_eq!(success(reply).await, PPL_TOKEN);
    // The gRPC client still holds its channel, so only a GOAWAY can have closed it.
    sidecar.reaches("tokenclock_client_connections", 0).await;
    assert_eq!(sidecar.get("/drained?close=maybe").0, 400);
}

#[tokio::test]
async fn flowing_fails_while_no_stream_flows_even_if_requests_keep_coming() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "stall.streaming=1ms stall.waiting=1h");
    assert_eq!(sidecar.get("/flowing").0, 200);
    let stalled = server.streaming(sidecar.address).await;
    eventually("the stall", || (sidecar.get("/flowing").0 == 503).then_some(())).await;
    let _waiting = server.exchange(sidecar.address, &chat("m")).await;
    assert_eq!(sidecar.get("/flowing").0, 503);
    drop(stalled);
    eventually("the recovery", || (sidecar.get("/flowing").0 == 200).then_some(())).await;
}

#[tokio::test]
async fn check_says_whether_the_upstream_answers_and_succeeds_either_way() {
    let (server, (_held, closed)) = (Server::new().await, closed_port());
    for (upstream, said) in [(server.address, "the upstream answers"), (closed, "does not answer")]
    {
        let output = run(&format!("check --skip-ports --upstream {upstream}"));
        assert!(output.status.success() && text(&output.stderr).contains(said), "{output:?}");
    }
}

#[test]
fn check_refuses_otlp_settings_that_serve_would_refuse() {
    let otlp = "--set otlp.endpoint=https://127.0.0.1:1 --set otlp.ca_file=/nowhere.pem";
    let output = run(&format!("check --skip-ports --upstream 127.0.0.1:1 {otlp}"));
    assert!(
        !output.status.success() && text(&output.stderr).contains("/nowhere.pem"),
        "{output:?}"
    );
}

#[tokio::test]
async fn a_setting_that_would_fail_the_next_start_fails_the_reload() {
    let (server, file) = (Server::new().await, tempfile::NamedTempFile::new().unwrap());
    let mut command = command();
    command
        .args(["serve", "--upstream", &server.address.to_string()])
        .env("TOKENCLOCK_CONFIG", file.path());
    let ports = "listen = '127.0.0.1:0'\nadmin_listen = '127.0.0.1:0'";
    std::fs::write(&file, ports).unwrap();
    let process = crate::support::Process::start(&mut command);
    process.announced("page at http://");
    let taken = Server::new().await;
    for (settings, cause) in [
        (format!("{ports}\nrequest_log = '/no/such/folder/log'"), "cannot open the request log"),
        (format!("{ports}\ntokenizer = '/no/such/tokenizer.json'"), "tokenizer.json"),
        (format!("admin_listen = '127.0.0.1:0'\nlisten = '{}'", taken.address), "cannot listen"),
    ] {
        std::fs::write(&file, settings).unwrap();
        process.signal(Signal::SIGHUP);
        let is_told = |line: &str| line.contains("a restart would fail") && line.contains(cause);
        eventually(cause, || process.diagnostics().lines().any(is_told).then_some(())).await;
    }
    assert!(!process.diagnostics().contains("reloaded the settings"));
}
