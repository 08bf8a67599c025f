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

pub use connection::Connection;
pub(crate) use connection::READ_BYTES;
pub(crate) use dial::DialError;
pub use dial::{dial, proxy_for};
pub use kernel::{clock_name, delay_acknowledgements, has_stamps};
pub use listen::{accept, listen};
