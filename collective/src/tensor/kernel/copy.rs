//! Copies pieces of a few KiB to a few hundred.
//!
//! For those sizes glibc uses `rep movsb`, which on AMD's Zen 3 and 4 is several times slower whenever the two
//! addresses differ by a few bytes within a page. A large allocation and a slot in shared memory always do.

use std::mem::MaybeUninit;

use super::isa::{Isa, Kernel, Level};

/// Below this glibc uses vectors too, and has better tails.
const SHORT_BYTES: usize = 2048;

/// `target.copy_from_slice(source)`
#[inline]
pub(crate) fn copy(source: &[u8], target: &mut [u8]) {
    // SAFETY: `fill` writes only initialized bytes.
    fill(source, unsafe { std::slice::from_raw_parts_mut(target.as_mut_ptr().cast(), target.len()) });
}

/// The same, into memory that may not be initialized.
#[inline]
pub(crate) fn fill(source: &[u8], target: &mut [MaybeUninit<u8>]) {
    // SAFETY: the two types have one layout, and nothing is written through a shared slice.
    let source = unsafe { std::slice::from_raw_parts(source.as_ptr().cast(), source.len()) };
    if source.len() < SHORT_BYTES { target.copy_from_slice(source) } else { Level::best().run(Copy(source, target)) }
}

struct Copy<'a>(&'a [MaybeUninit<u8>], &'a mut [MaybeUninit<u8>]);

impl Kernel for Copy<'_> {
    #[inline(always)]
    fn run(self, _: impl Isa) {
        // Stores that straddle cache lines cost more than loads that do.
        let head = self.1.as_ptr().align_offset(64);
        let ((source_head, source), (target_head, target)) = (self.0.split_at(head), self.1.split_at_mut(head));
        let ((sources, source_tail), (targets, target_tail)) =
            (source.as_chunks::<128>(), target.as_chunks_mut::<128>());
        target_head.copy_from_slice(source_head);
        for (source, target) in sources.iter().zip(targets) {
            *target = *source;
            // Keeps the compiler from turning the loop back into a call of `memcpy`.
            std::hint::black_box(());
        }
        target_tail.copy_from_slice(source_tail);
    }
}
