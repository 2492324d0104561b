//! Slots that the ranks of a host fill, combine and read in turns, with no copy between two ranks' slots.

use std::ops::Range;
use std::sync::Arc;

use super::protocol::{Phase, SLOTS, Turns};
use super::region::{Region, SharedWord};

/// See [`Turns`] for the steps. All members must take the same steps, and combine parts that do not overlap.
pub(crate) struct Board {
    region: Arc<Region>,
    /// The offsets of the first seat's first head and slot.
    heads: usize,
    slots: usize,
    head_bytes: usize,
    turns: Turns<SharedWord>,
}

/// The members' slots in a turn that is being collected.
#[derive(Clone, Copy)]
pub(crate) struct Slots<'a> {
    board: &'a Board,
    turn: u64,
}

impl<'a> Slots<'a> {
    #[inline(always)]
    pub fn of(&self, member: usize) -> &'a [u8] {
        let Self { board, turn } = self;
        // SAFETY: nobody writes to these slots again until this rank has finished collecting.
        unsafe { &*board.bytes(board.turns.members[member], *turn, 0..board.slot_bytes()) }
    }

    #[inline(always)]
    pub fn head_of(&self, member: usize) -> &'a [u8] {
        let Self { board, turn } = self;
        // SAFETY: as above.
        unsafe { &*board.head(board.turns.members[member], *turn) }
    }
}

impl Board {
    /// The region's two boards. Call this once for each mapping.
    pub fn pair(region: &Arc<Region>) -> [Self; 2] {
        [0, 1].map(|index| {
            let geometry = region.geometry;
            let (heads, head_bytes) = (geometry.heads(index), geometry.head_bytes());
            let counts = (0..geometry.seats).map(|seat| {
                let dealt = std::array::from_fn(|slot| region.word(heads + (seat * SLOTS + slot) * head_bytes));
                [dealt, std::array::from_fn(|_| region.word(geometry.combined(index, seat)))]
            });
            let turns = Turns::new(region.seat, counts.collect());
            Self { region: region.clone(), heads, head_bytes, slots: geometry.slots(index), turns }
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

    /// See [`Turns::keep_slots`].
    pub fn keep_slots(&mut self, turns: usize) {
        self.turns.keep_slots(turns);
    }

    /// Fills this rank's head, which says what the turn is about, and its slot. Others watch the head's first cache
    /// line, so that is best written last. This never has to wait.
    #[inline]
    pub fn deal(&mut self, fill: impl FnOnce(&mut [u8], &mut [u8])) {
        let (seat, turn) = (self.region.seat, self.turns.deal());
        // SAFETY: a rank that deals has its slot to itself.
        unsafe { fill(&mut *self.head(seat, turn), &mut *self.bytes(seat, turn, 0..self.slot_bytes())) };
        self.publish(Phase::Dealt);
    }

    /// The other members' heads in the turn that is next to be combined, or `None` if some member has not dealt it.
    #[inline]
    pub fn try_heads(&self) -> Option<impl Iterator<Item = &[u8]>> {
        let turn = self.turns.combine()?;
        // SAFETY: nobody writes to these heads again until this rank has finished collecting.
        Some(self.turns.others().map(move |seat| unsafe { &*self.head(seat, turn) }))
    }

    /// Gives `combine` this rank's `part` of each member's slot, or returns false if some member has not dealt.
    #[inline]
    pub fn try_combine(&mut self, part: Range<usize>, combine: impl FnOnce(&mut [&mut [u8]])) -> bool {
        let Some(turn) = self.turns.combine() else { return false };
        let mut parts: smallvec::SmallVec<[_; 8]> = (self.turns.members.iter())
            // SAFETY: a rank that combines has its part of every slot to itself, and no seat is a member twice.
            .map(|&seat| unsafe { &mut *self.bytes(seat, turn, part.clone()) })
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
        let Some(turn) = self.turns.collect(after) else { return false };
        read(Slots { board: self, turn });
        self.turns.finish_collecting();
        true
    }

    /// Ends a turn that all have dealt, and in which this rank has nothing to read.
    pub fn skip_collect(&mut self) {
        assert!(self.turns.collect(Phase::Dealt).is_some());
        self.turns.finish_collecting();
    }

    #[inline]
    fn publish(&mut self, phase: Phase) {
        self.turns.finish(phase);
        self.region.notify(self.turns.others(), || self.turns.is_complete(phase));
    }

    #[inline]
    fn bytes(&self, seat: usize, turn: u64, range: Range<usize>) -> *mut [u8] {
        assert!(range.end <= self.slot_bytes());
        self.region.bytes(self.slots + self.turns.slot(seat, turn) * self.slot_bytes(), range)
    }

    /// Without the count. It may be used when the slot may.
    #[inline]
    fn head(&self, seat: usize, turn: u64) -> *mut [u8] {
        let index = seat * SLOTS + turn as usize % SLOTS;
        self.region.bytes(self.heads + index * self.head_bytes, size_of::<u64>()..self.head_bytes)
    }
}
