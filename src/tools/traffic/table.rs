//! Azure's and BurstGPT's traces, which are CSV, as they are published or as a spreadsheet saves them.

use std::io::Read;
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use jiff::civil;

use super::rows::{Rows, after_epoch, count, traced};
use crate::tools::moment;

/// The days from a spreadsheet's day zero to the years 2000 and 2100.
const SPREADSHEET_DAYS: std::ops::Range<f64> = 36_526.0..73_051.0;
const ADVICE: &str = "yyyy-mm-dd hh:mm:ss.000";

pub fn rows(input: impl Read + 'static, delimiter: u8, headings_row: u64) -> Result<Rows> {
    let mut table = csv::ReaderBuilder::new()
        .delimiter(delimiter)
        .flexible(true)
        .trim(csv::Trim::All)
        .from_reader(input);
    let headings = table.byte_headers()?;
    let column = |names: &[&str]| {
        let is_named =
            |heading: &[u8]| names.iter().any(|name| heading.eq_ignore_ascii_case(name.as_bytes()));
        headings
            .iter()
            .position(is_named)
            .with_context(|| format!("it has no column {}", names.join(" or ")))
    };
    let columns = [
        column(&["Timestamp"])?,
        column(&["ContextTokens", "Request tokens"])?,
        column(&["GeneratedTokens", "Response tokens"])?,
    ];
    let mut clock = Clock { has_dates: column(&["ContextTokens"]).is_ok(), is_day_first: None };
    let mut parse = move |cells: &csv::ByteRecord| {
        let [time, input, output] =
            columns.map(|column| String::from_utf8_lossy(cells.get(column).unwrap_or_default()));
        traced(clock.read(&time)?, count(&input)?, count(&output)?)
    };
    let is_blank = |cells: &csv::ByteRecord| cells.iter().all(<[u8]>::is_empty);
    let rows = table
        .into_byte_records()
        .zip(headings_row + 1..)
        .filter(move |(cells, _)| !cells.as_ref().is_ok_and(is_blank));
    Ok(Box::new(rows.map(move |(cells, number): (_, u64)| {
        cells
            .map_err(Into::into)
            .and_then(|cells| parse(&cells))
            .with_context(|| format!("row {number}"))
    })))
}

/// Reads the times of one column.
struct Clock {
    /// Azure's are dates, where BurstGPT's are seconds.
    has_dates: bool,
    /// Known from the first date that can be read only one way.
    is_day_first: Option<bool>,
}

impl Clock {
    fn read(&mut self, cell: &str) -> Result<SystemTime> {
        let time = match cell.parse() {
            Ok(days) if self.has_dates && SPREADSHEET_DAYS.contains(&days) => {
                bail!("{cell:?} may be a spreadsheet's count of days; save the column as {ADVICE}")
            }
            Ok(seconds) => after_epoch(seconds),
            Err(_) => {
                // Otherwise all the requests of a minute, or of a day, would be sent at once.
                let has_seconds =
                    cell.split(['+', 'Z']).next().unwrap_or(cell).matches(':').count() > 1;
                ensure!(
                    has_seconds || !cell.starts_with(|first: char| first.is_ascii_digit()),
                    "{cell:?} lacks its date, its hour or its seconds; save the column as {ADVICE}"
                );
                match moment::instant(cell) {
                    None => self.local_form(cell)?,
                    standard => standard,
                }
            }
        };
        time.with_context(|| format!("{cell:?} is not a time"))
    }

    /// Such as `11/16/2023 6:17:03 PM` or `16.11.2023 18:17:03,98`.
    fn local_form(&mut self, cell: &str) -> Result<Option<SystemTime>> {
        let Some((date, time)) = cell.split_once(' ') else { return Ok(None) };
        let numbers =
            date.trim_end_matches(',').split(['/', '.', '-']).map(|part| part.parse().ok());
        let [year, month, day]: [i16; 3] = match numbers.collect::<Option<Vec<_>>>().as_deref() {
            Some(&[year, month, day]) if year > 31 => [year, month, day],
            Some(&[first, second, year]) => {
                let shown = (first > 12 || date.contains('.'))
                    .then_some(true)
                    .or((second > 12).then_some(false));
                self.is_day_first = self.is_day_first.or(shown);
                let year = if year < 100 { year + 2000 } else { year };
                match self.is_day_first {
                    Some(true) => [year, second, first],
                    None if first != second => bail!(
                        "{cell:?} does not show which is the day and which the month; save the column as {ADVICE}"
                    ),
                    _ => [year, first, second],
                }
            }
            _ => return Ok(None),
        };
        let time = time.trim().replace(',', ".");
        let time = ["%H:%M:%S%.f", "%I:%M:%S%.f %p"]
            .iter()
            .find_map(|form| civil::Time::strptime(form, &time).ok());
        Ok(time.and_then(|time| moment::instant(&format!("{year:04}-{month:02}-{day:02}T{time}"))))
    }
}
