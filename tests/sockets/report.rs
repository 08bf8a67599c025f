//! `tokenclock report`.

use std::io::Write;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::support::{command, run, text};

/// Written in the first released format. It must always open, so it never changes.
const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples/requests-v1.jsonl");

pub fn json_of(line: &str) -> Value {
    let output = run(line);
    assert!(output.status.success(), "{}", text(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn file(content: impl AsRef<[u8]>) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(content.as_ref()).unwrap();
    file
}

#[test]
fn a_version_1_log_gives_its_known_summary() {
    let report = json_of(&format!("report {SAMPLE} --json --by-model --slo-ttft 500ms"));
    assert_eq!(report["outcomes"], json!({"ok": 3, "unreachable": 1}));
    assert_eq!(
        (&report["seconds"], &report["output_tokens_per_second"]),
        (&json!(5.0), &json!(12.0))
    );
    assert_eq!(report["output_tokens_by_source"], json!({"server": 53, "chunks": 7}));
    assert_eq!(
        report["goodput"],
        json!({"met": 1, "missed": 2, "not_counted": 1, "share": 1.0 / 3.0, "per_second": 0.2})
    );
    // The failed request is in no latency, and the summed usage is in no pair.
    assert_eq!(
        (&report["duration_ms"]["min"], &report["ttft_ms"]["count"]),
        (&json!(412.5), &json!(4))
    );
    assert_eq!(
        report["token_comparison"],
        json!({
            "pairs": 1, "equal_pairs": 0, "unavailable": 3, "coverage": 0.25, "partial": true, "server_tokens": 11, "tokenizer_tokens": 10,
        })
    );
    assert_eq!(
        (&report["models"]["m"]["requests"], &report["slowest"][0]["request_id"]),
        (&json!(3), &json!("0"))
    );
    assert!(
        text(&run(&format!("report {SAMPLE}")).stdout)
            .contains("partial: covers 25.0%, 3 unavailable")
    );
}

#[test]
fn server_counts_and_time_ranges_can_be_chosen() {
    let server = json_of(&format!("report {SAMPLE} --json --token-source server"));
    assert_eq!(
        [&server["output_tokens"], &server["input_tokens"], &server["tpot_ms"]["count"]],
        [53, 10, 1]
    );
    let range = json_of(&format!(
        "report {SAMPLE} --json --since 2026-01-02T03:04:06Z --until 2026-01-02T03:04:07.678901Z"
    ));
    assert_eq!([&range["requests"], &range["filtered_out"]], [1, 3]);
    assert_eq!(
        text(&run(&format!("report {SAMPLE} --until 2026-01-01")).stdout),
        "No request started in that time range.\n"
    );
}

#[test]
fn percentiles_match_a_sorted_list() {
    let mut record: Value =
        serde_json::from_str(std::fs::read_to_string(SAMPLE).unwrap().lines().nth(1).unwrap())
            .unwrap();
    let mut random = StdRng::seed_from_u64(1);
    for count in [1, 10, 100, 5000] {
        let mut values: Vec<f64> =
            (0..count).map(|_| 10f64.powf(random.random_range(1.0..6.0))).collect();
        let line = |value: &f64| {
            record["duration_ms"] = json!(value);
            format!("{record}\n")
        };
        let log = file(values.iter().map(line).collect::<String>());
        let found = &json_of(&format!("report --json {}", log.path().display()))["duration_ms"];
        values.sort_by(f64::total_cmp);
        for percent in [50, 90, 95, 99] {
            let expected = values[usize::div_ceil(count * percent, 100) - 1];
            assert!(
                (found[format!("p{percent}")].as_f64().unwrap() / expected - 1.0).abs() < 0.0006,
                "{count} {percent}"
            );
        }
    }
}

#[test]
fn a_log_that_powershell_saved_as_utf_16_reads_the_same() {
    let clean = std::fs::read_to_string(SAMPLE).unwrap();
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let saved = file(windows.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    let [found, expected] = [saved.path().to_str().unwrap(), SAMPLE]
        .map(|path| text(&run(&format!("report --json {path}")).stdout));
    assert!(expected.contains("\"requests\": 4"), "{expected}");
    assert_eq!(found, expected);
}

#[test]
fn damage_is_skipped_with_its_line_number_and_an_empty_log_says_so() {
    let clean = std::fs::read_to_string(SAMPLE).unwrap();
    let damaged =
        file(format!("\u{feff}{}{{\"v\":1}}\r\n\r\n{}", clean.replace('\n', "\r\n"), &clean[..99]));
    let output =
        command().args(["report", "--json"]).stdin(damaged.reopen().unwrap()).output().unwrap();
    let (report, said): (Value, _) =
        (serde_json::from_slice(&output.stdout).unwrap(), text(&output.stderr));
    assert_eq!([&report["requests"], &report["skipped_lines"]], [4, 2]);
    assert!(
        said.contains("line 5: skipped: missing field")
            && said.contains("line 7: skipped: the record is cut short"),
        "{said}"
    );

    assert_eq!(text(&run("report").stdout), "The log is empty.\n");
    let table = file("a,b\n1,2\n");
    let wrong = run(&format!("report {}", table.path().display()));
    assert!(!wrong.status.success() && text(&wrong.stderr).contains("holds no request record"));
}

#[test]
fn two_runs_are_shown_with_the_change_and_names_cannot_steer_a_terminal() {
    let other = file(
        std::fs::read_to_string(SAMPLE)
            .unwrap()
            .replace("700.0", "350.0")
            .replace("\"g\"", "\"\\u001b[2J\""),
    );
    let compare = format!("report {SAMPLE} --by-model --compare {}", other.path().display());
    assert_eq!(
        json_of(&format!("{compare} --json"))["change"]["ttft_ms"]["max"],
        json!({"absolute": -350.0, "relative": -0.5})
    );
    let table = text(&run(&compare).stdout);
    let row = table.lines().find(|line| line.starts_with("TTFT max")).unwrap();
    assert_eq!(crate::support::words(row)[3..], ["700.00", "350.00", "-350.00", "-50.0%"]);
    assert!(!table.contains('\u{1b}'));
}
