//! The gRPC upstream and the HTTP/2 clients. Frames are written by hand, because a library would
//! put a queue between the instant that we note and the write.

use std::cell::Cell;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use base::time::Stamp;
use tokenclock::for_tests::ppl;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio::task::JoinSet;

use crate::http1;
use crate::load::{Run, Transport, connect};
use crate::support::raw::framed;
use proxy::runtime::clock;

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const WINDOW_UPDATE: u8 = 8;
const END_STREAM: u8 = 1;
const ACK: u8 = 1;
const END_HEADERS: u8 = 4;
/// More than any run uses, so that no window needs renewing.
const WINDOW: u32 = 1 << 30;

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload]
        .concat()
}

/// HPACK literals, which need no table.
fn headers(flags: u8, stream: u32, fields: &[(&str, &str)]) -> Vec<u8> {
    let literal = |(name, value): &(&str, &str)| {
        [&[0, name.len() as u8], name.as_bytes(), &[value.len() as u8], value.as_bytes()].concat()
    };
    frame(
        HEADERS,
        flags | END_HEADERS,
        stream,
        &fields.iter().flat_map(literal).collect::<Vec<_>>(),
    )
}

fn opening(stream_window: u32) -> Vec<u8> {
    let settings = [&[0, 4][..], &stream_window.to_be_bytes()].concat();
    [frame(SETTINGS, 0, 0, &settings), frame(WINDOW_UPDATE, 0, 0, &WINDOW.to_be_bytes())].concat()
}

struct Writer<W>(Mutex<W>);

impl<W: AsyncWrite + Unpin> Writer<W> {
    async fn write(&self, bytes: &[u8]) -> Option<Stamp> {
        let (mut socket, at) = (self.0.lock().await, clock::now());
        socket.write_all(bytes).await.ok()?;
        socket.flush().await.ok().map(|()| at)
    }
}

/// Reads the next frame into `payload`, and acknowledges it if it holds settings.
async fn read(
    socket: &mut (impl AsyncRead + Unpin),
    writer: &Writer<impl AsyncWrite + Unpin>,
    payload: &mut Vec<u8>,
) -> Option<(u8, u8, u32)> {
    let mut head = [0; 9];
    socket.read_exact(&mut head).await.ok()?;
    let [a, b, c, kind, flags, stream @ ..] = head;
    payload.resize(u32::from_be_bytes([0, a, b, c]) as usize, 0);
    socket.read_exact(payload).await.ok()?;
    if (kind, flags) == (SETTINGS, 0) {
        writer.write(&frame(SETTINGS, ACK, 0, &[])).await?;
    }
    Some((kind, flags, u32::from_be_bytes(stream)))
}

pub async fn serve(stream: TcpStream, run: Rc<Run>) {
    let (reader, writer) = stream.into_split();
    let (mut reader, writer) = (BufReader::new(reader), Rc::new(Writer(Mutex::new(writer))));
    _ = reader.read_exact(&mut [0; PREFACE.len()]).await;
    writer.write(&opening(WINDOW)).await;
    let (mut payload, mut bodies, mut calls) =
        (Vec::new(), HashMap::<u32, Vec<u8>>::new(), JoinSet::new());
    while let Some((kind, flags, id)) = read(&mut reader, &writer, &mut payload).await {
        if kind == DATA {
            bodies.entry(id).or_default().extend(&payload);
        }
        if kind == DATA && flags & END_STREAM != 0 {
            let number = Run::number_in(&bodies.remove(&id).unwrap()).unwrap();
            calls.spawn_local(answer(Rc::clone(&run), Rc::clone(&writer), id, number));
        }
    }
}

async fn answer(run: Rc<Run>, writer: Rc<Writer<impl AsyncWrite + Unpin>>, id: u32, number: usize) {
    let token = |is_last: bool| {
        let detail = Some(ppl::Detail::default());
        let response = ppl::Response {
            status: is_last.into(),
            generated: " river~".into(),
            detail,
            ..Default::default()
        };
        frame(DATA, 0, id, &framed(&ppl::BatchedResponse { rsp: vec![response] }))
    };
    let batches = [false, true].map(|is_last| {
        [token(false).repeat(run.load.chunks_per_write - 1), token(is_last)].concat()
    });
    writer
        .write(&headers(0, id, &[(":status", "200"), ("content-type", "application/grpc")]))
        .await;
    run.generate(number, async |is_last| writer.write(&batches[usize::from(is_last)]).await).await;
    writer.write(&headers(END_STREAM, id, &[("grpc-status", "0")])).await;
}

fn request(run: &Run, number: usize, id: u32) -> Vec<u8> {
    let (path, content_type, body) = if run.load.transport == Transport::Grpc {
        let batch = ppl::BatchedRequest {
            req: vec![ppl::Request { prompt: run.prompt(number), ..Default::default() }],
        };
        ("/ppl.llm.proto.LLMService/Generation", "application/grpc", framed(&batch))
    } else {
        (run.load.events.path(), "application/json", http1::request_body(run, number).into())
    };
    let fields = [
        (":method", "POST"),
        (":scheme", "http"),
        (":authority", "bench"),
        (":path", path),
        ("content-type", content_type),
        ("content-length", &body.len().to_string()),
        ("te", "trailers"),
        ("x-request-id", &number.to_string()),
    ];
    [headers(0, id, &fields), frame(DATA, END_STREAM, id, &body)].concat()
}

pub async fn clients(address: SocketAddr, run: &Rc<Run>) {
    let connection = connect(address, None).await;
    let (wire, withholds) = (connection.clone(), run.load.transport == Transport::SseWithheld);
    let (reader, writer) = tokio::io::split(connection);
    let (mut reader, writer) =
        (BufReader::with_capacity(1 << 16, reader), Writer(Mutex::new(writer)));
    writer.write(&[PREFACE, &opening(if withholds { 0 } else { WINDOW })].concat()).await;
    let (start, send_window, id_of) =
        (clock::now(), Cell::new(65_535), |number: usize| 2 * number as u32 + 1);

    let send = async {
        for number in 0..run.load.streams {
            let request = request(run, number, id_of(number));
            run.await_turn(number, start).await;
            while send_window.get() < request.len() {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            send_window.update(|window| window - request.len());
            run.streams[number].requested.set(writer.write(&request).await.unwrap());
            run.streams[number].request_written.set(clock::now());
        }
    };
    let grant = async {
        for number in (0..run.load.streams).filter(|_| withholds) {
            run.await_turn(number, start + Duration::from_secs(1)).await;
            writer.write(&frame(WINDOW_UPDATE, 0, id_of(number), &WINDOW.to_be_bytes())).await;
        }
    };
    let receive = async {
        let (mut payload, mut open) = (Vec::new(), run.load.streams);
        while open > 0
            && let Some((kind, flags, id)) = read(&mut reader, &writer, &mut payload).await
        {
            let number = id as usize / 2;
            match kind {
                DATA => run.deliver(number, &payload, wire.end_arrival().latest),
                WINDOW_UPDATE if id == 0 => send_window
                    .update(|w| w + u32::from_be_bytes(payload[..].try_into().unwrap()) as usize),
                RST_STREAM if !run.streams[number].is_complete.get() => open -= 1,
                _ => {}
            }
            if matches!(kind, DATA | HEADERS) && flags & END_STREAM != 0 {
                run.streams[number].is_complete.set(true);
                open -= 1;
            }
        }
    };
    tokio::join!(send, grant, receive);
}
