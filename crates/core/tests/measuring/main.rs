//! Framing, dialects and the meter together: bytes and instants in, records and samples out.
//! No socket is opened and no clock is read.

#![expect(clippy::unwrap_used, reason = "a test fails by panicking")]

mod audio;
mod cache;
mod captures;
mod causes;
mod changes;
mod choices;
mod contradictions;
mod culprits;
mod disaggregated;
mod engine_captures;
mod engine_routes;
mod engine_services;
mod engines;
mod field_cases;
mod first_sight;
mod forms;
mod grpc;
mod late;
mod ledgers;
mod limits;
mod mixes;
mod outcomes;
mod output;
mod pace;
mod pipeline;
mod playing;
mod possible;
mod privacy;
mod properties;
mod queues;
mod rig;
mod sampling;
mod scheduler;
mod scoring;
mod script;
mod sequences;
mod simulation;
mod staging;
mod stalls;
mod steady_batch;
mod timings;
mod traces;
mod triton;
mod unread;
mod usage;
mod wire;
