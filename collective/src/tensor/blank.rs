//! Memory for a result that a collective will fill. Zeroing it first would be a pass over it of its own.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use super::dtype::Storage;
use super::owned::no_memory;
use super::view::element_count;
use super::{DType, Shape, Tensor};
use crate::error::Result;

/// From this size, faulting in small pages would take longer than the collective.
const HUGE_BYTES: usize = 4 << 20;

pub(crate) struct Blank {
    dtype: DType,
    shape: Shape,
    len: usize,
    /// Empty, with room for `len` elements.
    storage: Storage,
}

impl Blank {
    #[inline]
    pub fn new(dtype: DType, shape: Shape) -> Result<Self> {
        let len = element_count(&shape)?;
        let storage = Storage::with_room(dtype, len).ok_or_else(|| no_memory(dtype, &shape))?;
        let mut blank = Self { dtype, shape, len, storage };
        if blank.bytes().len() >= HUGE_BYTES {
            ask_for_huge_pages(blank.bytes());
        }
        Ok(blank)
    }

    #[inline]
    pub fn bytes(&mut self) -> &mut [MaybeUninit<u8>] {
        // SAFETY: the storage has room for that many bytes, and is borrowed.
        unsafe { std::slice::from_raw_parts_mut(self.storage.start().cast(), self.len * self.dtype.bytes()) }
    }

    /// # Safety
    ///
    /// All of [`bytes`](Self::bytes) must have been written, with valid elements.
    #[inline]
    pub unsafe fn into_tensor(mut self) -> Tensor {
        // SAFETY: the caller's promise.
        unsafe { self.storage.set_len(self.len) };
        Tensor::on_host(self.dtype, self.shape, self.storage)
    }
}

fn ask_for_huge_pages(bytes: &mut [MaybeUninit<u8>]) {
    // No kernel has larger base pages, so this is aligned for all.
    const PAGE_BYTES: usize = 64 << 10;
    let skipped = bytes.as_ptr().align_offset(PAGE_BYTES);
    let pages = bytes[skipped..].as_chunks_mut::<PAGE_BYTES>().0;
    // SAFETY: the pages are ours, and the advice changes no contents. A kernel without huge pages only refuses it.
    unsafe { libc::madvise(pages.as_mut_ptr().cast(), size_of_val(pages), libc::MADV_HUGEPAGE) };
}
