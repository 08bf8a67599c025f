//! One load through one proxy, and the figures that can be read from it.

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::mpsc;
use std::time::Duration;

use base::time::Stamp;
use nix::sys::signal::{Signal, kill};
use record::Record;
use tokio::task::JoinSet;

use crate::load::{Load, Run, Stream, Transport};
use crate::peers::{Certificate, Cores, Peer, Running};
use crate::support::raw::Server;
use crate::support::{Scrape, Sidecar};
use crate::{http1, http2};
use proxy::runtime::clock;

const NATIVE: &str = "accept: application/vnd.google.protobuf;encoding=delimited\r\n";

/// What is done to the proxy meanwhile.
#[derive(Clone, Copy, PartialEq)]
pub enum Disturbance {
    None,
    /// Stopped for this many milliseconds, after each 20 that it runs.
    Freeze(u64),
    /// Scraped four times a second.
    Scrape,
}

#[derive(Clone, Copy)]
struct Reading {
    at: Stamp,
    cpu: Duration,
    delivered: usize,
    resident_kib: f64,
}

pub struct Trial {
    pub run: Rc<Run>,
    /// Before the load, at the start and the end of its steady part, and after it.
    readings: [Reading; 4],
    pub records: Vec<Record>,
    pub scrape: Option<Scrape>,
    pub native_scrape: Vec<u8>,
}

pub fn ms(from: Stamp, to: Stamp) -> f64 {
    (to.as_nanos() as f64 - from.as_nanos() as f64) / 1e6
}

pub fn percentile(mut values: Vec<f64>, percent: usize) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() * percent).div_ceil(100).max(1) - 1]
}

pub fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

impl Trial {
    pub async fn run(peer: Peer, cores: Cores, load: Load, disturbance: Disturbance) -> Self {
        let certificate = (load.transport == Transport::SseTls).then(Certificate::generate);
        let (server, run) =
            (Server::new().await, Run::new(load, certificate.as_ref().map(Certificate::client)));
        let proxy = Running::start(peer, cores, server.address, load, certificate.as_ref()).await;
        tokio::time::sleep(Duration::from_millis(100)).await;
        let read = || Reading {
            at: clock::now(),
            cpu: proxy.cpu(),
            delivered: run.delivered.get(),
            resident_kib: proxy.resident_kib(),
        };
        let (before, disturbing) = (read(), disturb(&proxy, disturbance));
        let mut steady = [before; 2];
        let watch = async {
            // Steady means that every stream has had a chunk, and none has had its last.
            let has_had = |stream: &Stream, chunks| stream.arrivals.borrow().len() >= chunks;
            while !run.streams.iter().rev().all(|stream| has_had(stream, 1)) {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            steady = [read(); 2];
            tokio::time::sleep(Duration::from_millis(20)).await;
            while !run.streams.iter().any(|stream| has_had(stream, load.chunks * 9 / 10)) {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
            steady[1] = read();
            std::future::pending().await
        };
        tokio::select! {
            () = drive(Rc::clone(&run), server.listener, proxy.address) => {}
            () = watch => {}
        }
        disturbing.into_iter().for_each(|stop| stop());
        let after = read();
        let records = match &proxy.sidecar {
            Some(sidecar) if run.lost() == 0 => sidecar.records(load.streams).await,
            _ => Vec::new(),
        };
        let is_measured = |record: &Record| {
            record.unmeasured.is_none() && record.sequences[0].chunks == load.chunks as u64
        };
        assert!(records.iter().all(is_measured), "some streams were not measured whole");
        Self {
            run,
            readings: [before, steady[0], steady[1], after],
            records,
            scrape: proxy.sidecar.as_ref().map(Sidecar::scrape),
            native_scrape: proxy.sidecar.as_ref().map_or_else(Vec::new, |sidecar| {
                crate::support::get(sidecar.admin, "/metrics", NATIVE).1
            }),
        }
    }

    fn steady(&self) -> (f64, f64, f64) {
        let [_, from, to, _] = self.readings;
        (
            (to.delivered - from.delivered) as f64,
            (to.cpu - from.cpu).as_secs_f64(),
            ms(from.at, to.at) / 1e3,
        )
    }

    pub fn cpu_micros_per_chunk(&self) -> f64 {
        let (chunks, cpu, _) = self.steady();
        cpu * 1e6 / chunks
    }

    pub fn chunks_per_second(&self) -> f64 {
        let (chunks, _, seconds) = self.steady();
        chunks / seconds
    }

    pub fn busy_percent(&self) -> f64 {
        let (_, cpu, seconds) = self.steady();
        cpu / seconds * 100.0
    }

    pub fn cpu_ms_per_stream(&self) -> f64 {
        (self.readings[3].cpu - self.readings[0].cpu).as_secs_f64() * 1e3
            / self.run.load.streams as f64
    }

    pub fn idle_mib(&self) -> f64 {
        self.readings[0].resident_kib / 1024.0
    }

    pub fn kib_per_stream(&self) -> f64 {
        (self.readings[2].resident_kib - self.readings[0].resident_kib)
            / self.run.load.streams as f64
    }

    /// From the upstream's write to the client's socket.
    pub fn p99_chunk_delay(&self) -> f64 {
        let delays = |stream: &Stream| {
            let (writes, arrivals) = (stream.writes.borrow(), stream.arrivals.borrow());
            writes
                .iter()
                .zip(arrivals.iter())
                .map(|(write, arrival)| ms(*write, *arrival))
                .collect::<Vec<_>>()
        };
        percentile(self.run.streams.iter().flat_map(delays).collect(), 99)
    }

    /// The part of the client's TTFT that was not spent inside the upstream.
    pub fn median_time_in_transit(&self) -> f64 {
        let transit = |stream: &Stream| {
            ms(stream.requested.get(), stream.received.get())
                + ms(stream.writes.borrow()[0], stream.arrivals.borrow()[0])
        };
        percentile(self.run.streams.iter().map(transit).collect(), 50)
    }

    pub fn stream_of(&self, record: &Record) -> &Stream {
        &self.run.streams[record.request_id.as_ref().unwrap().parse::<usize>().unwrap()]
    }

    /// For each request that has both, TTFT and TPOT: true, as we logged them, and as the client's socket saw them.
    pub fn figures(&self) -> Vec<[[f64; 2]; 3]> {
        let figures = |record: &Record| {
            let stream = self.stream_of(record);
            let from = |times: &[Stamp]| {
                [
                    ms(stream.requested.get(), times[0]),
                    ms(times[0], times[times.len() - 1]) / (times.len() - 1) as f64,
                ]
            };
            let logged = [record.ttft_ms?, record.sequences[0].tpot_ms?];
            Some([from(&stream.writes.borrow()), logged, from(&stream.arrivals.borrow())])
        };
        self.records.iter().filter_map(figures).collect()
    }
}

/// Goes on until the returned function is called.
fn disturb(proxy: &Running, disturbance: Disturbance) -> Option<impl FnOnce()> {
    let (pid, admin) = (proxy.pid()?, proxy.sidecar.as_ref()?.admin);
    let (stop, stopped) = mpsc::channel::<()>();
    let rest = move |ms| {
        stopped.recv_timeout(Duration::from_millis(ms)) == Err(mpsc::RecvTimeoutError::Timeout)
    };
    let thread = std::thread::spawn(move || {
        while let Disturbance::Freeze(frozen) = disturbance
            && rest(20)
        {
            _ = kill(pid, Signal::SIGSTOP);
            rest(frozen);
            _ = kill(pid, Signal::SIGCONT);
        }
        while disturbance == Disturbance::Scrape && rest(250) {
            crate::support::get(admin, "/metrics", "accept-encoding: gzip\r\n");
        }
    });
    Some(|| {
        drop(stop);
        thread.join().unwrap();
    })
}

/// Runs every stream through `address`. The upstream serves on `listener`.
pub async fn drive(whole: Rc<Run>, listener: tokio::net::TcpListener, address: SocketAddr) {
    let (mut upstream, run) = (JoinSet::new(), Rc::clone(&whole));
    upstream.spawn_local(async move {
        let mut connections = JoinSet::new();
        loop {
            let (stream, run) = (listener.accept().await.unwrap().0, Rc::clone(&run));
            stream.set_nodelay(true).unwrap();
            match run.load.transport {
                Transport::Grpc => connections.spawn_local(http2::serve(stream, run)),
                _ => connections.spawn_local(http1::serve(stream, run)),
            };
        }
    });
    let clients = async {
        match whole.load.transport {
            Transport::Sse | Transport::SseTls => http1::clients(address, &whole).await,
            _ => http2::clients(address, &whole).await,
        }
    };
    // Streams that are still open by then count as lost.
    _ = tokio::time::timeout(Duration::from_secs(60), clients).await;
}
