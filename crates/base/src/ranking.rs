//! Short lists of the largest things seen.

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
