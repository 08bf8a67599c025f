//! The command's flags, its start and its end.

use std::io::{ErrorKind, IsTerminal};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result, ensure};

use super::feeding::Packets;
use super::session::Session;
use super::summary::Summary;
use crate::driver::Clock;
use crate::server::{Signals, memory_limit};
use crate::source::{Source, Watching};
use crate::telemetry::Telemetry;
use crate::tools::output::{Kind, Output, is_same_file};
use crate::tools::report::Presentation;
use base::budget::Budget;
use base::config::{Config, Period};
use capture::{LiveCapture, MemoryShares, PortRange, Ports};
use proxy::{Stage, net};
use tokenclock_core::observe::Settings;

#[derive(clap::Args)]
#[group(id = "watch")]
pub struct Options {
    /// The model server's port, or a range such as 8001-8007; may be repeated
    #[arg(long, required = true, value_delimiter = ',')]
    port: Vec<PortRange>,
    /// Captures on this interface only [default: all]
    #[arg(long, value_name = "NAME")]
    interface: Option<String>,
    /// Reads a pcap or pcapng capture instead; - is standard input
    #[arg(long, value_name = "FILE|-", conflicts_with = "interface")]
    file: Option<PathBuf>,
    /// Stops after this long [default: at Ctrl-C, or at the end of the file]
    #[arg(long, value_name = "DURATION")]
    duration: Option<Period>,
    /// Also writes the summary as one self-contained page, with plots and a timeline
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    presentation: Presentation,
}

pub async fn run(options: Options, mut config: Config) -> Result<()> {
    ensure!(
        options.file.as_deref() != Some(Path::new("-")) || !std::io::stdin().is_terminal(),
        "pipe a capture to standard input, as with `tcpdump -U -w - port 8000`"
    );
    // An upstream that a shared configuration names is not the server that is watched.
    (config.upstream, config.grpc_upstream) = (None, None);
    memory_limit::fit_to_container(&mut config.limits);
    let (config, ports) = (Arc::new(config), Ports(options.port));
    let others = options.file.iter().chain(&config.request_log).map(PathBuf::as_path);
    let page =
        options.html.as_deref().map(|path| Output::new(path, Kind::Page, others)).transpose()?;
    let is_capture = |log: &Path| {
        options.file.as_deref().is_some_and(|file| log != "-" && is_same_file(log, file))
    };
    ensure!(
        !config.request_log.as_deref().is_some_and(is_capture),
        "the request log is the capture, which would be damaged"
    );

    let shares = MemoryShares::of(&config.limits);
    let budget = Budget::new(shares.parsing);
    let settings = Arc::new(Settings::new(&config, &budget)?);
    let packets = match &options.file {
        Some(path) => Packets::of_file(path, &ports)?,
        None => {
            Packets::Live(LiveCapture::open(&ports, options.interface.as_deref(), shares.kernel)?)
        }
    };
    let watching = Arc::new(Watching {
        config: Arc::clone(&config),
        budget,
        ports: ports.to_string(),
        dropped_packets: 0.into(),
        obstacle: None.into(),
    });
    let start = packets.start();
    let telemetry =
        Telemetry::start(Source::Packets(Arc::clone(&watching)), 1, Clock::Told(start))?;
    let summary = Summary::new(options.presentation, page);
    telemetry.driver.look(|pipeline| pipeline.sink.summary = Some(Box::new(summary)));
    let mut signals = Signals::listen()?;
    if !packets.is_stored() {
        serve_admin(&telemetry, &config, &ports)?;
    }

    let is_stopped = Arc::new(AtomicBool::new(false));
    let session = Session::new(ports, settings, &telemetry, watching, start, &is_stopped);
    let duration = options.duration.map(|it| it.0);
    let mut feeding = tokio::task::spawn_blocking(move || packets.feed(session, duration));
    let mut has_signalled = false;
    loop {
        tokio::select! {
            result = &mut feeding => return result?,
            () = signals.stop_or(|| telemetry.reopen_log()) => is_stopped.store(true, Relaxed),
        }
        if std::mem::replace(&mut has_signalled, true) {
            std::process::exit(1);
        }
    }
}

fn serve_admin(telemetry: &Arc<Telemetry>, config: &Config, ports: &Ports) -> Result<()> {
    let mut address = config.admin_listen.0;
    let listener = match net::listen(address) {
        // A sidecar or another `watch` may have the usual port, which is no reason to fail in an incident.
        Err(error)
            if error.kind() == ErrorKind::AddrInUse
                && address.port() == Config::default().admin_listen.0.port() =>
        {
            address.set_port(0);
            net::listen(address)
        }
        other => other,
    };
    let listener =
        listener.with_context(|| format!("cannot listen on {address} (--admin-listen)"))?;
    let address = listener.local_addr()?;
    let stage = tokio::sync::watch::Sender::new(Stage::Serving);
    crate::admin::start(listener, telemetry, stage, None)?;
    tracing::info!("watching {ports}; Ctrl-C ends it with a summary");
    tracing::info!("metrics and the live page at http://{address}/");
    Ok(())
}
