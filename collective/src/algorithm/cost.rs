//! Estimates how long each schedule takes. It measures nothing, so all ranks and all runs choose alike.

use std::ops::Range;

use super::group::Group;
use crate::tensor::DType;

/// One message between hosts, and one byte at 10 Gbit/s. Only their ratio matters.
const MESSAGE_SECONDS: f64 = 30e-6;
const BYTE_SECONDS: f64 = 0.8e-9;

/// The ring sums while it sends; halving-doubling waits for each step to drain.
const UNPIPELINED: f64 = 1.1;

/// Up to this many bytes from all other ranks of a host, reading them all beats a second wait.
const SMALL_HOST_BYTES: usize = 4 << 10;
/// The same for two ranks, whose slots never have to be taken back from a reader. It is not for 16-bit floats, which
/// take longer to convert than to move.
const SMALL_PAIR_BYTES: usize = 32 << 10;
/// The same where ranks outnumber processors, so that a wait is a round of thread switches.
const SMALL_CROWDED_BYTES: usize = 128 << 10;

/// A turn of an allgather with less than this costs more than starting early saves.
const MIN_GATHERED_BYTES: usize = 16 << 10;

/// How much of a host's data may be expected in its last-level cache.
const CACHED_BYTES: usize = 12 << 20;

/// Between hosts nothing larger is small, which bounds the two buffers of recursive doubling.
const MAX_SMALL_BYTES: usize = 64 << 10;

/// Whether every rank of a host should reduce the whole buffer, which takes one wait and moves the most bytes.
#[inline]
pub(super) fn is_small_in_host(ranks: usize, bytes: usize, dtype: DType, is_crowded: bool) -> bool {
    bytes * (ranks - 1)
        <= match ranks {
            _ if is_crowded => SMALL_CROWDED_BYTES,
            2 if !matches!(dtype, DType::F16 | DType::BF16) => SMALL_PAIR_BYTES,
            _ => SMALL_HOST_BYTES,
        }
}

/// Whether ranks that have this much in shared tensors should work on those in place, which takes two waits.
#[inline]
pub(super) fn pays_to_lend(bytes: usize, segment_bytes: usize) -> bool {
    bytes >= segment_bytes / 4
}

/// The same where each has `blocks` of up to `bytes` for the others to read, which saves one copy of two.
#[inline]
pub(super) fn pays_to_lend_blocks(blocks: usize, bytes: usize, segment_bytes: usize) -> bool {
    blocks * bytes >= if blocks == 1 { segment_bytes } else { segment_bytes / 2 }
}

/// Whether the buffers of a host's ranks are so short that prefetching them costs more than it saves.
pub(super) fn fits_cache(ranks: usize, bytes: usize) -> bool {
    bytes * ranks <= CACHED_BYTES
}

/// How much of its share a rank of a host should deal in one turn of an allgather, if it fits. The others can start
/// only when the first piece is there, but among crowded ranks each turn costs a round of thread switches.
#[inline]
pub(super) fn gathered_piece_bytes(shares: &[Range<usize>], is_crowded: bool) -> usize {
    let longest = shares.iter().map(Range::len).max().unwrap_or(0);
    if is_crowded { usize::MAX } else { (longest / 8).max(MIN_GATHERED_BYTES).next_power_of_two() }
}

/// Whether every rank should reduce the whole buffer between hosts too.
#[inline]
pub(crate) fn is_small(group: &Group, bytes: usize) -> bool {
    // Recursive doubling sends everything in each step, from all ranks of a host.
    let steps = f64::from(group.len().next_power_of_two().ilog2());
    let traffic = (bytes * group.len().div_ceil(group.hosts.len())) as f64;
    bytes <= MAX_SMALL_BYTES
        && steps * (MESSAGE_SECONDS + traffic * BYTE_SECONDS)
            <= ring(group.hosts.len(), bytes).min(halving(group.hosts.len(), bytes))
        || bytes <= 1 << 10
}

/// Whether the ring beats halving-doubling between the hosts.
pub(super) fn prefers_ring(group: &Group, bytes: usize) -> bool {
    ring(group.hosts.len(), bytes) <= halving(group.hosts.len(), bytes)
}

/// Whether a broadcast should go down a tree rather than be streamed along a chain.
pub(super) fn prefers_tree(group: &Group, bytes: usize) -> bool {
    let (steps, transfer) = (f64::from(group.len().next_power_of_two().ilog2()), bytes as f64 * BYTE_SECONDS);
    steps * (MESSAGE_SECONDS + transfer) < (group.len() - 1) as f64 * MESSAGE_SECONDS + transfer
}

fn ring(hosts: usize, bytes: usize) -> f64 {
    2.0 * (hosts - 1) as f64 * (MESSAGE_SECONDS + bytes as f64 / hosts as f64 * BYTE_SECONDS)
}

fn halving(hosts: usize, bytes: usize) -> f64 {
    let (steps, transfer) = (hosts.ilog2(), bytes as f64 * BYTE_SECONDS);
    let guests = if hosts.is_power_of_two() { 0.0 } else { MESSAGE_SECONDS + transfer };
    2.0 * (f64::from(steps) * MESSAGE_SECONDS + (1.0 - 0.5f64.powi(steps as i32)) * transfer * UNPIPELINED + guests)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::Roster;
    use crate::rank::{Rank, RankSet};

    #[test]
    fn fewer_steps_win_for_small_messages_and_fewer_bytes_for_large() {
        let group = Group::new(&Roster::for_test((0..128).map(|rank| rank / 8)), &RankSet::all(128), Rank(0), true);
        assert!(is_small(&group, 256) && !is_small(&group, 256 << 10));
        assert!(!prefers_ring(&group, 256 << 10) && prefers_ring(&group, 64 << 20));
        assert!(prefers_tree(&group, 1 << 10) && !prefers_tree(&group, 64 << 20));
    }
}
