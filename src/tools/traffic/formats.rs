//! Tells which format recorded traffic is in: our own log, a benchmark's results, or a public trace.

use std::io::{self, BufRead, Cursor, Read};

use anyhow::{Context, Result, bail, ensure};

use super::rows::{Row, Rows, Unit};
use crate::tools::{import, log};
use base::caution;

/// A file may open with a title, a message, or the rest of a line that was cut. Or it may give each key a line.
const LINES_TO_KNOW_BY: u64 = 64;
const TELLING_BYTES: u64 = 1 << 20;

/// The format is known by the first line that is of one.
pub fn rows(mut input: Box<dyn BufRead>, unit: Option<Unit>) -> Result<Rows> {
    let mut opening = Vec::new();
    for number in 1..=LINES_TO_KNOW_BY {
        let before = opening.len();
        // An array of rows can be one endless line, whose start tells enough.
        input.by_ref().take(TELLING_BYTES).read_until(b'\n', &mut opening)?;
        let line = String::from_utf8_lossy(&opening[before..]).trim().to_lowercase();
        let is_json = line.starts_with(['{', '[', '"']) && line.contains("\":");
        if let Some(format) = import::format_of(&line).filter(|_| is_json) {
            let records =
                import::records(Cursor::new(opening).chain(input), format, "the results")?;
            return Ok(Box::new(records.into_iter().map(Row::logged).map(Ok)));
        } else if is_json && line.contains("\"input_length\"") {
            return Ok(super::json::rows(Cursor::new(opening).chain(input), unit));
        } else if is_json && line.contains("\"block_size\"") {
            return Ok(super::weka::rows(Cursor::new(opening).chain(input)));
        } else if is_json && ["\"v\":", "\"delay_caused_ms\":"].iter().any(|key| line.contains(key))
        {
            return Ok(up_to_a_cut(logged(Cursor::new(opening).chain(input))));
        } else if line.contains("timestamp") && !is_json {
            let delimiter = [b';', b'\t'].into_iter().find(|mark| line.contains(char::from(*mark)));
            let input = Cursor::new(opening.split_off(before)).chain(input);
            return super::table::rows(input, delimiter.unwrap_or(b','), number);
        }
    }
    ensure!(!opening.trim_ascii().is_empty(), "it is empty");
    bail!(
        "it is not a request log, nor a trace of Mooncake, AIPerf, guidellm, WEKA, Qwen Bailian, Azure or BurstGPT"
    )
}

/// A gzipped log that outlived a crash just stops.
fn up_to_a_cut(rows: Rows) -> Rows {
    let is_cut = |error: &&anyhow::Error| {
        error
            .downcast_ref::<io::Error>()
            .is_some_and(|io| io.kind() == io::ErrorKind::UnexpectedEof)
    };
    Box::new(rows.take_while(move |row| {
        let cut = row.as_ref().err().filter(is_cut);
        if let Some(row) = &cut {
            caution!("warning: the log is cut short in {row}");
        }
        cut.is_none()
    }))
}

/// A log that is still being written, or that outlived a crash, has lines that are cut short.
fn logged(input: impl BufRead + 'static) -> Rows {
    Box::new(log::lines(input).filter_map(|(number, line)| {
        let warn = |cause: &anyhow::Error| caution!("warning: row {number}: skipped: {cause}");
        let row = line.map(|line| line.inspect_err(warn).ok().map(Row::logged));
        row.with_context(|| format!("row {number}")).transpose()
    }))
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::super::rows::traced;
    use super::*;

    /// Milliseconds after the first row, and the two lengths.
    fn read(text: &str) -> Result<Vec<(u128, u32, u64)>> {
        let rows: Vec<Row> =
            rows(Box::new(Cursor::new(text.to_owned())), None)?.collect::<Result<_>>()?;
        let summary = |Row { record, .. }: &Row| {
            let offset = record.start.0.duration_since(rows[0].record.start.0).unwrap();
            (
                offset.as_millis(),
                record.input_tokens.unwrap(),
                record.total_output_tokens().unwrap(),
            )
        };
        Ok(rows.iter().map(summary).collect())
    }

    #[test]
    fn every_trace_gives_its_times_and_lengths() {
        for text in [
            "{\"timestamp\":0,\"input_length\":9,\"output_length\":2}\r\n\r\n{\"timestamp\":1500,\"input_length\":7,\"output_length\":3,\"hash_ids\":[1]}",
            "TIMESTAMP,ContextTokens,GeneratedTokens\r\n2023-11-16 18:20:01.5000000,9,2\r\n2023-11-16 18:20:03.0000000,7,3\r\n",
            "\ngeneratedtokens; NumImages; timestamp; CONTEXTTOKENS\n2;0;2024-05-12 00:00:01+00:00;9\n3;1;2024-05-12 02:00:02.5+02:00;7.0\n;;;\n",
            "{\"timestamp\":0,\"input_length\":9.0,\"output_length\":2}\n{\"timestamp\":1500,\"input_length\":7,\"output_length\":3}",
            r#"[
              {
                "timestamp": 0,
                "input_length": 9,
                "output_length": 2
              },
              {"timestamp": 1500, "input_length": 7, "output_length": 3}
            ]"#,
            r#"{"chat_id":1,"parent_chat_id":-1,"timestamp":2,"input_length":9,"output_length":2,"type":"text","turn":1,"hash_ids":[4]}
               {"chat_id":2,"parent_chat_id":1,"timestamp":3.5,"input_length":7,"output_length":3,"type":"text","turn":2,"hash_ids":[4]}"#,
            "TIMESTAMP,ContextTokens,GeneratedTokens\n11/30/2023 11:59:59 PM,9,2\n12/1/2023 12:00:00.5 AM,7,3",
            "TIMESTAMP;ContextTokens;GeneratedTokens\n01.02.2023 23:59:59;9;2\n02.02.2023 00:00:00,5;7;3",
            r#"{"timestamp":2,"input_length":9,"output_length":2,"hash_ids":[4],"duration":0.5}
               {"timestamp":3.5,"input_length":7,"output_length":3,"hash_ids":[4],"duration":0.5}"#,
            "sep=;\nTimestamp;Request tokens;Response tokens\n5;9;2\n6.5;7;3",
            "Timestamp,Session ID,Model,Request tokens,Response tokens\n5,,\"GPT-4, new\",9,2\n6.5,a,ChatGPT,7,3",
        ] {
            assert_eq!(read(text).unwrap(), [(0, 9, 2), (1500, 7, 3)], "{text}");
        }
    }

    #[test]
    fn wekas_folder_is_one_trace_whose_requests_all_stream() {
        let folder = tempfile::tempdir().unwrap();
        for (name, second) in [("a", 9), ("b", 4)] {
            let requests = format!(
                r#"{{"t":0,"type":"n","in":64,"out":2}},{{"t":{second},"type":"s","in":99,"out":2}}"#
            );
            let session = format!(r#"{{"id":"{name}","block_size":64,"requests":[{requests}]}}"#);
            std::fs::write(folder.path().join(name).with_extension("json"), session).unwrap();
        }
        std::fs::write(folder.path().join("README.md"), "Traces").unwrap();
        let found = rows(crate::tools::input::open(folder.path()).unwrap(), None)
            .unwrap()
            .map(|row| row.unwrap().record);
        let sessions: String =
            found.filter(|record| record.stream).filter_map(|record| record.session).collect();
        assert_eq!(sessions, "abba");
    }

    #[test]
    fn a_log_that_is_cut_at_either_end_gives_its_whole_rows() {
        use std::io::Write;

        let record = traced(SystemTime::UNIX_EPOCH, 9, 2).unwrap().record;
        let line = serde_json::to_string(&record).unwrap() + "\n";
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        write!(gzip, "{}{line}{line}", &line[30..]).unwrap();
        gzip.flush().unwrap();
        let cut = flate2::read::GzDecoder::new(Cursor::new(gzip.get_ref().clone()));
        let found =
            rows(Box::new(io::BufReader::new(cut)), None).unwrap().collect::<Result<Vec<_>>>();
        assert_eq!(found.unwrap().len(), 2);
    }

    #[test]
    fn a_malformed_trace_names_its_row_and_its_fault() {
        let heading = "Timestamp,Request tokens,Response tokens\n1,2,3\n";
        for (text, said) in [
            (format!("{heading}2,many,3"), "row 3: \"many\" is not a count of tokens"),
            (format!("{heading}2,3"), "row 3: \"\" is not a count of tokens"),
            (format!("{heading}NaN,2,3"), "row 3: \"NaN\" is not a time"),
            (
                format!("{heading}2,4000000000,3"),
                "row 3: 4000000000 tokens are more than any model takes",
            ),
            (
                "Timestamp,Request tokens\n".into(),
                "it has no column GeneratedTokens or Response tokens",
            ),
            ("{\"timestamp\":0,\"input_length\":9}".into(), "row 1: missing field `output_length`"),
            (
                "TIMESTAMP,ContextTokens,GeneratedTokens\n1/2/2023 8:00:01,9,2".into(),
                "row 2: \"1/2/2023 8:00:01\" does not show which is the day and which the month; save the column as yyyy-mm-dd hh:mm:ss.000",
            ),
            (
                "TIMESTAMP,ContextTokens,GeneratedTokens\n11/16/2023 18:17,9,2".into(),
                "row 2: \"11/16/2023 18:17\" lacks its date, its hour or its seconds; save the column as yyyy-mm-dd hh:mm:ss.000",
            ),
            (
                "TIMESTAMP,ContextTokens,GeneratedTokens\n45246.76,9,2".into(),
                "row 2: \"45246.76\" may be a spreadsheet's count of days; save the column as yyyy-mm-dd hh:mm:ss.000",
            ),
            (
                r#"{"timestamp":1.5,"input_length":60,"output_length":2,"hash_ids":[1,2,3,4]}"#
                    .into(),
                "row 1: it has 4 hash_ids for 60 tokens, where Mooncake's trace has one for every 512; so it is another format, whose units are unknown",
            ),
            (
                "[1]".into(),
                "it is not a request log, nor a trace of Mooncake, AIPerf, guidellm, WEKA, Qwen Bailian, Azure or BurstGPT",
            ),
            (
                r#"{"timestamp":1.5,"input_length":60,"output_length":2}"#.into(),
                "row 1: its timestamp may be guidellm's seconds or Mooncake's milliseconds; give --timestamps seconds or --timestamps milliseconds",
            ),
            (
                r#"{"timestamp":5.0,"input_length":60,"output_length":2}"#.into(),
                "row 1: its timestamp may be guidellm's seconds or Mooncake's milliseconds; give --timestamps seconds or --timestamps milliseconds",
            ),
            (
                r#"{"session_id":1,"delay":5,"input_length":60,"output_length":2}"#.into(),
                "row 1: missing field `timestamp`, which only the later turns of a session may lack",
            ),
            (" \n".into(), "it is empty"),
        ] {
            assert_eq!(format!("{:#}", read(&text).unwrap_err()), said);
        }
    }
}
