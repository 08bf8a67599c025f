//! `serve` and `check`, which take the same settings.

use std::process::ExitCode;

use anyhow::Result;

use super::settings::Settings;
use crate::server::{Reloader, Server, Signals, preflight};
use base::config::Config;
use base::tell;

#[derive(Clone, clap::Args)]
#[command(
    after_help = "Flags beat TOKENCLOCK_* variables, which beat the file. Every key has a variable, such as \
    TOKENCLOCK_UPSTREAM or TOKENCLOCK_TIMEOUTS_CONNECT. `tokenclock check --example` prints all the keys."
)]
pub struct Flags {
    /// The model server, such as http://127.0.0.1:8000
    #[arg(long, value_name = "URL")]
    upstream: Option<String>,
    /// Where gRPC goes, for a server with two ports
    #[arg(long, value_name = "URL")]
    grpc_upstream: Option<String>,
    /// Where clients connect [default: 127.0.0.1:8080]
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// Forwarding threads [default: the CPUs that the process may use]
    #[arg(long, value_name = "N")]
    workers: Option<String>,
    #[command(flatten)]
    settings: Settings,
}

impl Flags {
    fn load(self) -> Result<Config> {
        self.settings.load([
            ("upstream", self.upstream),
            ("grpc_upstream", self.grpc_upstream),
            ("listen", self.listen),
            ("workers", self.workers),
        ])
    }
}

pub async fn serve(flags: Flags) -> Result<ExitCode> {
    let config = flags.clone().load()?;
    let upstream = config.http_upstream()?.clone();
    let server = Server::start(config)?;
    // Only now, so that Ctrl-C still ends a start that hangs on a download.
    let signals = Signals::listen()?;
    tracing::info!("listening on {}, in front of {upstream}", server.address);
    tracing::info!("metrics and the live page at http://{}/", server.admin_address);
    let reloader =
        Reloader::new(flags.settings.config.clone(), move || flags.clone().load(), &server);
    Ok(signals.supervise(server, Some(reloader), || {}).await)
}

#[derive(clap::Args)]
pub struct Check {
    #[command(flatten)]
    flags: Flags,
    /// Do not try the ports, because the running instance holds them
    #[arg(long)]
    skip_ports: bool,
    /// Print a commented configuration with every key, and check nothing
    #[arg(long)]
    example: bool,
}

/// Tries all that `serve` does at start, but creates no file. An upstream that is down is no error.
pub async fn check(options: Check) -> Result<()> {
    if options.example {
        print!("{}", include_str!("../../config/tokenclock.toml"));
        return Ok(());
    }
    let shared = preflight::try_settings(options.flags.load()?, None)?;
    let config = &shared.config;
    if !options.skip_ports {
        preflight::try_ports(config, &[])?;
    }
    println!("ok: {} would forward to {}", config.listen, config.http_upstream()?);
    let answer =
        tokio::time::timeout(std::time::Duration::from_secs(2), shared.check_upstreams()).await;
    match answer.unwrap_or_else(|_| Err("no answer within two seconds".into())) {
        Ok(()) => tell!("the upstream answers"),
        Err(cause) => tell!("warning: the upstream does not answer: {cause}"),
    }
    Ok(())
}
