//! The questions that only a fleet raises: whether another routing would help, and what the loss of a replica does.

use anyhow::Result;

use super::answer::{BetterRouting, Fleet, Prediction};
use super::forecast::{Forecaster, Scenario};
use super::routing::Routing;
use super::segment::Traffic;

/// A routing is advised if it leaves at most this share of the mean TTFT. A smaller gain may be the luck of one deal.
const WORTHWHILE: f64 = 0.85;

/// `None` for a single engine. `today` is the prediction for the routing that was `asked` about, and `routed` gives the
/// same requests as another router would spread them.
pub fn questions(
    forecaster: &Forecaster,
    scenario: Scenario,
    (asked, today): (Routing, &Prediction),
    routed: impl Fn(Routing) -> Result<Traffic>,
) -> Result<Option<Fleet>> {
    if scenario.replicas < 2 {
        return Ok(None);
    }
    let mean_ttft = |it: &Prediction| it.ttft_ms?.mean.value;
    let mut to_beat = mean_ttft(today).unwrap_or(0.0);
    let mut better_routing = None;
    // For another number of replicas the recorded routing is only scaled, which is too rough to measure a gain against.
    let is_comparable = asked != Routing::Recorded || scenario.replicas == forecaster.engines;
    // Sticky routing comes second, and so must clearly beat the simpler policy too.
    for routing in [Routing::LeastLoaded, Routing::Sticky]
        .into_iter()
        .filter(|it| is_comparable && *it != asked)
    {
        let traffic = routed(routing)?;
        let predicted = forecaster.with_traffic(&traffic).predict(scenario);
        if let Some(ttft) = mean_ttft(&predicted).filter(|ttft| *ttft < WORTHWHILE * to_beat) {
            (to_beat, better_routing) = (ttft, Some(BetterRouting { routing, predicted }));
        }
    }
    let one_replica_lost =
        forecaster.predict(Scenario { replicas: scenario.replicas - 1, ..scenario });
    Ok(Some(Fleet { better_routing, one_replica_lost }))
}
