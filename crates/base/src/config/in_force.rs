//! The one handle through which every thread reads the settings, and a reload replaces them.

use std::sync::{Arc, Mutex};

use crate::lock;

/// `T` is the configuration with all that is built from it, so that a reload changes both or neither.
pub struct InForce<T>(Arc<Mutex<(Arc<T>, Reloads)>>);

#[derive(Clone, Copy, Default)]
pub struct Reloads {
    pub applied: u64,
    pub failed: u64,
    pub latest_failed: bool,
}

impl<T> Clone for InForce<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<T> InForce<T> {
    pub fn new(settings: T) -> Self {
        Self(Arc::new(Mutex::new((Arc::new(settings), Reloads::default()))))
    }

    /// What it returns stays as it is, so a request ends under the settings with which it began.
    pub fn get(&self) -> Arc<T> {
        Arc::clone(&lock(&self.0).0)
    }

    pub fn reloads(&self) -> Reloads {
        lock(&self.0).1
    }

    /// `None` counts a reload that failed.
    pub fn reload(&self, new: Option<T>) {
        let (settings, reloads) = &mut *lock(&self.0);
        reloads.latest_failed = new.is_none();
        match new {
            Some(new) => (*settings, reloads.applied) = (Arc::new(new), reloads.applied + 1),
            None => reloads.failed += 1,
        }
    }
}
