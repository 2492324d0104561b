//! Adasum by vector halving and distance doubling: the bytes of halving-doubling, plus three numbers for each tensor.
//!
//! Partners swap halves of what they hold, as in halving-doubling. Their weights depend on the inner products of whole
//! vectors, which by step `k` lie in pieces on `2^(k + 1)` ranks, so those ranks first add up their pieces' products.
//! Until then a rank must keep all that it was sent: half the batch, or the whole of a guest's.
//!
//! Ranks pair in the order of their numbers and each tensor is halved by itself, so the bits of a result depend neither
//! on the hosts nor on what it was fused with.

use super::group::Group;
use super::halving::{Partner, Role};
use super::mover::Mover;
use super::{consecutive, share};
use crate::error::Result;
use crate::rank::Rank;
use crate::tensor::Slices;
use crate::tensor::kernel::{Products, Reducer};

/// Each tensor of a batch, or the part of each that a rank holds.
type Parts<'a> = [&'a mut [u8]];

/// The size of the `landing` that this rank needs.
pub(crate) fn landing_bytes(group: &Group, tensors: &Parts) -> usize {
    match Role::in_team(&group.by_rank) {
        Role::Player { guest: Some(_), .. } => total(tensors),
        Role::Player { steps, .. } if !steps.is_empty() => tensors.iter().map(|tensor| middle(tensor)).sum(),
        _ => 0,
    }
}

pub(crate) fn allreduce(
    mover: &mut Mover,
    group: &Group,
    tensors: &mut Parts,
    landing: &mut [u8],
    reducer: &Reducer,
) -> Result<()> {
    let mut tree = Tree { mover, landing, reducer };
    match Role::in_team(&group.by_rank) {
        Role::Guest(host) => {
            swap(tree.mover, host, tensors, &mut [])?;
            swap(tree.mover, host, &mut [], tensors)
        }
        Role::Player { guest: None, steps } => tree.climb(tensors, &steps, 0),
        Role::Player { guest: Some(guest), steps } => {
            tree.combine(&guest, &mut [], tensors, &[])?;
            tree.climb(tensors, &steps, 0)?;
            swap(tree.mover, guest.rank, tensors, &mut [])
        }
    }
}

struct Tree<'a> {
    mover: &'a mut Mover,
    landing: &'a mut [u8],
    reducer: &'a Reducer,
}

impl Tree<'_> {
    /// Takes the steps from number `step` on and retraces them, after which `held` is final.
    fn climb(&mut self, held: &mut Parts, steps: &[Partner], step: usize) -> Result<()> {
        let Some(partner) = steps.get(step) else { return Ok(()) };
        let (first, second): (Vec<_>, Vec<_>) = held.iter_mut().map(|part| part.split_at_mut(middle(part))).unzip();
        let (mut kept, mut given) = if partner.is_later { (first, second) } else { (second, first) };
        self.combine(partner, &mut given, &mut kept, &steps[..=step])?;
        self.climb(&mut kept, steps, step + 1)?;
        swap(self.mover, partner.rank, &mut kept, &mut given)
    }

    /// Sends `given`, and combines `kept` with what the partner sends. Exchanging sums with each of `holders` in turn
    /// reaches all ranks that hold pieces of the same two vectors.
    fn combine(&mut self, partner: &Partner, given: &mut Parts, kept: &mut Parts, holders: &[Partner]) -> Result<()> {
        let (places, landing) = (consecutive(kept.iter().map(|part| part.len())), &mut self.landing[..total(kept)]);
        swap(self.mover, partner.rank, given, &mut [&mut *landing])?;

        let theirs = || places.iter().map(|place| &landing[place.clone()]);
        let mut sums: Vec<_> = kept.iter().zip(theirs()).map(|(a, b)| self.reducer.products(a, b)).collect();
        let mut others = vec![Products::default(); sums.len()];
        for holder in holders {
            let [outgoing, incoming] = [&mut sums, &mut others].map(|all| bytemuck::cast_slice_mut(all));
            swap(self.mover, holder.rank, &mut [outgoing], &mut [incoming])?;
            for (sum, other) in sums.iter_mut().zip(&others) {
                sum.add(&if holder.rank == partner.rank { other.swapped() } else { *other });
            }
        }
        kept.iter_mut().zip(theirs()).zip(&sums).for_each(|((a, b), sum)| self.reducer.adasum(a, b, sum));
        Ok(())
    }
}

fn swap(mover: &mut Mover, peer: Rank, outgoing: &mut Parts, incoming: &mut Parts) -> Result<()> {
    let (sent, mut data) = (total(outgoing), Slices::default());
    outgoing.iter_mut().for_each(|part| data.push(part));
    incoming.iter_mut().for_each(|part| data.push(part));
    let received = sent..data.bytes();
    mover.exchange(&mut data, Some((peer, 0..sent)), Some((peer, received)), None)
}

/// Where the first half ends, which is never the shorter one.
fn middle(part: &[u8]) -> usize {
    share(&(0..part.len()), 2, 0).end
}

fn total(parts: &Parts) -> usize {
    parts.iter().map(|part| part.len()).sum()
}
