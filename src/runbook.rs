//! The sections of the runbook as HTML, so that a page's advice can link to them with no other site in reach.

use std::collections::BTreeMap;

use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd, html};

const RUNBOOK: &str = include_str!("../docs/runbook.md");

/// By their headings.
pub fn sections() -> BTreeMap<&'static str, String> {
    let render = |markdown| {
        // The rest of the manual is not in the page, so only the words of a link are kept.
        let is_link = |event: &Event| {
            matches!(event, Event::Start(Tag::Link { .. }) | Event::End(TagEnd::Link))
        };
        let mut page = String::new();
        html::push_html(
            &mut page,
            Parser::new_ext(markdown, Options::ENABLE_TABLES).filter(|it| !is_link(it)),
        );
        page
    };
    let all = RUNBOOK.split("\n## ").skip(1).filter_map(|section| section.split_once('\n'));
    all.map(|(heading, markdown)| (heading, render(markdown))).collect()
}
