//! Slots that the ranks of a host fill, combine and read in turns, with no copy between two ranks' slots.

use std::ops::Range;
use std::sync::Arc;

use super::protocol::{Phase, SLOTS, Turns};
use super::region::{Region, SharedWord};

/// See [`Turns`] for the steps. All members must take the same steps, and combine parts that do not overlap.
pub(crate) struct Board {
    region: Arc<Region>,
    /// The offset of the first seat's first slot.
    start: usize,
    turns: Turns<SharedWord>,
}

/// The members' slots in a turn that is being collected.
#[derive(Clone, Copy)]
pub(crate) struct Slots<'a> {
    board: &'a Board,
    slot: usize,
}

impl<'a> Slots<'a> {
    #[inline(always)]
    pub fn of(&self, member: usize) -> &'a [u8] {
        let Self { board, slot } = self;
        // SAFETY: nobody writes to these slots again until this rank has finished collecting.
        unsafe { &*board.bytes(board.turns.members[member], *slot, 0..board.slot_bytes()) }
    }
}

impl Board {
    /// The region's two boards. Call this once for each mapping.
    pub fn pair(region: &Arc<Region>) -> [Self; 2] {
        [0, 1].map(|index| {
            let counts = (0..region.geometry.seats).map(|seat| region.geometry.turn_counts(index, seat));
            let counts = counts.map(|offset| [offset, offset + size_of::<u64>()].map(|offset| region.word(offset)));
            Self {
                region: region.clone(),
                start: region.geometry.slots(index),
                turns: Turns::new(region.seat, counts.collect()),
            }
        })
    }

    pub fn slot_bytes(&self) -> usize {
        self.region.geometry.slot_bytes
    }

    pub fn next_turn(&self) -> u64 {
        self.turns.next()
    }

    /// See [`Turns::regroup`].
    pub fn regroup(&mut self, seats: impl Iterator<Item = usize>, turn: u64) {
        self.turns.regroup(seats, turn);
    }

    /// Fills this rank's slot. This never has to wait.
    #[inline]
    pub fn deal(&mut self, fill: impl FnOnce(&mut [u8])) {
        let own = self.bytes(self.region.seat, self.turns.deal(), 0..self.slot_bytes());
        // SAFETY: a rank that deals has its slot to itself.
        fill(unsafe { &mut *own });
        self.publish(Phase::Dealt);
    }

    /// Gives `combine` this rank's `part` of each member's slot, or returns false if some member has not dealt.
    #[inline]
    pub fn try_combine(&mut self, part: Range<usize>, combine: impl FnOnce(&mut [&mut [u8]])) -> bool {
        let Some(slot) = self.turns.combine() else { return false };
        let mut parts: smallvec::SmallVec<[_; 8]> = (self.turns.members.iter())
            // SAFETY: a rank that combines has its part of every slot to itself, and no seat is a member twice.
            .map(|&seat| unsafe { &mut *self.bytes(seat, slot, part.clone()) })
            .collect();
        combine(&mut parts);
        drop(parts);
        self.publish(Phase::Combined);
        true
    }

    /// Gives `read` each member's slot, or returns false if some member is not yet past `after`, the last step of this
    /// turn that writes.
    #[inline]
    pub fn try_collect(&mut self, after: Phase, read: impl FnOnce(Slots)) -> bool {
        let Some(slot) = self.turns.collect(after) else { return false };
        read(Slots { board: self, slot });
        self.turns.finish_collecting();
        true
    }

    /// Ends a turn in which this rank has combined and has nothing to read.
    pub fn skip_collect(&mut self) {
        assert!(self.turns.collect(Phase::Dealt).is_some());
        self.turns.finish_collecting();
    }

    #[inline]
    fn publish(&mut self, phase: Phase) {
        self.turns.finish(phase);
        self.region.notify(self.turns.others());
    }

    #[inline]
    fn bytes(&self, seat: usize, slot: usize, range: Range<usize>) -> *mut [u8] {
        assert!(range.end <= self.slot_bytes());
        self.region.bytes(self.start + (seat * SLOTS + slot) * self.slot_bytes(), range)
    }
}
