//! Counts the POST requests that are only forwarded, by route.

use std::collections::BTreeMap;

use super::labels::OTHER;

const MOST_ROUTES: usize = 64;
const MOST_SEGMENTS: usize = 8;

#[derive(Default)]
pub struct ForwardedRoutes {
    counts: BTreeMap<String, u64>,
    has_hinted: bool,
}

impl ForwardedRoutes {
    /// A route that the upstream refuses is more likely a scan or a typo, and those get half of the room.
    pub fn add(&mut self, path: &str, was_refused: bool) {
        let route = fold(path);
        let room = if was_refused { MOST_ROUTES / 2 } else { MOST_ROUTES };
        let fits = self.counts.len() < room || self.counts.contains_key(&route);
        *self.counts.entry(if fits { route } else { OTHER.into() }).or_default() += 1;
    }

    pub fn counts(&self) -> &BTreeMap<String, u64> {
        &self.counts
    }

    /// Tells the operator once.
    pub fn hint_at_stream(&mut self, path: &str) {
        if !std::mem::replace(&mut self.has_hinted, true) {
            let route = fold(path);
            tracing::warn!(
                "{route} streams its replies, and is not measured; if it speaks a known protocol, name it under [routes]"
            );
        }
    }
}

/// Keeps the segments that are plain words. The others may be ids or secrets, and become `*`.
fn fold(path: &str) -> String {
    let is_word = |segment: &str| {
        let digits = segment.bytes().filter(u8::is_ascii_digit).count();
        let is_version = segment.starts_with('v') && digits <= 2 && segment.len() <= 9;
        let is_service = segment.contains('.')
            && digits <= 2
            && segment.starts_with(|first: char| first.is_ascii_lowercase());
        let is_plain =
            segment.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.:".contains(&byte));
        let is_hex = segment.len() >= 8
            && segment.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
        is_plain
            && !is_hex
            && (is_version
                || (is_service && segment.len() <= 64)
                || (digits == 0 && segment.len() <= 28))
    };
    let segments = path.split('/').filter(|segment| !segment.is_empty()).take(MOST_SEGMENTS);
    let folded: Vec<_> =
        segments.map(|segment| if is_word(segment) { segment } else { "*" }).collect();
    format!("/{}", folded.join("/"))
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
            ("/users/ann%40example.org", "/users/*"),
        ] {
            assert_eq!(fold(path), route);
        }
        let mut routes = ForwardedRoutes::default();
        (1..500).for_each(|length| {
            routes.add(&format!("/{}/{}", "x".repeat(length % 25), "y".repeat(length / 25)), true)
        });
        routes.add("/real", false);
        assert_eq!((routes.counts().len(), routes.counts()["/real"]), (MOST_ROUTES / 2 + 2, 1));
    }
}
