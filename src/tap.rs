//! Joins the proxy to the measuring core, neither of which knows the other.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use base::Outcome;
use base::budget::Budget;
use base::config::Config;
use base::time::{Arrival, Span, Stamp};
use http::{HeaderMap, StatusCode, request};
use proxy::End;
use proxy::runtime::{clock, threads};
use tokenclock_core::meter::Ending;
use tokenclock_core::observe::{Helper, Observer, Settings};
use tokenclock_core::pipeline::{Event, Feed};

/// Starts the thread that parses large events.
pub fn start_helper(budget: &Arc<Budget>) -> io::Result<Arc<Helper>> {
    let (jobs, waiting) = mpsc::channel();
    let helper =
        Helper { jobs, budget: Arc::clone(budget), now: clock::now, rest: threads::breathe };
    threads::spawn_background("parse", waiting, |job| job())?;
    Ok(Arc::new(helper))
}

pub struct Tap {
    feed: Arc<Feed>,
    helper: Option<Arc<Helper>>,
    /// The observers' settings, and the configuration that they were made from.
    latest: RefCell<(Arc<Settings>, Arc<Config>)>,
}

impl Tap {
    pub fn new(
        settings: Arc<Settings>,
        config: Arc<Config>,
        feed: Arc<Feed>,
        helper: Option<Arc<Helper>>,
    ) -> Rc<Self> {
        Rc::new(Self { feed, helper, latest: RefCell::new((settings, config)) })
    }

    /// For a proxy whose findings nobody reads.
    pub fn unmeasured(shared: &proxy::Shared) -> anyhow::Result<Rc<Self>> {
        let settings = Arc::new(Settings::new(&shared.config, &shared.budget)?);
        Ok(Self::new(settings, Arc::clone(&shared.config), Arc::default(), None))
    }
}

impl proxy::Tap for Tap {
    fn observe(
        &self,
        config: &Arc<Config>,
        head: &request::Parts,
        arrival: Arrival,
    ) -> Box<dyn proxy::Observer> {
        let (settings, made_from) = &mut *self.latest.borrow_mut();
        if !Arc::ptr_eq(config, made_from) {
            // This cannot fail, since a reload has tried the same before it took effect.
            *settings = Settings::new(config, &settings.budget)
                .map_or_else(|_| Arc::clone(settings), Arc::new);
            *made_from = Arc::clone(config);
        }
        Box::new(Tapped(
            Observer::new(settings, &self.feed, head, arrival).helped_by(self.helper.as_ref()),
        ))
    }

    fn request_forwarded(&self, delay: Span) {
        self.feed.offer(Event::RequestForwarded(delay.into()));
    }

    fn reply_forwarded(&self, arrival: Arrival, at: Stamp, pieces: u32) {
        self.feed.offer(Event::ReplyForwarded { arrival, at, pieces });
    }
}

struct Tapped(Observer);

/// Implements methods of the proxy's trait by those of the same name.
macro_rules! passed_on {
    ($($name:ident($($argument:ident: $type:ty),*);)+) => {
        $(fn $name(&mut self, $($argument: $type),*) { self.0.$name($($argument),*) })+
    };
}

impl proxy::Observer for Tapped {
    passed_on! {
        request_data(bytes: &[u8], at: Arrival);
        request_end();
        sent_upstream(at: Stamp);
        reply_head(status: StatusCode, headers: &HeaderMap, at: Arrival);
        reply_data(bytes: &[u8], at: Arrival);
        reply_end(trailers: Option<&HeaderMap>, at: Arrival);
        catch_up();
        answered_locally(status: StatusCode, grpc_status: Option<u32>);
        set_backpressure(holds: bool);
        evict(now: Stamp);
    }

    fn expect_data(&self) {
        self.0.expect_data();
    }

    fn wants_exact_arrival(&mut self) -> bool {
        self.0.awaits_first_token()
    }

    fn eviction_interval(&self) -> Option<Duration> {
        self.0.eviction_interval()
    }

    fn end(&mut self, end: End, at: Arrival) {
        let ending = match end {
            End::Upgraded => Ending::BodyEnded,
            End::ClientLeft => Ending::ClientLeft,
            End::Failed(outcome, cause) => Ending::Failed(outcome, cause),
        };
        self.0.end(ending, at);
    }
}

impl Drop for Tapped {
    /// A task is dropped in mid-reply when a drain's grace period runs out.
    fn drop(&mut self) {
        self.0.end(
            Ending::Failed(Outcome::ProxyError, "the proxy stopped before the reply ended"),
            clock::now(),
        );
    }
}
