//! TLS on the listener and to the upstream.

use std::sync::Arc;

use proxy::net::credentials::provider;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::frames::{self, *};
use crate::support::raw::*;
use crate::support::{Sidecar, command};

/// A private CA, and one certificate for `localhost` that serves for every role.
struct Pki {
    folder: tempfile::TempDir,
    roots: Arc<RootCertStore>,
    certificate: CertificateDer<'static>,
    key: PrivateKeyDer<'static>,
}

impl Pki {
    fn new() -> Self {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority =
            CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let certificate = CertificateParams::new(["localhost".into()])
            .unwrap()
            .signed_by(&key, &authority)
            .unwrap();
        let (folder, mut roots) = (tempfile::tempdir().unwrap(), RootCertStore::empty());
        for (name, pem) in
            [("ca", authority.pem()), ("cert", certificate.pem()), ("key", key.serialize_pem())]
        {
            std::fs::write(folder.path().join(name), pem).unwrap();
        }
        roots.add(authority.der().clone()).unwrap();
        let key = key.serialize_der().try_into().unwrap();
        Self { folder, roots: Arc::new(roots), certificate: certificate.der().clone(), key }
    }

    fn settings(&self, table: &str, files: &[&str]) -> String {
        files
            .iter()
            .map(|name| format!("{table}.{name}_file={} ", self.folder.path().join(name).display()))
            .collect()
    }

    /// Requires a client certificate.
    fn acceptor(&self, protocol: &str) -> TlsAcceptor {
        let verifier =
            WebPkiClientVerifier::builder_with_provider(Arc::clone(&self.roots), provider());
        let builder = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap();
        let builder = builder.with_client_cert_verifier(verifier.build().unwrap());
        let mut config =
            builder.with_single_cert(vec![self.certificate.clone()], self.key.clone_key()).unwrap();
        config.alpn_protocols = vec![protocol.into()];
        Arc::new(config).into()
    }

    async fn connect(
        &self,
        sidecar: &Sidecar,
        protocol: &str,
    ) -> tokio_rustls::client::TlsStream<tokio::net::TcpStream> {
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap();
        let mut config =
            builder.with_root_certificates(Arc::clone(&self.roots)).with_no_client_auth();
        config.alpn_protocols = vec![protocol.into()];
        let connector = TlsConnector::from(Arc::new(config));
        soon(connector.connect("localhost".try_into().unwrap(), connect(sidecar.address).await))
            .await
            .unwrap()
    }

    fn sidecar(&self, server: &Server, more: &str) -> Sidecar {
        let settings = self.settings("tls", &["cert", "key"])
            + &self.settings("upstream_tls", &["ca", "cert", "key"]);
        let upstream = format!("https://localhost:{}", server.address.port());
        Sidecar::start(upstream, &(settings + more))
    }
}

#[tokio::test]
async fn http1_is_measured_through_tls_on_a_reused_connection_with_its_host_rewritten() {
    let (pki, server) = (Pki::new(), Server::new().await);
    for (setting, host) in [
        ("", format!("localhost:{}", server.address.port())),
        ("forwarding.host_header=keep", "h".into()),
    ] {
        let sidecar = pki.sidecar(&server, setting);
        let mut client = End::new(pki.connect(&sidecar, "http/1.1").await);
        client.send(GET).await;
        let mut upstream =
            End::new(pki.acceptor("http/1.1").accept(server.accept_stream().await).await.unwrap());
        assert_eq!(upstream.head().await, format!("GET /x HTTP/1.1\r\nhost: {host}\r\n\r\n"));
        upstream.pass(&mut client, EMPTY_OK).await;

        client.send(chat("m")).await;
        upstream.message().await;
        for bytes in [SSE_HEAD, &chunk(TOKEN), &chunk(TOKEN), &chunk(DONE), LAST_CHUNK] {
            upstream.pass(&mut client, bytes).await;
        }
        assert_eq!(sidecar.record().await.sequences[0].chunks, 2);
        let clock = if cfg!(target_os = "linux") { "kernel" } else { "read" };
        assert_eq!(sidecar.scrape().sum(&format!("tokenclock_clock_info clock={clock}")), 1.0);
    }
}

#[tokio::test]
async fn where_tls_negotiates_http2_all_traffic_shares_that_connection() {
    let (pki, server) = (Pki::new(), Server::new().await);
    let sidecar = pki.sidecar(&server, "");
    let mut client = End::new(pki.connect(&sidecar, "http/1.1").await);
    let (sender, mut calls) = tokio::sync::mpsc::unbounded_channel();
    client.send(GET).await;
    let stream = pki.acceptor("h2").accept(server.accept_stream().await).await.unwrap();
    tokio::spawn(frames::serve(stream, 100, sender, tokio::sync::watch::channel(()).1));
    for _ in 0..2 {
        let mut call = soon(calls.recv()).await.unwrap();
        assert_eq!(
            call.request.uri().to_string(),
            format!("https://localhost:{}/x", server.address.port())
        );
        call.reply(&[("content-length", "2")], false).send_data("hi".into(), true).unwrap();
        assert_eq!(client.message().await.1, "hi");
        client.send(GET).await;
    }
}

#[tokio::test]
async fn grpc_passes_through_tls_on_both_sides() {
    let (pki, server) = (Pki::new(), Server::new().await);
    let sidecar = pki.sidecar(&server, "");
    let reply = Channel::over(pki.connect(&sidecar, "h2").await).await.call(PPL, PPL_REQUEST).await;
    let (sender, mut calls) = tokio::sync::mpsc::unbounded_channel();
    let stream = pki.acceptor("h2").accept(server.accept_stream().await).await.unwrap();
    tokio::spawn(frames::serve(stream, 100, sender, tokio::sync::watch::channel(()).1));
    soon(calls.recv()).await.unwrap().succeed(PPL_TOKEN);
    assert_eq!(success(reply).await, PPL_TOKEN);
    // On a busy machine the token and the trailers are read together, and the TTFT then has only its bounds.
    let sequence = sidecar.record().await.sequences.remove(0);
    assert_eq!((sequence.output_tokens, sequence.bounds_ms.ttft.is_some()), (Some(1), true));
}

#[tokio::test]
async fn the_systems_roots_decide_unless_a_ca_is_given() {
    let (pki, stranger, server) = (Pki::new(), Pki::new(), Server::new().await);
    for (roots, is_trusted) in [(&pki, true), (&stranger, false)] {
        let mut command = command();
        command.env("SSL_CERT_FILE", roots.folder.path().join("ca")).env_remove("SSL_CERT_DIR");
        let settings =
            pki.settings("upstream_tls", &["cert", "key"]) + "upstream_tls.server_name=localhost";
        let sidecar =
            Sidecar::start_with(command, format!("https://{}", server.address), &settings);
        let mut client = End::connect(sidecar.address).await;
        client.send(GET).await;
        let accepted = pki.acceptor("http/1.1").accept(server.accept_stream().await).await;
        assert_eq!(accepted.is_ok(), is_trusted);
        if !is_trusted {
            assert!(client.message().await.1.contains("TLS handshake"));
        }
    }
}

#[tokio::test]
async fn a_rotated_certificate_serves_new_connections_and_old_ones_go_on() {
    let (old, new, server) = (Pki::new(), Pki::new(), Server::new().await);
    let sidecar =
        Sidecar::start(server.address, &(old.settings("tls", &["cert", "key"]) + "workers=1"));
    let mut kept = End::new(old.connect(&sidecar, "http/1.1").await);
    // Between the two files, the key does not fit the certificate.
    for (file, result) in [("cert", "failed"), ("key", "applied")] {
        std::fs::copy(new.folder.path().join(file), old.folder.path().join(file)).unwrap();
        sidecar.reaches(&format!("tokenclock_config_reloads_total result={result}"), 1).await;
        kept.send(GET).await;
        let mut upstream = server.accept().await;
        upstream.head().await;
        upstream.pass(&mut kept, EMPTY_OK).await;
    }
    let connection = new.connect(&sidecar, "http/1.1").await;
    assert_eq!(connection.get_ref().1.peer_certificates(), Some(&[new.certificate][..]));
}

#[tokio::test]
async fn a_reply_that_ends_by_closing_without_close_notify_is_whole() {
    let (pki, server) = (Pki::new(), Server::new().await);
    let sidecar = pki.sidecar(&server, "");
    let mut client = End::new(pki.connect(&sidecar, "http/1.1").await);
    client.send(chat("m")).await;
    let mut upstream =
        End::new(pki.acceptor("http/1.1").accept(server.accept_stream().await).await.unwrap());
    upstream.message().await;
    upstream.send(format!("HTTP/1.1 200 OK\r\n\r\n{TOKEN}")).await;
    client.head().await;
    client.take(chunk(TOKEN).len()).await;
    upstream.send(DONE).await;
    drop(upstream);
    let body = chunk(DONE) + LAST_CHUNK;
    assert_eq!(client.take(body.len()).await, body.as_bytes());
    assert_eq!(sidecar.record().await.outcome, record::Outcome::Ok);
}
