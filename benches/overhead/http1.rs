//! The SSE upstream and its HTTP/1 clients. Events have the shape and size of vLLM's.

use std::net::SocketAddr;
use std::rc::Rc;

use tokenclock::base::clock::Stamp;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::load::{Extra, Load, Run, connect};
use crate::support::raw::{DONE, End, LAST_CHUNK, SSE_HEAD, chunk, post};

pub const PATH: &str = "/v1/chat/completions";
/// Tokens differ in length, so that no two neighbouring events are the same.
const WORDS: [&str; 4] = [" the", " river", ",", " \\\"keeps"];

fn event(delta: &str, finish_reason: &str) -> String {
    event_with(delta, "null", finish_reason, "")
}

fn event_with(delta: &str, logprobs: &str, finish_reason: &str, usage: &str) -> String {
    format!(
        "data: {{\"id\":\"chatcmpl-8f2c1e0b7a9d4c35b6e1f0a2d3c4b5a6\",\"object\":\"chat.completion.chunk\",\"created\":1798194346,\
         \"model\":\"meta-llama/Llama-3.1-8B\",\"choices\":[{{\"index\":0,\"delta\":{delta},\"logprobs\":{logprobs},\"finish_reason\":{finish_reason}}}]{usage}}}\n\n"
    )
}

fn token(position: usize, load: Load) -> String {
    let (word, count) = (WORDS[position % WORDS.len()], position + 1);
    let delta = format!(r#"{{"content":"{word}{}~"}}"#, "x".repeat(load.event_padding));
    match load.extra {
        Extra::Nothing => event(&delta, "null"),
        Extra::RunningUsage => {
            let total = 400 + count;
            let usage = format!(
                r#","usage":{{"prompt_tokens":400,"total_tokens":{total},"completion_tokens":{count}}}"#
            );
            event_with(&delta, "null", "null", &usage)
        }
        Extra::Logprobs => {
            let (logprob, bytes) = (-1.0 / count as f64, word.as_bytes());
            let logprobs = format!(
                r#"{{"content":[{{"token":"{word}","logprob":{logprob},"bytes":{bytes:?},"top_logprobs":[]}}]}}"#
            );
            event_with(&delta, &logprobs, "null", "")
        }
    }
}

pub fn request_body(run: &Run, number: usize) -> String {
    let (model, prompt) = (number % run.load.models, run.prompt(number));
    format!(
        r#"{{"model":"m{model}","stream":true,"messages":[{{"role":"user","content":"{prompt}"}}]}}"#
    )
}

pub fn batches(load: Load) -> Vec<String> {
    let size = load.chunks_per_write;
    let distinct = match load.extra {
        Extra::Nothing if load.event_padding > 0 => 1,
        Extra::Nothing => WORDS.len(),
        Extra::RunningUsage | Extra::Logprobs => load.chunks / size,
    };
    let batch = |number: usize| {
        (number * size..(number + 1) * size).map(|position| chunk(&token(position, load))).collect()
    };
    (0..distinct).map(batch).collect()
}

pub async fn serve(stream: TcpStream, run: Rc<Run>) {
    let mut end = End::new(stream);
    let number = Run::number_in(end.message().await.1.as_bytes()).unwrap();
    let mut stream = end.0.into_inner();
    _ = stream
        .write_all(
            format!("{SSE_HEAD}{}", chunk(&event(r#"{"role":"assistant","content":""}"#, "null")))
                .as_bytes(),
        )
        .await;

    let mut batches = run.batches.iter().cycle();
    let write = async |_| {
        let (bytes, at) = (batches.next()?.as_bytes(), Stamp::now());
        if run.load.event_padding == 0 {
            return stream.write_all(bytes).await.ok().map(|()| at);
        }
        for piece in bytes.chunks(1024) {
            stream.write_all(piece).await.ok()?;
            // Gives the proxy time to read each piece by itself.
            let resume = Stamp::now() + std::time::Duration::from_micros(50);
            while Stamp::now() < resume {
                tokio::task::yield_now().await;
            }
        }
        Some(at)
    };
    run.generate(number, write).await;
    // Apart from the last token, whose stamp these bytes would otherwise replace.
    tokio::time::sleep(run.load.gap).await;
    _ = stream
        .write_all(
            format!("{}{}{LAST_CHUNK}", chunk(&event("{}", "\"length\"")), chunk(DONE)).as_bytes(),
        )
        .await;
}

pub async fn clients(address: SocketAddr, run: &Rc<Run>) {
    let (start, mut clients) = (Stamp::now(), tokio::task::JoinSet::new());
    for number in 0..run.load.streams {
        run.await_turn(number, start).await;
        clients.spawn_local(client(address, Rc::clone(run), number));
    }
    clients.join_all().await;
}

async fn client(address: SocketAddr, run: Rc<Run>, number: usize) {
    let request = post(PATH, &format!("x-request-id: {number}\r\n"), &request_body(&run, number));
    let mut connection = connect(address).await;
    let (wire, mut buffer, mut tail) =
        (connection.clone(), Vec::with_capacity(16 * 1024), Vec::new());
    run.streams[number].requested.set(Stamp::now());
    _ = connection.write_all(request.as_bytes()).await;
    drop(request);
    while connection.read_buf(&mut buffer).await.is_ok_and(|count| count > 0) {
        run.deliver(number, &buffer, wire.end_arrival().latest);
        tail.extend(&buffer[buffer.len().saturating_sub(8)..]);
        tail.drain(..tail.len().saturating_sub(8));
        if tail.ends_with(b"\r\n0\r\n\r\n") {
            return run.streams[number].is_complete.set(true);
        }
        buffer.clear();
    }
}
