//! Copies pieces of a few KiB to a few hundred.
//!
//! For those sizes glibc uses `rep movsb`, which on AMD's Zen 3 and 4 is several times slower whenever the two
//! addresses differ by a few bytes within a page. A large allocation and a slot in shared memory always do.

use std::mem::MaybeUninit;

use super::cache::{LEAD_BYTES, borrow, claim, fetch, start_claiming};
use super::isa::{Isa, Kernel, Level};

/// Below this glibc uses vectors too, and has better tails.
const SHORT_BYTES: usize = 2048;

const CHUNK_BYTES: usize = 128;

/// `target.copy_from_slice(source)`
#[inline]
pub(crate) fn copy(source: &[u8], target: &mut [u8]) {
    copy_and_fetch(source, target, 0);
}

/// Copies until either ends, and returns the count.
#[inline]
pub(crate) fn copy_some(source: &[u8], target: &mut [u8]) -> usize {
    let bytes = source.len().min(target.len());
    copy(&source[..bytes], &mut target[..bytes]);
    bytes
}

/// [`copy`], and unless `ahead` is 0 it brings as many bytes from that far after `target` into the cache.
#[inline]
pub(crate) fn copy_and_fetch(source: &[u8], target: &mut [u8], ahead: usize) {
    // SAFETY: only initialized bytes are written.
    run(source, unsafe { std::slice::from_raw_parts_mut(target.as_mut_ptr().cast(), target.len()) }, ahead);
}

/// [`copy`] into memory that may not be initialized.
#[inline]
pub(crate) fn fill(source: &[u8], target: &mut [MaybeUninit<u8>]) {
    run(source, target, 0);
}

/// [`fill`] with stores that go past the cache, and so need not first load the lines that they overwrite.
pub(crate) fn fill_past_cache(source: &[u8], target: &mut [MaybeUninit<u8>]) {
    assert_eq!(source.len(), target.len());
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{_mm_loadu_si128, _mm_sfence, _mm_stream_si128};

        let head = target.as_ptr().align_offset(64).min(target.len());
        let end = target.len() - (target.len() - head) % 64;
        fill(&source[..head], &mut target[..head]);
        fill(&source[end..], &mut target[end..]);
        // SAFETY: every x86-64 has the instructions, each store is aligned and within `target`, and the fence comes
        // before any other use of that memory.
        unsafe {
            for at in (head..end).step_by(16) {
                _mm_stream_si128(target.as_mut_ptr().add(at).cast(), _mm_loadu_si128(source.as_ptr().add(at).cast()));
            }
            _mm_sfence();
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    fill(source, target);
}

#[inline]
fn run(source: &[u8], target: &mut [MaybeUninit<u8>], ahead: usize) {
    // SAFETY: the two types have one layout, and nothing is written through a shared slice.
    let source = unsafe { std::slice::from_raw_parts(source.as_ptr().cast(), source.len()) };
    if source.len() < SHORT_BYTES {
        target.copy_from_slice(source);
    } else {
        Level::best().run(Copy(source, target, ahead));
    }
}

struct Copy<'a>(&'a [MaybeUninit<u8>], &'a mut [MaybeUninit<u8>], usize);

impl Kernel for Copy<'_> {
    #[inline(always)]
    fn run(self, _: impl Isa) {
        // Stores that straddle cache lines cost more than loads that do.
        let head = self.1.as_ptr().align_offset(64);
        let ((source_head, source), (target_head, target)) = (self.0.split_at(head), self.1.split_at_mut(head));
        let claiming = start_claiming([target.as_ptr().cast()], target.len()) / CHUNK_BYTES;
        let ((sources, source_tail), (targets, target_tail)) =
            (source.as_chunks::<CHUNK_BYTES>(), target.as_chunks_mut::<CHUNK_BYTES>());
        target_head.copy_from_slice(source_head);
        let (first_targets, targets) = targets.split_at_mut(claiming);
        for (source, target) in sources.iter().zip(first_targets) {
            copy_chunk(source, target);
            claim(target.as_ptr().wrapping_add(LEAD_BYTES).cast(), CHUNK_BYTES);
            borrow(source.as_ptr().wrapping_add(LEAD_BYTES).cast(), CHUNK_BYTES);
            if self.2 > 0 {
                fetch(target.as_ptr().wrapping_add(self.2).cast(), CHUNK_BYTES);
            }
        }
        let chunks = sources[claiming..].iter().zip(targets);
        match self.2 {
            0 => {
                for (source, target) in chunks {
                    copy_chunk(source, target);
                }
            }
            ahead => {
                for (source, target) in chunks {
                    copy_chunk(source, target);
                    fetch(target.as_ptr().wrapping_add(ahead).cast(), CHUNK_BYTES);
                }
            }
        }
        target_tail.copy_from_slice(source_tail);
    }
}

#[inline(always)]
fn copy_chunk<T: std::marker::Copy>(source: &T, target: &mut T) {
    *target = *source;
    // Keeps the compiler from turning the loop back into a call of `memcpy`.
    std::hint::black_box(());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stores_past_the_cache_fill_just_their_target_at_any_alignment() {
        let source: Vec<u8> = (1..=255).collect();
        for (start, len) in (0..64).flat_map(|start| [0, 1, 63, 64, 65, 255].map(|len| (start, len))) {
            let mut target = [MaybeUninit::new(0); 320];
            fill_past_cache(&source[..len], &mut target[start..][..len]);
            let expected = [&[0; 64][..start], &source[..len], &[0; 320][start + len..]].concat();
            // SAFETY: all have values.
            assert_eq!(target.map(|byte| unsafe { byte.assume_init() }), *expected);
        }
    }
}
