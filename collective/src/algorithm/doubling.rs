//! Recursive doubling: compares the ranks' stamps and reduces a small payload, in `log2(size)` steps.
//!
//! Who talks to whom depends on the team alone and each message says how long it is, so ranks that disagree on
//! everything still finish together, and all of them know.

use std::io::{IoSlice, IoSliceMut};

use super::group::Team;
use super::halving::{Partner, Role};
use super::mover::Mover;
use super::stamp::Stamp;
use crate::error::Result;
use crate::membership::Channel;
use crate::rank::Rank;
use crate::tensor::Slices;
use crate::tensor::kernel::{Operand, Reducer};

/// A message is a stamp, four bytes of payload length, four that are 1 while all stamps have been equal, and a payload.
const LENGTH: usize = Stamp::BYTES;
const AGREES: usize = LENGTH + 4;
const PAYLOAD: usize = AGREES + 4;

/// Returns false, and leaves `data` as it is, if the stamps differ.
pub(super) fn allreduce(
    mover: &mut Mover,
    team: &Team,
    stamp: &Stamp,
    data: &mut Slices,
    reducer: &Reducer,
) -> Result<bool> {
    let Mover { channel, messages: [mine, theirs], .. } = mover;
    mine.clear();
    mine.extend(stamp.bytes().iter().copied().chain((data.bytes() as u32).to_le_bytes()).chain([1, 0, 0, 0]));
    data.pieces(0..data.bytes()).for_each(|(_, piece)| mine.extend_from_slice(piece));

    match Role::in_team(team) {
        Role::Guest(host) => {
            swap(channel, host, mine, Some(theirs))?;
            std::mem::swap(mine, theirs);
        }
        Role::Player { guest, steps } => {
            if let Some(guest) = &guest {
                swap(channel, guest.rank, &[], Some(theirs))?;
                merge(mine, theirs, guest, reducer);
            }
            for partner in &steps {
                swap(channel, partner.rank, mine, Some(theirs))?;
                merge(mine, theirs, partner, reducer);
            }
            if let Some(guest) = &guest {
                swap(channel, guest.rank, mine, None)?;
            }
        }
    }
    if mine[AGREES] == 1 {
        data.write(0..data.bytes(), &mine[PAYLOAD..]);
    }
    Ok(mine[AGREES] == 1)
}

/// Both partners put the operands in the same order, so they get the same bits.
fn merge(mine: &mut [u8], theirs: &[u8], partner: &Partner, reducer: &Reducer) {
    if mine[AGREES] == 0 || mine[..PAYLOAD] != theirs[..PAYLOAD] {
        mine[AGREES] = 0;
        return;
    }
    let mut operands =
        [Operand::target(&mut mine[PAYLOAD..], partner.mine), Operand::source(&theirs[PAYLOAD..], partner.theirs)];
    if !partner.is_later {
        operands.reverse();
    }
    reducer.fold(&mut operands);
}

fn swap(channel: &mut Channel, peer: Rank, mut outgoing: &[u8], mut incoming: Option<&mut Vec<u8>>) -> Result<()> {
    let mut filled = 0;
    incoming.iter_mut().for_each(|message| message.resize(PAYLOAD, 0));
    channel.wait_until(|channel| {
        while !outgoing.is_empty()
            && let sent @ 1.. = channel.send(peer, &[IoSlice::new(outgoing)])?
        {
            outgoing = &outgoing[sent..];
        }
        while let Some(message) = incoming.as_mut().filter(|message| filled < message.len()) {
            let coming = message.len() - filled;
            match channel.recv(peer, &mut [IoSliceMut::new(&mut message[filled..])], coming)? {
                0 => return Ok(false),
                received => filled += received,
            }
            if filled == PAYLOAD {
                let length = bytemuck::pod_read_unaligned::<u32>(&message[LENGTH..AGREES]);
                message.resize(PAYLOAD + u32::from_le(length) as usize, 0);
            }
        }
        Ok(outgoing.is_empty())
    })
}
