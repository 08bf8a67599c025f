//! The command line. Its commands and flags are public: add to them, and rename none.

mod serve;
mod settings;

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;

use crate::server::Signals;
use crate::tools::{bench, demo, log, plan, report, simulate};
use crate::watch;
use base::config::ListenAddress;
use base::tell;
use proxy::net;
use proxy::runtime::{diagnostics, threads};

#[derive(Parser)]
#[command(name = "tokenclock", version, about)]
enum Command {
    /// Forward traffic to a model server, and measure it
    Serve(serve::Flags),
    /// Measure a running model server from copies of its packets, with no proxy and no restart
    Watch {
        #[command(flatten)]
        options: watch::Options,
        #[command(flatten)]
        settings: settings::Settings,
    },
    /// Run a simulated server, the proxy and traffic in one process
    Demo(demo::Options),
    /// Run a model server with known timing (OpenAI HTTP and ppl gRPC)
    Simulate {
        /// Where clients connect
        #[arg(
            long,
            env = "TOKENCLOCK_LISTEN",
            default_value = "127.0.0.1:8000",
            value_name = "ADDR"
        )]
        listen: ListenAddress,
        #[command(flatten)]
        behaviour: Box<simulate::Behaviour>,
    },
    /// Load a server, and summarise the run
    Bench(Box<bench::Options>),
    /// Turn a benchmark's saved results, or a fleet's logs, into one request log
    Import(log::Options),
    /// Summarise request logs
    Report(report::Options),
    /// Predict headroom and the effect of changes, from request logs
    Plan(plan::Options),
    /// Validate the settings of `serve` without starting it
    Check(serve::Check),
}

pub fn main() -> ExitCode {
    let command = Command::parse();
    diagnostics::install();
    let result = run(command);
    diagnostics::flush();
    result.unwrap_or_else(|error| {
        tell!("error: {error:#}");
        // The same as for a bad flag. 1 means that the command ran and found failures.
        ExitCode::from(2)
    })
}

fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Serve(flags) => threads::runtime()?.block_on(serve::serve(flags)),
        Command::Watch { options, settings } => threads::runtime()?
            .block_on(watch::run(options, settings.load([])?))
            .map(|()| ExitCode::SUCCESS),
        Command::Demo(options) => threads::runtime()?.block_on(demo::run(options)),
        Command::Simulate { listen, behaviour } => {
            threads::runtime()?.block_on(run_simulator(listen, *behaviour))
        }
        Command::Bench(options) => bench::run(&options),
        Command::Import(options) => log::run(&options).map(|()| ExitCode::SUCCESS),
        Command::Report(options) => report::run(&options).map(|()| ExitCode::SUCCESS),
        Command::Plan(options) => plan::run(&options).map(|()| ExitCode::SUCCESS),
        Command::Check(options) => {
            threads::runtime()?.block_on(serve::check(options)).map(|()| ExitCode::SUCCESS)
        }
    }
}

async fn run_simulator(listen: ListenAddress, behaviour: simulate::Behaviour) -> Result<ExitCode> {
    net::descriptors::raise_limit()?;
    // As a container's first process, it would otherwise ignore SIGTERM.
    let mut signals = Signals::for_stopping()?;
    let listener = net::listen(listen.0).with_context(|| format!("cannot listen on {listen}"))?;
    tracing::info!("listening on {}, as a simulated model server", listener.local_addr()?);
    tokio::select! {
        () = simulate::serve(listener, simulate::Engine::new(behaviour)?)? => {}
        () = signals.stop() => {}
    }
    Ok(ExitCode::SUCCESS)
}
