//! Numbers, names and columns for a terminal.

pub fn number(value: Option<f64>) -> String {
    value.map_or("-".into(), |value| format!("{value:.2}"))
}

/// Names come from clients, and must not be able to steer a terminal, or to turn the text after them round.
pub fn printable(text: &str) -> String {
    let letter = |letter: char| {
        let sets_direction = matches!(letter, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if letter.is_control() || sets_direction {
            letter.escape_default().to_string()
        } else {
            letter.into()
        }
    };
    text.chars().take(128).map(letter).collect()
}

/// The first `left` columns are aligned left, and the others right.
pub fn columns(rows: &[impl AsRef<[String]>], left: usize) -> String {
    let width = |column: usize| {
        rows.iter()
            .filter_map(|row| row.as_ref().get(column))
            .map(|cell| cell.chars().count())
            .max()
    };
    let cell = |(column, cell): (usize, &String)| {
        let width = width(column).unwrap_or(0);
        if column < left { format!("{cell:<width$}") } else { format!("{cell:>width$}") }
    };
    let line = |row: &[String]| row.iter().enumerate().map(cell).collect::<Vec<_>>().join("  ");
    rows.iter().map(|row| line(row.as_ref()).trim_end().to_owned() + "\n").collect()
}

/// With a unit, for a sentence.
pub fn span(ms: f64) -> String {
    match ms {
        ..10.0 => format!("{ms:.1} ms"),
        ..1000.0 => format!("{ms:.0} ms"),
        _ => format!("{:.1} s", ms / 1e3),
    }
}

pub fn percent(share: f64) -> String {
    let decimals = match share {
        0.9995..0.99995 => 2,
        0.0001..0.01 | 0.99..0.9995 => 1,
        _ => 0,
    };
    format!("{:.decimals$}%", share * 100.0)
}

/// A share that may be negative, with the words for either sign.
pub fn change(share: f64, more: &str, less: &str) -> String {
    format!("{:.0}% {}", share.abs() * 100.0, if share < 0.0 { less } else { more })
}

/// Such as `1 slot` or `2 slots`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", thousands(count), if count == 1 { "" } else { "s" })
}

pub fn thousands(count: u64) -> String {
    match count / 1000 {
        0 => count.to_string(),
        more => format!("{},{:03}", thousands(more), count % 1000),
    }
}

/// Milliseconds since 1970, as a date and a time.
pub fn moment(ms: f64) -> String {
    jiff::Timestamp::from_millisecond(ms as i64)
        .unwrap_or_default()
        .strftime("%F %T UTC")
        .to_string()
}

/// Such as `a, b and c`.
pub fn listed(items: impl Iterator<Item = String>) -> String {
    let mut items: Vec<_> = items.collect();
    let last = items.pop().unwrap_or_default();
    if items.is_empty() { last } else { format!("{} and {last}", items.join(", ")) }
}

/// A paragraph for a terminal, with its later lines indented.
pub fn wrapped(text: &str) -> String {
    let mut lines = String::new();
    let mut width = 0;
    for word in text.split(' ') {
        let is_full = width > 0 && width + word.len() > 110;
        lines += if is_full {
            "\n  "
        } else if width > 0 {
            " "
        } else {
            ""
        };
        lines += word;
        width = if is_full { 2 } else { width } + word.len() + 1;
    }
    lines + "\n"
}

/// A record's `changed_at`.
pub fn place_in_prompt(place: Option<&str>) -> String {
    match place {
        Some("system") => "the system prompt".into(),
        Some("tools") => "the list of tools".into(),
        Some(message) => printable(message),
        None => "the start of the prompt".into(),
    }
}
