//! Finds open requests by the key that their replies carry.

use std::collections::{BTreeMap, VecDeque};

use super::request::Request;

/// Requests that share a key. If there are several, their replies cannot be told apart, so none is
/// measured and each end that arrives closes the oldest.
#[derive(Default)]
pub struct SameId {
    /// Kept in place, since it is nearly always the only one and every chunk goes to it.
    newest: Option<Request>,
    /// Oldest first.
    older: VecDeque<Request>,
}

impl SameId {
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
    /// Most exchanges have one key, which so needs no look-up and no memory of its own.
    first_key: Box<[u8]>,
    first: SameId,
    /// Boxed, because a node of the map has room for eleven.
    others: BTreeMap<Box<[u8]>, Box<SameId>>,
}

impl ByKey {
    #[inline]
    fn is_first(&self, key: &[u8]) -> bool {
        self.first.newest.is_some() && self.first_key.iter().eq(key)
    }

    pub fn get(&self, key: &[u8]) -> Option<&SameId> {
        if self.is_first(key) { Some(&self.first) } else { self.others.get(key).map(Box::as_ref) }
    }

    pub fn get_mut(&mut self, key: &[u8]) -> Option<&mut SameId> {
        if self.is_first(key) {
            Some(&mut self.first)
        } else {
            self.others.get_mut(key).map(Box::as_mut)
        }
    }

    /// The newest request of each key.
    fn newest(&self) -> impl Iterator<Item = (&[u8], &Request)> {
        let others = self.others.iter().map(|(key, same_id)| (&**key, &**same_id));
        let all = [(&*self.first_key, &self.first)].into_iter().chain(others);
        all.filter_map(|(key, same_id)| Some((key, same_id.newest()?)))
    }

    pub fn any(&self) -> Option<&Request> {
        self.newest().next().map(|(_, request)| request)
    }

    /// The key of the request that ranks lowest.
    pub fn lowest<T: Ord>(&self, rank: impl Fn(&Request) -> T) -> Option<Box<[u8]>> {
        self.newest().min_by_key(|(_, request)| rank(request)).map(|(key, _)| key.into())
    }

    pub fn entry(&mut self, key: Box<[u8]>) -> &mut SameId {
        let is_free = self.first.newest.is_none() && !self.others.contains_key(&key);
        if is_free || self.is_first(&key) {
            self.first_key = key;
            &mut self.first
        } else {
            self.others.entry(key).or_default()
        }
    }

    pub fn remove(&mut self, key: &[u8]) -> SameId {
        if self.is_first(key) {
            std::mem::take(&mut self.first)
        } else {
            self.others.remove(key).map_or_else(SameId::default, |same_id| *same_id)
        }
    }

    pub fn each(&mut self) -> impl Iterator<Item = &mut Request> {
        self.first.each().chain(self.others.values_mut().flat_map(|same_id| same_id.each()))
    }

    pub fn extract(&mut self, is_due: impl Fn(&SameId) -> bool) -> impl Iterator<Item = Request> {
        let first =
            if is_due(&self.first) { std::mem::take(&mut self.first) } else { SameId::default() };
        let others = self.others.extract_if(.., move |_, same_id| is_due(same_id));
        first.into_each().chain(others.flat_map(|(_, same_id)| same_id.into_each()))
    }
}
