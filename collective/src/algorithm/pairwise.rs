//! The collectives in which data goes straight from one rank to another.

use std::io::IoSlice;

use super::group::Group;
use super::mover::Mover;
use crate::error::Result;
use crate::tensor::Slices;

/// In step `s` of `size - 1` each rank sends to the rank `s` ahead and receives from the rank `s` behind.
pub(super) fn alltoall(mover: &mut Mover, group: &Group, sent: &[&[u8]], received: &mut [&mut [u8]]) -> Result<()> {
    let (me, size) = (group.me, group.len());
    received[me].copy_from_slice(sent[me]);
    for step in 1..size {
        let (to, from) = ((me + step) % size, (me + size - step) % size);
        let (mut outgoing, mut target) = (sent[to], Slices::one(received[from]));
        let mut incoming = 0..target.bytes();
        while !outgoing.is_empty() || !incoming.is_empty() {
            let before = outgoing.len() + incoming.len();
            if !outgoing.is_empty() {
                outgoing = &outgoing[mover.channel.send(group.ranks[to], &[IoSlice::new(outgoing)])?..];
            }
            incoming.start += mover.pull(group.ranks[from], &mut target, incoming.clone(), None)?;
            if outgoing.len() + incoming.len() == before {
                mover.channel.idle(None, None)?;
            }
        }
    }
    Ok(())
}

/// A binomial tree: the ranks that have the data double in each of `log2(size)` steps.
pub(super) fn broadcast(mover: &mut Mover, group: &Group, data: &mut Slices, root: usize) -> Result<()> {
    let (size, all) = (group.len(), 0..data.bytes());
    let me = (group.me + size - root) % size;
    let leg = |from_root: usize| Some((group.ranks[(from_root + root) % size], all.clone()));
    let reach = if me == 0 { size.next_power_of_two() } else { 1 << me.trailing_zeros() };
    if me > 0 {
        mover.exchange(data, None, leg(me - reach), None)?;
    }
    let children = (0..reach.ilog2()).rev().map(|step| me + (1 << step)).filter(|&child| child < size);
    children.into_iter().try_for_each(|child| mover.exchange(data, leg(child), None, None))
}
