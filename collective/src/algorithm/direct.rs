//! Collectives within one host on tensors that its ranks share. They take two turns, and copy nothing on the way.
//!
//! In an allreduce each rank sums its share of all tensors and writes the result into all, in one pass. Operands are taken
//! in rank order, as on the board, so the bits are the same.
//!
//! No rank knows beforehand whether the others' tensors are shared, and asking would cost every call a turn. So each
//! starts in the way that its own allow, and says so in the first turn. If only some lend, all start again on the board.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::group::Group;
use super::mover::Mover;
use super::stamp::Stamp;
use super::turns::{Opening, take_turns};
use crate::channel::Halt;
use crate::error::{Context, Result};
use crate::tensor::Slices;
use crate::tensor::kernel::{Operand, Reducer, copy};
use crate::transport::shm::{Lender, Lent, Phase};

/// How a try at a collective has ended, if the ranks' stamps were equal.
#[derive(PartialEq)]
pub(super) enum Try {
    Done,
    /// Only some ranks lend their tensors. Nothing has changed.
    Mixed,
}

/// Whether this rank can lend `pieces`, which [`lending`] then does.
#[inline]
pub(super) fn can_lend<'a>(mover: &mut Mover, pieces: impl Iterator<Item = &'a [u8]>) -> bool {
    let (board, loans) = mover.channel.board_and_loans(true);
    loans.prepare(pieces, board.slot_bytes())
}

/// Takes back what is still lent when a collective fails or panics.
struct Guard(Option<Arc<Lender>>);

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.iter().for_each(|lender| lender.take_back());
    }
}

/// Has each rank call `work` once, if all lend.
pub(super) fn lending(
    mover: &mut Mover,
    group: &Group,
    stamp: &Stamp,
    mut work: impl FnMut(&Lent) -> Result<()>,
) -> Result<Try, Halt> {
    let mut guard = Guard(Some(mover.channel.board_and_loans(true).1.lender.clone()));
    let (job, opening, mut lenders) = (mover.channel.job.clone(), Opening { stamp, lends: Some(true) }, None);
    let outcome = take_turns(mover, group, |turns| {
        turns.with_loans(|board, loans| {
            board.deal(|head, slot| {
                loans.lend(slot);
                opening.put(head);
            });
            Ok(true)
        })?;
        lenders = turns.compare(&opening)?;
        if lenders == Some(group.local.len()) {
            turns.with_loans(|board, loans| {
                let (mut mapped, mut worked) = (Ok(()), Ok(()));
                let has_dealt = board.try_collect(Phase::Dealt, |slots| {
                    mapped = loans.borrow(slots, &group.seats, group.local.me, |lent| worked = work(lent));
                });
                mapped.or_could_not("map another rank's shared tensors").map_err(|error| job.fail_here(error))?;
                worked.map(|()| has_dealt)
            })?;
            turns.deal(|_, _| ());
        }
        turns.collect(Phase::Dealt, |_| ())?;
        // A rank that has taken its tensors back has ended the job, and this wait ends with the news of that.
        turns.with_loans(|_, loans| Ok(loans.end()))
    });
    guard.0.take_if(|_| matches!(outcome, Err(Halt::Paused)));
    outcome?;
    Ok(if lenders.ok_or(Halt::Disagreed)? == group.local.len() { Try::Done } else { Try::Mixed })
}

/// The range that `shares` lie in, which is what their ranks lend.
pub(super) fn span(shares: &[Range<usize>]) -> Range<usize> {
    let filled = shares.iter().filter(|share| !share.is_empty()).cloned();
    filled.reduce(|all, share| all.start.min(share.start)..all.end.max(share.end)).unwrap_or(0..0)
}

/// The pieces of `span` that reach into `share`: the number of each, its part in the share, and that part's bytes.
fn parts<'a>(
    data: &'a mut Slices,
    span: Range<usize>,
    share: &Range<usize>,
) -> impl Iterator<Item = (usize, Range<usize>, &'a mut [u8])> {
    let share = share.clone();
    data.pieces_mut(span.clone()).enumerate().filter_map(move |(index, (place, piece))| {
        let start = span.start + place.start;
        let part = share.start.saturating_sub(start)..share.end.saturating_sub(start).min(piece.len());
        (!part.is_empty()).then(|| (index, part.clone(), &mut piece[part]))
    })
}

/// Reduces this rank's share, if it has one, into its own `data`, and if it `gathers` into that of all.
pub(super) fn reduce(
    lent: &Lent,
    group: &Group,
    data: &mut Slices,
    shares: &[Range<usize>],
    by: &Reducer,
    gathers: bool,
) {
    let me = group.local.me;
    for (index, part, own) in parts(data, span(shares), shares.get(me).unwrap_or(&(0..0))) {
        let others =
            (0..group.local.len()).filter(|&member| member != me).map(|member| lent.part(member, index, &part));
        // SAFETY: all lend these tensors, and only this rank touches its share of them.
        let operand = |bytes: *mut [u8]| unsafe {
            if gathers { Operand::target(&mut *bytes, 1) } else { Operand::source(&*bytes, 1) }
        };
        let mut operands: SmallVec<[_; 8]> = others.map(operand).collect();
        operands.insert(me, Operand::target(own, 1));
        by.fold(&mut operands);
    }
}

/// Copies the other ranks' shares.
pub(super) fn gather(lent: &Lent, group: &Group, data: &mut Slices, shares: &[Range<usize>]) {
    for (owner, share) in shares.iter().enumerate().filter(|&(owner, _)| owner != group.local.me) {
        // SAFETY: all lend these tensors, and nobody writes to a rank's own share of its own.
        parts(data, span(shares), share)
            .for_each(|(index, part, own)| copy(unsafe { &*lent.part(owner, index, &part) }, own));
    }
}

/// The block that each rank has for this one, where they have lent one for all or one for each.
pub(super) fn blocks_for_me<'a>(lent: &'a Lent, group: &Group, own: &'a [u8]) -> SmallVec<[&'a [u8]; 8]> {
    let me = group.local.me;
    // SAFETY: all lend these blocks, and nobody writes to them.
    let theirs = |from| unsafe { &*lent.piece(from, if lent.count(from) == 1 { 0 } else { me }) };
    (0..group.local.len()).map(|from| if from == me { own } else { theirs(from) }).collect()
}
