//! The shared-memory transport: a ring buffer in each direction between each two ranks of a host.

use std::io::{self, IoSlice, IoSliceMut};
use std::sync::Arc;

use rustix::event::PollFd;

use super::protocol::End;
use super::region::{Region, SharedWord};
use crate::os::{self, readable};
use crate::rank::Rank;
use crate::transport::{Transport, gather, scatter};

pub(crate) struct Pipes {
    region: Arc<Region>,
    /// The rank in each seat, ascending.
    ranks: Vec<Rank>,
    writers: Vec<End<SharedWord>>,
    readers: Vec<End<SharedWord>>,
}

impl Pipes {
    /// There must be only one for each mapping.
    pub fn new(region: Arc<Region>, ranks: Vec<Rank>) -> Self {
        let (geometry, me) = (region.geometry, region.seat);
        let end = |new: fn(_, _, _) -> _, from, to| {
            let [written, read] = geometry.pipe_counts(from, to).map(|offset| region.word(offset));
            new(written, read, geometry.pipe_bytes)
        };
        let writers = (0..geometry.seats).map(|to| end(End::writer, me, to)).collect();
        let readers = (0..geometry.seats).map(|from| end(End::reader, from, me)).collect();
        Self { region, ranks, writers, readers }
    }

    /// Moves this thread off a processor that it shares with another rank, if one is free of them.
    pub fn avoid_neighbours(&self) {
        let here = rustix::thread::sched_getcpu();
        let taken: Vec<_> = self.region.swap_processors(here).collect();
        // Only the later of the two moves, or they would move together.
        if taken[..self.region.seat].contains(&Some(here)) {
            os::move_thread(|processor| !taken.contains(&Some(processor)));
            _ = self.region.swap_processors(rustix::thread::sched_getcpu());
        }
    }

    fn seat(&self, rank: Rank) -> usize {
        self.ranks.binary_search(&rank).expect("only ranks of this host are routed here")
    }
}

impl Transport for Pipes {
    fn send(&mut self, to: Rank, bytes: &[IoSlice<'_>]) -> io::Result<usize> {
        let (to, region) = (self.seat(to), &self.region);
        let mut window = self.writers[to].window();
        // Handing over a part at a time lets the reader copy while the writer does.
        window.end = window.end.min(window.start + region.geometry.pipe_bytes / 4);
        // SAFETY: the writer has its window to itself until it advances.
        let sent = gather(bytes, unsafe { &mut *region.bytes(region.geometry.pipe(region.seat, to), window) });
        if sent > 0 {
            self.writers[to].advance(sent);
            region.notify([to], || true);
        }
        Ok(sent)
    }

    fn recv(&mut self, from: Rank, bytes: &mut [IoSliceMut<'_>], _: usize) -> io::Result<usize> {
        let (from, region) = (self.seat(from), &self.region);
        let window = self.readers[from].window();
        // SAFETY: the reader has its window to itself until it advances.
        let received = scatter(unsafe { &*region.bytes(region.geometry.pipe(from, region.seat), window) }, bytes);
        if received > 0 {
            self.readers[from].advance(received);
            region.notify([from], || true);
        }
        Ok(received)
    }

    fn arm(&mut self) {
        let (bell, event) = self.region.own_bell();
        event.clear();
        bell.arm();
    }

    /// The boards of the region ring the same bell.
    fn wakers(&self) -> Option<Vec<PollFd<'_>>> {
        Some(vec![readable(self.region.own_bell().1)])
    }

    fn disarm(&mut self) {
        self.region.own_bell().0.disarm();
    }
}
