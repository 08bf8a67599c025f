//! The few sentences that a report opens with: what went wrong and when, who suffered, where their time went, who
//! or what caused it, and what to try. Each states figures, and none guesses.

use super::backdrop::{Tenants, Trouble};
use super::culprits::LEAST_HARM_MS;
use super::errors::errors;
use super::fleet_findings::{FleetFinding, doubt_about_routing, fleet_findings};
use super::link::{Link, Rank};
use super::remedies;
use super::report::{Finding, Report, Topic};
use super::spending::Spending;
use super::text::{counted, listed, moment, percent, place_in_prompt, printable, span, thousands};
use record::{Miss, Outcome, Part, QueueFor};

/// Waits matter once requests take this much longer than they would alone.
const NOTABLE_SLOWDOWN: f64 = 1.25;
/// The same for requests that were never served. A refused connection takes about a millisecond.
const NOTABLE_WAIT_MS: f64 = 100.0;
const NOTABLY_SLOWER_MODEL: f64 = 3.0;

pub fn findings(report: &Report) -> Vec<Finding> {
    let (said, remedies) = errors(report);
    let mut opening = Opening { report, said, remedies, is_fleets_fault: false };
    for FleetFinding { finding, remedy, cost_ms } in fleet_findings(report) {
        opening.is_fleets_fault |= cost_ms > 0.5 * report.all.spending.waited_ms();
        opening.said.push(finding);
        opening.advise(remedy);
    }
    opening.slow_model();
    opening.misses();
    opening.said.extend(doubt_about_routing(report));
    opening.waits();
    [opening.said, opening.remedies].concat()
}

/// The tenant that caused most of the delay, with its share.
pub fn top_tenant(tenants: &Tenants) -> Option<(&str, &Spending, f64)> {
    let (name, own) = *tenants.ranked(Spending::caused_ms).first()?;
    (tenants.0.len() > 1 && own.caused_ms() >= LEAST_HARM_MS)
        .then(|| (name, own, own.caused_ms() / tenants.total().caused_ms()))
}

/// How many times as long the requests took as they would have alone, if that is worth a word. It is infinite if the engine
/// did next to nothing for them, as when all gave up in its queue.
pub fn slowdown(spending: &Spending) -> Option<f64> {
    let (total, waited) = (spending.time_ms?.total(), spending.waited_ms());
    if waited > 0.999 * total {
        return (waited > NOTABLE_WAIT_MS * spending.requests as f64).then_some(f64::INFINITY);
    }
    Some(total / (total - waited)).filter(|times| *times > NOTABLE_SLOWDOWN)
}

/// The stretch of the log that stands out, if requests were notably slow in it.
pub fn worst_time(report: &Report) -> Option<Trouble> {
    report.backdrop.trouble().filter(|it| slowdown(&it.tenants.total()).is_some())
}

/// Whether requests that have no record caused most of the delay. That is judged only where the engine's saturation is
/// known, since the delay that each request caused rests on the same model of its costs.
pub fn has_unknown_culprits(report: &Report) -> bool {
    !report.is_partial && report.engine_saturation.is_some() && report.all.spending.lacks_culprits()
}

struct Opening<'a> {
    report: &'a Report,
    said: Vec<Finding>,
    remedies: Vec<Finding>,
    /// A replica or the router accounts for most of the lost time, so tenants and settings are not to blame.
    is_fleets_fault: bool,
}

impl Opening<'_> {
    fn say(&mut self, topic: Topic, text: String, link: impl Into<Option<Link>>) {
        self.said.push(Finding::new(topic, text).linked(link));
    }

    /// It leads to the same requests as the latest sentence.
    fn advise(&mut self, remedy: impl ToString) {
        let link = self.said.last().and_then(|finding| finding.link.clone());
        self.remedies.push(Finding::new(Topic::Remedy, remedy.to_string()).linked(link));
    }

    /// Models differ in size, so this is no fault. But it explains a p99 that is far above the median.
    fn slow_model(&mut self) {
        let models = self.report.backdrop.models.0.iter().filter(|(_, it)| it.tpot_ms.count >= 10);
        let mut paces: Vec<_> =
            models.filter_map(|(name, it)| Some((name, it.tpot_ms.value()?))).collect();
        paces.sort_by(|a, b| a.1.total_cmp(&b.1));
        if let [(fastest, least), .., (slowest, most)] = paces[..]
            && least > 0.0
            && most >= NOTABLY_SLOWER_MODEL * least
        {
            let text = format!(
                "Model {} has a mean TPOT of {}, which is {:.1} times that of {}.",
                printable(slowest),
                span(most),
                most / least,
                printable(fastest)
            );
            self.say(Topic::Model, text, Link::most(Rank::Tpot).with("model", slowest));
        }
    }

    fn misses(&mut self) {
        let (all, backdrop) = (&self.report.all.spending, &self.report.backdrop);
        // A miss matters by what it adds to the engine's work, which everyone then waits for.
        let work = all.engine_ms.unwrap_or(0.0);
        for (reason, misses) in
            all.cache_misses.iter().filter(|(_, it)| it.turns >= 3 && it.lost_ms > 0.1 * work)
        {
            if *reason == Miss::OtherEngine && backdrop.fleet.has_replicas() {
                continue;
            }
            let why = match reason {
                Miss::PrefixChanged => {
                    format!(
                        "their client changed {}",
                        place_in_prompt(backdrop.commonest_change(*reason))
                    )
                }
                Miss::Evicted => "the engine had evicted their last turn".into(),
                Miss::OtherEngine => {
                    "they went to another replica or rank than their last turn".into()
                }
                Miss::Rewritten => format!(
                    "they held a message that servers move or drop, most often {}",
                    place_in_prompt(backdrop.commonest_change(*reason))
                ),
                Miss::Unknown => "of something that their requests do not show".into(),
            };
            let lost = |it: &Spending| it.cache_misses.get(reason).map_or(0.0, |it| it.lost_ms);
            let tenant = backdrop.tenants.ranked(lost).first().map(|(name, it)| {
                format!(
                    " Tenant {} sent {} of that.",
                    printable(name),
                    percent(lost(it) / misses.lost_ms)
                )
            });
            let share = if work > 0.0 && !self.report.is_partial {
                format!(", {} of the engine's work", percent((misses.lost_ms / work).min(1.0)))
            } else {
                String::new()
            };
            let turns = misses.turns;
            let ms = span(misses.lost_ms);
            let tenant = tenant.unwrap_or_default();
            let worst = backdrop.costliest_misses.get(reason).map(|it| {
                let session =
                    it.session.as_deref().map(|id| format!(", in session {}", printable(id)));
                format!(" The costliest was {}{}.", it.request.name(), session.unwrap_or_default())
            });
            let worst = worst.unwrap_or_default();
            let text = format!(
                "{turns} turns missed the prefix cache because {why}. That took {ms} of prefill{share}.{tenant}{worst}"
            );
            self.say(Topic::Cache, text, Link::most(Rank::Missed).with("miss", reason.name()));
            self.advise(remedies::for_miss(*reason));
        }
    }

    fn waits(&mut self) {
        let report = self.report;
        let trouble = worst_time(report);
        let tenants = trouble.as_ref().map_or(&report.backdrop.tenants, |it| &it.tenants);
        let all = tenants.total();
        let then = |link: Link| trouble.iter().fold(link, |link, it| link.started(it.span.clone()));
        if all.time_ms.is_none_or(|ledger| ledger.total() <= 0.0) {
            let words = "Where the time went is unavailable: these records hold no ledger.";
            return self.said.extend((all.requests > 0).then(|| Finding::new(Topic::Doubt, words)));
        }
        let most_unknown = || Link::most(Rank::Part(Part::Unknown));
        let doubt = unknown_time(&all).map(|words| (words, then(most_unknown())));
        let doubt = doubt.or_else(|| Some((unknown_time(&report.all.spending)?, most_unknown())));
        let is_known = doubt.is_none();
        doubt.into_iter().for_each(|(words, link)| self.say(Topic::Doubt, words, link));
        let (Some(times), Some((main, _))) = (slowdown(&all), all.main_wait()) else {
            let is_served = report
                .all
                .outcomes
                .get(&Outcome::Ok)
                .is_some_and(|ok| 2 * ok > report.all.requests);
            let words = "Requests took less than a quarter longer than they would have alone.";
            return self.said.extend(
                (is_known && is_served)
                    .then(|| Finding::new(Topic::Time, words).linked(Link::most(Rank::Lost))),
            );
        };
        let when = trouble.as_ref().map_or("Requests".into(), |it| {
            format!(
                "The worst was from {} to {}. The {} that started then",
                moment(it.span.start),
                moment(it.span.end),
                counted(all.requests, "request")
            )
        });
        let parts = listed(all.waits().into_iter().filter_map(|(part, reason, ms)| {
            let share = ms / all.waited_ms();
            let is_rest = (part, reason) == (Part::Queue, None) && !all.queue_ms_for.is_empty();
            let name = if is_rest { "other queueing".into() } else { part.as_wait(reason) };
            (share >= 0.1).then(|| format!("{name} ({})", percent(share)))
        }));
        let each = span(all.waited_ms() / all.requests as f64);
        let fared = match times.is_finite() {
            true => format!("took {times:.1} times as long as they would have alone"),
            false => "did little but wait".into(),
        };
        let words = format!("{when} {fared}. On average each lost {each}, to {parts}.");
        self.say(Topic::Time, words, then(Link::most(Rank::Lost)));
        self.victims(tenants, &all);
        if self.is_fleets_fault {
            return;
        }
        let is_paused = (main, all.queue_for()) == (Part::Queue, Some(QueueFor::Pause));
        if !is_paused && !matches!(main, Part::Upload | Part::Proxy | Part::Load | Part::Pause) {
            // The requests that held the engine during the worst time may have begun before it.
            let began_earlier = all.lacks_culprits() && !report.all.spending.lacks_culprits();
            let tenants = if began_earlier { &report.backdrop.tenants } else { tenants };
            self.culprits(tenants, &tenants.total());
        }
        let remedy = match (main, all.queue_for()) {
            (Part::OthersPrefill, _) => Some(self.remedy_for_others_prefill()),
            // A full cache preempts again and again. One stream that stood still has more likely hung.
            (Part::PutAside, _) if report.backdrop.put_aside < 3 => None,
            (Part::Queue, Some(QueueFor::Slots)) if report.backdrop.queued_prompts_are_alike() => {
                Some(remedies::slots_or_cache())
            }
            (Part::Queue, Some(QueueFor::Prefill)) if report.backdrop.prefill_elsewhere => {
                Some(remedies::MORE_PREFILL_GPUS.to_string())
            }
            (_, queue_for) => remedies::for_wait(main, queue_for).map(|it| it.to_string()),
        };
        let link = then(Link::most(Rank::Part(main)));
        self.remedies.extend(remedy.map(|text| Finding::new(Topic::Remedy, text).linked(link)));
    }

    /// A smaller budget helps only if steps are long enough to stall streams, and prompts large enough to be cut.
    fn remedy_for_others_prefill(&self) -> String {
        let all = &self.report.all;
        let stalled = all.stalled_ms.unwrap_or_default().prefill;
        let is_spread =
            all.spending.time_ms.is_some_and(|whole| stalled < 0.25 * whole[Part::OthersPrefill]);
        // The prompts that a filter kept need not be those that stalled its streams.
        let tokens = self.report.backdrop.stalling_prompt_tokens(stalled);
        let tokens = tokens.filter(|_| !self.report.is_partial);
        let least = 4 * remedies::LEAST_BUDGET;
        let are_steps_small = self.report.backdrop.step_tokens.is_some_and(|it| it < least as f64);
        match tokens {
            _ if is_spread || are_steps_small => remedies::BUSY_WITH_PROMPTS.to_string(),
            Some(tokens) if tokens < least => remedies::BUSY_WITH_PROMPTS.to_string(),
            Some(tokens) => format!(
                "The prompts that stalled streams had about {} new tokens, so only a budget well below that helps. {}",
                thousands(tokens),
                remedies::SMALLER_STEPS
            ),
            None => remedies::SMALLER_STEPS.to_string(),
        }
    }

    fn victims(&mut self, tenants: &Tenants, all: &Spending) {
        let mut victims = tenants.ranked(Spending::waited_ms);
        victims.retain(|(_, it)| it.waited_ms() > 0.03 * all.waited_ms());
        let each = |(name, it): &(&str, &Spending)| {
            let name = printable(name);
            let waited = span(it.waited_ms() / it.requests as f64);
            match it.requests {
                1 => format!("{name} ({waited})"),
                count => format!("{name} ({waited} for each of {count})"),
            }
        };
        if tenants.0.len() > 1 && !victims.is_empty() {
            self.say(
                Topic::Victims,
                format!(
                    "Most time was lost by the requests of {}.",
                    listed(victims.iter().take(3).map(each))
                ),
                Link::most(Rank::Lost).with("tenant", victims[0].0),
            );
        }
    }

    fn culprits(&mut self, tenants: &Tenants, all: &Spending) {
        if has_unknown_culprits(self.report) {
            let words = "Most of the delay has no known culprit. Requests that have no record here, such as those that were already running, may have caused it.";
            return self.say(Topic::Doubt, words.into(), Link::most(Rank::Lost));
        }
        let is_whole = all.requests >= self.report.all.requests;
        let delay = if is_whole { "the delay" } else { "the delay in that time" };
        // The requests that a filter left out may have caused more than any that it kept.
        match top_tenant(tenants).filter(|_| !self.report.is_partial) {
            Some((tenant, own, share)) if share >= 0.5 => {
                let name = printable(tenant);
                let requests = own.requests as f64 / all.requests as f64;
                let work = own.engine_ms.zip(all.engine_ms.filter(|ms| *ms > 0.0));
                let work = work
                    .map(|(own, all)| format!(" and {} of the engine's work", percent(own / all)))
                    .unwrap_or_default();
                self.say(
                    Topic::Cause,
                    format!(
                        "Tenant {name} caused {} of {delay}, with {} of the requests{work}.",
                        percent(share),
                        percent(requests)
                    ),
                    Link::most(Rank::Caused).with("tenant", tenant),
                );
                let is_heavy = share > 3.0 * requests;
                // The largest tenant causes most delay at any time. It is at fault only if it sent more than it usually does.
                let usual = self.report.tenants.get(tenant).map_or(0, |it| it.requests) as f64
                    / self.report.all.requests as f64;
                // A log of the trouble alone does not show what is usual.
                let is_all_trouble = 10 * all.requests > 9 * self.report.all.requests;
                if is_heavy || requests > 1.3 * usual {
                    self.advise(remedies::for_tenant(&name, is_heavy));
                } else if is_all_trouble && share >= 0.75 {
                    self.advise(remedies::for_large_tenant(&name));
                }
            }
            Some((name, _, share)) => {
                self.say(Topic::Cause, format!("No one tenant caused most of {delay}. The largest share, {}, is that of {}.", percent(share), printable(name)), Link::most(Rank::Caused).with("tenant", name));
            }
            None => {}
        }
        let heaviest =
            self.report.all.culprits.first().and_then(|it| Some((it, it.delay_caused_ms?)));
        if let Some((culprit, ms)) = heaviest.filter(|(_, ms)| *ms > 0.1 * all.waited_ms()) {
            self.say(
                Topic::Cause,
                format!(
                    "One request, {}, cost others {} {}.",
                    culprit.request.introduction(),
                    span(ms),
                    // If its own record was left out, only the victims that were kept say what it cost.
                    if self.report.filtered_out > 0 { "or more" } else { "in all" }
                ),
                Link::request(&culprit.request),
            );
        }
    }
}

/// A sentence on the time that has no known cause, if that is over a tenth.
fn unknown_time(all: &Spending) -> Option<String> {
    let ledger = all.time_ms?;
    let unknown_ms = ledger[Part::Unknown];
    let share = Some(unknown_ms / ledger.total()).filter(|it| *it > 0.1)?;
    let largest = all.unexplained_ms.iter().max_by(|a, b| a.1.total_cmp(b.1));
    let main = largest.filter(|(_, ms)| 3.0 * **ms > unknown_ms);
    let why = main.and_then(|(it, _)| all.unexplained.get_key_value(it)).map(|(reason, count)| {
        let each = if *count > 1 { "each of " } else { "" };
        format!(" For {each}{}, {}.", counted(*count, "request"), reason.in_words())
    });
    Some(format!(
        "{} of the requests' time has no known cause.{}",
        percent(share),
        why.unwrap_or_default()
    ))
}
