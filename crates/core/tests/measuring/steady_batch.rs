//! Clients that each ask again as soon as they are answered keep an engine's batch at one size. Its steps then say
//! nothing of what a stream would take alone, and all of its streams end at once.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use record::Part;
use serde_json::json;

use crate::playing::{Exchange, play};
use crate::rig::{DONE, content};
use crate::scoring::totals;
use crate::traces::words;

const REPLY_TOKENS: usize = 60;

struct Stream {
    exchange: Exchange,
    prompt: usize,
    unread: usize,
    tokens_left: usize,
}

/// A step takes 25 ms whatever its batch, plus 0.2 µs for each token of context and 0.1 ms for each prompt token.
/// The clients all begin together. Once, a long prompt with a short reply passes through.
fn exchanges(clients: usize, long_prompt_at_ms: f64, jitter: f64, seed: u64) -> Vec<Exchange> {
    let (mut random, mut asked) = (StdRng::seed_from_u64(seed), 0);
    let mut ask = |ms: f64, prompt: usize, tokens_left: usize| {
        asked += 1;
        let messages = [json!({"role": "user", "content": words(asked, prompt)})];
        let body = json!({"stream": true, "messages": messages});
        let exchange = Exchange::new(&format!("r{asked}"), ms, body);
        Stream { exchange, prompt, unread: prompt, tokens_left }
    };
    let mut running: Vec<_> = (0..clients).map(|_| ask(0.0, 2, REPLY_TOKENS)).collect();
    let (mut ended, mut now) = (Vec::new(), 1.0);
    while !running.is_empty() {
        let (began, mut budget) = (now, 2048);
        now += 25.0 * (1.0 + jitter * random.random_range(-1.0..1.0));
        for stream in &mut running {
            let read = stream.unread.min(budget);
            now += 0.1 * read as f64 + 2e-4 * (stream.prompt - stream.unread) as f64;
            (stream.unread, budget) = (stream.unread - read, budget - read);
        }
        for stream in running.iter_mut().filter(|it| it.unread == 0) {
            stream.exchange.event(now, content(" a"));
            stream.tokens_left -= 1;
        }
        for mut stream in running.extract_if(.., |it| it.tokens_left == 0).collect::<Vec<_>>() {
            stream.exchange.event(now, DONE);
            if stream.prompt == 2 && now < 40_000.0 {
                running.push(ask(now + 0.5, 2, REPLY_TOKENS));
            }
            ended.push(stream.exchange);
        }
        if (began..now).contains(&long_prompt_at_ms) {
            running.push(ask(long_prompt_at_ms, 15_000, 5));
        }
    }
    ended
}

#[test]
fn a_batch_that_never_shrinks_is_not_blamed_for_the_time_of_a_step() {
    let mut invented = Vec::new();
    for clients in [4, 10, 40] {
        for (seed, jitter) in (0..).zip([0.0, 0.01, 0.03, 0.1]) {
            let records = play(&exchanges(clients, 14_000.0, jitter, seed));
            let sum = totals(records.values());
            invented.push((clients, jitter, sum[Part::OthersDecode] / sum[Part::OwnDecode]));
        }
    }
    assert!(invented.iter().all(|(.., share)| *share < 0.08), "{invented:.3?}");
}

/// If all replies end during the prompt's prefill, no stream times its last steps.
#[test]
fn a_long_prompt_is_no_pause_wherever_the_replies_end() {
    for step in 0..=REPLY_TOKENS {
        let records = play(&exchanges(10, 14_000.0 + 25.0 * step as f64, 0.01, 1));
        let sum = totals(records.values());
        assert_eq!(sum[Part::Pause], 0.0, "{step}");
        assert!(sum[Part::Unknown] < 1.0, "{step}: {}", sum[Part::Unknown]);
        // Its 1.5 s of prefill held each of the ten clients up, in a stream or in the queue.
        let held_up_ms = sum[Part::OthersPrefill] + sum[Part::Queue];
        assert!((15_000.0..18_000.0).contains(&held_up_ms), "{step}: {held_up_ms}");
    }
}
