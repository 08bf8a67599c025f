//! The proxies under test, each started afresh on a core of its own.

use std::net::SocketAddr;
use std::process::{Command, Stdio};
use std::time::Duration;

use base::config::UpstreamTls;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use proxy::net::tls::ClientTls;

use crate::load::{Load, Transport};
use crate::support::{ANY_PORT, Process, Sidecar, eventually};

#[derive(Clone, Copy, PartialEq)]
pub enum Peer {
    Direct,
    Tokenclock,
    Nginx,
    Haproxy,
    /// `tokenclock watch`, beside clients that connect directly.
    Watch,
}

impl Peer {
    pub const ALL: [Self; 4] = [Self::Tokenclock, Self::Nginx, Self::Haproxy, Self::Direct];

    pub fn name(self) -> &'static str {
        ["direct", "tokenclock", "nginx", "haproxy", "watch"][self as usize]
    }

    /// `None` if it is not installed.
    pub fn version(self) -> Option<String> {
        if matches!(self, Self::Direct | Self::Tokenclock | Self::Watch) {
            return Some(self.name().into());
        }
        let output = Command::new(self.name()).arg("-v").output().ok()?;
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        Some(format!(
            "{} {}",
            self.name(),
            said.split([' ', '/', '\n']).find(|word| word.contains('.'))?
        ))
    }
}

/// The core of the proxy, and the core of the clients and the upstream.
#[derive(Clone, Copy)]
pub struct Cores([usize; 2]);

impl Cores {
    pub fn choose() -> Self {
        let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap();
        let cores: Vec<_> =
            (0..CpuSet::count()).filter(|core| allowed.is_set(*core) == Ok(true)).collect();
        assert!(cores.len() > 1, "the benchmark needs two cores");
        Self([cores[0], cores[cores.len() - 1]])
    }

    /// A child inherits the affinity of the thread that starts it.
    fn start<T>(self, start: impl FnOnce() -> T) -> T {
        let pin = |core| {
            let mut set = CpuSet::new();
            set.set(core).and_then(|()| sched_setaffinity(Pid::from_raw(0), &set)).unwrap();
        };
        pin(self.0[0]);
        let started = start();
        pin(self.0[1]);
        started
    }
}

/// A self-signed certificate for `localhost`, in one file with its key.
pub struct Certificate(tempfile::NamedTempFile);

impl Certificate {
    pub fn generate() -> Self {
        let made = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, made.cert.pem() + &made.signing_key.serialize_pem()).unwrap();
        Self(file)
    }

    pub fn client(&self) -> ClientTls {
        let files = UpstreamTls { ca_file: Some(self.0.path().into()), ..UpstreamTls::default() };
        ClientTls::new(&files, "localhost").unwrap()
    }
}

pub struct Running {
    pub address: SocketAddr,
    pub sidecar: Option<Sidecar>,
    other: Option<(Process, tempfile::TempDir)>,
}

impl Running {
    pub async fn start(
        peer: Peer,
        cores: Cores,
        upstream: SocketAddr,
        load: Load,
        certificate: Option<&Certificate>,
    ) -> Self {
        let is_grpc = load.transport == Transport::Grpc;
        let address = std::net::TcpListener::bind(ANY_PORT).unwrap().local_addr().unwrap();
        let pem = certificate.map(|certificate| certificate.0.path().to_str().unwrap());
        let (config, flags) = match peer {
            Peer::Direct => {
                return cores.start(|| Self { address: upstream, sidecar: None, other: None });
            }
            Peer::Tokenclock => {
                let tls = pem
                    .map(|pem| format!("tls.cert_file={pem} tls.key_file={pem}"))
                    .unwrap_or_default();
                let sidecar =
                    cores.start(|| Sidecar::start(upstream, &format!("{} {tls}", load.settings)));
                return Self { address: sidecar.address, sidecar: Some(sidecar), other: None };
            }
            Peer::Watch => {
                let sidecar = cores.start(|| Sidecar::watch(upstream));
                return Self { address: upstream, sidecar: Some(sidecar), other: None };
            }
            Peer::Nginx => (
                nginx(address, upstream, is_grpc, pem),
                &["-e", "stderr", "-p", ".", "-c", "config"][..],
            ),
            Peer::Haproxy => (haproxy(address, upstream, is_grpc, pem), &["-f", "config"][..]),
        };
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("config"), config).unwrap();
        let process = cores.start(|| {
            Process::start(
                Command::new(peer.name()).args(flags).current_dir(&folder).stdout(Stdio::null()),
            )
        });
        eventually(peer.name(), || std::net::TcpStream::connect(address).ok()).await;
        Self { address, sidecar: None, other: Some((process, folder)) }
    }

    pub fn pid(&self) -> Option<Pid> {
        let process = self
            .sidecar
            .as_ref()
            .map(|sidecar| &sidecar.process)
            .or(self.other.as_ref().map(|other| &other.0))?;
        Some(Pid::from_raw(process.child.id().cast_signed()))
    }

    /// User and system time of all its threads.
    pub fn cpu(&self) -> Duration {
        self.pid().map_or(Duration::ZERO, |pid| {
            nix::time::clock_getcpuclockid(pid).unwrap().now().unwrap().into()
        })
    }

    pub fn resident_kib(&self) -> f64 {
        let status =
            self.pid().and_then(|pid| std::fs::read_to_string(format!("/proc/{pid}/status")).ok());
        status
            .and_then(|status| {
                status.split_once("VmRSS:")?.1.split_whitespace().next()?.parse().ok()
            })
            .unwrap_or(0.0)
    }
}

fn nginx(address: SocketAddr, upstream: SocketAddr, is_grpc: bool, pem: Option<&str>) -> String {
    let (version, pass) =
        if is_grpc { ("http2", "grpc_pass grpc") } else { ("", "proxy_pass http") };
    let ssl = if pem.is_some() { "ssl" } else { "" };
    let tls = pem
        .map(|pem| {
            format!("ssl_protocols TLSv1.3; ssl_certificate {pem}; ssl_certificate_key {pem};")
        })
        .unwrap_or_default();
    let folders = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|name| format!("{name}_temp_path {name};"))
        .concat();
    format!(
        "daemon off; master_process off; pid pid;
         events {{ worker_connections 18000; }}
         http {{
           {folders} access_log off; client_max_body_size 0;
           keepalive_requests 1000000; http2_max_concurrent_streams 10000;
           proxy_http_version 1.1; proxy_buffering off; proxy_request_buffering off;
           server {{ listen {address} {version} {ssl} backlog=4096; {tls} location / {{ {pass}://{upstream}; }} }}
         }}"
    )
}

fn haproxy(address: SocketAddr, upstream: SocketAddr, is_grpc: bool, pem: Option<&str>) -> String {
    let version = if is_grpc { "proto h2" } else { "" };
    let tls = pem.map(|pem| format!("ssl crt {pem}")).unwrap_or_default();
    format!(
        "global\n nbthread 1\n maxconn 9000\n tune.h2.max-concurrent-streams 10000
         defaults\n mode http\n option http-no-delay\n timeout connect 10s\n timeout client 1m\n timeout server 1m
         listen bench\n bind {address} {version} {tls}\n server upstream {upstream} {version}\n"
    )
}
