//! Hands a body's pieces to a sink, and queues those that it has no room for.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use super::piece::Tail;
use super::queue::Queue;
use super::sink::{Gone, Sink};
use base::budget::Budget;
use base::time::Stamp;

pub struct Outflow {
    /// Until there is one, everything is queued.
    sink: Option<Sink>,
    queue: Queue,
    /// A copy of what the sink was given, for as long as that may have to be sent again.
    replay: Option<Box<Queue>>,
    tail: Option<Tail>,
    sink_has_tail: bool,
}

impl Outflow {
    pub fn new(limit: usize, budget: &Arc<Budget>) -> Self {
        Self {
            sink: None,
            queue: Queue::new(limit, budget),
            replay: None,
            tail: None,
            sink_has_tail: false,
        }
    }

    pub fn attach(&mut self, sink: Sink) {
        self.sink = Some(sink);
        self.sink_has_tail = false;
    }

    pub fn is_attached(&self) -> bool {
        self.sink.is_some()
    }

    pub fn prefetch(&self) {
        if let Some(Sink::Verbatim(connection) | Sink::Chunks(connection)) = &self.sink {
            connection.prefetch();
        }
    }

    pub fn has_room(&self) -> bool {
        !self.queue.is_full()
    }

    /// Returns whether the sink got it now. Otherwise `poll_send` says when it does.
    pub fn push(&mut self, bytes: &[u8], arrival: Stamp, is_last: bool) -> bool {
        match &mut self.sink {
            _ if bytes.is_empty() => false,
            Some(sink) if self.queue.is_empty() && sink.has_room() => {
                put(sink, &mut self.replay, bytes, is_last);
                true
            }
            _ => {
                self.queue.push(bytes, arrival);
                false
            }
        }
    }

    /// Only the first tail counts.
    pub fn close(&mut self, tail: Tail) {
        self.tail.get_or_insert(tail);
    }

    /// Ready if the peer has said that it wants no more.
    pub fn poll_gone(&mut self, cx: &mut Context) -> Poll<()> {
        self.sink.as_mut().map_or(Poll::Pending, |sink| sink.poll_gone(cx))
    }

    /// Sends what it can, and tells `handed_over` the arrival of each piece that leaves the queue.
    /// Ready once everything up to the tail is written.
    pub fn poll_send(
        &mut self,
        cx: &mut Context,
        mut handed_over: impl FnMut(Stamp),
    ) -> Poll<Result<(), Gone>> {
        let Some(sink) = &mut self.sink else { return Poll::Pending };
        loop {
            while !self.queue.is_empty() && sink.has_room() {
                self.queue.pop(|bytes, arrival, is_only| {
                    put(
                        sink,
                        &mut self.replay,
                        bytes,
                        is_only && matches!(self.tail, Some(Tail::End(None))),
                    );
                    handed_over(arrival);
                });
            }
            if let Some(tail) =
                self.tail.as_ref().filter(|_| self.queue.is_empty() && !self.sink_has_tail)
            {
                sink.end(tail.clone());
                self.sink_has_tail = true;
            }
            ready!(sink.poll_flush(cx, self.sink_has_tail || !self.queue.is_empty()))?;
            if self.queue.is_empty() {
                return if self.sink_has_tail { Poll::Ready(Ok(())) } else { Poll::Pending };
            }
        }
    }

    /// From now on, keeps up to `limit` bytes of what is sent.
    pub fn keep_for_replay(&mut self, limit: usize, budget: &Arc<Budget>) {
        self.replay = Some(Box::new(Queue::new(limit, budget)));
    }

    pub fn forget_replay(&mut self) {
        self.replay = None;
    }

    /// Drops the sink, and puts back all that it was given. Returns false if that is not possible.
    pub fn rewind(&mut self) -> bool {
        self.sink = None;
        let Some(mut sent) = self.replay.take() else { return false };
        sent.append(&mut self.queue);
        self.queue = *sent;
        !matches!(self.tail, Some(Tail::Broken(_)))
    }
}

fn put(sink: &mut Sink, replay: &mut Option<Box<Queue>>, bytes: &[u8], is_last: bool) {
    sink.put(bytes, is_last);
    if let Some(copy) = replay {
        copy.push(bytes, Stamp::default());
        replay.take_if(|copy| copy.is_full());
    }
}
