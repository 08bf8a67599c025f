//! Makes up TCP connections packet by packet, and writes them as the capture files that `watch` reads.

use etherparse::{PacketBuilder, TcpHeader, TcpOptionElement};

pub const PORT: u16 = 8000;
/// 2030-01-01.
const EPOCH_MICROS: u64 = 1_893_456_000_000_000;

#[derive(Clone)]
pub struct Packet {
    pub ms: f64,
    /// The last bytes of the source's and the destination's address.
    pub hosts: [u8; 2],
    pub tcp: TcpHeader,
    pub payload: Vec<u8>,
}

impl Packet {
    pub fn has(&self, text: &str) -> bool {
        memchr::memmem::find(&self.payload, text.as_bytes()).is_some()
    }
}

pub struct Connection {
    pub packets: Vec<Packet>,
    /// What the client advertises.
    pub window: u16,
    /// Whether the client acknowledges each segment at once.
    pub acknowledges: bool,
    ports: [u16; 2],
    /// The client's and the server's.
    next: [u32; 2],
}

impl Connection {
    /// Its sequence numbers wrap around within the first kilobyte.
    pub fn open(client_port: u16, server_port: u16, ms: f64) -> Self {
        let next =
            [100, 700].map(|before_wrap| u32::MAX - before_wrap - u32::from(client_port % 97));
        let mut it = Self {
            packets: Vec::new(),
            window: 502,
            acknowledges: true,
            ports: [client_port, server_port],
            next,
        };
        for side in [0, 1] {
            let syn = it.add(side, ms, b"");
            (syn.syn, syn.ack) = (true, side == 1);
            syn.set_options(&[TcpOptionElement::WindowScale(7)]).unwrap();
            it.next[side] += 1;
        }
        it.acknowledge(ms);
        it
    }

    fn add(&mut self, side: usize, ms: f64, payload: &[u8]) -> &mut TcpHeader {
        let window = [self.window, 512][side];
        let mut tcp =
            TcpHeader::new(self.ports[side], self.ports[1 - side], self.next[side], window);
        (tcp.ack, tcp.acknowledgment_number) = (true, self.next[1 - side]);
        self.next[side] = self.next[side].wrapping_add(payload.len() as u32);
        self.packets.push(Packet {
            ms,
            hosts: [[1, 2], [2, 1]][side],
            tcp,
            payload: payload.into(),
        });
        &mut self.packets.last_mut().unwrap().tcp
    }

    pub fn acknowledge(&mut self, ms: f64) {
        self.add(0, ms, b"");
    }

    /// An acknowledgement which also says that this packet arrived twice.
    pub fn report_duplicate(&mut self, ms: f64, packet: &Packet) {
        let from = packet.tcp.sequence_number;
        let bytes = (from, from.wrapping_add(packet.payload.len() as u32));
        let option = TcpOptionElement::SelectiveAcknowledgement(bytes, [None; 3]);
        self.add(0, ms, b"").set_options(&[option]).unwrap();
    }

    pub fn client(&mut self, ms: f64, bytes: impl AsRef<[u8]>) {
        bytes.as_ref().chunks(65_000).for_each(|segment| _ = self.add(0, ms, segment));
    }

    pub fn server(&mut self, ms: f64, bytes: impl AsRef<[u8]>) {
        self.add(1, ms, bytes.as_ref());
        if self.acknowledges {
            self.acknowledge(ms + 0.02);
        }
    }

    pub fn hang_up(&mut self, by_server: bool, is_reset: bool, ms: f64) {
        let last = self.add(by_server.into(), ms, b"");
        (last.fin, last.rst) = (!is_reset, is_reset);
    }

    /// A streamed chat request whose prompt has so many words.
    pub fn ask(&mut self, ms: f64, id: &str, words: usize) {
        self.client(ms, request(id, words));
    }

    pub fn begin_reply(&mut self, ms: f64) {
        self.server(ms, "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n");
    }

    pub fn token(&mut self, ms: f64, number: usize) {
        self.server(ms, chunk(&event(number)));
    }

    pub fn end_reply(&mut self, ms: f64, tokens: usize) {
        self.server(ms, chunk(&last_events(tokens)) + "0\r\n\r\n");
    }

    /// A whole exchange, with a TTFT of 100 ms and then a token every 20 ms, ten in all.
    pub fn exchange(&mut self, ms: f64, id: &str) {
        self.ask(ms, id, 20_000);
        self.begin_reply(ms + 2.0);
        (0..10).for_each(|number| self.token(ms + 100.0 + 20.0 * number as f64, number));
        self.end_reply(ms + 280.0, 10);
    }
}

pub fn request(id: &str, words: usize) -> String {
    let prompt = format!("{id} {}", "the ".repeat(words));
    let body = format!(
        r#"{{"model":"m","stream":true,"messages":[{{"role":"user","content":"{prompt}"}}]}}"#
    );
    format!(
        "POST /v1/chat/completions HTTP/1.1\r\nx-request-id: {id}\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    )
}

pub fn event(number: usize) -> String {
    format!("data: {{\"choices\":[{{\"index\":0,\"delta\":{{\"content\":\" w{number}x\"}}}}]}}\n\n")
}

pub fn last_events(tokens: usize) -> String {
    let finish = r#""choices":[{"index":0,"delta":{},"finish_reason":"length"}]"#;
    format!("data: {{{finish},\"usage\":{{\"completion_tokens\":{tokens}}}}}\n\ndata: [DONE]\n\n")
}

fn chunk(text: &str) -> String {
    format!("{:x}\r\n{text}\r\n", text.len())
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Container {
    Pcap,
    PcapNanos,
    PcapBigEndian,
    Pcapng,
}

#[derive(Clone, Copy, Debug)]
pub struct Format {
    pub container: Container,
    pub link_type: u16,
    pub is_ipv6: bool,
    pub snapshot: usize,
}

pub const ETHERNET: Format =
    Format { container: Container::Pcap, link_type: 1, is_ipv6: false, snapshot: 262_144 };

fn frame(packet: &Packet, format: Format) -> Vec<u8> {
    let ether_type: &[u8] = if format.is_ipv6 { &[0x86, 0xDD] } else { &[8, 0] };
    let mut frame = match format.link_type {
        0 => vec![2, 0, 0, 0],
        1 => [&[0; 12], ether_type].concat(),
        113 => [&[0; 14], ether_type].concat(),
        276 => [ether_type, &[0; 18]].concat(),
        _ => Vec::new(),
    };
    let [from, to] = packet.hosts;
    let ip = match format.is_ipv6 {
        true => PacketBuilder::ipv6([from; 16], [to; 16], 64),
        false => PacketBuilder::ipv4([10, 0, 0, from], [10, 0, 0, to], 64),
    };
    ip.tcp_header(packet.tcp.clone()).write(&mut frame, &packet.payload).unwrap();
    // Ethernet pads short frames, and that padding is no payload.
    frame.resize(frame.len().max(if format.link_type == 1 { 60 } else { 0 }), 0);
    frame
}

pub fn file(packets: &[Packet], format: Format) -> Vec<u8> {
    let Format { container, link_type, snapshot, .. } = format;
    let is_big = container == Container::PcapBigEndian;
    let words = |words: &[u32]| -> Vec<u8> {
        words
            .iter()
            .flat_map(|word| if is_big { word.to_be_bytes() } else { word.to_le_bytes() })
            .collect()
    };
    let block = |kind: u32, mut body: Vec<u8>| {
        body.resize(body.len().next_multiple_of(4), 0);
        let length = body.len() as u32 + 12;
        [words(&[kind, length]), body, words(&[length])].concat()
    };
    let (magic, unit) =
        if container == Container::PcapNanos { (0xA1B2_3C4D, 1000) } else { (0xA1B2_C3D4, 1) };
    let version = if is_big { 0x0002_0004 } else { 0x0004_0002 };
    let mut file = match container {
        Container::Pcapng => {
            let section = block(0x0A0D_0D0A, words(&[0x1A2B_3C4D, 1, u32::MAX, u32::MAX]));
            // Its one option says that stamps are in nanoseconds.
            [section, block(1, words(&[link_type.into(), snapshot as u32, 0x0001_0009, 9, 0]))]
                .concat()
        }
        _ => words(&[magic, version, 0, 0, snapshot as u32, link_type.into()]),
    };
    for packet in packets {
        let (frame, micros) =
            (frame(packet, format), EPOCH_MICROS + (packet.ms * 1e3).round() as u64);
        let kept = &frame[..frame.len().min(snapshot)];
        let record = |first, second| {
            [&words(&[first, second, kept.len() as u32, frame.len() as u32]), kept].concat()
        };
        file.extend(match container {
            Container::Pcapng => block(
                6,
                [words(&[0]), record(((micros * 1000) >> 32) as u32, (micros * 1000) as u32)]
                    .concat(),
            ),
            _ => record((micros / 1_000_000) as u32, (micros % 1_000_000) as u32 * unit),
        });
    }
    file
}
