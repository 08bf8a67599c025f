//! A load, and the truth about it: when the clients and the upstream wrote each thing.
//!
//! Both run on one thread and one clock, and write straight to their sockets. Nothing here uses
//! tokenclock's parsers or its meter.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use base::time::Stamp;
use proxy::net::tls::ClientTls;
use tokio::sync::Notify;

use crate::events::{Events, WORDS};
use crate::support::raw::chunk;
use proxy::runtime::clock;

/// Stands once in each token event, and nowhere else.
pub const MARK: u8 = b'~';

#[derive(Clone, Copy, PartialEq)]
pub enum Transport {
    Sse,
    /// With TLS between the clients and the proxy.
    SseTls,
    /// One HTTP/2 connection for all clients, who grant no window for their first second.
    SseWithheld,
    /// One HTTP/2 connection for all clients.
    Grpc,
}

/// When the head comes, and the event that opens the stream.
#[derive(Clone, Copy, PartialEq)]
pub enum Opening {
    /// The head at once, and no such event.
    None,
    /// Both at once, in one write.
    WithHead,
    /// Both at once, in a write each.
    AfterHead,
    /// The head at once, and the event in a write of its own just before the first token, as vLLM does.
    WithFirstToken,
}

#[derive(Clone, Copy)]
pub struct Load {
    pub transport: Transport,
    pub streams: usize,
    pub chunks: usize,
    /// Zero means that each write follows as soon as the client has read the one before.
    pub gap: Duration,
    pub chunks_per_write: usize,
    /// The streams start evenly over this time.
    pub ramp: Duration,
    pub prompt_bytes: usize,
    /// Makes each SSE event this much larger, and sends it 1 KiB at a time.
    pub event_padding: usize,
    pub models: usize,
    pub events: Events,
    /// All streams send in the same instant, as those of one batch do.
    pub is_in_step: bool,
    pub opening: Opening,
    /// The share of gaps that are a stall of three seconds.
    pub stalls: f64,
    /// The upstream leaves Nagle's algorithm on.
    pub has_nagle: bool,
    /// For tokenclock, as `key=value` words.
    pub settings: &'static str,
}

const STALL: Duration = Duration::from_secs(3);
pub const FIRST_TOKEN: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Stream {
    /// Just before the client wrote its request, and just after.
    pub requested: Cell<Stamp>,
    pub request_written: Cell<Stamp>,
    /// When the upstream read the request.
    pub received: Cell<Stamp>,
    /// Just before each chunk's write, and just after.
    pub writes: RefCell<Vec<Stamp>>,
    pub written: RefCell<Vec<Stamp>>,
    /// When each chunk reached the client's socket, which is when the proxy sent it.
    pub arrivals: RefCell<Vec<Stamp>>,
    pub is_complete: Cell<bool>,
    pub progress: Notify,
}

pub struct Run {
    pub load: Load,
    pub streams: Vec<Stream>,
    pub delivered: Cell<usize>,
    /// What the SSE upstream writes, in turn and over again.
    pub batches: Vec<String>,
    pub tls: Option<ClientTls>,
}

impl Run {
    pub fn new(load: Load, tls: Option<ClientTls>) -> Rc<Self> {
        Rc::new(Self {
            load,
            tls,
            streams: (0..load.streams).map(|_| Stream::default()).collect(),
            delivered: Cell::new(0),
            batches: batches(load),
        })
    }

    /// The prompt carries the stream's number to the upstream.
    pub fn prompt(&self, number: usize) -> String {
        format!("#{number:07}{}", "word ".repeat(self.load.prompt_bytes / 5))
    }

    pub fn number_in(body: &[u8]) -> Option<usize> {
        str::from_utf8(body.get(memchr::memchr(b'#', body)? + 1..)?.get(..7)?).ok()?.parse().ok()
    }

    pub fn deliver(&self, number: usize, bytes: &[u8], at: Stamp) {
        let (stream, count) = (&self.streams[number], memchr::memchr_iter(MARK, bytes).count());
        stream.arrivals.borrow_mut().extend(std::iter::repeat_n(at, count));
        self.delivered.update(|sum| sum + count);
        if self.load.gap.is_zero() {
            stream.progress.notify_one();
        }
    }

    /// Calls `write` for each batch of chunks when it is due, saying whether it is the last.
    /// `write` returns the instant just before its system call.
    pub async fn generate(&self, number: usize, mut write: impl AsyncFnMut(bool) -> Option<Stamp>) {
        let (load, stream) = (self.load, &self.streams[number]);
        stream.received.set(clock::now());
        let (mut due, batches) = (clock::now() + FIRST_TOKEN, load.chunks / load.chunks_per_write);
        if load.is_in_step {
            due = Stamp::from_nanos(due.as_nanos().next_multiple_of(load.gap.as_nanos() as u64));
        }
        for batch in 0..batches {
            if batch == 0 || !load.gap.is_zero() {
                tokio::time::sleep_until(clock::deadline(due)).await;
                // Each stream stalls at a step of its own, while the others go on.
                let place = (number * batches + batch) as f64;
                let stalls = ((place + 1.0) * load.stalls).floor() > (place * load.stalls).floor();
                due = due + if stalls { STALL } else { load.gap };
            }
            while load.gap.is_zero()
                && stream.arrivals.borrow().len() < batch * load.chunks_per_write
            {
                stream.progress.notified().await;
            }
            let Some(at) = write(batch + 1 == batches).await else { return };
            stream
                .written
                .borrow_mut()
                .extend(std::iter::repeat_n(clock::now(), load.chunks_per_write));
            stream.writes.borrow_mut().extend(std::iter::repeat_n(at, load.chunks_per_write));
        }
    }

    pub async fn await_turn(&self, number: usize, start: Stamp) {
        let offset = self.load.ramp.mul_f64(number as f64 / self.load.streams as f64);
        tokio::time::sleep_until(clock::deadline(start + offset)).await;
    }

    pub fn lost(&self) -> usize {
        let is_whole = |stream: &&Stream| {
            stream.is_complete.get() && stream.arrivals.borrow().len() == self.load.chunks
        };
        self.streams.len() - self.streams.iter().filter(is_whole).count()
    }
}

/// A client's socket, with the kernel's receive stamps. They keep this thread's own lag out of the
/// delays that we attribute to a proxy.
pub async fn connect(address: SocketAddr, tls: Option<&ClientTls>) -> proxy::net::Connection {
    proxy::net::dial(&address.to_string().parse().unwrap(), tls).await.unwrap()
}

pub const PACED: Load = Load {
    transport: Transport::Sse,
    streams: 400,
    chunks: 70,
    gap: Duration::from_millis(25),
    chunks_per_write: 1,
    ramp: Duration::from_millis(400),
    prompt_bytes: 2048,
    event_padding: 0,
    models: 1,
    events: Events::Chat,
    is_in_step: false,
    opening: Opening::WithHead,
    stalls: 0.0,
    has_nagle: false,
    settings: "",
};

/// What the upstream writes, in turn and over again.
fn batches(load: Load) -> Vec<String> {
    let size = load.chunks_per_write;
    let distinct = match load.events {
        Events::Chat if load.event_padding > 0 => 1,
        Events::Chat => WORDS.len(),
        _ => load.chunks / size,
    };
    let token = |position| chunk(&load.events.token(position, load.event_padding));
    (0..distinct).map(|number| (number * size..(number + 1) * size).map(token).collect()).collect()
}
