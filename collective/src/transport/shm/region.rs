//! The memory that a host's ranks share, and where each thing lies in it.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{self, AtomicU64, Ordering};

use memmap2::MmapRaw;
use rustix::event::EventfdFlags;
use rustix::fs::{MemfdFlags, SealFlags};

use super::protocol::{Bell, SLOTS, Word};
use crate::os::Wakeup;

/// Words that different ranks write lie this far apart, since processors fetch cache lines in pairs.
const LINE_BYTES: usize = 128;
const PAGE_BYTES: usize = 4096;

/// One board for the whole host, and one for groups that are only part of it.
const BOARDS: usize = 2;

/// The sizes that fix a region's layout: first the words, then each rank's heads and slots, then the pipes.
#[derive(Clone, Copy)]
pub(crate) struct Geometry {
    pub seats: usize,
    pub slot_bytes: usize,
    pub pipe_bytes: usize,
}

impl Geometry {
    fn bell(&self, seat: usize) -> usize {
        seat * LINE_BYTES
    }

    fn processor(&self, seat: usize) -> usize {
        self.bell(seat) + LINE_BYTES / 2
    }

    pub(super) fn recall(&self) -> usize {
        self.bell(self.seats)
    }

    /// Where the count of turns that a seat has combined lies.
    pub(super) fn combined(&self, board: usize, seat: usize) -> usize {
        self.recall() + LINE_BYTES + (board * self.seats + seat) * LINE_BYTES
    }

    /// The count of bytes written and the count of bytes read.
    pub(super) fn pipe_counts(&self, from: usize, to: usize) -> [usize; 2] {
        let first = self.combined(BOARDS, 0) + (from * self.seats + to) * 2 * LINE_BYTES;
        [first, first + LINE_BYTES]
    }

    /// A head starts with the count of turns dealt, so the rest of that cache line arrives with the news. It has room
    /// for a line and a word for each seat.
    pub(super) fn head_bytes(&self) -> usize {
        (LINE_BYTES + self.seats * size_of::<u64>()).next_multiple_of(LINE_BYTES)
    }

    /// Where a board's heads start. They are in the order of the seats.
    pub(super) fn heads(&self, board: usize) -> usize {
        self.pipe_counts(self.seats, 0)[0] + board * self.seats * SLOTS * self.head_bytes()
    }

    /// The same for its slots. They start on pages, because a rank that streams through its part prefetches up to the
    /// end of a page, and would take lines from the next part.
    pub(super) fn slots(&self, board: usize) -> usize {
        self.heads(BOARDS).next_multiple_of(PAGE_BYTES) + board * self.seats * SLOTS * self.slot_bytes
    }

    #[inline]
    pub(super) fn pipe(&self, from: usize, to: usize) -> usize {
        self.slots(BOARDS) + (from * self.seats + to) * self.pipe_bytes
    }

    fn bytes(&self) -> usize {
        self.pipe(self.seats, 0)
    }
}

/// One rank's mapping of the region. Pages take up memory only once they are used.
pub(crate) struct Region {
    map: Arc<MmapRaw>,
    pub(super) geometry: Geometry,
    pub(super) seat: usize,
    bells: Vec<Bell<SharedWord>>,
    events: Vec<Wakeup>,
    /// By seat: one more than the processor on which it last waited for long.
    processors: Vec<SharedWord>,
}

impl Region {
    /// The descriptors that make a region: the memory, then an event to wake each seat. Having no name, they are not
    /// limited by the size of `/dev/shm` and vanish with the last process that holds them.
    pub fn allocate(geometry: Geometry) -> io::Result<Vec<OwnedFd>> {
        let memory = rustix::fs::memfd_create("sirtaki", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::fs::ftruncate(&memory, geometry.bytes() as u64)?;
        rustix::fs::fcntl_add_seals(&memory, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let event = |_| Ok(rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        [Ok(memory)].into_iter().chain((0..geometry.seats).map(event)).collect()
    }

    /// Each seat must be taken once.
    pub fn map(mut fds: Vec<OwnedFd>, geometry: Geometry, seat: usize) -> io::Result<Arc<Self>> {
        let map = Arc::new(MmapRaw::map_raw(&File::from(fds.remove(0)))?);
        assert!(map.len() == geometry.bytes() && fds.len() == geometry.seats && seat < geometry.seats);
        let bells = (0..geometry.seats).map(|seat| Bell(SharedWord::new(&map, geometry.bell(seat)))).collect();
        let processors = (0..geometry.seats).map(|seat| SharedWord::new(&map, geometry.processor(seat))).collect();
        Ok(Arc::new(Self {
            map,
            geometry,
            seat,
            bells,
            processors,
            events: fds.into_iter().map(Wakeup::from).collect(),
        }))
    }

    pub(super) fn word(&self, offset: usize) -> SharedWord {
        SharedWord::new(&self.map, offset)
    }

    /// The bytes at `range` after `offset`. The protocol says when they may be used.
    #[inline]
    pub(super) fn bytes(&self, offset: usize, range: Range<usize>) -> *mut [u8] {
        assert!(offset + range.end <= self.map.len());
        std::ptr::slice_from_raw_parts_mut(self.map.as_mut_ptr().wrapping_add(offset + range.start), range.len())
    }

    pub(super) fn own_bell(&self) -> (&Bell<SharedWord>, &Wakeup) {
        (&self.bells[self.seat], &self.events[self.seat])
    }

    /// Notes the processor that this rank is on, and returns the one that each seat was last seen on.
    pub(super) fn swap_processors(&self, own: usize) -> impl Iterator<Item = Option<usize>> {
        self.processors[self.seat].store(own as u64 + 1, Ordering::Relaxed);
        self.processors.iter().map(|word| (word.load(Ordering::Relaxed) as usize).checked_sub(1))
    }

    /// Wakes those of `seats` that sleep, if `is_news`.
    #[inline]
    pub(super) fn notify(&self, seats: impl IntoIterator<Item = usize>, is_news: impl FnOnce() -> bool) {
        Bell::ring(&self.bells, seats, is_news, |seat| self.events[seat].set());
    }
}

/// A word in a region, which it keeps mapped.
pub(super) struct SharedWord {
    word: &'static AtomicU64,
    _map: Arc<MmapRaw>,
}

impl SharedWord {
    fn new(map: &Arc<MmapRaw>, offset: usize) -> Self {
        assert!(offset.is_multiple_of(size_of::<u64>()) && offset < map.len());
        // SAFETY: the word is aligned and inside the mapping, and all ranks use it only as an atomic. The reference
        // never leaves this value, which keeps the mapping alive.
        Self { word: unsafe { AtomicU64::from_ptr(map.as_mut_ptr().add(offset).cast()) }, _map: map.clone() }
    }
}

impl Word for SharedWord {
    #[inline(always)]
    fn load(&self, order: Ordering) -> u64 {
        self.word.load(order)
    }

    #[inline(always)]
    fn store(&self, value: u64, order: Ordering) {
        self.word.store(value, order);
    }

    #[inline(always)]
    fn swap(&self, value: u64, order: Ordering) -> u64 {
        self.word.swap(value, order)
    }

    #[inline(always)]
    fn fence(order: Ordering) {
        atomic::fence(order);
    }
}
