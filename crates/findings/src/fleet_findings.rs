//! The opening sentences that name a replica or the router. They come before any about tenants or settings, since no
//! limit on a tenant mends a router.

use super::balance::{overloads, shrinkage};
use super::fleet::{Share, Window};
use super::link::{Link, Rank};
use super::remedies::{self, Remedy};
use super::report::{Finding, Report, Topic};
use super::text::{counted, listed, moment, percent, printable, span};
use record::{Miss, Part};

/// Fewer turns than this are not worth a sentence.
const TELLING_TURNS: u64 = 3;
/// The most replicas that a sentence lists.
const NAMED: usize = 3;

pub struct FleetFinding {
    pub finding: Finding,
    pub remedy: Remedy,
    pub cost_ms: f64,
}

/// The costliest first.
pub fn fleet_findings(report: &Report) -> Vec<FleetFinding> {
    let models = report.backdrop.fleet.windows();
    let all = [
        imbalance(report, &models),
        fewer_replicas(report, &models),
        speed(report),
        routing(report),
        hop(report),
    ];
    let mut found: Vec<_> = all.into_iter().flatten().collect();
    found.sort_by(|a, b| b.cost_ms.total_cmp(&a.cost_ms));
    found
}

fn found(
    topic: Topic,
    text: String,
    remedy: Remedy,
    cost_ms: f64,
    link: Link,
) -> Option<FleetFinding> {
    Some(FleetFinding {
        finding: Finding { topic, text, cost_ms: Some(cost_ms.round()), link: Some(link) },
        remedy,
        cost_ms,
    })
}

/// Whether a queue is much of what the requests lost, and of their whole time. A filter may have left out the other
/// replicas' load, so a filtered report says nothing on balance.
fn is_notable(report: &Report, queue_ms: f64) -> bool {
    let all = &report.all.spending;
    !report.is_partial
        && queue_ms > 0.2 * all.waited_ms()
        && all.time_ms.is_some_and(|time| queue_ms > 0.05 * time.total())
}

fn imbalance(report: &Report, models: &[Vec<Window>]) -> Option<FleetFinding> {
    let each = models.iter().map(|windows| {
        let found = overloads(windows);
        (found.iter().map(|(_, it)| it.cost_ms).sum::<f64>(), found)
    });
    let (cost_ms, overloaded) = each.max_by(|a, b| a.0.total_cmp(&b.0))?;
    let ((instance, worst), rest) = overloaded.split_first()?;
    let text = format!(
        "The router sent {} {} requests while the replicas with room got {:.0} each.{} Requests queued for {} because of that, {} of all lost time.",
        printable(instance),
        worst.requests,
        worst.others_requests,
        also("It overloaded", rest.iter().map(|(instance, _)| *instance)),
        span(cost_ms),
        percent(cost_ms / report.all.spending.waited_ms())
    );
    found(
        Topic::Imbalance,
        text,
        remedies::IMBALANCE,
        cost_ms,
        Link::most(Rank::Lost).with("instance", instance),
    )
    .filter(|_| is_notable(report, cost_ms))
}

/// A sentence that names the first few of these replicas, or nothing if there are none.
fn also<'a>(opening: &str, instances: impl ExactSizeIterator<Item = &'a str>) -> String {
    let more = (instances.len() > NAMED).then(|| format!("{} more", instances.len() - NAMED));
    let names = listed(instances.take(NAMED).map(printable).chain(more));
    if names.is_empty() { names } else { format!(" {opening} {names} too.") }
}

fn fewer_replicas(report: &Report, models: &[Vec<Window>]) -> Option<FleetFinding> {
    let it = models
        .iter()
        .filter_map(|windows| shrinkage(windows))
        .max_by(|a, b| a.cost_ms.total_cmp(&b.cost_ms))?;
    let text = format!(
        "From about {}, requests went to as few as {} of the {} replicas, and queued there for {}. The log cannot tell whether the others were down or the router left them out; their `up` metric would.",
        moment(it.from_ms as f64),
        it.fewest_replicas,
        it.replicas_before,
        span(it.cost_ms)
    );
    found(
        Topic::Imbalance,
        text,
        remedies::IMBALANCE,
        it.cost_ms,
        Link::most(Rank::Part(Part::Queue)).with("since", &it.from_ms.to_string()),
    )
    .filter(|_| is_notable(report, it.cost_ms))
}

fn speed(report: &Report) -> Option<FleetFinding> {
    let slow = report.backdrop.speeds.slow_engines();
    let (slowest, rest) = slow.split_first()?;
    let (mut requests, mut cost_ms) = (0, 0.0);
    for engine in &slow {
        let share = report.backdrop.fleet.share_of(&engine.instance, engine.within.clone());
        requests += share.requests;
        let running_ms = share.time_ms - share.queue_ms;
        let slowed_ms = share.prefill_ms * (1.0 - 1.0 / engine.slowness.prefill)
            + (running_ms - share.prefill_ms) * (1.0 - 1.0 / engine.slowness.decode);
        let slowed_ms = slowed_ms.max(0.0);
        let slowness = slowed_ms / running_ms.max(1.0);
        // A queue grows far faster than the work slows. Peers that got as many requests show what it would have been.
        let queue_each = |peer: Share| peer.queue_ms / peer.requests as f64;
        let peers = report.backdrop.fleet.peers_of(&engine.instance, engine.within.clone());
        let like = peers.filter(|peer| 5 * peer.requests > 4 * share.requests);
        let without = like.map(|peer| queue_each(peer) * share.requests as f64).reduce(f64::max);
        let queued = (share.queue_ms * slowness).max(without.map_or(0.0, |ms| share.queue_ms - ms));
        cost_ms += slowed_ms + queued;
    }
    let others = also("It was so on", rest.iter().map(|it| it.instance.as_str()));
    let cost = (requests > 0)
        .then(|| format!(" That cost {} about {}.", counted(requests, "request"), span(cost_ms)));
    let link = Link::most(Rank::Tpot);
    // Records that `bench` or `import` wrote name no instance.
    let is_named = report.backdrop.instances.0.contains_key(&slowest.instance);
    let link = if is_named { link.with("instance", &slowest.instance) } else { link };
    let text = format!("{}{others}{}", slowest.words, cost.unwrap_or_default());
    let goes_on = slow.iter().any(|it| it.within.end == f64::MAX);
    let remedy = if goes_on { remedies::SLOWER_ENGINE } else { remedies::RECOVERED_ENGINE };
    found(Topic::Speed, text, remedy, cost_ms, link)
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
    found(
        Topic::Routing,
        text,
        remedies::for_miss(Miss::OtherEngine),
        moved.lost_ms,
        Link::most(Rank::Missed).with("miss", Miss::OtherEngine.name()),
    )
}

/// Says so if sessions cannot be followed from one replica to another, and what would let them be.
pub fn doubt_about_routing(report: &Report) -> Option<Finding> {
    let fleet = &report.backdrop.fleet;
    let text = format!(
        "Whether routing causes cache misses cannot be told: {} of conversations have no session id that other replicas would know. Have clients send one, give the sidecars one `sessions.key_file`, or add the log of an instance in front of the router.",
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
    found(Topic::Hop, text, remedies::BETWEEN_HOPS, hops.held_ms, Link::most(Rank::Held))
}
