//! Where a pipeline's findings go.

use super::completed::Completed;
use super::event::Event;
use super::request::Request;
use crate::meter::Sample;
use base::config::Config;
use base::time::Stamp;

pub trait Sink {
    /// What the sink keeps about each request, in the pipeline's table.
    type Notes: Default;

    /// Samples of a request that is still open, and the number of chunks that brought them.
    fn samples(&mut self, request: &mut Request<Self::Notes>, samples: &[Sample], chunks: u64);

    /// A request has ended, and has yet to be explained.
    fn measured(&mut self, _request: &mut Request<Self::Notes>, _so_far: &Completed) {}

    /// It comes exactly once for each request that was measured.
    fn completed(&mut self, request: &mut Request<Self::Notes>, completed: Completed);

    /// An event that is about no request.
    fn traffic(&mut self, _event: Event) {}

    /// Time has passed, and these are the settings in force.
    fn advance(&mut self, _now: Stamp, _config: &std::sync::Arc<Config>) {}
}
