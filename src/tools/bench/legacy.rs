//! The `[RESULT]` lines of ppl.llm.serving's `client_qps_measure`. Scripts read them, so every
//! character is fixed, the missing colons too.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use record::{Record, millis};
use tokenclock_core::meter::Sample;

/// Sums over the successful requests.
#[derive(Default)]
pub struct Legacy {
    pub elapsed: Duration,
    requests: u64,
    input_tokens: u64,
    output_tokens: u64,
    expected_tokens: u64,
    prefill: Samples,
    decoding: Samples,
    token_gaps: Samples,
    durations: Samples,
}

/// Counts by microsecond.
#[derive(Default)]
struct Samples(BTreeMap<u64, u64>);

impl Samples {
    fn add(&mut self, ms: f64, weight: u64) {
        *self.0.entry((ms * 1e3).round() as u64).or_default() += weight;
    }

    fn count(&self) -> u64 {
        self.0.values().sum()
    }

    fn mean(&self) -> f64 {
        let sum: f64 = self.0.iter().map(|(micros, count)| *micros as f64 * *count as f64).sum();
        ratio(sum / 1e3, self.count() as f64)
    }

    /// `sorted[n * percent / 100]`, or the last.
    fn percentile(&self, percent: u64) -> f64 {
        let rank = self.count() * percent / 100;
        let mut seen = 0;
        let found = self.0.iter().find(|(_, count)| {
            seen += *count;
            seen > rank
        });
        found.or(self.0.last_key_value()).map_or(0.0, |(micros, _)| *micros as f64 / 1e3)
    }
}

impl fmt::Display for Samples {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "    min:[{:.2}], ", self.percentile(0))?;
        for percent in [1, 10, 25, 50, 75, 80, 90, 95, 99] {
            let colon = if matches!(percent, 1 | 95 | 99) { "" } else { ":" };
            write!(out, "{percent}%{colon}[{:.2}], ", self.percentile(percent))?;
        }
        write!(out, "max:[{:.2}]", self.percentile(100))
    }
}

fn ratio(amount: f64, per: f64) -> f64 {
    if per > 0.0 { amount / per } else { 0.0 }
}

impl Legacy {
    pub fn add(&mut self, record: &Record, input_tokens: Option<u64>, limit: u32, gaps: &[Sample]) {
        self.requests += 1;
        self.input_tokens += input_tokens.unwrap_or(0);
        self.output_tokens += record.total_output_tokens().unwrap_or(0);
        self.expected_tokens += u64::from(limit) * u64::from(record.sequences_requested);
        if let Some(ms) = record.duration_ms {
            self.durations.add(ms, 1);
        }
        for sequence in &record.sequences {
            if let Some(ms) = sequence.ttft_ms {
                self.prefill.add(ms, 1);
            }
            let of_one_token = (sequence.output_tokens == Some(1)).then_some(0.0);
            if let Some(ms) = sequence.tpot_ms.or(of_one_token) {
                self.decoding.add(ms, 1);
            }
        }
        gaps.iter().for_each(|gap| self.token_gaps.add(millis(gap.each()), gap.count.into()));
    }
}

impl fmt::Display for Legacy {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self {
            requests,
            input_tokens: input,
            output_tokens: output,
            expected_tokens: expected,
            ..
        } = *self;
        let seconds = self.elapsed.as_secs_f64();
        let each = |sum: u64| sum / requests.max(1);
        let per_second = |sum: u64| ratio(sum as f64, seconds);
        for line in [
            format!("benchmark time: {seconds:.2} s"),
            format!("request count: {requests}"),
            format!("avg input len: {}, total input len: {input}", each(input)),
            format!(
                "avg gen len: {}, real total gen len: {output}, expected total gen len: {expected}",
                each(output)
            ),
            format!("time per token: {:.2} ms", ratio(seconds * 1e3, output as f64)),
            format!("avg latency prefill: {:.2} ms", self.prefill.mean()),
            format!("avg latency decoding: {:.2} ms", self.decoding.mean()),
            format!("avg latency per prompt: {:.2} ms", self.durations.mean()),
            format!("tokens out per sec: {:.2}", per_second(output)),
            format!("tokens inout per sec: {:.2}", per_second(input + output)),
            format!("requests per sec: {:.2}", per_second(requests)),
            format!("prefill latency distribution (ms): \n{}", self.prefill),
            format!("decode latency per token distribution (ms): \n{}", self.token_gaps),
            format!("prompt latency distribution (ms): \n{}", self.durations),
        ] {
            writeln!(out, "[RESULT] {line}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use record::{SequenceRecord, TokenSource};

    #[test]
    fn the_lines_are_the_originals() {
        let mut legacy = Legacy { elapsed: Duration::from_millis(2500), ..Legacy::default() };
        // Input tokens, TTFT, then gaps of that many milliseconds, each for that many tokens.
        for (input, ttft, gaps) in
            [(10, 100.0, vec![(10, 3), (30, 1)]), (5, 300.0, vec![]), (8, 200.126, vec![(20, 4)])]
        {
            let (span, later): (u64, u64) =
                (gaps.iter().map(|(ms, n)| ms * n).sum(), gaps.iter().map(|gap| gap.1).sum());
            let sequence = SequenceRecord {
                ttft_ms: Some(ttft),
                tpot_ms: (later > 0).then(|| span as f64 / later as f64),
                output_tokens: Some(later + 1),
                token_source: Some(TokenSource::Server),
                ..SequenceRecord::default()
            };
            let duration_ms = Some(ttft + span as f64);
            let record = Record {
                duration_ms,
                sequences_requested: 1,
                sequences: vec![sequence],
                ..Record::default()
            };
            let mut samples = tokenclock_core::meter::Samples::default();
            for (ms, tokens) in gaps {
                let of = tokenclock_core::meter::Latency::TokenGap(TokenSource::Server);
                samples.add(of, Duration::from_millis(ms * tokens).into(), tokens, false);
            }
            legacy.add(&record, Some(input), 5, &samples);
        }
        let expected = [
            "[RESULT] benchmark time: 2.50 s",
            "[RESULT] request count: 3",
            "[RESULT] avg input len: 7, total input len: 23",
            "[RESULT] avg gen len: 3, real total gen len: 11, expected total gen len: 15",
            "[RESULT] time per token: 227.27 ms",
            "[RESULT] avg latency prefill: 200.04 ms",
            "[RESULT] avg latency decoding: 11.67 ms",
            "[RESULT] avg latency per prompt: 246.71 ms",
            "[RESULT] tokens out per sec: 4.40",
            "[RESULT] tokens inout per sec: 13.60",
            "[RESULT] requests per sec: 1.20",
            "[RESULT] prefill latency distribution (ms): ",
            "    min:[100.00], 1%[100.00], 10%:[100.00], 25%:[100.00], 50%:[200.13], 75%:[300.00], 80%:[300.00], 90%:[300.00], 95%[300.00], 99%[300.00], max:[300.00]",
            "[RESULT] decode latency per token distribution (ms): ",
            "    min:[10.00], 1%[10.00], 10%:[10.00], 25%:[10.00], 50%:[20.00], 75%:[20.00], 80%:[20.00], 90%:[30.00], 95%[30.00], 99%[30.00], max:[30.00]",
            "[RESULT] prompt latency distribution (ms): ",
            "    min:[160.00], 1%[160.00], 10%:[160.00], 25%:[160.00], 50%:[280.13], 75%:[300.00], 80%:[300.00], 90%:[300.00], 95%[300.00], 99%[300.00], max:[300.00]",
            "",
        ];
        assert_eq!(legacy.to_string(), expected.join("\n"));
    }
}
