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

/// Asks the processor for a value that is needed soon. Between two chunks of a stream its state drops out of the
/// caches, and waiting for that costs more than measuring does. Asked for before a system call, it comes for nothing.
#[inline]
pub fn prefetch<T: ?Sized>(value: &T) {
    const LINE: usize = 64;
    let start = std::ptr::from_ref(value).cast::<u8>();
    for offset in (0..size_of_val(value) + start.addr() % LINE).step_by(LINE) {
        branches::prefetch_read_data::<u8, 0>(start.wrapping_add(offset));
    }
}

pin_project_lite::pin_project! {
    /// A task that asks for all its state at once when it wakes, where it would wait for one part after another.
    pub struct Prefetched<F> {
        #[pin]
        pub task: F,
    }
}

impl<F: Future> Future for Prefetched<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context) -> Poll<F::Output> {
        prefetch(&*self);
        self.project().task.poll(cx)
    }
}
