//! The small parsers: configuration values, and the headers that we read.

#![no_main]

use base::config::{ListenAddress, Period, Size, UpstreamUrl};
use tokenclock::for_tests::Format;
use tokenclock_core::pipeline::Origin;

/// Layering the configuration prints each value and reads it again, which must change nothing.
fn round_trips<T: std::str::FromStr + ToString + PartialEq>(text: &str) {
    if let Ok(value) = text.parse::<T>() {
        assert!(value.to_string().parse().ok() == Some(value), "{text}");
    }
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    round_trips::<UpstreamUrl>(text);
    round_trips::<ListenAddress>(text);
    round_trips::<Period>(text);
    round_trips::<Size>(text);
    Format::negotiate(text);
    if let Ok(request) =
        http::Request::get("/").header("traceparent", text).header("x-request-id", text).body(())
    {
        Origin::new(&request.into_parts().0, &[]);
    }
});
