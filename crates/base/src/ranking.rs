//! Keeps the largest few of many things, in bounded memory.

use std::collections::BTreeMap;

/// Keeps `list` to its `most` largest, the largest first. An item is only made if it earns a place.
pub fn offer<T>(
    list: &mut Vec<T>,
    most: usize,
    size_of: impl Fn(&T) -> f64,
    size: f64,
    make: impl FnOnce() -> T,
) {
    let rank = list.partition_point(|other| size_of(other) >= size);
    if rank < most {
        list.insert(rank, make());
        list.truncate(most);
    }
}

/// Takes all but the `most` largest values out of a map, and returns them. Doing so whenever the map has grown to twice
/// that size bounds its memory. A small value can then be lost, but hardly a large one.
pub fn remove_smallest<K: Ord, V>(
    map: &mut BTreeMap<K, V>,
    most: usize,
    size_of: impl Fn(&K, &V) -> f64,
) -> Vec<(K, V)> {
    let mut all: Vec<_> = std::mem::take(map).into_iter().collect();
    all.sort_by(|a, b| size_of(&b.0, &b.1).total_cmp(&size_of(&a.0, &a.1)));
    let smallest = all.split_off(most.min(all.len()));
    map.extend(all);
    smallest
}
