//! Messages for the operator, on standard error. None may hold text that came from traffic.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use crate::base::clock::Stamp;

/// Like `eprintln!`, which would panic if standard error is a pipe whose reader has left.
macro_rules! tell {
    ($($words:tt)*) => {{
        use std::io::Write;
        _ = writeln!(std::io::stderr(), $($words)*);
    }};
}

pub(crate) use tell;

pub fn install() {
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    // A panic's message can quote the data that caused it, so only its place is reported.
    std::panic::set_hook(Box::new(|panic| {
        let place = panic.location().map(ToString::to_string).unwrap_or_default();
        warn_rarely("internal error; please report it", &place);
    }));
}

/// Warns at most once every ten seconds for each `what`, since traffic can repeat it at any rate.
pub fn warn_rarely(what: &'static str, detail: &dyn Display) {
    static NEXT_ALLOWED: Mutex<BTreeMap<&str, Stamp>> = Mutex::new(BTreeMap::new());
    let now = Stamp::now();
    let mut next_allowed = NEXT_ALLOWED.lock().unwrap_or_else(PoisonError::into_inner);
    if next_allowed.get(what).is_none_or(|next| *next <= now) {
        next_allowed.insert(what, now + Duration::from_secs(10));
        drop(next_allowed);
        tracing::warn!("{what}: {detail}");
    }
}
