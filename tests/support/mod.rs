//! Runs the real binary, and reads what it publishes. The benchmarks use this too.

#![allow(dead_code, reason = "each test or benchmark uses its own part")]

pub mod raw;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use record::Record;
use tempfile::TempDir;

pub const BINARY: &str = env!("CARGO_BIN_EXE_tokenclock");
pub const ANY_PORT: &str = "127.0.0.1:0";
/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(30);

pub fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

/// The binary, deaf to any settings in the environment.
pub fn command() -> Command {
    let mut command = Command::new(BINARY);
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("TOKENCLOCK_")) {
        command.env_remove(name);
    }
    command
}

pub fn run(line: &str) -> Output {
    command().args(words(line)).stdin(Stdio::null()).output().unwrap()
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// Waits for something that another process does.
pub async fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = check() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

/// A child that is killed when this is dropped.
pub struct Process {
    pub child: Child,
    diagnostics: Arc<Mutex<String>>,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let (stderr, diagnostics) = (child.stderr.take().unwrap(), Arc::<Mutex<String>>::default());
        let collected = Arc::clone(&diagnostics);
        std::thread::spawn(move || {
            for line in BufReader::new(stderr).lines().map_while(Result::ok) {
                *collected.lock().unwrap() += &(line + "\n");
            }
        });
        Self { child, diagnostics }
    }

    pub fn diagnostics(&self) -> String {
        self.diagnostics.lock().unwrap().clone()
    }

    /// The address that the process announces after `words`.
    pub fn announced(&self, words: &str) -> SocketAddr {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let said = self.diagnostics();
            if let Some((_, rest)) = said.split_once(words) {
                return rest.split([',', '/']).next().unwrap().parse().unwrap();
            }
            assert!(
                !said.contains("error: ") && Instant::now() < deadline,
                "it did not start: {said}"
            );
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id().cast_signed()), signal).unwrap();
    }

    pub async fn exit(&mut self) -> ExitStatus {
        eventually("the exit", || self.child.try_wait().unwrap()).await
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

pub fn simulator(flags: &str) -> (Process, SocketAddr) {
    let process =
        Process::start(command().args(["simulate", "--listen", ANY_PORT]).args(words(flags)));
    let address = process.announced("listening on ");
    (process, address)
}

pub struct Sidecar {
    pub process: Process,
    pub address: SocketAddr,
    pub admin: SocketAddr,
    pub log: PathBuf,
    _folder: TempDir,
}

impl Sidecar {
    /// Starts `serve` with one worker. `settings` are `key=value` words.
    pub fn start(upstream: impl ToString, settings: &str) -> Self {
        Self::start_with(command(), upstream, settings)
    }

    pub fn start_with(mut command: Command, upstream: impl ToString, settings: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let log = folder.path().join("requests.jsonl");
        let defaults = format!(
            "listen={ANY_PORT} admin_listen={ANY_PORT} workers=1 request_log={}",
            log.display()
        );
        command.args(["serve", "--upstream", &upstream.to_string()]);
        command.args(
            words(&format!("{defaults} {settings}"))
                .into_iter()
                .flat_map(|setting| ["--set", setting]),
        );
        let process = Process::start(&mut command);
        let (address, admin) =
            (process.announced("listening on "), process.announced("page at http://"));
        Self { process, address, admin, log, _folder: folder }
    }

    /// Starts `watch` on a server's port, which needs CAP_NET_RAW.
    pub fn watch(address: SocketAddr) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let log = folder.path().join("requests.jsonl");
        let line = format!(
            "watch --interface lo --port {} --admin-listen {ANY_PORT} --request-log",
            address.port()
        );
        let process = Process::start(command().args(words(&line)).arg(&log).stdout(Stdio::null()));
        Self { admin: process.announced("page at http://"), process, address, log, _folder: folder }
    }

    /// The status and body of an admin route.
    pub fn get(&self, path: &str) -> (u16, String) {
        let (head, body) = get(self.admin, path, "");
        (head[9..12].parse().unwrap(), text(&body))
    }

    pub fn scrape(&self) -> Scrape {
        Scrape(self.get("/metrics").1)
    }

    /// Waits until the series that match `selector` add up to `value`.
    pub async fn reaches(&self, selector: &str, value: impl Into<f64>) {
        let value = Some(value.into());
        eventually(&format!("{selector} to be {value:?}"), || {
            (self.scrape().find(selector) == value).then_some(())
        })
        .await;
    }

    pub fn records_so_far(&self) -> Vec<Record> {
        let log = std::fs::read_to_string(&self.log).unwrap_or_default();
        let lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        lines.map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Waits for the log to hold exactly this many records.
    pub async fn records(&self, count: usize) -> Vec<Record> {
        let enough = || Some(self.records_so_far()).filter(|records| records.len() >= count);
        let records = eventually(&format!("{count} records"), enough).await;
        assert_eq!(records.len(), count);
        records
    }

    pub async fn record(&self) -> Record {
        self.records(1).await.remove(0)
    }
}

/// The head and body of a plain GET. `headers` are whole lines.
pub fn get(address: SocketAddr, path: &str, headers: &str) -> (String, Vec<u8>) {
    let (mut stream, mut reply) = (TcpStream::connect(address).unwrap(), Vec::new());
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(format!("GET {path} HTTP/1.0\r\n{headers}\r\n").as_bytes()).unwrap();
    stream.read_to_end(&mut reply).unwrap();
    let body = reply.split_off(memchr::memmem::find(&reply, b"\r\n\r\n").unwrap() + 4);
    (text(&reply), body)
}

pub struct Scrape(pub String);

impl Scrape {
    /// The sum over a selector: a name, and then any `label=value` words.
    pub fn find(&self, selector: &str) -> Option<f64> {
        let selector = words(selector);
        let pairs: Vec<_> =
            selector[1..].iter().map(|pair| pair.replacen('=', "=\"", 1) + "\"").collect();
        let matching = self.0.lines().filter(|line| {
            line.strip_prefix(selector[0]).is_some_and(|rest| rest.starts_with(['{', ' ']))
                && pairs.iter().all(|pair| line.contains(pair))
        });
        matching
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .reduce(|a, b| a + b)
    }

    #[track_caller]
    pub fn sum(&self, selector: &str) -> f64 {
        self.find(selector).unwrap_or_else(|| panic!("no series matches {selector}"))
    }

    pub fn series(&self) -> usize {
        self.0.lines().filter(|line| !line.starts_with('#')).count()
    }
}
