//! Finds open requests by the key that their replies carry.

use std::collections::{BTreeMap, VecDeque};

use super::request::Request;

/// Requests that share a key. If there are several, their replies cannot be told apart, so none is
/// measured and each end that arrives closes the oldest.
#[derive(Default)]
pub struct Twins {
    /// Kept in place, since it is nearly always the only one and every chunk goes to it.
    newest: Option<Request>,
    /// Oldest first.
    older: VecDeque<Request>,
}

impl Twins {
    pub fn count(&self) -> usize {
        self.older.len() + usize::from(self.newest.is_some())
    }

    pub fn newest(&self) -> Option<&Request> {
        self.newest.as_ref()
    }

    pub fn newest_mut(&mut self) -> Option<&mut Request> {
        self.newest.as_mut()
    }

    pub fn push(&mut self, open: Request) {
        self.older.extend(self.newest.replace(open));
    }

    pub fn take_oldest(&mut self) -> Option<Request> {
        self.older.pop_front().or_else(|| self.newest.take())
    }

    fn each(&mut self) -> impl Iterator<Item = &mut Request> {
        self.older.iter_mut().chain(&mut self.newest)
    }

    pub fn into_each(self) -> impl Iterator<Item = Request> {
        self.older.into_iter().chain(self.newest)
    }
}

#[derive(Default)]
pub struct ByKey {
    /// The empty key, which is the only one in most exchanges, needs no look-up.
    unkeyed: Twins,
    /// Boxed, because a node of the map has room for eleven.
    keyed: BTreeMap<Box<[u8]>, Box<Twins>>,
}

impl ByKey {
    pub fn get(&self, key: &[u8]) -> Option<&Twins> {
        if key.is_empty() { Some(&self.unkeyed) } else { self.keyed.get(key).map(Box::as_ref) }
    }

    pub fn any(&self) -> Option<&Request> {
        self.unkeyed.newest().or_else(|| self.keyed.values().next()?.newest())
    }

    /// The key of the request that ranks lowest, of those that have a key.
    pub fn lowest<T: Ord>(&self, rank: impl Fn(&Request) -> T) -> Option<Box<[u8]>> {
        let ranked =
            self.keyed.iter().filter_map(|(key, twins)| Some((rank(twins.newest()?), key)));
        ranked.min().map(|(_, key)| key.clone())
    }

    pub fn get_mut(&mut self, key: &[u8]) -> Option<&mut Twins> {
        if key.is_empty() {
            Some(&mut self.unkeyed)
        } else {
            self.keyed.get_mut(key).map(Box::as_mut)
        }
    }

    pub fn entry(&mut self, key: Box<[u8]>) -> &mut Twins {
        if key.is_empty() { &mut self.unkeyed } else { self.keyed.entry(key).or_default() }
    }

    pub fn remove(&mut self, key: &[u8]) -> Twins {
        if key.is_empty() {
            std::mem::take(&mut self.unkeyed)
        } else {
            self.keyed.remove(key).map_or_else(Twins::default, |twins| *twins)
        }
    }

    pub fn each(&mut self) -> impl Iterator<Item = &mut Request> {
        self.keyed.values_mut().flat_map(|twins| twins.each()).chain(self.unkeyed.each())
    }

    pub fn extract(&mut self, is_due: impl Fn(&Twins) -> bool) -> impl Iterator<Item = Request> {
        let unkeyed = if is_due(&self.unkeyed) { self.remove(b"") } else { Twins::default() };
        let keyed = self.keyed.extract_if(.., move |_, twins| is_due(twins));
        keyed.flat_map(|(_, twins)| twins.into_each()).chain(unkeyed.into_each())
    }
}
