//! Takes both bodies of an exchange through their framing and their dialect.

use std::sync::Arc;

use http::{HeaderMap, request};

use super::body::{ReplyBody, RequestBody};
use super::recorder::{Origin, Recorder};
use super::requests::Requests;
use super::settings::Settings;
use crate::base::clock::Arrival;
use crate::dialect::{Decoder, Dialect, Scope};
use crate::meter::Ending;
use crate::record::Unmeasured;

#[derive(Clone, Copy)]
pub enum Direction {
    Request,
    Reply,
}

pub struct Reading {
    pub settings: Arc<Settings>,
    decoder: Box<dyn Decoder>,
    request: Option<Box<RequestBody>>,
    reply: Option<ReplyBody>,
    latest_reply_data: Arrival,
    pub requests: Requests,
}

impl Reading {
    pub fn new(
        dialect: &'static Dialect,
        settings: &Arc<Settings>,
        recorder: &Arc<dyn Recorder>,
        head: &request::Parts,
        start: Arrival,
    ) -> Self {
        let origin = Origin::new(head, &settings.label_headers);
        let mut requests = Requests::new(dialect, settings, recorder, origin, start);
        let request = RequestBody::new(dialect, &head.headers, settings)
            .inspect_err(|reason| requests.unreadable_request(*reason, start))
            .ok()
            .map(Box::new);
        let decoder = (dialect.decoder)(head.uri.path());
        Self {
            settings: Arc::clone(settings),
            decoder,
            request,
            reply: None,
            latest_reply_data: start,
            requests,
        }
    }

    /// About how many bytes may have to be parsed in one go, if this many more of a body came.
    pub fn weight(&self, direction: Direction, more: usize) -> usize {
        match direction {
            Direction::Request => self.request.as_ref().map_or(0, |body| body.weight(more)),
            Direction::Reply => self.reply.as_ref().map_or(0, |body| body.weight(more)),
        }
    }

    pub fn data(&mut self, direction: Direction, bytes: &[u8], at: Arrival) {
        match direction {
            Direction::Request => self.request_data(bytes, at),
            Direction::Reply => self.reply_data(bytes, at),
        }
    }

    /// Part of a body could not be kept until there was time to read it.
    pub fn lose_data(&mut self, direction: Direction, reason: Unmeasured, at: Arrival) {
        match direction {
            Direction::Request if self.request.take().is_some() => {
                self.requests.unreadable_request(reason, at);
            }
            Direction::Reply if self.reply.is_some() => self.give_up(reason),
            Direction::Request | Direction::Reply => {}
        }
    }

    fn request_data(&mut self, bytes: &[u8], at: Arrival) {
        let Self { request: Some(body), decoder, requests, .. } = self else { return };
        let pushed = body.push(bytes, |request| {
            if !requests.expects_request() {
                return Ok(());
            }
            match request.and_then(|request| decoder.request(request)) {
                Err(reason) if requests.scope() == Scope::Message => {
                    requests.unreadable_message(reason.in_request(), at);
                    Ok(())
                }
                asks => requests.asked(asks?, at),
            }
        });
        if let Err(reason) = pushed
            && requests.expects_request()
        {
            requests.unreadable_request(reason.in_request(), at);
        }
        if !requests.expects_request() {
            self.request = None;
        }
    }

    pub fn request_end(&mut self) {
        if self.request.take().is_some() && self.requests.scope() == Scope::Exchange {
            self.requests.lose_track(Unmeasured::MalformedRequest);
        }
    }

    pub fn reply_head(&mut self, headers: &HeaderMap, at: Arrival) {
        match ReplyBody::new(self.requests.dialect(), &*self.decoder, headers, &self.settings) {
            Ok(body) => {
                self.decoder.headers(headers, &mut self.requests.at(at));
                self.reply = Some(body);
            }
            Err(reason) => self.give_up(reason),
        }
    }

    fn reply_data(&mut self, bytes: &[u8], at: Arrival) {
        let Some(body) = &mut self.reply else { return };
        self.latest_reply_data = at;
        let pushed = body.push(bytes, &mut *self.decoder, &mut self.requests.at(at));
        match pushed {
            Err(reason) => self.give_up(reason),
            Ok(()) if !self.requests.needs_reply() => self.reply = None,
            Ok(()) => {}
        }
    }

    /// Lets the decoder state what it held back, while its requests are still open.
    pub fn settle(&mut self, ending: Ending, at: Arrival) {
        let Some(mut body) = self.reply.take() else { return };
        let complete = ending == Ending::BodyEnded;
        // An event that lacks its last line end came with the last bytes.
        let last = if body.is_opaque() { at } else { self.latest_reply_data };
        let ended = match complete {
            true => body.end(&mut *self.decoder, &mut self.requests.at(last)),
            false => Ok(()),
        };
        match ended {
            Ok(()) => self.decoder.end(complete, &mut self.requests.at(at)),
            Err(reason) => self.give_up(reason),
        }
    }

    pub fn give_up(&mut self, reason: Unmeasured) {
        self.reply = None;
        if reason == Unmeasured::InternalError {
            self.request = None;
        }
        self.requests.unreadable_reply(reason);
    }
}
