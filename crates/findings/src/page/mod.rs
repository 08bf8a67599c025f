//! The live page and the HTML report. They share their scripts, and need no build step.

use serde::Serialize;

const STYLE: &str = concat!(include_str!("paints.css"), include_str!("live.css"));
const SCRIPT: &str = "text/javascript; charset=utf-8";

macro_rules! scripts {
    ($($name:literal),+) => { &[$((concat!("/", $name), include_str!($name))),+] };
}

/// Each imports only from those before it.
const SHARED: &[(&str, &str)] = scripts![
    "address.js",
    "dom.js",
    "format.js",
    "shares.js",
    "panels.js",
    "runbook.js",
    "plot.js",
    "choice.js",
    "story.js",
    "lanes.js",
    "list.js",
    "timeline.js"
];
const LIVE: &[(&str, &str)] = scripts!["live.js"];

#[derive(Clone, Copy)]
pub enum Document {
    Report,
    LoadTest,
    Plan,
}

/// The content type and content of one of the live page's files.
pub fn file(path: &str) -> Option<(&'static str, &'static str)> {
    match path {
        "/" => Some(("text/html; charset=utf-8", include_str!("live.html"))),
        "/live.css" => Some(("text/css; charset=utf-8", STYLE)),
        _ => SHARED
            .iter()
            .chain(LIVE)
            .find(|(name, _)| *name == path)
            .map(|(_, text)| (SCRIPT, *text)),
    }
}

/// Whether a file that starts with these bytes came from `self_contained`.
pub fn is_own_document(start: &[u8]) -> bool {
    start.starts_with(b"<!doctype html>")
        && memchr::memmem::find(start, b"<title>tokenclock report</title>").is_some()
}

/// One page that holds its style, its scripts and its data.
pub fn self_contained(document: Document, data: &impl Serialize) -> serde_json::Result<String> {
    let own = match document {
        Document::Report => include_str!("report.js"),
        Document::LoadTest => include_str!("load.js"),
        Document::Plan => include_str!("plan.js"),
    };
    let lines = SHARED.iter().map(|(_, text)| *text).chain([own]).flat_map(str::lines);
    let script: Vec<_> = lines
        .filter(|line| !line.starts_with("import "))
        .map(|line| line.trim_start_matches("export "))
        .collect();
    // Names from traffic must not be able to end the element that holds them.
    let data = serde_json::to_string(data)?.replace('<', "\\u003c");
    Ok(format!(
        include_str!("document.html"),
        style = STYLE,
        data = data,
        script = script.join("\n")
    ))
}
