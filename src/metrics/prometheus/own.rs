//! The metrics of tokenclock itself. Their names and labels are public: add to them, and rename none.

use std::sync::atomic::Ordering::Relaxed;

use super::family::{Family, FamilyType};
use crate::metrics::store::histogram::Histogram;
use crate::metrics::store::{DELAY_BUCKETS, SAMPLED_FIGURES, Snapshot};
use base::config::Reloads;
use proxy::Load;
use record::{Doubt, Figure, Outcome, Unmeasured};
use tokenclock_core::pipeline::Intake;

/// What other parts of the process count for themselves.
pub struct Health<'a> {
    pub load: &'a Load,
    pub intake: &'a Intake,
    pub reloads: Reloads,
    pub held_bytes: usize,
    /// Only in `watch`.
    pub dropped_packets: Option<u64>,
    pub unexplained: u64,
    pub forgotten_turns: u64,
    pub lost_records: u64,
    pub skipped_texts: u64,
    /// By signal and result.
    pub otlp_items: Vec<([&'static str; 2], u64)>,
    pub clock: &'static str,
}

fn counter(name: &str, help: &str, count: u64) -> Family {
    Family::new(name, FamilyType::Counter, help).with_series([], [([], count)])
}

fn counters<'a>(
    name: &str,
    help: &str,
    label: &str,
    counts: impl IntoIterator<Item = (&'a str, u64)>,
) -> Family {
    let series = counts.into_iter().map(|(value, count)| ([value], count));
    Family::new(name, FamilyType::Counter, help).with_series([label], series)
}

fn gauge(name: &str, help: &str, value: usize) -> Family {
    Family::new(name, FamilyType::Gauge, help).with_series([], [([], value as u64)])
}

fn info(name: &str, help: &str, label: &str, value: &str) -> Family {
    Family::new(name, FamilyType::Gauge, help).with_series([label], [([value], 1)])
}

fn delay(name: &str, help: &str, histogram: &Histogram) -> Family {
    let kind = FamilyType::Histogram(DELAY_BUCKETS.into());
    Family::new(name, kind, help).with_series([], [([], histogram.clone())])
}

pub fn families(snapshot: &Snapshot, health: &Health) -> Vec<Family> {
    let dropped = health.dropped_packets.map(|count| {
        counter(
            "tokenclock_dropped_packets_total",
            "Packets that the kernel had no room to copy for us.",
            count,
        )
    });
    of_traffic(snapshot).into_iter().chain(of_process(health)).chain(dropped).collect()
}

fn of_traffic(snapshot: &Snapshot) -> Vec<Family> {
    let totals = &snapshot.totals;
    let withheld = Figure::ALL.into_iter().flat_map(|figure| {
        Doubt::ALL.map(|doubt| {
            ([figure.name(), doubt.name()], totals.withheld[figure as usize][doubt as usize])
        })
    });
    let estimated = SAMPLED_FIGURES
        .map(|figure| [figure, Doubt::LateRead.name()])
        .into_iter()
        .zip(totals.estimated);
    vec![
        delay(
            "tokenclock_forward_delay_seconds",
            "From the arrival of reply bytes to their hand-over to the client's connection.",
            &totals.reply_delay,
        ),
        delay(
            "tokenclock_request_delay_seconds",
            "From the arrival of a request's head to its hand-over to a connection to the upstream.",
            &totals.request_delay,
        ),
        counters(
            "tokenclock_unmeasured_total",
            "Requests with figures missing, by the first reason.",
            "reason",
            Unmeasured::ALL.map(Unmeasured::name).into_iter().zip(totals.unmeasured),
        ),
        Family::new(
            "tokenclock_withheld_samples_total",
            FamilyType::Counter,
            "Samples with bounds wider than the tolerance. Histograms hold those of a late read as estimates.",
        )
        .with_series(["figure", "reason"], withheld.chain(estimated)),
        counters(
            "tokenclock_passthrough_posts_total",
            "POST requests that were forwarded and held no generation that we know, by route.",
            "route",
            snapshot.forwarded_routes.iter().map(|(route, count)| (&**route, *count)),
        ),
        counters(
            "tokenclock_passthrough_requests_total",
            "Forwarded exchanges that held no generation.",
            "outcome",
            Outcome::ALL.map(Outcome::name).into_iter().zip(totals.other_traffic),
        ),
    ]
}

fn of_process(health: &Health) -> Vec<Family> {
    let Health { load, intake, reloads, .. } = health;
    vec![
        counters(
            "tokenclock_config_reloads_total",
            "Reloads of the settings and certificates.",
            "result",
            [("applied", reloads.applied), ("failed", reloads.failed)],
        ),
        gauge(
            "tokenclock_config_last_reload_successful",
            "0 while older settings stay in force because the latest could not be loaded.",
            (!reloads.latest_failed).into(),
        ),
        counters(
            "tokenclock_refused_total",
            "Connections and streams that were turned away at a serving limit.",
            "limit",
            [
                ("connections", load.refused_connections.load(Relaxed)),
                ("streams", load.refused_streams.load(Relaxed)),
            ],
        ),
        counter(
            "tokenclock_requests_started_total",
            "Requests that have started.",
            intake.started.load(Relaxed),
        ),
        counter(
            "tokenclock_log_records_lost_total",
            "Records that the request log could not take.",
            health.lost_records,
        ),
        counters(
            "tokenclock_pipeline_dropped_total",
            "Events, such as chunks, and whole requests that measuring fell too far behind to take.",
            "item",
            [
                ("event", intake.dropped_events.load(Relaxed)),
                ("request", intake.dropped_requests.load(Relaxed)),
            ],
        ),
        counter(
            "tokenclock_unexplained_total",
            "Requests whose waits were not explained, because that work failed or could not keep up.",
            health.unexplained,
        ),
        counter(
            "tokenclock_forgotten_turns_total",
            "Turns of conversations whose hashes were dropped early, for lack of memory.",
            health.forgotten_turns,
        ),
        counter(
            "tokenclock_diagnostics_dropped_total",
            "Messages for the operator that standard error did not take.",
            proxy::runtime::diagnostics::dropped(),
        ),
        counter(
            "tokenclock_tokenizer_skipped_total",
            "Texts that the tokenizer had no room or time for.",
            health.skipped_texts,
        ),
        gauge(
            "tokenclock_client_connections",
            "Open connections on the traffic listener.",
            load.connections.get(),
        ),
        gauge(
            "tokenclock_held_back_streams",
            "Replies that are not being read, because their clients are too far behind.",
            load.held_back.get(),
        ),
        gauge(
            "tokenclock_held_bytes",
            "Bytes that are charged to the memory budget.",
            health.held_bytes,
        ),
        info("tokenclock_build_info", "The running release.", "version", env!("CARGO_PKG_VERSION")),
        info("tokenclock_clock_info", "Where arrival times come from.", "clock", health.clock),
        Family::new(
            "tokenclock_otlp_items_total",
            FamilyType::Counter,
            "Spans and data points, by what became of them.",
        )
        .with_series(["signal", "result"], health.otlp_items.iter().copied()),
    ]
}
