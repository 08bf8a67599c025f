//! The opening sentences that name a replica or the router. They come before any about tenants or settings, since no
//! limit on a tenant mends a router.

use super::remedies::{self, Remedy};
use super::report::{Finding, Report, Topic};
use super::text::{counted, percent, printable, span};
use record::Miss;

/// Fewer turns than this are not worth a sentence.
const TELLING_TURNS: u64 = 3;

pub struct FleetFinding {
    pub finding: Finding,
    pub remedy: Remedy,
    pub cost_ms: f64,
}

/// The costliest first.
pub fn fleet_findings(report: &Report) -> Vec<FleetFinding> {
    let mut found: Vec<_> =
        [imbalance, speed, routing, hop].into_iter().filter_map(|find| find(report)).collect();
    found.sort_by(|a, b| b.cost_ms.total_cmp(&a.cost_ms));
    found
}

fn found(topic: Topic, text: String, remedy: Remedy, cost_ms: f64) -> Option<FleetFinding> {
    Some(FleetFinding {
        finding: Finding { topic, text, cost_ms: Some(cost_ms.round()) },
        remedy,
        cost_ms,
    })
}

fn imbalance(report: &Report) -> Option<FleetFinding> {
    let all = &report.all.spending;
    // A filter may have left out the other replicas' load.
    let it = report.backdrop.fleet.imbalance().filter(|_| !report.is_partial)?;
    let text = format!(
        "The router sent {} {} requests while the other replicas got {:.0} each and had room. Its requests queued for {} because of that, {} of all time lost.",
        printable(it.instance),
        it.requests,
        it.others_requests,
        span(it.cost_ms),
        percent(it.cost_ms / all.waited_ms())
    );
    let is_notable = it.cost_ms > 0.2 * all.waited_ms() && it.cost_ms > 0.05 * all.time_ms?.total();
    found(Topic::Imbalance, text, remedies::IMBALANCE, it.cost_ms).filter(|_| is_notable)
}

fn speed(report: &Report) -> Option<FleetFinding> {
    let slow = report.backdrop.speeds.slowest()?;
    let share = report.backdrop.fleet.share_of(&slow.instance, slow.within);
    let cost_ms = share.time_ms * (1.0 - 1.0 / slow.ratio);
    let cost = (share.requests > 0).then(|| {
        format!(" That cost its {} about {}.", counted(share.requests, "request"), span(cost_ms))
    });
    found(Topic::Speed, slow.words + &cost.unwrap_or_default(), remedies::SLOWER_ENGINE, cost_ms)
}

fn routing(report: &Report) -> Option<FleetFinding> {
    let all = &report.all.spending;
    let moved = all.cache_misses.get(&Miss::OtherEngine).filter(|it| {
        report.backdrop.fleet.has_replicas()
            && it.turns >= TELLING_TURNS
            && it.lost_ms > 0.02 * all.engine_ms.unwrap_or(0.0)
    })?;
    let text = format!(
        "{} missed the prefix cache because the router sent them to another replica than their last turn. That took {} of prefill.",
        counted(moved.turns, "turn"),
        span(moved.lost_ms)
    );
    found(Topic::Routing, text, remedies::for_miss(Miss::OtherEngine), moved.lost_ms)
}

/// Says so if sessions cannot be followed from one replica to another, and what would let them be.
pub fn doubt_about_routing(report: &Report) -> Option<Finding> {
    let fleet = &report.backdrop.fleet;
    let text = format!(
        "Whether routing causes cache misses cannot be told: {} of conversations have no session id that other replicas would know. Have clients send one, give the sidecars one `sessions.key_file`, or add the log of an instance before the router.",
        counted(fleet.untraceable_turns, "later turn")
    );
    let is_in_doubt = fleet.has_replicas()
        && fleet.untraceable_turns >= TELLING_TURNS.max(report.all.requests / 20);
    (is_in_doubt && routing(report).is_none()).then(|| Finding::new(Topic::Routing, text))
}

fn hop(report: &Report) -> Option<FleetFinding> {
    let hops = &report.backdrop.fleet.hops;
    let (longest, from, to) =
        hops.worst.as_ref().filter(|_| hops.held_ms > 0.1 * hops.first_wait_ms)?;
    let text = format!(
        "{} of {} were held between two instances, as in a router, for {} each on average and {} in all. The longest was {}, between {} and {}.",
        hops.held,
        counted(hops.requests, "request"),
        span(hops.held_ms / hops.held as f64),
        span(hops.held_ms),
        span(*longest),
        printable(from),
        printable(to)
    );
    found(Topic::Hop, text, remedies::BETWEEN_HOPS, hops.held_ms)
}
