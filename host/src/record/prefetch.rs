//! Prefetches memory that another core used last.
//!
//! A slot moves from a request's core to a worker's and back. The resulting cache misses are its largest
//! cost, unless prefetching overlaps them.

const LINE_BYTES: usize = 64;

/// Prefetches `count` items for writing, without blocking. Any address is safe, since nothing is accessed.
#[inline]
pub(super) fn for_writing<T>(start: *const T, count: usize) {
    let first = start.addr() & !(LINE_BYTES - 1);
    for line in (first..start.addr() + count * size_of::<T>()).step_by(LINE_BYTES) {
        line_for_writing(line);
    }
}

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code, reason = "the intrinsic only prefetches for reading")]
#[inline]
fn line_for_writing(address: usize) {
    // SAFETY: the instruction is a hint that never faults, and changes no memory or register.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn line_for_writing(_: usize) {}
