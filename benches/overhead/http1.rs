//! The SSE upstream and its HTTP/1 clients.

use std::net::SocketAddr;
use std::rc::Rc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::load::{Opening, Run, connect};
use crate::support::raw::{End, LAST_CHUNK, post};
use proxy::runtime::clock;

pub fn request_body(run: &Run, number: usize) -> String {
    let (model, prompt) = (number % run.load.models, run.prompt(number));
    format!(
        r#"{{"model":"m{model}","stream":true,"messages":[{{"role":"user","content":"{prompt}"}}]}}"#
    )
}

pub async fn serve(stream: TcpStream, run: Rc<Run>) {
    let mut end = End::new(stream);
    let number = Run::number_in(end.message().await.1.as_bytes()).unwrap();
    let mut stream = end.0.into_inner();
    stream.set_nodelay(!run.load.has_nagle).unwrap();
    let (head, opening) = (run.load.events.head(), run.load.events.opening());
    let (at_once, mut with_first_token) = match run.load.opening {
        Opening::None => (vec![head], None),
        Opening::WithHead => (vec![head + &opening], None),
        Opening::AfterHead => (vec![head, opening], None),
        Opening::WithFirstToken => (vec![head], Some(opening)),
    };
    for bytes in at_once {
        _ = stream.write_all(bytes.as_bytes()).await;
    }

    let mut batches = run.batches.iter().cycle();
    let write = async |_| {
        if let Some(opening) = with_first_token.take() {
            stream.write_all(opening.as_bytes()).await.ok()?;
        }
        let (bytes, at) = (batches.next()?.as_bytes(), clock::now());
        if run.load.event_padding == 0 {
            return stream.write_all(bytes).await.ok().map(|()| at);
        }
        for piece in bytes.chunks(1024) {
            stream.write_all(piece).await.ok()?;
            // Gives the proxy time to read each piece by itself.
            let resume = clock::now() + std::time::Duration::from_micros(50);
            while clock::now() < resume {
                tokio::task::yield_now().await;
            }
        }
        Some(at)
    };
    run.generate(number, write).await;
    // Apart from the last token, whose stamp these bytes would otherwise replace.
    tokio::time::sleep(run.load.gap).await;
    _ = stream.write_all((run.load.events.closing() + LAST_CHUNK).as_bytes()).await;
}

pub async fn clients(address: SocketAddr, run: &Rc<Run>) {
    let (start, mut clients) = (clock::now(), tokio::task::JoinSet::new());
    for number in 0..run.load.streams {
        run.await_turn(number, start).await;
        clients.spawn_local(client(address, Rc::clone(run), number));
    }
    clients.join_all().await;
}

async fn client(address: SocketAddr, run: Rc<Run>, number: usize) {
    let request = post(
        run.load.events.path(),
        &format!("x-request-id: {number}\r\n"),
        &request_body(&run, number),
    );
    let mut connection = connect(address, run.tls.as_ref()).await;
    let (wire, mut buffer, mut tail) =
        (connection.clone(), Vec::with_capacity(16 * 1024), Vec::new());
    run.streams[number].requested.set(clock::now());
    _ = connection.write_all(request.as_bytes()).await;
    _ = connection.flush().await;
    run.streams[number].request_written.set(clock::now());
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
