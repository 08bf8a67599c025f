//! Puts the process together: the listeners, the workers, and the way they stop.

mod reload;
mod signals;
mod worker;

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use tokio::sync::watch;

pub use reload::Reloader;
pub use signals::Signals;

use crate::admin::Admin;
use crate::base::budget::Budget;
use crate::base::gauge::Load;
use crate::config::Config;
use crate::export::Exporter;
use crate::net;
use crate::observe::{Helper, Settings};
use crate::proxy::{Shared, Stage};

pub struct Server {
    pub address: SocketAddr,
    pub admin_address: SocketAddr,
    pub admin: Arc<Admin>,
    config: Arc<Config>,
    exporter: Arc<Exporter>,
    helper: Arc<Helper>,
    stage: watch::Sender<Stage>,
    setup: watch::Sender<worker::Setup>,
    workers: Vec<JoinHandle<()>>,
}

impl Server {
    /// Returns once both listeners take connections.
    pub fn start(config: Config) -> Result<Self> {
        let config = Arc::new(config);
        // Before the first thread starts, after which growing the descriptor table is slow.
        let most_connections = connection_limit(&config)?;
        // This follows the CPU affinity and the container's quota.
        let allowance = || std::thread::available_parallelism().map_or(1, usize::from);
        let workers = config.workers.unwrap_or_else(allowance);
        let (load, budget) = (Arc::new(Load::default()), Budget::new(config.limits.memory.bytes()));
        let exporter = Exporter::new(&config, workers, &load, &budget)?;
        let settings = Settings::new(&config, &budget, exporter.has_tokenizer())?;
        let shared = Shared::new(&config, settings, &load)?;
        let tls = net::tls::for_listener(&config.tls)?;
        let (listener, admin_listener) = bind(&config)?;
        let (address, admin_address) = (listener.local_addr()?, admin_listener.local_addr()?);

        // Accepted sockets inherit this, so that the parts of a request keep their own stamps.
        net::delay_acknowledgements(&listener, true);
        crate::base::memory::take_charge();
        let helper = Helper::start(&budget)?;
        let (stage, _) = watch::channel(Stage::Serving);
        let admin = Admin::new(&shared, &exporter, stage.clone(), address);
        crate::admin::start(admin_listener, Arc::clone(&admin))?;
        let setup = worker::Setup {
            shared,
            exporter: Arc::clone(&exporter),
            helper: Arc::clone(&helper),
            tls,
            most_connections,
        };
        let setup = watch::Sender::new(setup);
        let workers = worker::start(workers, listener, &setup, &stage)?;
        // Said last, so that a start that fails says only why.
        if most_connections < config.limits.connections {
            tracing::info!(
                "the limit on open files leaves room for {most_connections} client connections"
            );
        }
        Ok(Self { address, admin_address, admin, config, exporter, helper, stage, setup, workers })
    }

    pub fn reopen_log(&self) {
        self.exporter.reopen_log();
    }

    /// Fails readiness, serves for the delay, lets open streams finish, and flushes the log.
    pub fn drain(self) {
        self.stage.send_replace(Stage::Leaving);
        std::thread::sleep(self.config.shutdown.delay.0);
        self.stage.send_replace(Stage::Closing);
        self.workers.into_iter().for_each(|worker| _ = worker.join());
        self.helper.flush();
        self.exporter.flush();
    }
}

/// Binds the traffic listener and the admin listener.
pub fn bind(config: &Config) -> Result<(TcpListener, TcpListener)> {
    let listen = |address, flag| {
        net::listen(address).with_context(|| format!("cannot listen on {address} ({flag})"))
    };
    Ok((listen(config.listen.0, "--listen")?, listen(config.admin_listen.0, "--admin-listen")?))
}

/// An HTTP/1 request takes two descriptors. Keeping within them turns exhaustion into a quick 503.
fn connection_limit(config: &Config) -> Result<usize> {
    let descriptors =
        net::descriptors::raise_limit().context("cannot read the limit on open files")?;
    let room = (descriptors.saturating_sub(net::descriptors::RESERVED) / 2).max(descriptors / 4);
    let limit = config.limits.connections.min(room.try_into().unwrap_or(usize::MAX));
    net::descriptors::grow_table(2 * limit);
    Ok(limit)
}
