//! The few sentences that a report opens with: what went wrong and when, who suffered, where their time went, who
//! or what caused it, and what to try. Each states figures, and none guesses.

use super::backdrop::Tenants;
use super::fleet_findings::{FleetFinding, doubt_about_routing, fleet_findings};
use super::remedies;
use super::report::Report;
use super::report::{Finding, Topic};
use super::spending::Spending;
use super::text::{listed, moment, percent, place_in_prompt, printable, span, thousands};
use record::{Miss, Outcome, Part};

/// Waits matter once requests take this much longer than they would alone.
const NOTABLE_SLOWDOWN: f64 = 1.25;

pub fn findings(report: &Report) -> Vec<Finding> {
    let mut opening =
        Opening { report, said: Vec::new(), remedies: Vec::new(), is_fleets_fault: false };
    opening.errors();
    for FleetFinding { finding, remedy, cost_ms } in fleet_findings(report) {
        opening.is_fleets_fault |= cost_ms > 0.5 * report.all.spending.waited_ms();
        opening.said.push(finding);
        opening.remedies.push(remedy.to_string());
    }
    opening.misses();
    opening.said.extend(doubt_about_routing(report));
    opening.waits();
    let Opening { mut said, remedies, .. } = opening;
    said.extend(remedies.into_iter().map(|text| Finding::new(Topic::Remedy, text)));
    said
}

/// The tenant that caused most of the delay, with its share.
pub fn top_tenant(tenants: &Tenants) -> Option<(&str, &Spending, f64)> {
    let (name, own) = *tenants.ranked(Spending::caused_ms).first()?;
    (tenants.0.len() > 1).then(|| (name, own, own.caused_ms() / tenants.total().caused_ms()))
}

/// How many times as long the requests took as they would have alone, if that is worth a word.
pub fn slowdown(spending: &Spending) -> Option<f64> {
    let (total, waited) = (spending.time_ms?.total(), spending.waited_ms());
    Some(total / (total - waited).max(1e-3)).filter(|times| *times > NOTABLE_SLOWDOWN)
}

struct Opening<'a> {
    report: &'a Report,
    said: Vec<Finding>,
    remedies: Vec<String>,
    /// A replica or the router accounts for most of the lost time, so tenants and settings are not to blame.
    is_fleets_fault: bool,
}

impl Opening<'_> {
    fn say(&mut self, topic: Topic, text: String) {
        self.said.push(Finding::new(topic, text));
    }

    fn errors(&mut self) {
        let (all, backdrop) = (&self.report.all, &self.report.backdrop);
        let kinds = [
            (
                all.failures(),
                "failed",
                Outcome::is_failure as fn(Outcome) -> bool,
                remedies::FAILURES,
            ),
            (
                all.refusals(),
                "were refused",
                |outcome| outcome == Outcome::Rejected,
                remedies::REFUSALS,
            ),
        ];
        for (count, what, is_meant, remedy) in
            kinds.into_iter().filter(|(count, ..)| 100 * count > all.requests)
        {
            let error = backdrop
                .commonest_error(is_meant)
                .map(|words| format!(". The commonest error: {}", printable(words)));
            self.say(
                Topic::Errors,
                format!(
                    "{count} of {} requests {what}{}.",
                    all.requests,
                    error.unwrap_or_default()
                ),
            );
            self.remedies.extend((20 * count > all.requests).then(|| remedy.to_string()));
        }
        if let Some(waits) = all.abandoned_wait_ms.filter(|waits| 100 * waits.count > all.requests)
        {
            let count = waits.count;
            let after = span(waits.p50);
            self.say(Topic::Errors, format!("{count} of {} requests gave up before a first token, after {after} at the median.", all.requests));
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
                Miss::OtherEngine => "they went to another engine than their last turn".into(),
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
            self.say(Topic::Cache, format!("{turns} turns missed the prefix cache because {why}. That took {ms} of prefill{share}.{tenant}"));
            self.remedies.push(remedies::for_miss(*reason).to_string());
        }
    }

    fn waits(&mut self) {
        let report = self.report;
        let trouble = report.backdrop.trouble();
        let trouble = trouble.filter(|it| slowdown(&it.tenants.total()).is_some());
        let tenants = trouble.as_ref().map_or(&report.backdrop.tenants, |it| &it.tenants);
        let all = tenants.total();
        let Some(ledger) = all.time_ms.filter(|ledger| ledger.total() > 0.0) else {
            let words = "Where the time went is unavailable: these records hold no ledger.";
            return self.said.extend((all.requests > 0).then(|| Finding::new(Topic::Doubt, words)));
        };
        let unknown = ledger[Part::Unknown] / ledger.total();
        if unknown > 0.1 {
            let why = all.unexplained.iter().max_by_key(|(_, count)| **count);
            let why = why.map(|(reason, count)| {
                format!(" For each of {count} requests, {}.", reason.in_words())
            });
            let words = format!(
                "{} of the requests' time has no known cause.{}",
                percent(unknown),
                why.unwrap_or_default()
            );
            self.say(Topic::Doubt, words);
        }
        let (Some(times), Some((main, _))) = (slowdown(&all), all.main_wait()) else {
            let is_served = report
                .all
                .outcomes
                .get(&Outcome::Ok)
                .is_some_and(|ok| 2 * ok > report.all.requests);
            let words = "Requests took less than a quarter longer than they would have alone.";
            return self
                .said
                .extend((unknown <= 0.1 && is_served).then(|| Finding::new(Topic::Time, words)));
        };
        let when = trouble.as_ref().map_or("Requests".into(), |it| {
            format!(
                "The worst was from {} to {}. The {} requests that started then",
                moment(it.span.start),
                moment(it.span.end),
                all.requests
            )
        });
        let mut parts: Vec<_> = ledger
            .waits()
            .map(|(part, ms)| (part, ms / all.waited_ms()))
            .filter(|(_, share)| *share >= 0.1)
            .collect();
        parts.sort_by(|a, b| b.1.total_cmp(&a.1));
        let parts = listed(parts.iter().map(|(part, share)| {
            format!("{} ({})", part.as_wait(all.queue_for()), percent(*share))
        }));
        let each = span(all.waited_ms() / all.requests as f64);
        self.say(Topic::Time, format!("{when} took {times:.1} times as long as they would have alone. On average each lost {each}, to {parts}."));
        self.victims(tenants, &all);
        if self.is_fleets_fault {
            return;
        }
        if !matches!(main, Part::Upload | Part::Proxy | Part::Load | Part::Pause) {
            self.culprits(tenants, &all);
        }
        match main {
            Part::OthersPrefill => self.remedy_for_others_prefill(),
            // A full cache preempts again and again. One stream that stood still has more likely hung.
            Part::PutAside if report.backdrop.put_aside < 3 => {}
            _ => self
                .remedies
                .extend(remedies::for_wait(main, all.queue_for()).map(|it| it.to_string())),
        }
    }

    /// A smaller budget helps only if steps are long enough to stall streams, and prompts large enough to be cut.
    fn remedy_for_others_prefill(&mut self) {
        let all = &self.report.all;
        let stalled = all.stalled_ms.unwrap_or_default().prefill;
        let is_spread =
            all.spending.time_ms.is_some_and(|whole| stalled < 0.25 * whole[Part::OthersPrefill]);
        let tokens = self.report.backdrop.stalling_prompt_tokens();
        self.remedies.push(match tokens {
            _ if is_spread => remedies::BUSY_WITH_PROMPTS.to_string(),
            Some(tokens) if tokens < 4 * remedies::LEAST_BUDGET => remedies::BUSY_WITH_PROMPTS.to_string(),
            Some(tokens) => format!(
                "The prompts that stalled streams had about {} new tokens, so only a budget well below that helps. {}",
                thousands(tokens),
                remedies::SMALLER_STEPS
            ),
            None => remedies::SMALLER_STEPS.to_string(),
        });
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
            );
        }
    }

    fn culprits(&mut self, tenants: &Tenants, all: &Spending) {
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
                        "Tenant {name} caused {} of the delay, with {} of the requests{work}.",
                        percent(share),
                        percent(requests)
                    ),
                );
                let is_heavy = share > 3.0 * requests;
                // The largest tenant causes most delay at any time. It is at fault only if it sent more than it usually does.
                let usual = self.report.tenants.get(tenant).map_or(0, |it| it.requests) as f64
                    / self.report.all.requests as f64;
                // A log of the trouble alone does not show what is usual.
                let is_all_trouble = 10 * all.requests > 9 * self.report.all.requests;
                if is_heavy || requests > 1.3 * usual {
                    self.remedies.push(remedies::for_tenant(&name, is_heavy));
                } else if is_all_trouble && share >= 0.75 {
                    self.remedies.push(remedies::for_large_tenant(&name));
                }
            }
            Some((name, _, share)) => {
                self.say(Topic::Cause, format!("No one tenant caused most of the delay. The largest share, {}, is that of {}.", percent(share), printable(name)));
            }
            None => {}
        }
        let heaviest =
            self.report.all.culprits.first().and_then(|it| Some((it, it.delay_caused_ms?)));
        if let Some((culprit, ms)) = heaviest.filter(|(_, ms)| *ms > 0.1 * all.waited_ms()) {
            self.say(
                Topic::Cause,
                format!(
                    "One request, {}, cost others {} in all.",
                    culprit.request.introduction(),
                    span(ms)
                ),
            );
        }
    }
}
