//! Puts the process together: the listeners, the workers, and the way they stop.

pub mod memory_limit;
pub mod preflight;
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

use crate::driver::Clock;
use crate::source::Source;
use crate::telemetry::Telemetry;
use base::config::{Config, InForce};
use proxy::net;
use proxy::{Shared, Stage};
use tokenclock_core::observe::{Helper, Settings};

pub struct Server {
    pub address: SocketAddr,
    pub admin_address: SocketAddr,
    pub telemetry: Arc<Telemetry>,
    in_force: InForce<Shared>,
    helper: Arc<Helper>,
    stage: watch::Sender<Stage>,
    workers: Vec<JoinHandle<()>>,
}

impl Server {
    /// Returns once both listeners take connections.
    pub fn start(mut config: Config) -> Result<Self> {
        let lowered = memory_limit::fit_to_container(&mut config.limits);
        // Before the first thread starts, after which growing the descriptor table is slow.
        let most_connections = connection_limit(&config)?;
        // This follows the CPU affinity and the container's quota.
        let allowance = || std::thread::available_parallelism().map_or(1, usize::from);
        let workers = config.workers.unwrap_or_else(allowance);
        let in_force = InForce::new(Shared::new(config)?);
        let Shared { config, budget, .. } = &*in_force.get();
        let settings = Arc::new(Settings::new(config, budget)?);
        let telemetry = Telemetry::start(Source::Proxy(in_force.clone()), workers, Clock::System)?;
        let (listener, admin_listener) = listen(config.listen.0, config.admin_listen.0)?;
        let (address, admin_address) = (listener.local_addr()?, admin_listener.local_addr()?);

        // Accepted sockets inherit this, so that the parts of a request keep their own stamps.
        net::delay_acknowledgements(&listener, true);
        proxy::runtime::memory::take_charge();
        let helper = crate::tap::start_helper(budget)?;
        let (stage, _) = watch::channel(Stage::Serving);
        crate::admin::start(admin_listener, &telemetry, stage.clone(), Some(address))?;
        let setup = worker::Setup {
            in_force: in_force.clone(),
            settings,
            config: Arc::clone(config),
            helper: Arc::clone(&helper),
            most_connections,
        };
        let feeds = (0..workers).map(|worker| telemetry.driver.feed(worker)).collect();
        let workers = worker::start(feeds, listener, &setup, &stage)?;
        // Said last, so that a start that fails says only why.
        if most_connections < config.limits.connections {
            tracing::info!(
                "the limit on open files leaves room for {most_connections} client connections"
            );
        }
        if let Some(bytes) = lowered {
            let (room, size) = (config.limits.streams, bytesize::ByteSize(bytes as u64));
            tracing::info!("the memory limit of {size} leaves room for {room} open requests");
        }
        Ok(Self { address, admin_address, telemetry, in_force, helper, stage, workers })
    }

    /// Fails readiness, serves for the delay, lets open streams finish, and flushes the log.
    pub fn drain(self) {
        self.stage.send_replace(Stage::Leaving);
        std::thread::sleep(self.in_force.get().config.shutdown.delay.0);
        self.stage.send_replace(Stage::Closing);
        self.workers.into_iter().for_each(|worker| _ = worker.join());
        self.helper.flush();
        self.telemetry.flush();
    }
}

/// Binds the traffic listener and the admin listener.
fn listen(traffic: SocketAddr, admin: SocketAddr) -> Result<(TcpListener, TcpListener)> {
    let bind = |address, flag| {
        net::listen(address).with_context(|| format!("cannot listen on {address} ({flag})"))
    };
    Ok((bind(traffic, "--listen")?, bind(admin, "--admin-listen")?))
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
