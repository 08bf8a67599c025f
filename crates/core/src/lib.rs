//! The measuring core of tokenclock: bytes and instants in, records out. It opens no socket and reads no clock, so a
//! test can play any traffic through it in virtual time.
//!
//! ```text
//! one exchange   observe: framing ──▶ dialect ──▶ meter
//!                                                   │ events, through a bounded feed
//! one process               engine ◀──▶ pipeline ◀──┘ ──▶ a sink: samples at once, and each request's record
//! ```
//!
//! 1. An [`observe::Observer`] is lent the bytes of one request and its reply, each with the time of its arrival.
//! 2. [`framing`] cuts them into events, and a [`dialect`] says what each event holds: a token, a count, an end.
//! 3. The [`meter`] turns those facts and their times into TTFT, TPOT and gaps, each with its bounds.
//! 4. The [`pipeline`] gathers what all meters find. It asks the [`engine`] why each request took its time, and hands
//!    the finished record to its sink.
//!
//! [`scheduler`] goes the other way, from requests to an engine's steps, for `simulate` and `plan`.

pub mod dialect;
pub mod engine;
pub mod framing;
pub mod meter;
pub mod observe;
pub mod pipeline;
pub mod scheduler;
