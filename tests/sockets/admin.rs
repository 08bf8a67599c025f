//! The admin listener answers its probes, whatever else is going on.

use crate::frames::*;
use crate::support::raw::*;
use crate::support::{Sidecar, eventually};

#[tokio::test]
async fn idle_connections_cut_neither_a_waiting_hook_nor_a_probe() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let stream = server.streaming(sidecar.address).await;
    let (mut hook, mut idle) = (End::connect(sidecar.admin).await, Vec::new());
    hook.send("GET /drained HTTP/1.1\r\nhost: h\r\n\r\n").await;
    for _ in 0..200 {
        idle.push(End::connect(sidecar.admin).await);
    }
    assert_eq!(sidecar.get("/healthz").0, 200);
    drop(stream);
    assert!(hook.head().await.starts_with("HTTP/1.1 200"));
}

#[tokio::test]
async fn streams_leave_descriptors_for_the_probes() {
    let server = Server::new().await;
    let sidecar =
        Sidecar::start_with(crate::bounds::with_open_files("ulimit -n 128"), server.address, "");
    let (channel, mut open) = (Channel::connect(sidecar.address).await, Vec::new());
    // Each takes a connection to the HTTP/1 upstream, which never answers.
    for _ in 0..200 {
        open.push(channel.open("/x", &[], true).await);
    }
    let is_exhausted =
        || sidecar.process.diagnostics().contains("out of file descriptors").then_some(());
    eventually("exhaustion", is_exhausted).await;
    assert_eq!(sidecar.get("/healthz").0, 200);
}
