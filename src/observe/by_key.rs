//! Finds open requests by the key that their replies carry.

use std::collections::{BTreeMap, VecDeque};

use super::open::Open;

/// Requests that share a key, oldest first. If there are several, their replies cannot be told
/// apart, so none is measured and each end that arrives closes the oldest.
pub type Twins = VecDeque<Open>;

#[derive(Default)]
pub struct ByKey {
    /// The empty key, which is the only one in most exchanges, needs no look-up.
    unkeyed: Twins,
    keyed: BTreeMap<Box<[u8]>, Twins>,
}

impl ByKey {
    pub fn get(&mut self, key: &[u8]) -> Option<&mut Twins> {
        if key.is_empty() { Some(&mut self.unkeyed) } else { self.keyed.get_mut(key) }
    }

    /// Has room for one more.
    pub fn entry(&mut self, key: Box<[u8]>) -> &mut Twins {
        let twins =
            if key.is_empty() { &mut self.unkeyed } else { self.keyed.entry(key).or_default() };
        if twins.is_empty() {
            twins.reserve_exact(1);
        }
        twins
    }

    pub fn remove(&mut self, key: &[u8]) -> Twins {
        if key.is_empty() {
            std::mem::take(&mut self.unkeyed)
        } else {
            self.keyed.remove(key).unwrap_or_default()
        }
    }

    pub fn each(&mut self) -> impl Iterator<Item = &mut Open> {
        self.keyed.values_mut().flatten().chain(&mut self.unkeyed)
    }

    pub fn extract(&mut self, is_due: impl Fn(&Twins) -> bool) -> impl Iterator<Item = Open> {
        let unkeyed = if is_due(&self.unkeyed) { self.remove(b"") } else { Twins::new() };
        let keyed = self.keyed.extract_if(.., move |_, twins| is_due(twins));
        keyed.flat_map(|(_, twins)| twins).chain(unkeyed)
    }
}
