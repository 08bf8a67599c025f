//! Numbers, names and columns for a terminal.

use super::summary::Brief;

pub fn number(value: Option<f64>) -> String {
    value.map_or("-".into(), |value| format!("{value:.2}"))
}

/// Names come from clients, and must not be able to steer a terminal.
pub fn printable(text: &str) -> String {
    let letter = |letter: char| {
        if letter.is_control() { letter.escape_default().to_string() } else { letter.into() }
    };
    text.chars().take(64).map(letter).collect()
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

impl Brief {
    pub fn name(&self) -> String {
        self.request_id.as_deref().map_or("-".into(), printable)
    }

    /// The values of its labels.
    pub fn tenant(&self) -> String {
        let values: Vec<_> = self.labels.values().map(|value| printable(value)).collect();
        if values.is_empty() { "-".into() } else { values.join(", ") }
    }

    pub fn input(&self) -> String {
        let bytes = self.request_bytes.map(|bytes| format!("{bytes} bytes"));
        self.input_tokens.map(|tokens| format!("{tokens} tokens")).or(bytes).unwrap_or("-".into())
    }

    /// In UTC, to the millisecond.
    pub fn started(&self) -> String {
        let start = self
            .start
            .as_deref()
            .and_then(super::moment::instant)
            .and_then(|start| jiff::Timestamp::try_from(start).ok());
        start.map_or("-".into(), |start| format!("{start:.3}"))
    }
}
