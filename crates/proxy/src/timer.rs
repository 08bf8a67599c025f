//! Timers for deadlines that keep moving.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::Sleep;

use crate::runtime::clock;
use base::time::Stamp;

/// Costs nothing until it is used, and is not reset each time its deadline moves later.
#[derive(Default)]
pub struct Timer(Option<(Stamp, Pin<Box<Sleep>>)>);

impl Timer {
    pub fn poll_until(&mut self, deadline: Stamp, cx: &mut Context) -> Poll<()> {
        let (armed_for, sleep) = self.0.get_or_insert_with(|| {
            (deadline, Box::pin(tokio::time::sleep_until(clock::deadline(deadline))))
        });
        if *armed_for < deadline {
            ready!(sleep.as_mut().poll(cx));
        }
        if *armed_for != deadline {
            *armed_for = deadline;
            sleep.as_mut().reset(clock::deadline(deadline));
        }
        sleep.as_mut().poll(cx)
    }
}

/// Times how long a condition has held without a break.
#[derive(Default)]
pub struct Lull {
    since: Option<Stamp>,
    timer: Timer,
}

impl Lull {
    pub fn has_lasted(&mut self, holds: bool, span: Duration, cx: &mut Context) -> bool {
        self.since = holds.then(|| self.since.unwrap_or_else(clock::now));
        self.since.is_some_and(|since| self.timer.poll_until(since + span, cx).is_ready())
    }
}
