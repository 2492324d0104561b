//! Collectives within one host, streamed through the slots of a board, which stay in the cache.
//!
//! In each turn of an allreduce a rank copies in a piece of every other rank's share, reduces the pieces of its own
//! share, writing the result to its buffer and back to one of them in the same pass, and copies the others' results
//! out. So it reads and writes each byte of its buffer once. Operands are always taken in rank order, so the bits of a
//! result do not depend on which rank computed it, or on what it was fused with.
//!
//! These can be paused, so they change things only in the steps of a `Table`.

use std::ops::Range;

use smallvec::SmallVec;

use super::group::Group;
use super::mover::Mover;
use super::stamp::Stamp;
use super::table::sitting;
use super::{SHARE_ALIGNMENT, piece, piece_count, share};
use crate::error::Result;
use crate::tensor::Slices;
use crate::tensor::kernel::{Operand, Reducer};
use crate::transport::shm::Phase;

/// Where a payload starts in a slot that holds a stamp.
const PAYLOAD: usize = Stamp::BYTES.next_multiple_of(SHARE_ALIGNMENT);

type Operands<'a> = SmallVec<[Operand<'a>; 8]>;

/// The most that [`small_allreduce`] can take.
pub(super) fn small_limit(mover: &mut Mover) -> usize {
    mover.channel.board(true).slot_bytes() - PAYLOAD
}

/// Every rank reduces everything, in one turn. Returns false, and leaves `data` as it is, if the stamps differ.
#[inline]
pub(super) fn small_allreduce(
    mover: &mut Mover,
    group: &Group,
    stamp: &Stamp,
    data: &mut Slices,
    reducer: &Reducer,
) -> Result<bool> {
    let (all, me, size) = (0..data.bytes(), group.local.me, group.local.len());
    // The comparison is skipped only after a pause, and ranks that pause have agreed beforehand.
    let mut agrees = true;
    sitting(mover, group, |table| {
        table.deal(|slot| {
            data.read(all.clone(), &mut slot[PAYLOAD..]);
            slot[..Stamp::BYTES].copy_from_slice(stamp.bytes());
        });
        table.collect(Phase::Dealt, |slots| {
            agrees = (0..size).all(|member| member == me || stamp.starts(slots.of(member)));
            for (place, piece) in data.pieces_mut(if agrees { all.clone() } else { 0..0 }) {
                let mut operands = Operands::new();
                for member in 0..size {
                    operands.push(Operand::source(&slots.of(member)[PAYLOAD..][place.clone()], 1));
                }
                fold(reducer, me, piece, &mut operands);
            }
        })
    })?;
    Ok(agrees)
}

pub(super) fn allreduce(mover: &mut Mover, group: &Group, data: &mut Slices, reducer: &Reducer) -> Result<()> {
    let (all, size) = (0..data.bytes(), group.local.len());
    let shares: SmallVec<[_; 8]> = (0..size).map(|index| share(&all, size, index)).collect();
    reduce(mover, group, data, &shares, reducer, true)
}

/// The first `shares.len()` ranks of the host get a share each.
pub(super) fn reduce_scatter(
    mover: &mut Mover,
    group: &Group,
    data: &mut Slices,
    shares: &[Range<usize>],
    reducer: &Reducer,
) -> Result<()> {
    reduce(mover, group, data, shares, reducer, false)
}

fn reduce(
    mover: &mut Mover,
    group: &Group,
    data: &mut Slices,
    shares: &[Range<usize>],
    reducer: &Reducer,
    gathers: bool,
) -> Result<()> {
    let (me, size) = (group.local.me, group.local.len());
    let others = || shares.iter().enumerate().filter(|&(owner, _)| owner != me);
    // An owner writes its result over the next rank's input, whose cache lines it has just taken anyway.
    let carrier = |owner: usize| if owner + 1 == size { 0 } else { owner + 1 };
    sitting(mover, group, |table| {
        let part_bytes = table.board().slot_bytes() / shares.len() / SHARE_ALIGNMENT * SHARE_ALIGNMENT;
        let turns = piece_count(shares, part_bytes);
        // Collecting the turn before comes between dealing and combining, so each wait has other work to hide behind.
        for turn in 0..=turns {
            if turn < turns {
                table.deal(|slot| {
                    others().for_each(|(owner, share)| {
                        data.read(piece(share, part_bytes, turn), &mut slot[owner * part_bytes..])
                    });
                });
            }
            if turn > 0 && gathers {
                table.collect(Phase::Combined, |slots| {
                    for (owner, share) in others() {
                        data.write(piece(share, part_bytes, turn - 1), &slots.of(carrier(owner))[owner * part_bytes..]);
                    }
                })?;
            } else if turn > 0 {
                table.skip_collect();
            }
            if turn < turns {
                let own = shares.get(me).map_or(0..0, |share| piece(share, part_bytes, turn));
                let part = if own.is_empty() { 0..0 } else { me * part_bytes..me * part_bytes + own.len() };
                table.combine(part, |parts| {
                    for (place, piece) in data.pieces_mut(own.clone()) {
                        let operands =
                            parts.iter_mut().enumerate().map(|(index, part)| match &mut part[place.clone()] {
                                part if gathers && index == carrier(me) => Operand::target(part, 1),
                                part => Operand::source(part, 1),
                            });
                        fold(reducer, me, piece, &mut operands.collect());
                    }
                })?;
            }
        }
        Ok(())
    })
}

/// The first `shares.len()` ranks of the host have a share each.
pub(super) fn allgather(mover: &mut Mover, group: &Group, data: &mut Slices, shares: &[Range<usize>]) -> Result<()> {
    let me = group.local.me;
    sitting(mover, group, |table| {
        let slot_bytes = table.board().slot_bytes();
        let turns = piece_count(shares, slot_bytes);
        for turn in 0..=turns {
            if turn < turns {
                table.deal(|slot| data.read(shares.get(me).map_or(0..0, |own| piece(own, slot_bytes, turn)), slot));
            }
            if turn > 0 {
                table.collect(Phase::Dealt, |slots| {
                    for (owner, share) in shares.iter().enumerate().filter(|&(owner, _)| owner != me) {
                        data.write(piece(share, slot_bytes, turn - 1), slots.of(owner));
                    }
                })?;
            }
        }
        Ok(())
    })
}

/// Reduces one operand from each rank into `own`, which takes the place of this rank's.
#[inline]
fn fold<'a>(reducer: &Reducer, me: usize, own: &'a mut [u8], operands: &mut Operands<'a>) {
    operands[me] = Operand::target(own, 1);
    reducer.fold(operands);
}

