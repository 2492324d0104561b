//! The memory of a rank's shared tensors: a file in memory, which the other ranks of its host can map.
//!
//! They touch it only during a collective, to which its parts are *lent*. If that fails, a peer may be frozen in the
//! middle of it, so the parts are *taken back*: they move to private pages at the same addresses, and what the peer
//! writes when it wakes goes to pages that nobody reads.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use bytesize::ByteSize;
use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};
use rustix::process::{Resource, getrlimit};

use crate::os::fork::{Mapping, Origin};
use crate::os::memory;

/// Two tensors never share a pair of cache lines.
const ALIGNMENT: usize = 128;
/// No kernel has larger base pages, or smaller ones.
const LARGEST_PAGE: usize = 64 << 10;
const SMALLEST_PAGE: usize = 4 << 10;
/// Only addresses, until tensors are there.
const FIRST_EXTENT_BYTES: usize = 64 << 20;
/// How much is handed out between two looks at the memory that is left.
const UNCHECKED_BYTES: usize = 4 << 20;
/// Left for what other ranks take between two of theirs.
const SPARED_BYTES: usize = 16 * UNCHECKED_BYTES;

#[derive(Debug)]
pub(crate) struct Arena {
    file: Arc<OwnedFd>,
    origin: Origin,
    state: Mutex<State>,
}

/// Ranges are of the file.
#[derive(Debug, Default)]
struct State {
    /// With gaps between them, so that no free range spans two.
    extents: Vec<Mapping>,
    /// The end of each by its start. The whole pages in one have no memory.
    free: BTreeMap<usize, usize>,
    lent: Vec<Range<usize>>,
    is_taken_back: bool,
    unchecked: usize,
}

impl Arena {
    /// Having no name, it is not limited by the size of `/dev/shm`. It cannot shrink under those who have mapped it.
    pub fn new_file() -> io::Result<OwnedFd> {
        let file = rustix::fs::memfd_create("sirtaki-tensors", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
        Ok(file)
    }

    pub fn new(file: OwnedFd) -> Arc<Self> {
        // gVisor has no holes, without which nothing can be freed or taken back.
        let state = State { is_taken_back: punch(&file, &(0..1)).is_err(), ..State::default() };
        Arc::new(Self { file: file.into(), origin: Origin::here(), state: state.into() })
    }

    /// Otherwise its tensors are no better than ordinary ones.
    pub fn can_lend(&self) -> bool {
        self.origin.is_here() && !self.state.lock().is_taken_back
    }

    /// It holds zeros.
    pub fn allocate(self: &Arc<Self>, bytes: usize) -> io::Result<Block> {
        let (mut state, room) = (self.state.lock(), bytes.max(1).next_multiple_of(ALIGNMENT));
        state.check_memory(room, room)?;
        let fitting = state.free.iter().map(|(&start, &end)| start..end).find(|free| free.len() >= room);
        let free = fitting.map_or_else(|| self.extend(&mut state, room), Ok)?;
        let range = free.start..free.start + room;
        state.free.remove(&free.start);
        state.free.extend((range.end < free.end).then_some((range.end, free.end)));
        let start = state.address(range.start).expose_provenance();
        drop(state);

        let mut block = Block { arena: self.clone(), range: range.clone(), start, bytes };
        // A little at a time, since the other ranks are taking theirs from the same memory.
        for at in range.clone().step_by(UNCHECKED_BYTES) {
            let len = UNCHECKED_BYTES.min(range.end - at);
            if at > range.start {
                self.state.lock().check_memory(len, range.end - at)?;
            }
            let take = || rustix::fs::fallocate(&*self.file, FallocateFlags::empty(), at as u64, len as u64);
            rustix::io::retry_on_intr(take)?;
        }
        // Its first and last page may have served other tensors.
        let edge = bytes.min(LARGEST_PAGE);
        block.bytes_mut()[..edge].fill(0);
        block.bytes_mut()[bytes - edge..].fill(0);
        Ok(block)
    }

    fn extend(&self, state: &mut State, room: usize) -> io::Result<Range<usize>> {
        let start = state.extents.last().map_or(0, |last| last.offsets().end + LARGEST_PAGE);
        let range = start..start + room.max(start).max(FIRST_EXTENT_BYTES).next_multiple_of(LARGEST_PAGE);
        // Passing this limit is a signal, and no error.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| range.end as u64 > limit) {
            return Err(io::Error::new(ErrorKind::FileTooLarge, "it would pass `ulimit -f`"));
        }
        rustix::fs::ftruncate(&*self.file, range.end as u64)?;
        state.extents.push(Mapping::new(&self.file, range.start, range.len())?);
        Ok(range)
    }

    fn release(&self, range: Range<usize>) {
        let mut state = self.state.lock();
        // Only a buffer that drops its memory in the middle of a collective does this, and that ends the job.
        if state.lent.iter().any(|lent| lent.start < range.end && range.start < lent.end) {
            return;
        }
        let before = state.free.range(..range.start).next_back().filter(|(_, end)| **end == range.start);
        let start = before.map_or(range.start, |(&start, _)| start);
        let end = state.free.remove(&range.end).unwrap_or(range.end);
        let pages = start.next_multiple_of(LARGEST_PAGE).max(range.start / LARGEST_PAGE * LARGEST_PAGE)
            ..(end / LARGEST_PAGE * LARGEST_PAGE).min(range.end.next_multiple_of(LARGEST_PAGE));
        if !pages.is_empty() {
            self.punch(&pages);
            if state.is_taken_back {
                // SAFETY: no tensor has these pages.
                unsafe { libc::madvise(state.address(pages.start).cast(), pages.len(), libc::MADV_DONTNEED) };
            }
        }
        // A peer may yet write to what was lent.
        if !state.is_taken_back {
            state.free.insert(start, end);
        }
    }

    fn punch(&self, range: &Range<usize>) {
        punch(&self.file, range).expect("it has had a hole before");
    }

    /// Where `pieces` lie in the file, if all of them do.
    pub fn locate<'a>(&self, pieces: impl Iterator<Item = &'a [u8]>, ranges: &mut Vec<Range<usize>>) -> bool {
        let state = self.state.lock();
        let locate = |piece: &[u8]| {
            let within = |extent: &Mapping| {
                let at = piece.as_ptr().addr().checked_sub(extent.start().addr())? + extent.offsets().start;
                (at + piece.len() <= extent.offsets().end).then_some(at..at + piece.len())
            };
            if piece.is_empty() { Some(0..0) } else { state.extents.iter().find_map(within) }
        };
        ranges.clear();
        !state.is_taken_back && pieces.map(locate).all(|range| range.map(|range| ranges.push(range)).is_some())
    }

    /// Notes what other ranks may touch from now on, in place of what they could before.
    pub fn lend(&self, ranges: &[Range<usize>]) {
        ranges.clone_into(&mut self.state.lock().lent);
    }

    /// Puts what is lent, if anything is, out of the reach of other ranks, with its contents. `announce` comes first, and
    /// must make them distrust what they read from then on. The arena lends nothing after that.
    pub fn take_back(&self, announce: impl FnOnce()) {
        let mut state = self.state.lock();
        let lent = std::mem::take(&mut state.lent);
        if lent.is_empty() {
            return;
        }
        announce();
        state.is_taken_back = true;
        state.free.clear();
        state.extents.iter().for_each(Mapping::make_private);
        for range in lent.iter().filter(|range| !range.is_empty()) {
            for offset in range.clone().step_by(SMALLEST_PAGE).chain([range.end - 1]) {
                // SAFETY: the byte is lent, so nothing else in this process writes to it. Writing it copies its page.
                let byte = unsafe { AtomicU8::from_ptr(state.address(offset)) };
                byte.store(std::hint::black_box(byte.load(Relaxed)), Relaxed);
            }
            self.punch(range);
        }
    }
}

fn punch(file: &OwnedFd, range: &Range<usize>) -> rustix::io::Result<()> {
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    rustix::fs::fallocate(file, flags, range.start as u64, range.len() as u64)
}

impl State {
    /// Call before taking `next` bytes of the `needed` ones.
    fn check_memory(&mut self, next: usize, needed: usize) -> io::Result<()> {
        self.unchecked += next;
        if self.unchecked >= UNCHECKED_BYTES {
            let available = memory::available();
            if needed + SPARED_BYTES > available {
                let why = format!("only {} are left", ByteSize(available as u64));
                return Err(io::Error::new(ErrorKind::OutOfMemory, why));
            }
            self.unchecked = 0;
        }
        Ok(())
    }

    fn address(&self, offset: usize) -> *mut u8 {
        let extent = self.extents.iter().find(|extent| extent.offsets().contains(&offset)).expect("it is in the arena");
        extent.start().wrapping_add(offset - extent.offsets().start)
    }
}

/// The memory of one shared tensor.
#[derive(Debug)]
pub(crate) struct Block {
    arena: Arc<Arena>,
    range: Range<usize>,
    start: usize,
    bytes: usize,
}

impl Block {
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the arena keeps it mapped and gives it to no other block. Other ranks write to it only while a
        // collective borrows it mutably.
        unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(self.start), self.bytes) }
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(self.start), self.bytes) }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // In a forked child the file is still its parent's.
        if self.arena.origin.is_here() {
            self.arena.release(self.range.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    fn arena() -> Arc<Arena> {
        Arena::new(Arena::new_file().unwrap())
    }

    fn held_bytes(arena: &Arena) -> usize {
        rustix::fs::fstat(&*arena.file).unwrap().st_blocks as usize * 512
    }

    #[test]
    fn blocks_start_as_zeros_keep_their_contents_and_give_all_memory_back() {
        let (arena, random, mut blocks) = (arena(), &mut StdRng::seed_from_u64(0), Vec::<(Block, u8)>::new());
        for step in 0..600 {
            let bytes = if step % 200 == 9 { 70 << 20 } else { random.random_range(0..1 << (step % 20)) };
            let (mut block, mark) = (arena.allocate(bytes).unwrap(), 1 + step as u8 % 200);
            assert!(block.bytes() == vec![0; bytes] && block.start.is_multiple_of(ALIGNMENT));
            block.bytes_mut().fill(mark);
            blocks.push((block, mark));
            while blocks.len() > if step == 599 { 0 } else { 20 } {
                let (block, mark) = blocks.swap_remove(random.random_range(0..blocks.len()));
                assert!(block.bytes() == vec![mark; block.bytes]);
            }
        }
        let state = arena.state.lock();
        assert_eq!((held_bytes(&arena), state.free.len()), (0, state.extents.len()));
    }

    #[test]
    fn more_than_there_is_is_an_error() {
        let arena = arena();
        assert_eq!(arena.allocate(1 << 46).unwrap_err().kind(), ErrorKind::OutOfMemory);
        assert_eq!(arena.allocate(1).unwrap().bytes(), [0]);
    }

    #[test]
    fn a_file_that_can_have_no_holes_lends_nothing() {
        assert!(arena().can_lend() && !Arena::new(std::fs::File::open("/dev/null").unwrap().into()).can_lend());
    }

    #[test]
    fn what_is_lent_goes_to_no_other_block() {
        let arena = arena();
        let lent = arena.allocate(1000).unwrap();
        arena.lend(std::slice::from_ref(&lent.range));
        let end = lent.range.end;
        drop(lent);
        assert!(arena.allocate(100).unwrap().range.start >= end);
    }

    #[test]
    fn a_peer_cannot_reach_what_has_been_taken_back() {
        let arena = arena();
        let mut blocks = [100, 300_000, 5000, 100].map(|bytes| arena.allocate(bytes).unwrap());
        (1..).zip(&mut blocks).for_each(|(mark, block)| block.bytes_mut().fill(mark));
        let (peer, mut lent) = (Mapping::new(&arena.file, 0, FIRST_EXTENT_BYTES).unwrap(), Vec::new());
        assert!(arena.locate(blocks[1..3].iter().map(Block::bytes), &mut lent));
        arena.lend(&lent);
        arena.take_back(|| ());
        assert!(held_bytes(&arena) < 3 * LARGEST_PAGE);
        // SAFETY: the ranges are in the mapping, which nothing else uses.
        lent.iter().for_each(|range| unsafe { peer.start().add(range.start).write_bytes(99, range.len()) });
        assert!((1..).zip(&blocks).all(|(mark, block)| block.bytes() == vec![mark; block.bytes]));
        assert!(!arena.locate([blocks[0].bytes()].into_iter(), &mut lent));
        drop(blocks);
        assert!(arena.allocate(400_000).unwrap().bytes() == vec![0; 400_000]);
    }
}
