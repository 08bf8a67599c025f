//! Gives freed memory back to the system. By itself, mimalloc does so only while it is in use, and
//! then on whichever thread happens to free something.

use std::time::Duration;

pub const TIDY_EVERY: Duration = Duration::from_secs(1);

/// Leaves the giving back to `give_back`, so that it never delays a forwarding thread.
pub fn take_charge() {
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, 10_000);
}

/// Takes in what other threads have freed of this thread's memory. This is quick.
pub fn tidy_thread() {
    mimalloc::collect(false);
}

/// Can take milliseconds.
pub fn give_back() {
    mimalloc::collect(true);
}
