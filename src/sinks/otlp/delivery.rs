//! The protocol's rules for retries, and the count of what was lost.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use opentelemetry_proto::tonic::resource::v1::Resource;
use tokio::sync::watch;
use tokio::time::Instant;

use super::transport::{Failure, Transport};
use base::{config, named_enum};
use proxy::runtime::diagnostics::warn_rarely;
use record::clip;

const FIRST_BACKOFF: Duration = Duration::from_millis(500);
/// No retry begins later than this after the first attempt.
const PATIENCE: Duration = Duration::from_secs(60);

named_enum! {
    pub enum Fate {
        Sent = "sent",
        /// The queue was full.
        Dropped = "dropped",
        /// The receiver took the request, but not this part of it.
        Rejected = "rejected",
        Failed = "failed",
    }
}

pub type Counts = [AtomicU64; Fate::ALL.len()];

/// What one signal's thread sends with.
pub struct Courier {
    pub settings: config::Otlp,
    pub resource: Resource,
    pub transport: Transport,
    pub counts: Arc<Counts>,
    pub stopping: watch::Receiver<bool>,
}

impl Courier {
    pub async fn until_stopping(&self) {
        _ = self.stopping.clone().wait_for(|is_stopping| *is_stopping).await;
    }

    /// Once the process is stopping, a message gets one more attempt.
    pub async fn deliver(&self, message: impl prost::Message + Clone + 'static, items: usize) {
        let items = items as u64;
        let deadline = Instant::now() + PATIENCE;
        let mut backoff = FIRST_BACKOFF;
        let count = |fate: Fate, items| _ = self.counts[fate as usize].fetch_add(items, Relaxed);
        loop {
            let sent = self.transport.send(message.clone()).await;
            let Failure { cause, may_retry, wait } = match sent {
                Err(failure) => failure,
                Ok(reply) => {
                    let rejection = reply.partial_success.unwrap_or_default();
                    if rejection.count > 0 || !rejection.message.is_empty() {
                        let detail = format!("{:?}", clip(&rejection.message));
                        warn_rarely("the OTLP receiver objects", &detail);
                    }
                    count(Fate::Rejected, rejection.count.min(items));
                    return count(Fate::Sent, items.saturating_sub(rejection.count));
                }
            };
            let jitter = 0.75 + (RandomState::new().hash_one(0) % 500) as f64 / 1e3;
            let asked = wait.filter(|wait| !wait.is_zero());
            let resume =
                Instant::now() + asked.unwrap_or(backoff.mul_f64(jitter)).min(5 * PATIENCE);
            let gives_up = !may_retry || resume > deadline || *self.stopping.borrow();
            if gives_up {
                warn_rarely("cannot export over OTLP", &cause);
                count(Fate::Failed, items);
            }
            // A wait that the receiver asks for holds for the next message too.
            if !gives_up || (may_retry && wait.is_some()) {
                _ = tokio::time::timeout_at(resume, self.until_stopping()).await;
            }
            if gives_up {
                return;
            }
            backoff *= 2;
        }
    }
}
