//! Listeners, connections, TLS and arrival stamps. Knows nothing of LLMs.

mod arrivals;
mod backlog;
mod connection;
pub mod credentials;
pub mod descriptors;
mod dial;
mod kernel;
mod listen;
mod outbox;
mod socket;
mod stream;
pub mod tls;

pub use connection::{Connection, READ_BYTES};
pub use dial::{DialError, dial, proxy_for};
pub use kernel::{clock_name, delay_acknowledgements, has_stamps};
pub use listen::{accept, listen};
