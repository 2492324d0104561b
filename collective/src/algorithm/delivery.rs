//! Allgather, reducescatter and alltoall within one host, from the caller's input straight to a new result.
//!
//! In each turn a rank deals a piece of each block that it sends, and takes the pieces that are meant for it. The first
//! turn also carries the stamp and, unless they are known, the numbers of rows, so a small call is a single turn.
//! Inputs that the ranks share are read [directly](direct) instead.

use smallvec::SmallVec;

use super::cost::pays_to_lend_blocks;
use super::direct::{self, Try};
use super::group::Group;
use super::mover::Mover;
use super::ranges::{SHARE_ALIGNMENT, piece};
use super::stamp::Stamp;
use super::turns::{Opening, take_turns};
use crate::channel::Halt;
use crate::error::Result;
use crate::tensor::kernel::copy;
use crate::transport::shm::{Phase, Slots};

const WORD_BYTES: usize = size_of::<usize>();

/// What one rank sends: consecutive blocks of rows.
pub(crate) struct Blocks<'a> {
    pub bytes: &'a [u8],
    pub row_bytes: usize,
    /// How many rows each rank gets. A single entry is one block for all.
    pub rows: &'a [usize],
    /// How many come from each rank, if all ranks know that, and each has the longest block of all among these two lists.
    pub received: Option<&'a [usize]>,
}

/// `open` gets the number of rows that each rank sends here. `take` then gets every byte of those blocks once:
/// those numbers, an offset, and the piece of each rank's block that starts there, of which some may be empty. Neither is called
/// if the stamps differ. The group must have several ranks.
#[inline]
pub(crate) fn deliver<T>(
    mover: &mut Mover,
    group: &Group,
    stamp: &Stamp,
    sent: &Blocks,
    mut open: impl FnMut(&[usize]) -> Result<T>,
    mut take: impl FnMut(&mut T, &[usize], usize, &[&[u8]]),
) -> Result<T, Halt> {
    let mut rest = sent.bytes;
    let mut blocks = SmallVec::<[_; 8]>::new();
    for rows in sent.rows {
        blocks.push(rest.split_off(..rows * sent.row_bytes).expect("the splits fit the input"));
    }
    let most_bytes = sent.rows.iter().chain(sent.received.unwrap_or_default()).max().unwrap_or(&0) * sent.row_bytes;
    let pays = pays_to_lend_blocks(blocks.len(), most_bytes, mover.segment_bytes);
    let mut lends = (pays || sent.received.is_none()).then_some(false);
    if pays && direct::can_lend(mover, blocks.iter().copied()) {
        let mut delivered = None;
        let outcome = direct::lending(mover, group, stamp, |lent| {
            let pieces = direct::blocks_for_me(lent, group, blocks[if blocks.len() == 1 { 0 } else { group.me }]);
            let rows: SmallVec<[_; 8]> = pieces.iter().map(|piece| piece.len() / sent.row_bytes).collect();
            take(delivered.insert(open(&rows)?), &rows, 0, &pieces);
            Ok(())
        });
        if outcome? == Try::Done {
            return Ok(delivered.expect("this rank has done its part"));
        }
        lends = None;
    }
    loop {
        let opening = Opening { stamp, lends: lends.take() };
        if let Some(result) = on_board(mover, group, opening, (sent, &blocks), &mut open, &mut take)? {
            return Ok(result);
        }
    }
}

/// `None` if other ranks lend their inputs.
#[inline]
fn on_board<T>(
    mover: &mut Mover,
    group: &Group,
    opening: Opening,
    (sent, blocks): (&Blocks, &[&[u8]]),
    open: &mut impl FnMut(&[usize]) -> Result<T>,
    take: &mut impl FnMut(&mut T, &[usize], usize, &[&[u8]]),
) -> Result<Option<T>, Halt> {
    let (me, size, is_common) = (group.me, group.len(), sent.rows.len() == 1);
    let block_for = |to: usize| if is_common { 0 } else { to };
    // The first head has the opening, then a word for the most rows in any block, and one for each
    // part's rows.
    let parts = if is_common { 1 } else { size - 1 };
    let part_for = |from: usize, to: usize| if is_common { 0 } else { to - usize::from(to > from) };
    let addressees = || (0..parts).map(|part| (part, block_for(part + usize::from(part >= me))));
    let word = |index: usize| Opening::BYTES + index * WORD_BYTES..Opening::BYTES + (index + 1) * WORD_BYTES;

    let (mut delivered, mut lenders) = (None, None);
    take_turns(mover, group, |board| {
        let part_bytes = board.board().slot_bytes() / parts / SHARE_ALIGNMENT * SHARE_ALIGNMENT;
        let deal = |turn: usize, slot: &mut [u8]| {
            for (part, block) in addressees() {
                let piece = &blocks[block][piece(&(0..blocks[block].len()), part_bytes, turn)];
                copy(piece, &mut slot[part * part_bytes..][..piece.len()]);
            }
        };
        let mut collect = |turn: usize, slots: Slots, rows: &[usize], result: &mut T| {
            let mut pieces = SmallVec::<[_; 8]>::new();
            for (from, rows) in rows.iter().enumerate() {
                let piece = piece(&(0..rows * sent.row_bytes), part_bytes, turn);
                pieces.push(match from == me {
                    true => &blocks[block_for(me)][piece],
                    false => &slots.of(from)[part_for(from, me) * part_bytes..][..piece.len()],
                });
            }
            if pieces.iter().any(|piece| !piece.is_empty()) {
                take(result, rows, turn * part_bytes, &pieces);
            }
        };

        let mut most_rows = sent.rows.iter().chain(sent.received.unwrap_or_default()).copied().max().unwrap_or(0);
        board.deal(|head, slot| {
            deal(0, slot);
            if sent.received.is_none() {
                head[word(0)].copy_from_slice(&most_rows.to_ne_bytes());
                addressees()
                    .for_each(|(part, block)| head[word(1 + part)].copy_from_slice(&sent.rows[block].to_ne_bytes()));
            }
            opening.put(head);
        });
        let (mut rows, mut opened) = (SmallVec::<[_; 8]>::from_elem(sent.rows[block_for(me)], size), Ok(None));
        board.collect(Phase::Dealt, |slots| {
            let others = (0..size).filter(|&from| from != me);
            lenders = opening.count_lenders(others.clone().map(|from| slots.head_of(from)));
            if lenders != Some(0) {
                return;
            }
            for from in others {
                let head = slots.head_of(from);
                if let Some(received) = sent.received {
                    rows[from] = received[from];
                    continue;
                }
                most_rows = most_rows.max(bytemuck::pod_read_unaligned(&head[word(0)]));
                rows[from] = bytemuck::pod_read_unaligned(&head[word(1 + part_for(from, me))]);
            }
            opened = open(&rows).map(|mut result| {
                collect(0, slots, &rows, &mut result);
                Some(result)
            });
        })?;
        delivered = opened?;
        let Some(result) = &mut delivered else { return Ok(()) };

        // Dealing runs a turn ahead, so each wait has other work to hide behind.
        let most_bytes = most_rows * sent.row_bytes;
        let turns = if most_bytes <= part_bytes { 0 } else { most_bytes.div_ceil(part_bytes) };
        for turn in 1..=turns {
            if turn < turns {
                board.deal(|_, slot| deal(turn, slot));
            }
            if turn > 1 {
                board.collect(Phase::Dealt, |slots| collect(turn - 1, slots, &rows, result))?;
            }
        }
        Ok(())
    })?;
    lenders.map(|_| delivered).ok_or(Halt::Disagreed)
}
