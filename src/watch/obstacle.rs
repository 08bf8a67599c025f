//! Says why `watch` has nothing to measure, and what to do about it.

use crate::source::Watching;
use capture::{FileSummary, Seen};
use record::Unmeasured;

/// `generations` have begun so far. The text holds no count, so that it changes only when the reason does.
pub fn obstacle(
    seen: &Seen,
    generations: u64,
    watching: &Watching,
    file: Option<&FileSummary>,
) -> Option<String> {
    let ports = &watching.ports;
    let has = |reason| seen.unrecorded.contains_key(&reason);
    let (asked, answered) = (seen.segments_to_server, seen.segments_from_server);
    Some(match () {
        () if seen.cut_segments > 0 || file.is_some_and(|it| it.headless > 0 && generations == 0) => {
            "The capture cuts packets short, so their requests cannot be read. Capture with `tcpdump -s 0`.".into()
        }
        () if asked + answered == 0 && file.is_some() => format!("The capture holds no TCP packet of {ports}."),
        () if asked + answered == 0 => format!(
            "No packet of {ports} has been seen. Check the port and the interface. A container must share the server's network."
        ),
        () if asked == 0 || answered == 0 => format!(
            "Only the packets {} {ports} are captured, and both directions are needed.",
            if asked == 0 { "from" } else { "to" }
        ),
        () if generations > 0 => return None,
        () if !watching.config.measure => "Measuring is turned off, by `measure = false`.".into(),
        () if has(Unmeasured::Tls) => format!(
            "The traffic on {ports} is TLS, which watch cannot read. Watch the port behind whatever ends TLS, or use `tokenclock serve`."
        ),
        () if has(Unmeasured::Http2) => {
            format!("The traffic on {ports} is HTTP/2 or gRPC, which watch does not read. Use `tokenclock serve`.")
        }
        () if has(Unmeasured::MissedStart) => {
            "Only replies that began before the capture have been seen. Each connection is measured from its next request.".into()
        }
        () if seen.requests > 0 => format!(
            "No request on {ports} has been a generation so far. To measure a path that tokenclock does not know, name it under [routes]."
        ),
        () if has(Unmeasured::MalformedRequest) => format!("The traffic on {ports} is not HTTP/1."),
        () if seen.refused_connections > 0 => format!("Connections to {ports} are refused, so no server listens there."),
        () => format!("There are connections to {ports}, but none has carried a request so far."),
    })
}
