//! Hints that bring memory into the cache before it is used. They change no result, and the memory need not exist.

use std::sync::LazyLock;

/// How far ahead of itself a loop asks for lines.
pub(super) const LEAD_BYTES: usize = 1 << 10;

/// Whether a line should be [claimed](claim) before it is stored to. Intel's cores take lines from each other twice as
/// fast that way, and share a line that they only load. AMD's take a freshly written line just by loading it.
#[inline]
pub(crate) fn claims_lines() -> bool {
    static IS_INTEL: LazyLock<bool> = LazyLock::new(processor::is_intel);
    *IS_INTEL
}

/// Starts to bring memory into the second-level cache, for use much later.
#[inline(always)]
pub(super) fn fetch(start: *const u8, bytes: usize) {
    lines(start, bytes).for_each(processor::fetch);
}

/// Starts to bring memory into the first-level cache, to be loaded soon.
#[inline(always)]
pub(super) fn borrow(start: *const u8, bytes: usize) {
    lines(start, bytes).for_each(processor::borrow);
}

/// The same, to be stored to soon. Other cores lose their copies, so this must not reach past the caller's own bytes.
#[inline(always)]
pub(super) fn claim(start: *const u8, bytes: usize) {
    lines(start, bytes).for_each(processor::claim);
}

/// Starts a loop that stores to `bytes` at each of `targets`. Returns for how many bytes it should go on to claim those
/// that lie [`LEAD_BYTES`] further.
#[inline(always)]
pub(super) fn start_claiming(targets: impl IntoIterator<Item = *const u8>, bytes: usize) -> usize {
    if !claims_lines() {
        return 0;
    }
    targets.into_iter().for_each(|target| claim(target, bytes.min(LEAD_BYTES)));
    bytes.saturating_sub(LEAD_BYTES)
}

#[inline(always)]
fn lines(start: *const u8, bytes: usize) -> impl Iterator<Item = *const u8> {
    (0..bytes).step_by(64).map(move |offset| start.wrapping_add(offset))
}

#[cfg(target_arch = "x86_64")]
mod processor {
    use std::arch::x86_64::{__cpuid, _MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};

    #[allow(unused_unsafe, reason = "older compilers need it")]
    pub fn is_intel() -> bool {
        // SAFETY: every x86-64 has the instruction.
        let vendor = unsafe { __cpuid(0) };
        // The first of Intel's 64-bit processors fault on `prefetchw`.
        vendor.ebx.to_le_bytes() == *b"Genu" && is_x86_feature_detected!("avx2")
    }

    #[inline(always)]
    pub fn fetch(line: *const u8) {
        // SAFETY: every x86-64 has the instruction, and it never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(line.cast()) }
    }

    #[inline(always)]
    pub fn borrow(line: *const u8) {
        // SAFETY: as above.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(line.cast()) }
    }

    /// The intrinsic for this becomes a plain prefetch without a target feature that is not stable.
    #[inline(always)]
    pub fn claim(line: *const u8) {
        // SAFETY: it neither reads nor writes memory, and no address makes it fault.
        unsafe { std::arch::asm!("prefetchw [{}]", in(reg) line.addr(), options(nomem, nostack, preserves_flags)) }
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod processor {
    pub fn is_intel() -> bool {
        false
    }

    pub fn fetch(_: *const u8) {}

    pub use {fetch as borrow, fetch as claim};
}
