//! Lets a task that waits for several things skip the one that has no news.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release};
use std::task::{Context, Poll, Wake, Waker};

/// It serves one task and one source. Anything else that polls the source takes the latch's place as
/// the one to be woken, so make a new latch after that.
#[derive(Default)]
pub struct Latch(Option<Arc<News>>);

struct News {
    is_unseen: AtomicBool,
    task: Waker,
}

impl Latch {
    /// Calls `poll`, unless that was pending last time and has not woken the task since.
    #[inline]
    pub fn poll<T>(
        &mut self,
        cx: &mut Context,
        poll: impl FnOnce(&mut Context) -> Poll<T>,
    ) -> Poll<T> {
        let fresh = || Arc::new(News { is_unseen: true.into(), task: cx.waker().clone() });
        let news = self.0.get_or_insert_with(fresh);
        // The plain load spares nearly every call a locked instruction.
        if !(news.is_unseen.load(Relaxed) && news.is_unseen.swap(false, AcqRel)) {
            return Poll::Pending;
        }
        let polled = poll(&mut Context::from_waker(&Arc::clone(news).into()));
        if polled.is_ready() {
            self.0 = None;
        }
        polled
    }
}

impl Wake for News {
    fn wake(self: Arc<Self>) {
        self.is_unseen.store(true, Release);
        self.task.wake_by_ref();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_is_polled_only_when_it_may_have_news() {
        let task = Arc::new(News { is_unseen: false.into(), task: Waker::noop().clone() });
        let waker = Arc::clone(&task).into();
        let mut latch = Latch::default();
        // Returns the waker that the source was given, if it was polled.
        let mut poll = |answer: Poll<()>| {
            let mut given = None;
            _ = latch.poll(&mut Context::from_waker(&waker), |cx| {
                given = Some(cx.waker().clone());
                answer
            });
            given
        };
        let given = poll(Poll::Pending).unwrap();
        assert!(poll(Poll::Pending).is_none());
        assert!(!task.is_unseen.load(Relaxed));

        given.wake();
        assert!(task.is_unseen.load(Relaxed));
        assert!(poll(Poll::Ready(())).is_some());
        // What is ready owes no waking, so it is asked again.
        assert!(poll(Poll::Pending).is_some());
        assert!(poll(Poll::Pending).is_none());
    }
}
