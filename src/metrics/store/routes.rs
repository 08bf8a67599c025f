//! Counts the POST requests that are only forwarded, by route.

use std::collections::{BTreeMap, BTreeSet};

use super::labels::OTHER;

const MOST_ROUTES: usize = 64;
const MOST_SEGMENTS: usize = 8;
const MOST_HINTS: usize = 8;
/// A segment that has taken this many values in one place is an id, however it is spelt.
const MOST_SIBLINGS: usize = 12;

#[derive(Default)]
pub struct ForwardedRoutes {
    counts: BTreeMap<String, u64>,
    hinted: BTreeSet<String>,
}

impl ForwardedRoutes {
    /// A route that the upstream refuses is more likely a scan or a typo, and those get half of the room.
    pub fn add(&mut self, path: &str, was_refused: bool) {
        let route = self.route_of(path);
        let room = if was_refused { MOST_ROUTES / 2 } else { MOST_ROUTES };
        let fits = self.counts.len() < room || self.counts.contains_key(&route);
        *self.counts.entry(if fits { route } else { OTHER.into() }).or_default() += 1;
    }

    fn route_of(&self, path: &str) -> String {
        let route = fold(path);
        if self.counts.contains_key(&route) {
            return route;
        }
        // The first segment stays, or a scan would hide every short route.
        let mut patterns = (2..route.split('/').count()).map(|place| with_wildcard(&route, place));
        let is_crowded = |pattern: &String| {
            self.counts.keys().filter(|known| fits(known, pattern)).count() >= MOST_SIBLINGS
        };
        patterns.find(is_crowded).unwrap_or_else(|| route.clone())
    }

    pub fn counts(&self) -> &BTreeMap<String, u64> {
        &self.counts
    }

    /// Tells the operator once for each route.
    pub fn hint_at_stream(&mut self, path: &str) {
        let route = fold(path);
        if self.hinted.len() < MOST_HINTS && self.hinted.insert(route.clone()) {
            tracing::warn!(
                "{route} streams its replies, and is not measured; if it speaks a known protocol, name it under [routes]"
            );
        }
    }
}

fn with_wildcard(route: &str, place: usize) -> String {
    let mut segments: Vec<_> = route.split('/').collect();
    segments[place] = "*";
    segments.join("/")
}

fn fits(route: &str, pattern: &str) -> bool {
    route.split('/').count() == pattern.split('/').count()
        && route
            .split('/')
            .zip(pattern.split('/'))
            .all(|(own, wanted)| wanted == "*" || own == wanted)
}

/// Keeps the segments that are plain words. The others may be ids or secrets, and become `*`.
fn fold(path: &str) -> String {
    let segments: Vec<_> =
        path.split('/').filter(|it| !it.is_empty()).take(MOST_SEGMENTS).collect();
    if let [service, method] = segments[..]
        && service.contains('.')
        && service.split('.').chain([method]).all(is_identifier)
        && path.len() <= 128
    {
        return format!("/{service}/{method}");
    }
    let fold_one = |segment: &str| match segment.rsplit_once(':') {
        // Google's APIs put a verb after a name.
        Some((_, verb)) if is_identifier(verb) => format!("*:{verb}"),
        _ if is_word(segment) => segment.to_owned(),
        _ => "*".to_owned(),
    };
    format!("/{}", segments.into_iter().map(fold_one).collect::<Vec<_>>().join("/"))
}

fn count(text: &str, is_counted: fn(&u8) -> bool) -> usize {
    text.bytes().filter(is_counted).count()
}

/// A name in code, such as `ModelStreamInfer` or `v1alpha`.
fn is_identifier(name: &str) -> bool {
    (1..=32).contains(&name.len())
        && name.starts_with(|first: char| first.is_ascii_alphabetic())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        && count(name, u8::is_ascii_digit) <= 2
        && count(name, u8::is_ascii_uppercase) <= 6
}

fn is_word(segment: &str) -> bool {
    let is_version = segment.starts_with('v') && segment.len() <= 9 && is_identifier(segment);
    let is_hex = segment.len() >= 8 && segment.bytes().all(|b| b.is_ascii_hexdigit() || b == b'-');
    let is_plain = segment.bytes().all(|byte| byte.is_ascii_lowercase() || b"_-".contains(&byte));
    is_version || (is_plain && !is_hex && segment.len() <= 28)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_folded_and_routes_are_bounded() {
        for (path, route) in [
            ("/v1/responses/resp_68af4030/cancel", "/v1/responses/*/cancel"),
            ("//v1beta/files/17/", "/v1beta/files/*"),
            ("/jobs/deadbeef-cafe/run", "/jobs/*/run"),
            ("/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Check"),
            ("/k/sk-AbCdEfGhIjKlMnOpQrStUvWx/run", "/k/*/run"),
            ("/u/ann.smith/chat", "/u/*/chat"),
            ("/v1/models/gemini-2.5:generateContent", "/v1/models/*:generateContent"),
            ("/users/ann%40example.org", "/users/*"),
        ] {
            assert_eq!(fold(path), route);
        }
        let mut routes = ForwardedRoutes::default();
        (1..500).for_each(|length| {
            routes.add(&format!("/{}{}", "x".repeat(length % 14), "y".repeat(length / 35)), true)
        });
        routes.add("/real", false);
        assert_eq!((routes.counts().len(), routes.counts()["/real"]), (MOST_ROUTES / 2 + 2, 1));
    }

    #[test]
    fn ids_that_look_like_words_are_folded_once_there_are_many() {
        let mut routes = ForwardedRoutes::default();
        (1..=20).for_each(|length| routes.add(&format!("/s/{}/run", "x".repeat(length)), false));
        assert_eq!((routes.counts().len(), routes.counts()["/s/*/run"]), (MOST_SIBLINGS + 1, 8));
    }
}
