//! A map that forgets what has not been written lately, at no cost for each entry.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};

/// Entries are written to the newer of two generations. Starting another generation forgets the older one whole.
pub struct Generations<K, V, S = RandomState> {
    newer: HashMap<K, V, S>,
    older: HashMap<K, V, S>,
}

impl<K, V, S: Default> Default for Generations<K, V, S> {
    fn default() -> Self {
        Self { newer: HashMap::default(), older: HashMap::default() }
    }
}

impl<K: Eq + Hash, V, S: BuildHasher + Default> Generations<K, V, S> {
    pub fn get<Q: Eq + Hash + ?Sized>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        self.newer.get(key).or_else(|| self.older.get(key))
    }

    /// Returns the key's earlier value, from either generation.
    pub fn insert(&mut self, key: K, value: V) -> Option<V> {
        let older = self.older.remove(&key);
        self.newer.insert(key, value).or(older)
    }

    /// The same, but first starts a generation if the newer one already has the `most` entries.
    pub fn insert_within(&mut self, most: usize, key: K, value: V) -> Option<V> {
        if self.newer.len() >= most {
            self.start_generation();
        }
        self.insert(key, value)
    }

    pub fn newer_count(&self) -> usize {
        self.newer.len()
    }

    pub fn start_generation(&mut self) {
        self.older = std::mem::take(&mut self.newer);
    }
}
