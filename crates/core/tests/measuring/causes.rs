//! Situations in which it is easy to name a wrong cause.

use record::{Cause, Part, QueueFor, Unexplained};
use serde_json::json;

use crate::playing::{Exchange, play};
use crate::rig::{DONE, delta, usage};
use crate::staging::{
    STEP, after, assert_part, background, beside, chat, prompt, stalls, steps, stream,
};

#[test]
fn a_silence_is_a_pause_only_where_the_wire_shows_that() {
    let steps = steps(&[(2000.0, 400.0)]);
    let records = beside(&steps, []);
    assert_eq!(stalls(&records["a0"]), [(Cause::Pause, None)]);
    assert_part(&records["a0"], Part::Pause, 400.0, 1.0);
    assert_eq!(stalls(&play(&background("a", &steps)[..1])["a0"]), [(Cause::Unknown, None)]);

    let blamed = |other: Exchange| {
        stalls(&beside(&steps, [other])["a0"])
            .iter()
            .map(|(cause, by)| (*cause, by.is_some()))
            .collect::<Vec<_>>()
    };
    assert_eq!(
        blamed(stream("b", 1990.0, prompt(7, 8000), after(&steps, 2400.0, 9))),
        [(Cause::Prefill, true)]
    );
    let came_during_it = stream("b", 2300.0, prompt(7, 200), after(&steps, 2440.0, 9));
    assert_eq!(blamed(came_during_it), [(Cause::Pause, false)]);
    let gave_up =
        Exchange { gives_up: Some(2390.0), ..Exchange::new("b", 1990.0, prompt(7, 8000)) };
    assert_eq!(blamed(gave_up), [(Cause::Prefill, true)]);
}

#[test]
fn a_step_that_grows_with_its_batch_is_the_others_decoding() {
    let steps: Vec<_> = (1..=100)
        .map(|step| f64::from(step * 20))
        .chain((1..=40).map(|step| f64::from(2000 + step * 120)))
        .collect();
    let joining = (0..5).map(|number| {
        stream(&format!("b{number}"), 1990.0, prompt(9 + number, 5), after(&steps, 2100.0, 99))
    });
    let record = &beside(&steps, joining)["a0"];
    assert_eq!(stalls(record), []);
    assert!(record.time_ms.unwrap()[Part::OthersDecode] > 3600.0, "{}", json!(record.time_ms));
    assert_part(record, Part::Pause, 0.0, 0.0);
    assert_part(record, Part::OthersPrefill, 0.0, 20.0);
}

#[test]
fn small_steps_do_not_hide_a_prefill() {
    let slowed = (1..=36).map(|step| 2000.0 + 36.0 * f64::from(step));
    let steps: Vec<_> = (1..=80)
        .map(|step| f64::from(step) * STEP)
        .chain(slowed)
        .chain((1..80).map(|step| 3296.0 + f64::from(step) * STEP))
        .collect();
    let records =
        beside(&steps, [stream("b", 1859.0, prompt(7, 14_668), after(&steps, 3296.0, 20))]);
    let parts = records["b"].ttft_parts.unwrap();
    assert!(
        (parts.queue_ms.unwrap() - 141.0).abs() < 40.0
            && (parts.prefill_ms.unwrap() - 1296.0).abs() < 40.0,
        "{parts:?}"
    );
    assert_part(&records["a0"], Part::OthersPrefill, 36.0 * 11.0, 15.0);
    assert_eq!(records["a0"].delayed_by[0].request_id, "b");
}

#[test]
fn neither_a_cached_turn_nor_an_image_is_blamed_for_its_bytes() {
    let steps = steps(&[(2000.0, 1000.0)]);
    let mut turn = prompt(8, 66_000);
    let earlier = stream("earlier", 0.0, turn.clone(), after(&steps, 0.0, 3));
    turn["messages"].as_array_mut().unwrap().push(json!({"role": "user", "content": "and then?"}));
    let image = chat(json!([{"type": "image_url", "image_url": {"url": "A".repeat(600_000)}}]));
    for (second, first_token) in [(&turn, 3025.0), (&turn, 3050.0), (&image, 3025.0)] {
        let first = stream("first", 1990.0, prompt(7, 20_000), after(&steps, 3025.0, 9));
        let second = stream("second", 2090.0, second.clone(), after(&steps, first_token, 9));
        let records = beside(&steps, [earlier.clone(), first, second]);
        assert_eq!(stalls(&records["a0"]), [(Cause::Prefill, Some("first"))]);
        assert!(
            records["second"].delay_caused_ms.unwrap()
                < 0.1 * records["first"].delay_caused_ms.unwrap()
        );
    }
}

#[test]
fn a_prompt_is_not_blamed_for_more_than_its_like_have_cost() {
    let extras: Vec<_> = (1..=10)
        .map(|number| (f64::from(number) * 400.0, if number == 10 { 352.0 } else { 2.0 }))
        .collect();
    let steps = steps(&extras);
    let small = (0..).zip(&extras).map(|(seed, (at, _))| {
        stream(&format!("b{seed}"), at - 10.0, prompt(seed + 9, 1300), after(&steps, at + STEP, 5))
    });
    assert_eq!(stalls(&beside(&steps, small)["a0"]), [(Cause::Pause, None)]);
}

#[test]
fn a_small_body_that_refers_to_a_stored_conversation_can_cost_much() {
    let steps = steps(&[(2000.0, 500.0)]);
    let body =
        json!({"model": "m", "stream": true, "input": "go on", "previous_response_id": "resp_1"});
    let mut exchange = Exchange { path: "/v1/responses", ..Exchange::new("b", 1990.0, body) };
    for ms in after(&steps, 2500.0, 9) {
        exchange.event(ms, json!({"type": "response.output_text.delta", "delta": " a"}));
    }
    let response =
        json!({"status": "completed", "usage": {"input_tokens": 30_000, "output_tokens": 9}});
    exchange.event(2725.0, json!({"type": "response.completed", "response": response}));
    assert_eq!(stalls(&beside(&steps, [exchange])["a0"]), [(Cause::Prefill, Some("b"))]);
}

#[test]
fn a_role_event_ends_a_prefill_unless_it_came_at_once() {
    let steps = steps(&[(2000.0, 1274.0)]);
    for (role, first_text) in [(3299.0, 3374.0), (1926.0, 3299.0)] {
        let mut exchange = stream("b", 1925.0, prompt(7, 25_000), after(&steps, first_text, 9));
        exchange.writes.insert(
            0,
            (role, format!("data: {}\n\n", delta(r#"{"role":"assistant","content":""}"#))),
        );
        let records = beside(&steps, [exchange]);
        assert_eq!(stalls(&records["a0"]), [(Cause::Prefill, Some("b"))]);
        assert_part(&records["b"], Part::Queue, 75.0, 1.0);
        assert_part(&records["b"], Part::Unknown, 0.0, 1.0);
    }
}

fn unstreamed(id: &str, start: f64, tokens: usize, end: f64) -> Exchange {
    let mut body = prompt(tokens as u64, tokens);
    body["stream"] = false.into();
    let usage = json!({"prompt_tokens": tokens, "completion_tokens": 40});
    let reply = json!({"choices": [{"index": 0, "message": {"content": "a"}, "finish_reason": "stop"}], "usage": usage});
    Exchange { writes: vec![(end, reply.to_string())], ..Exchange::new(id, start, body) }
}

#[test]
fn a_request_that_is_not_streamed_works_too() {
    let steps = steps(&[(2000.0, 1500.0)]);
    let large = unstreamed("large", 1960.0, 30_000, 4500.0);
    for small in [
        None,
        Some(unstreamed("small", 1970.0, 50, 4500.0)),
        Some(stream("small", 1970.0, prompt(5, 50), after(&steps, 3500.0, 9))),
    ] {
        let records = beside(&steps, [large.clone()].into_iter().chain(small));
        assert_eq!(stalls(&records["a0"]), [(Cause::Prefill, Some("large"))]);
        assert_part(&records["large"], Part::OwnPrefill, 1525.0, 30.0);
    }
    let alone = &play(&[large])["large"];
    assert_eq!(
        (alone.unexplained, alone.time_ms.unwrap()[Part::Unknown]),
        (Some(Unexplained::NoSteps), 2540.0)
    );
}

#[test]
fn two_ranks_or_two_models_are_each_explained_by_itself() {
    let paused = steps(&[(2000.0, 400.0)]);
    for (model, offset, worker) in
        [("m", 11.0, None), ("other", 7.0, None), ("m", 0.0, Some("http://b:8000@1"))]
    {
        let flowing: Vec<_> = steps(&[]).iter().map(|ms| ms + offset).collect();
        let mut others = background("b", &flowing);
        others.push(stream("innocent", 1990.0, prompt(7, 9000), after(&flowing, 2420.0, 30)));
        for other in &mut others {
            other.body = other.body.replace("\"m\"", &format!("{model:?}"));
            other.reply_headers.extend(worker.map(|worker| ("x-smg-routed-worker-id", worker)));
        }
        let records = beside(&paused, others);
        assert_eq!(
            (stalls(&records["a0"]), stalls(&records["b0"])),
            (vec![(Cause::Pause, None)], vec![]),
            "{model} {worker:?}"
        );
        assert!(
            records["a0"].engine != records["b0"].engine
                && records["b0"].engine == records["innocent"].engine
        );
    }
}

#[test]
fn adapters_whose_steps_coincide_become_one_engine() {
    let steps = steps(&[
        (500.0, 150.0),
        (1000.0, 150.0),
        (1500.0, 150.0),
        (2000.0, 150.0),
        (4500.0, 600.0),
    ]);
    let mut others = background("b", &steps);
    others.push(stream("long", 4490.0, prompt(7, 9000), after(&steps, 5100.0, 20)));
    others.iter_mut().for_each(|it| it.body = it.body.replace("\"m\"", "\"adapter\""));
    assert_eq!(stalls(&beside(&steps, others)["a0"]).last(), Some(&(Cause::Prefill, Some("long"))));
}

#[test]
fn streams_that_are_not_in_step_get_no_cause() {
    use rand::{RngExt, SeedableRng};
    let mut random = rand::rngs::StdRng::seed_from_u64(1);
    let mut wandering = |number: u32| {
        let mut now = f64::from(number) * 150.0;
        let start = now;
        let gap = |_| {
            now += random.random_range(20.0..60.0)
                + if random.random_bool(0.01) { 400.0 } else { 0.0 };
            now
        };
        stream(
            &format!("r{number:02}"),
            start,
            prompt(number.into(), 500),
            (0..80).map(gap).collect::<Vec<_>>(),
        )
    };
    for record in play(&(0..60).map(&mut wandering).collect::<Vec<_>>()).values().skip(20) {
        assert_eq!(
            (record.unexplained, &record.delayed_by),
            (Some(Unexplained::OutOfStep), &vec![]),
            "{:?}",
            record.request_id
        );
        assert!(stalls(record).iter().all(|stall| *stall == (Cause::Unknown, None)));
    }
}

#[test]
fn a_load_an_upload_and_a_held_back_tool_call_each_have_their_part() {
    let mut ollama = Exchange {
        path: "/api/chat",
        reply_headers: vec![("content-type", "application/x-ndjson")],
        ..Exchange::new("b", 0.0, prompt(7, 100))
    };
    ollama.writes = (0..20)
        .map(|step| {
            (
                1000.0 + f64::from(step) * STEP,
                "{\"message\":{\"content\":\" a\"},\"done\":false}\n".into(),
            )
        })
        .collect();
    ollama.writes.push((
        1480.0,
        json!({"done": true, "load_duration": 900_000_000, "prompt_eval_duration": 95_000_000})
            .to_string(),
    ));
    let record = &play(&[ollama])["b"];
    assert_part(record, Part::Load, 900.0, 0.0);
    assert_part(record, Part::Queue, 0.0, 0.0);

    let steps = steps(&[]);
    let record = &beside(
        &steps,
        [Exchange {
            uploaded: 2990.0,
            ..stream("b", 990.0, prompt(7, 50), after(&steps, 3025.0, 9))
        }],
    )["b"];
    assert_part(record, Part::Upload, 2000.0, 0.0);
    assert_part(record, Part::Queue, 10.0, 1.0);

    let call = json!({"tool_calls": [{"index": 0, "function": {"name": "find", "arguments": "x".repeat(150)}}]});
    for has_role in [true, false] {
        let mut exchange = Exchange::new("b", 990.0, prompt(7, 50));
        if has_role {
            exchange.event(1025.0, delta(r#"{"role":"assistant"}"#));
        }
        [delta(&call.to_string()), usage(50, 41), DONE.into()]
            .iter()
            .for_each(|event| exchange.event(2025.0, event));
        let record = &beside(&steps, [exchange])["b"];
        assert_part(record, Part::Queue, 10.0, 50.0);
        assert!(record.time_ms.unwrap()[Part::OwnDecode] > 850.0, "{}", json!(record.time_ms));
    }
}

#[test]
fn a_stated_queue_time_is_only_the_least_that_it_can_be() {
    let steps = steps(&[(2000.0, 1400.0), (3425.0, 100.0)]);
    let mut late = stream("late", 2079.0, prompt(8, 2000), after(&steps, 3550.0, 9));
    late.writes.insert(9, (3750.0, "data: {\"choices\":[],\"metrics\":{\"queue_time_ms\":0,\"time_to_first_token_ms\":125}}\n\n".into()));
    let record = &beside(
        &steps,
        [stream("long", 1990.0, prompt(7, 28_000), after(&steps, 3425.0, 9)), late],
    )["late"];
    assert_part(record, Part::Queue, 1346.0, 1.0);
    assert_eq!(
        (record.ttft_parts.unwrap().queue_ms, record.queue_for),
        (Some(1346.0), Some(QueueFor::Prefill))
    );
    assert_eq!(record.delayed_by[0].request_id, "long");
}

/// As on a CPU, where a prompt's token costs about a step.
#[test]
fn before_there_is_a_fit_short_prompts_do_not_acquit_a_long_one() {
    let steps = steps(&[(1000.0, 100.0), (2000.0, 2500.0)]);
    let short = stream("short", 990.0, prompt(6, 20), after(&steps, 1100.0, 9));
    let long = stream("long", 1990.0, prompt(7, 600), after(&steps, 4500.0, 9));
    assert_eq!(
        stalls(&beside(&steps, [short, long])["a0"]).last(),
        Some(&(Cause::Prefill, Some("long")))
    );
}

#[test]
fn a_request_that_comes_during_a_pause_queues_for_that() {
    let steps = steps(&[(2000.0, 2500.0)]);
    let record =
        &beside(&steps, [stream("b", 2500.0, prompt(7, 10), after(&steps, 4560.0, 9))])["b"];
    assert_eq!(record.queue_for, Some(QueueFor::Pause));
}

#[test]
fn streams_that_catch_up_at_once_show_that_the_engine_did_not_pause() {
    let held: Vec<_> = steps(&[])
        .iter()
        .map(|ms| if (2000.0..2400.0).contains(ms) { 2400.0 } else { *ms })
        .collect();
    let record =
        &beside(&held, [stream("b", 1990.0, prompt(7, 66_000), after(&held, 2450.0, 9))])["a0"];
    assert_eq!(stalls(record), [(Cause::Unknown, None)]);
    assert_part(record, Part::Pause, 0.0, 0.0);
}

#[test]
fn neither_a_refused_request_nor_one_that_gave_up_long_ago_is_a_culprit() {
    let steps = steps(&[(2000.0, 400.0), (4000.0, 400.0)]);
    let refused = |id, status| Exchange {
        status,
        writes: vec![(2010.0, String::new())],
        ..Exchange::new(id, 1990.0, prompt(status.into(), 9000))
    };
    let gone = Exchange { gives_up: Some(510.0), ..Exchange::new("gone", 500.0, prompt(8, 9000)) };
    let later = stream("later", 3990.0, prompt(7, 8000), after(&steps, 4400.0, 9));
    let records = beside(&steps, [refused("bad", 400), refused("busy", 429), gone, later]);
    assert_eq!(stalls(&records["a0"]), [(Cause::Pause, None), (Cause::Prefill, Some("later"))]);
}

#[test]
fn a_long_gap_is_a_stall_even_in_the_first_stream_of_a_process() {
    for chunks in [&[100.0, 125.0, 10_125.0][..], &[100.0, 10_100.0, 10_125.0], &[100.0, 10_100.0]]
    {
        let record = &play(&[stream("a", 0.0, prompt(7, 5), chunks.to_vec())])["a"];
        assert_eq!(
            (stalls(record), record.stalls[0].ms),
            (vec![(Cause::Unknown, None)], 10_000.0),
            "{chunks:?}"
        );
        assert!(record.stalled_ms.unwrap().unknown >= 9000.0, "{chunks:?}");
    }
}

#[test]
fn a_slow_model_is_not_put_aside_by_a_fast_one_whose_steps_it_happens_to_meet() {
    let steps = steps(&[]);
    let body = json!({"model": "large", "stream": true, "messages": []});
    let slow = stream("slow", 1000.0, body, after(&steps, 1100.0, 180).into_iter().step_by(9));
    let records = beside(&steps, [slow]);
    assert_eq!(records["slow"].engine.as_deref(), Some("large#1"));
    assert_part(&records["slow"], Part::PutAside, 0.0, 0.0);
}

#[test]
fn a_short_stream_that_misses_rounds_in_every_gap_was_not_preempted() {
    let steps = steps(&[]);
    let slow =
        stream("slow", 1000.0, prompt(7, 5), after(&steps, 1100.0, 60).into_iter().step_by(9));
    let record = &beside(&steps, [slow])["slow"];
    assert_eq!(record.unexplained, Some(Unexplained::WhichEngine));
    assert_part(record, Part::PutAside, 0.0, 0.0);
    assert!(stalls(record).iter().all(|stall| *stall == (Cause::Unknown, None)));
}
