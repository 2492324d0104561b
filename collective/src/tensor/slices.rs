//! Several tensors seen as one run of bytes, which is how a batch is fused without a copy.

use std::io::{IoSlice, IoSliceMut};
use std::ops::Range;

use smallvec::SmallVec;

use super::kernel::copy;

/// The most pieces in one vectored read or write; the kernel takes no more.
const MAX_PIECES: usize = 1024;

/// The concatenation of some byte slices. Offsets count bytes from the start of the first.
#[derive(Default)]
pub(crate) struct Slices<'a> {
    /// Each slice, none of them empty, with its offset.
    parts: SmallVec<[(usize, &'a mut [u8]); 1]>,
    bytes: usize,
    gaps: Vec<Range<usize>>,
}

impl<'a> Slices<'a> {
    #[inline]
    pub fn one(slice: &'a mut [u8]) -> Self {
        let bytes = slice.len();
        Self { parts: SmallVec::from_buf_and_len([(0, slice)], usize::from(bytes > 0)), bytes, gaps: Vec::new() }
    }

    #[inline]
    pub fn push(&mut self, slice: &'a mut [u8]) {
        let offset = self.bytes;
        self.bytes += slice.len();
        if !slice.is_empty() {
            self.parts.push((offset, slice));
        }
    }

    /// Adds bytes that have no memory: they are left out of all pieces.
    pub fn push_gap(&mut self, bytes: usize) {
        self.gaps.extend((bytes > 0).then_some(self.bytes..self.bytes + bytes));
        self.bytes += bytes;
    }

    pub fn has_gaps(&self) -> bool {
        !self.gaps.is_empty()
    }

    /// Where each slice and each gap lies, in order and without the empty ones.
    pub fn tensors(&self) -> Vec<Range<usize>> {
        let slices = self.parts.iter().map(|(offset, slice)| *offset..offset + slice.len());
        let mut all: Vec<_> = slices.chain(self.gaps.iter().cloned()).collect();
        all.sort_by_key(|range| range.start);
        all
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The pieces that make up `range`, each with its place within `range`.
    #[inline]
    pub fn pieces(&self, range: Range<usize>) -> impl Iterator<Item = (Range<usize>, &[u8])> {
        self.parts[self.first_part(&range)..].iter().map_while(move |(offset, slice)| {
            overlap(*offset, slice.len(), &range).map(|(in_range, in_slice)| (in_range, &slice[in_slice]))
        })
    }

    #[inline]
    pub fn pieces_mut(&mut self, range: Range<usize>) -> impl Iterator<Item = (Range<usize>, &mut [u8])> {
        let first = self.first_part(&range);
        self.parts[first..].iter_mut().map_while(move |(offset, slice)| {
            overlap(*offset, slice.len(), &range).map(|(in_range, in_slice)| (in_range, &mut slice[in_slice]))
        })
    }

    #[inline]
    fn first_part(&self, range: &Range<usize>) -> usize {
        assert!(range.end <= self.bytes, "{range:?} is outside a batch of {} bytes", self.bytes);
        self.parts.partition_point(|(offset, slice)| offset + slice.len() <= range.start)
    }

    /// Copies `range` to the start of `target`.
    #[inline]
    pub fn read(&self, range: Range<usize>, target: &mut [u8]) {
        self.pieces(range).for_each(|(place, piece)| copy(piece, &mut target[place]));
    }

    /// Fills `range` from the start of `source`.
    #[inline]
    pub fn write(&mut self, range: Range<usize>, source: &[u8]) {
        self.pieces_mut(range).for_each(|(place, piece)| copy(&source[place], piece));
    }

    /// As much of `range` as one system call can send.
    pub fn io_slices(&self, range: Range<usize>) -> SmallVec<[IoSlice<'_>; 8]> {
        self.pieces(range).take(MAX_PIECES).map(|(_, piece)| IoSlice::new(piece)).collect()
    }

    /// As much of `range` as one system call can fill.
    pub fn io_slices_mut(&mut self, range: Range<usize>) -> SmallVec<[IoSliceMut<'_>; 8]> {
        self.pieces_mut(range).take(MAX_PIECES).map(|(_, piece)| IoSliceMut::new(piece)).collect()
    }
}

/// What a slice has in common with `range`, counted from the start of `range` and from the start of the slice.
#[inline]
fn overlap(offset: usize, bytes: usize, range: &Range<usize>) -> Option<(Range<usize>, Range<usize>)> {
    let (start, end) = (range.start.max(offset), range.end.min(offset + bytes));
    (start < end).then(|| (start - range.start..end - range.start, start - offset..end - offset))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_range_reads_and_writes_as_in_one_slice() {
        for range in (0..=9).flat_map(|start| (start..=9).map(move |end| start..end)) {
            let mut parts = [vec![0, 1, 2], vec![], vec![3], vec![4, 5, 6, 7, 8]];
            let mut slices = Slices::default();
            parts.iter_mut().for_each(|part| slices.push(part));
            let mut expected: Vec<u8> = (0..9).collect();

            let mut read = vec![0; range.len()];
            slices.read(range.clone(), &mut read);
            assert_eq!(read, expected[range.clone()]);

            slices.write(range.clone(), &[99; 9]);
            drop(slices);
            expected[range].fill(99);
            assert_eq!(parts.concat(), expected);
        }
    }
}
