//! An exchange that is written down, so that it can be run with its bodies cut at every byte.

use crate::rig::{Found, Setup, at};
use crate::wire::Proto;

enum Part {
    Request(Vec<u8>),
    Head(Vec<(&'static str, &'static str)>),
    Reply(Vec<u8>),
}

pub struct Script {
    path: &'static str,
    pub setup: Setup,
    parts: Vec<(u32, Part)>,
}

impl Script {
    pub fn post(path: &'static str, body: impl AsRef<[u8]>) -> Self {
        Self {
            path,
            setup: Setup::default(),
            parts: vec![(0, Part::Request(body.as_ref().into()))],
        }
    }

    pub fn call(path: &'static str, request: Proto) -> Self {
        let grpc = "application/grpc";
        Self::post(path, request.framed()).sent_with("content-type", grpc).typed(grpc)
    }

    pub fn sent_with(mut self, name: &'static str, value: &'static str) -> Self {
        self.setup.headers.push((name, value));
        self
    }

    pub fn head(mut self, headers: &[(&'static str, &'static str)]) -> Self {
        self.parts.push((0, Part::Head(headers.into())));
        self
    }

    pub fn typed(self, content_type: &'static str) -> Self {
        self.head(&[("content-type", content_type)])
    }

    pub fn bytes(mut self, ms: u32, bytes: impl AsRef<[u8]>) -> Self {
        self.parts.push((ms, Part::Reply(bytes.as_ref().into())));
        self
    }

    pub fn ask(mut self, ms: u32, message: Proto) -> Self {
        self.parts.push((ms, Part::Request(message.framed())));
        self
    }

    pub fn reply(self, ms: u32, message: Proto) -> Self {
        self.bytes(ms, message.framed())
    }

    /// A whole reply, after 500 ms.
    pub fn json(self, reply: impl ToString) -> Found {
        self.typed("application/json").bytes(500, reply.to_string()).run()
    }

    pub fn events(self, events: &[(u32, impl ToString)]) -> Found {
        let send = |script: Self, (ms, data): &(u32, _)| {
            script.bytes(*ms, format!("data: {}\n\n", ToString::to_string(data)))
        };
        events.iter().fold(self.typed("text/event-stream"), send).run()
    }

    /// What is found, which must not depend on the size of the pieces.
    pub fn run(&self) -> Found {
        let whole = self.in_pieces(usize::MAX);
        for size in 1..64 {
            assert_eq!(self.in_pieces(size), whole, "in pieces of {size}");
        }
        whole
    }

    fn in_pieces(&self, size: usize) -> Found {
        let mut rig = self.setup.open("POST", self.path);
        for (ms, part) in &self.parts {
            match part {
                Part::Request(bytes) => {
                    bytes.chunks(size).for_each(|piece| rig.observer.request_data(piece, at(*ms)));
                }
                Part::Head(headers) => _ = rig.head(200, headers),
                Part::Reply(bytes) => {
                    bytes.chunks(size).for_each(|piece| _ = rig.bytes(*ms, piece))
                }
            }
        }
        rig.observer.request_end();
        rig.end()
    }
}
