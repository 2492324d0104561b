//! A host's board as the algorithms use it: its steps wait, and they are steps of the channel, so they can be paused.

use std::ops::Range;

use super::doubling;
use super::group::Group;
use super::mover::Mover;
use super::stamp::Stamp;
use crate::channel::{Channel, Halt};
use crate::error::Result;
use crate::tensor::kernel::Reducer;
use crate::tensor::{DType, Op, Slices};
use crate::transport::shm::{Board, Loans, Phase, Slots};

pub(super) struct Turns<'a> {
    channel: &'a mut Channel,
    is_whole_host: bool,
    /// It lasts through a pause.
    lenders: &'a mut usize,
}

/// What the head of a collective's first turn says.
#[derive(Clone, Copy)]
pub(super) struct Opening<'a> {
    pub stamp: &'a Stamp,
    /// Whether this rank lends its tensors, in a call to which some may.
    pub lends: Option<bool>,
}

impl Opening<'_> {
    /// What the head has room for comes after these.
    pub const BYTES: usize = Stamp::BYTES + size_of::<u64>();

    #[inline]
    pub fn put(&self, head: &mut [u8]) {
        self.lends.inspect(|&lends| head[Stamp::BYTES] = lends.into());
        self.stamp.put(head);
    }

    /// Compares the other ranks' heads with it, and counts the ranks that lend. `None` if the stamps differ.
    #[inline]
    pub fn count_lenders<'h>(&self, mut others: impl Iterator<Item = &'h [u8]>) -> Option<usize> {
        others.try_fold(usize::from(self.lends == Some(true)), |lenders, head| {
            self.stamp.starts(head).then(|| lenders + usize::from(self.lends.is_some() && head[Stamp::BYTES] != 0))
        })
    }
}

impl Turns<'_> {
    #[inline]
    pub fn board(&mut self) -> &mut Board {
        self.channel.board(self.is_whole_host)
    }

    #[inline]
    pub fn deal(&mut self, fill: impl FnOnce(&mut [u8], &mut [u8])) {
        self.channel.quick_step(|channel| channel.board(self.is_whole_host).deal(fill));
    }

    pub fn keep_slots(&mut self, turns: usize) {
        self.channel.quick_step(|channel| channel.board(self.is_whole_host).keep_slots(turns));
    }

    pub fn skip_collect(&mut self) {
        self.channel.quick_step(|channel| channel.board(self.is_whole_host).skip_collect());
    }

    #[inline]
    fn when(&mut self, mut attempt: impl FnMut(&mut Board) -> bool) -> Result<(), Halt> {
        self.channel.step(|channel| Ok(attempt(channel.board(self.is_whole_host))))
    }

    /// See [`Opening::count_lenders`]. Ranks that pause have agreed beforehand, so skipping this step after a pause
    /// loses nothing but the count, which is kept.
    #[inline]
    pub fn compare(&mut self, opening: &Opening) -> Result<Option<usize>, Halt> {
        let mut lenders = Some(if opening.lends.is_some() { *self.lenders } else { 0 });
        self.when(|board| board.try_heads().map(|heads| lenders = opening.count_lenders(heads)).is_some())?;
        opening.lends.and(lenders).inspect(|&count| *self.lenders = count);
        Ok(lenders)
    }

    /// A step that also has the loans.
    pub fn with_loans(&mut self, mut attempt: impl FnMut(&mut Board, &mut Loans) -> Result<bool>) -> Result<(), Halt> {
        self.channel.step(|channel| {
            let (board, loans) = channel.board_and_loans(self.is_whole_host);
            attempt(board, loans)
        })
    }

    #[inline]
    pub fn combine(&mut self, part: Range<usize>, mut combine: impl FnMut(&mut [&mut [u8]])) -> Result<(), Halt> {
        self.when(|board| board.try_combine(part.clone(), &mut combine))
    }

    #[inline]
    pub fn collect(&mut self, after: Phase, mut read: impl FnMut(Slots)) -> Result<(), Halt> {
        self.when(|board| board.try_collect(after, &mut read))
    }
}

/// Runs `turns` on the group's board. Ranks that are only part of their host last sat with others, so they first agree
/// on a turn that none of them has taken, and at the end make sure that nobody still reads their slots.
#[inline]
pub(super) fn take_turns(
    mover: &mut Mover,
    group: &Group,
    turns: impl FnOnce(&mut Turns) -> Result<(), Halt>,
) -> Result<(), Halt> {
    let is_whole_host = group.is_whole_host;
    if !is_whole_host {
        let mut turn = mover.channel.board(false).next_turn().to_ne_bytes();
        let latest = Reducer::new(DType::U64, Op::Max, group.local.len());
        doubling::among(mover, &group.local, &Stamp::BLANK, &mut Slices::one(&mut turn), &latest)?;
        let (seats, turn) = (group.seats.iter().copied(), u64::from_ne_bytes(turn));
        mover.channel.quick_step(|channel| channel.board(false).regroup(seats, turn));
    }
    let mut board = Turns { channel: &mut mover.channel, is_whole_host, lenders: &mut mover.lenders };
    turns(&mut board)?;
    if !is_whole_host {
        board.deal(|_, _| ());
        board.collect(Phase::Dealt, |_| ())?;
    }
    Ok(())
}
