//! Collectives within one host, streamed through the slots of a board, which stay in the cache.
//!
//! In each turn of an allreduce a rank copies in a piece of every other rank's share, reduces the pieces of its own
//! share, writing the result to its buffer and back over them in the same pass, and copies the others' results
//! out. So it reads and writes each byte of its buffer once. Operands are always taken in rank order, so the bits of a
//! result do not depend on which rank computed it, or on what it was fused with.
//!
//! Tensors that the ranks share go [directly](direct) instead.
//!
//! These can be paused, so they change things only in the steps of `Turns`.

use std::ops::Range;

use smallvec::SmallVec;

use super::cost;
use super::direct::{self, Try};
use super::group::Group;
use super::mover::Mover;
use super::ranges::{SHARE_ALIGNMENT, piece, piece_count, share};
use super::stamp::{Stamp, verdict};
use super::turns::{Opening, take_turns};
use crate::channel::Halt;
use crate::error::Result;
use crate::tensor::Slices;
use crate::tensor::kernel::{Operand, Reducer, claims_lines, copy_and_fetch};
use crate::transport::shm::{Lent, Phase};

/// How far ahead of its stores an allgather fetches its slot.
const FETCHED_BYTES: usize = 1 << 10;

type Operands<'a> = SmallVec<[Operand<'a>; 8]>;

/// Compares the ranks' stamps, and reduces `data` if they are equal.
#[inline]
pub(crate) fn allreduce(
    mover: &mut Mover,
    group: &Group,
    stamp: &Stamp,
    data: &mut Slices,
    reducer: &Reducer,
) -> Result<(), Halt> {
    let (all, size) = (0..data.bytes(), group.local.len());
    if cost::is_small_in_host(size, all.len(), reducer.dtype, mover.channel.is_crowded)
        && all.len() <= mover.channel.board(true).slot_bytes()
    {
        return small_allreduce(mover, group, stamp, data, reducer);
    }
    let shares: SmallVec<[_; 8]> = (0..size).map(|index| share(&all, size, index)).collect();
    reduce(mover, group, data, &shares, reducer, Some(stamp))
}

/// Every rank reduces everything, in one turn.
#[inline]
fn small_allreduce(
    mover: &mut Mover,
    group: &Group,
    stamp: &Stamp,
    data: &mut Slices,
    reducer: &Reducer,
) -> Result<(), Halt> {
    let (all, me, size) = (0..data.bytes(), group.local.me, group.local.len());
    // The comparison is skipped only after a pause, and ranks that pause have agreed beforehand.
    let mut agrees = true;
    take_turns(mover, group, |board| {
        board.deal(|head, slot| {
            data.read(all.clone(), slot);
            stamp.put(head);
        });
        board.collect(Phase::Dealt, |slots| {
            agrees = (0..size).all(|member| member == me || stamp.starts(slots.head_of(member)));
            for (place, piece) in data.pieces_mut(if agrees { all.clone() } else { 0..0 }) {
                let mut operands = Operands::new();
                for member in 0..size {
                    operands.push(Operand::source(&slots.of(member)[place.clone()], 1));
                }
                operands[me] = Operand::target(piece, 1);
                reducer.fold(&mut operands);
            }
        })
    })?;
    verdict(agrees)
}

/// The first `shares.len()` ranks of the host get a share each. Nothing but a rank's own share changes.
pub(crate) fn reduce_scatter(
    mover: &mut Mover,
    group: &Group,
    data: &mut Slices,
    shares: &[Range<usize>],
    reducer: &Reducer,
) -> Result<(), Halt> {
    reduce(mover, group, data, shares, reducer, None)
}

/// Runs `directly` if all ranks can lend their `shares` of `data` and that pays, and otherwise `on_board`.
#[inline]
fn by_best_way(
    mover: &mut Mover,
    group: &Group,
    (data, shares): (&mut Slices, &[Range<usize>]),
    stamp: Option<&Stamp>,
    directly: impl Fn(&Lent, &mut Slices),
    on_board: impl Fn(&mut Mover, &mut Slices, Option<Opening>) -> Result<Try, Halt>,
) -> Result<(), Halt> {
    let mut opening = stamp.map(|stamp| Opening { stamp, lends: None });
    if cost::pays_to_lend(shares.iter().map(Range::len).sum(), mover.segment_bytes) {
        let stamp = stamp.unwrap_or(&Stamp::BLANK);
        let outcome = if direct::can_lend(mover, data.pieces(direct::span(shares)).map(|(_, piece)| piece)) {
            direct::lending(mover, group, stamp, |lent| {
                directly(lent, data);
                Ok(())
            })
        } else {
            on_board(mover, data, Some(Opening { stamp, lends: Some(false) }))
        };
        if outcome? == Try::Done {
            return Ok(());
        }
        opening = Some(Opening { stamp, lends: None });
    }
    on_board(mover, data, opening).map(drop)
}

#[inline]
fn outcome(lenders: Option<usize>) -> Result<Try, Halt> {
    Ok(if lenders.ok_or(Halt::Disagreed)? == 0 { Try::Done } else { Try::Mixed })
}

/// With a stamp this is an allreduce.
fn reduce(
    mover: &mut Mover,
    group: &Group,
    data: &mut Slices,
    shares: &[Range<usize>],
    reducer: &Reducer,
    stamp: Option<&Stamp>,
) -> Result<(), Halt> {
    by_best_way(
        mover,
        group,
        (data, shares),
        stamp,
        |lent, data| direct::reduce(lent, group, data, shares, reducer, stamp.is_some()),
        |mover, data, opening| reduce_on_board(mover, group, data, shares, reducer, stamp.is_some(), opening),
    )
}

fn reduce_on_board(
    mover: &mut Mover,
    group: &Group,
    data: &mut Slices,
    shares: &[Range<usize>],
    reducer: &Reducer,
    gathers: bool,
    opening: Option<Opening>,
) -> Result<Try, Halt> {
    let (me, size) = (group.local.me, group.local.len());
    let others = || shares.iter().enumerate().filter(|&(owner, _)| owner != me);
    let mut lenders = Some(0);
    take_turns(mover, group, |board| {
        let part_bytes = board.board().slot_bytes() / shares.len() / SHARE_ALIGNMENT * SHARE_ALIGNMENT;
        let (part, turns) = (|owner: usize| owner * part_bytes, piece_count(shares, part_bytes));
        // The steps that wait for another processor's cache meanwhile fetch from memory what the next turn will need.
        let ahead = if cost::fits_cache(size, data.bytes()) { 0 } else { part_bytes };
        // Collecting the turn before comes between dealing and combining, so each wait has other work to hide behind.
        for turn in 0..=turns {
            let opening = opening.filter(|_| turn == 0);
            if turn < turns {
                board.deal(|head, slot| {
                    for (owner, share) in others() {
                        data.read(piece(share, part_bytes, turn), &mut slot[part(owner)..]);
                    }
                    opening.inspect(|opening| opening.put(head));
                });
            }
            if let Some(opening) = opening {
                lenders = board.compare(&opening)?;
                if lenders != Some(0) {
                    board.skip_collect();
                    break;
                }
                board.keep_slots(if gathers { turns - 1 } else { 0 });
            }
            if turn > 0 && gathers {
                board.collect(Phase::Combined, |slots| {
                    for (owner, share) in others() {
                        for (place, piece) in data.pieces_mut(piece(share, part_bytes, turn - 1)) {
                            copy_and_fetch(&slots.of(me)[part(owner)..][place], piece, 2 * ahead);
                        }
                    }
                })?;
            } else if turn > 0 {
                board.skip_collect();
            }
            if turn < turns {
                let own = shares.get(me).map_or(0..0, |share| piece(share, part_bytes, turn));
                board.combine(if own.is_empty() { 0..0 } else { part(me)..part(me) + own.len() }, |parts| {
                    // Each rank gets the result where it put its input, so a cache line is only ever written by the
                    // rank that has just read it.
                    for (place, piece) in data.pieces_mut(own.clone()) {
                        let mut operands = Operands::new();
                        for part in &mut *parts {
                            let part = &mut part[place.clone()];
                            operands.push(if gathers { Operand::target(part, 1) } else { Operand::source(part, 1) });
                        }
                        operands[me] = Operand::target(piece, 1).fetching(ahead);
                        reducer.fold(&mut operands);
                    }
                })?;
            }
        }
        Ok(())
    })?;
    outcome(lenders)
}

/// The first `shares.len()` ranks of the host have a share each.
pub(super) fn allgather(mover: &mut Mover, group: &Group, data: &mut Slices, shares: &[Range<usize>]) -> Result<()> {
    Ok(gather(mover, group, data, shares, None)?)
}

/// Compares the ranks' stamps, if there are any, and broadcasts `data` if they are equal.
#[inline]
pub(crate) fn broadcast(
    mover: &mut Mover,
    group: &Group,
    stamp: Option<&Stamp>,
    data: &mut Slices,
    root: usize,
) -> Result<(), Halt> {
    let shares: SmallVec<[_; 8]> = (0..=root).map(|index| if index == root { 0..data.bytes() } else { 0..0 }).collect();
    gather(mover, group, data, &shares, stamp)
}

#[inline]
fn gather(
    mover: &mut Mover,
    group: &Group,
    data: &mut Slices,
    shares: &[Range<usize>],
    stamp: Option<&Stamp>,
) -> Result<(), Halt> {
    by_best_way(
        mover,
        group,
        (data, shares),
        stamp,
        |lent, data| direct::gather(lent, group, data, shares),
        |mover, data, opening| gather_on_board(mover, group, data, shares, opening),
    )
}

fn gather_on_board(
    mover: &mut Mover,
    group: &Group,
    data: &mut Slices,
    shares: &[Range<usize>],
    opening: Option<Opening>,
) -> Result<Try, Halt> {
    let (me, is_crowded) = (group.local.me, mover.channel.is_crowded);
    // Where loads take lines, the dealer loads each before it stores. Swapping slots helps two ranks only if both
    // write, so in a broadcast the receiver marks each line.
    let (ahead, marks) = if claims_lines() { (0, false) } else { (FETCHED_BYTES, group.local.len() == 2) };
    let mut lenders = Some(0);
    take_turns(mover, group, |board| {
        let piece_bytes = cost::gathered_piece_bytes(shares, is_crowded).min(board.board().slot_bytes());
        let turns = piece_count(shares, piece_bytes).max(usize::from(opening.is_some()));
        for turn in 0..=turns {
            let opening = opening.filter(|_| turn == 0);
            if turn < turns {
                let piece_of = |member| shares.get(member).map_or(0..0, |share| piece(share, piece_bytes, turn));
                board.deal(|head, slot| {
                    for (place, piece) in data.pieces(piece_of(me)) {
                        copy_and_fetch(piece, &mut slot[place], ahead);
                    }
                    if marks && piece_of(me).is_empty() {
                        slot[..piece_of(1 - me).len()].iter_mut().step_by(SHARE_ALIGNMENT).for_each(|byte| *byte = 0);
                    }
                    opening.inspect(|opening| opening.put(head));
                });
            }
            if let Some(opening) = opening {
                lenders = board.compare(&opening)?;
                if lenders != Some(0) {
                    board.skip_collect();
                    break;
                }
            }
            if turn > 0 {
                board.collect(Phase::Dealt, |slots| {
                    for (owner, share) in shares.iter().enumerate().filter(|&(owner, _)| owner != me) {
                        data.write(piece(share, piece_bytes, turn - 1), slots.of(owner));
                    }
                })?;
            }
        }
        Ok(())
    })?;
    outcome(lenders)
}
