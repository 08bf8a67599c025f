//! One TCP connection: its two streams, and what its flags and holes mean for its requests.

use crate::conversation::Conversation;
use crate::segment::Segment;
use crate::sender::Sender;
use crate::shared::Shared;
use crate::stream::{Piece, Stream};
use base::time::Stamp;
use record::Unmeasured;
use tokenclock_core::meter::Ending;

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Client,
    Server,
}

impl Side {
    fn other(self) -> Self {
        if self == Self::Client { Self::Server } else { Self::Client }
    }
}

pub struct Connection {
    pub conversation: Conversation,
    /// By `Side`: what each has sent.
    streams: [Stream; 2],
    sender: Sender,
    /// The client's SYN, if it was captured: its sequence number and its window scale.
    pub opening: Option<(u32, Option<u8>)>,
    pub last_seen: Stamp,
    state: State,
    is_server_done: bool,
}

#[derive(PartialEq)]
enum State {
    Followed,
    /// It is a second view of a connection that is followed under other addresses.
    Ignored,
    /// It is kept for a moment longer, so that its last packets are not taken for a new connection.
    Closed,
}

impl Connection {
    pub fn new(first: &Segment, side: Side) -> Self {
        let is_opening = first.syn && side == Side::Client;
        Self {
            conversation: match first.syn {
                true => Conversation::Reading(Default::default()),
                false => Conversation::adrift(Unmeasured::MissedStart),
            },
            streams: Default::default(),
            sender: Sender::default(),
            opening: is_opening.then_some((first.seq, first.window_scale)),
            last_seen: first.at,
            state: State::Followed,
            is_server_done: false,
        }
    }

    pub fn ignore(&mut self) {
        self.state = State::Ignored;
    }

    fn has_hung_up(&self) -> bool {
        self.state == State::Closed
    }

    /// A server that stood still when its client left may answer much later, which is no new request's reply.
    pub fn is_over(&self) -> bool {
        self.has_hung_up() && self.is_server_done
    }

    pub fn segment(&mut self, side: Side, segment: Segment, shared: &mut Shared) {
        self.last_seen = self.last_seen.max(segment.at);
        self.is_server_done |= segment.rst || (segment.fin && side == Side::Server);
        if self.state != State::Followed {
            if segment.fin || segment.rst {
                self.state = State::Closed;
            }
            return;
        }
        let has_data = segment.length() > 0;
        if let Some(ack) = segment.ack {
            let other = &mut self.streams[side.other() as usize];
            // A bare acknowledgement may lag behind what was sent before the capture began.
            if has_data || segment.syn {
                other.begin_at(ack);
            }
            other.acknowledge(ack, segment.at);
            // Whoever sends data or hangs up has dealt with all that it acknowledges, so that has to be read first.
            if has_data || segment.fin || segment.rst {
                other.give_up_to(ack);
                self.read_waiting(side.other(), shared);
            }
        }
        if self.holds_server_back(side, &segment, shared) {
            self.conversation.lose_timing(Unmeasured::Backpressure);
        }
        if segment.rst {
            return self.reset(side, &segment, shared);
        }
        let stream = &mut self.streams[side as usize];
        if segment.syn {
            stream.begin_at(segment.seq);
        }
        if has_data || segment.fin {
            if let Some(piece) = stream.push(segment, shared) {
                self.read(side, piece, shared);
            }
            self.read_waiting(side, shared);
        }
    }

    /// Whether this segment shows that the client, and not the server, sets the pace of the reply.
    fn holds_server_back(&mut self, side: Side, segment: &Segment, shared: &mut Shared) -> bool {
        let port = segment.from.port();
        match side {
            Side::Client => self.sender.client_segment(segment),
            Side::Server if segment.syn => {
                if let Some((_, offered)) = self.opening {
                    self.sender.set_window_scale(segment.window_scale.and(offered).unwrap_or(0));
                }
                false
            }
            Side::Server if segment.length() == 0 => false,
            Side::Server if self.sender.has_sent(segment) => self.sender.repeat(segment),
            Side::Server => {
                let may_have_nagle = !shared.without_nagle.contains(&port);
                if may_have_nagle && self.sender.defies_nagle(segment) {
                    shared.without_nagle.insert(port);
                }
                self.sender.new_data(segment, may_have_nagle)
            }
        }
    }

    fn reset(&mut self, side: Side, segment: &Segment, shared: &mut Shared) {
        let is_refusal = side == Side::Server && segment.ack == self.opening.map(|(seq, _)| seq);
        shared.seen.refused_connections += u64::from(is_refusal && segment.ack.is_some());
        // A reset's own number shows whether its sender had sent more than we saw.
        if !is_refusal {
            self.streams[side as usize].give_up_to(segment.seq);
            self.read_waiting(side, shared);
        }
        self.hang_up(side, true, segment.at, shared);
    }

    fn hang_up(&mut self, side: Side, is_reset: bool, at: Stamp, shared: &mut Shared) {
        match side {
            Side::Client => self.conversation.end(Ending::ClientLeft, at, shared),
            Side::Server => self.conversation.server_closed(is_reset, at, shared),
        }
        self.close(Unmeasured::MissedEnd, at, shared);
    }

    /// Stops following it. Any request that is still open is recorded as unmeasured, for this reason.
    pub fn close(&mut self, reason: Unmeasured, at: Stamp, shared: &mut Shared) {
        if self.conversation.has_exchange() {
            self.conversation.lose(reason, at, shared);
        }
        self.conversation.end(Ending::Unfollowed(reason), at, shared);
        self.streams.iter_mut().for_each(|stream| stream.release(shared));
        self.state = State::Closed;
    }

    /// Gives up the holes that have been open too long.
    pub fn expire(&mut self, now: Stamp, shared: &mut Shared) {
        for side in [Side::Client, Side::Server] {
            self.streams[side as usize].expire(now);
            self.read_waiting(side, shared);
        }
    }

    fn read_waiting(&mut self, side: Side, shared: &mut Shared) {
        while let Some(piece) = self.streams[side as usize].pop(shared) {
            self.read(side, piece, shared);
        }
    }

    fn read(&mut self, side: Side, piece: Piece, shared: &mut Shared) {
        let segment = match piece {
            _ if self.has_hung_up() => return,
            Piece::Hole => {
                return self.conversation.lose(Unmeasured::LostPackets, self.last_seen, shared);
            }
            Piece::Next(segment) => segment,
            // The server gets a request only once the retransmission has come, so that is its true arrival.
            Piece::Resent(segment) if side == Side::Client => segment,
            Piece::Resent(segment) => {
                self.conversation.lose_timing(Unmeasured::LostPackets);
                segment
            }
        };
        match side {
            _ if segment.payload.is_empty() => {}
            Side::Client => self.conversation.client_bytes(&segment.payload, segment.at, shared),
            Side::Server => self.conversation.server_bytes(&segment.payload, segment.at, shared),
        }
        if segment.cut > 0 {
            shared.seen.cut_segments += 1;
            self.conversation.lose(Unmeasured::CutPackets, segment.at, shared);
        }
        if segment.fin {
            self.hang_up(side, false, segment.at, shared);
        }
    }
}
