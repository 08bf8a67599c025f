//! Hints to the allocator and the processor. By itself, mimalloc gives freed memory back to the
//! system only while it is in use, and then on whichever thread happens to free something.

use std::pin::Pin;
use std::task::{Context, Poll};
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

pin_project_lite::pin_project! {
    /// A task that prefetches all its state when it wakes, so that it does not meet one cache miss after another.
    pub struct Prefetched<F> {
        #[pin]
        pub task: F,
    }
}

impl<F: Future> Future for Prefetched<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context) -> Poll<F::Output> {
        base::prefetch(&*self);
        self.project().task.poll(cx)
    }
}
