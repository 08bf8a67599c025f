//! A hint to the processor.

/// Asks the processor for a value that is needed soon. Between two chunks of a stream its state drops out of the
/// caches, and waiting for that costs more than measuring does. Asked for before a system call, it comes for nothing.
#[inline]
pub fn prefetch<T: ?Sized>(value: &T) {
    const LINE: usize = 64;
    let start = std::ptr::from_ref(value).cast::<u8>();
    for offset in (0..size_of_val(value) + start.addr() % LINE).step_by(LINE) {
        branches::prefetch_read_data::<u8, 0>(start.wrapping_add(offset));
    }
}
