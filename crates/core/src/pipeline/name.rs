//! What a request is called, by itself and by others.

use std::sync::{Arc, OnceLock};

use super::event::Key;

/// The model of a request that names none.
pub const UNKNOWN_MODEL: &str = "unknown";

/// Enough to name a request's span.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct TraceLink {
    pub key: Key,
    /// If its client was tracing.
    pub trace_id: Option<u128>,
}

/// How a request is named, in its own record and in those of the requests that it delayed. It outlives the request.
#[derive(Clone, Default)]
pub struct Name(Arc<Named>);

#[derive(Default)]
pub struct Named {
    pub link: TraceLink,
    /// Whichever is needed or known first: the client's, the server's, or ours.
    pub id: OnceLock<String>,
    /// It tells this process's ids from those of others.
    pub run: u32,
}

impl Name {
    pub fn new(link: TraceLink, id: Option<String>, run: u32) -> Self {
        Self(Arc::new(Named { link, id: id.map_or_else(OnceLock::new, OnceLock::from), run }))
    }

    fn ours(&self) -> String {
        format!("tc-{:08x}-{}", self.run, self.link.key)
    }

    /// From now on it does not change.
    pub fn settled(&self) -> String {
        self.id.get_or_init(|| self.ours()).clone()
    }

    pub fn so_far(&self) -> String {
        self.id.get().cloned().unwrap_or_else(|| self.ours())
    }
}

impl std::ops::Deref for Name {
    type Target = Named;

    fn deref(&self) -> &Named {
        &self.0
    }
}

impl PartialEq for Name {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
