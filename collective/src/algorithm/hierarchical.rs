//! Hierarchical allreduce: a reduce-scatter within each host, an allreduce between hosts, an allgather within each.
//! Each host sends `2 * (hosts - 1) / hosts` of the buffer, however many ranks it has.
//!
//! The buffer is split into as many *lanes* as the smallest host has ranks. A lane's ranks, one from each host, reduce
//! it among themselves, so hosts need not be equal: a larger host's other ranks only give and take.

use std::ops::Range;

use super::group::Group;
use super::mover::Mover;
use super::ring::{Ring, Steps, WINDOW_SEGMENTS};
use super::{halving, host, piece, share};
use crate::error::Result;
use crate::tensor::Slices;
use crate::tensor::kernel::Reducer;

fn lanes(group: &Group, range: &Range<usize>) -> Vec<Range<usize>> {
    (0..group.lanes).map(|lane| share(range, group.lanes, lane)).collect()
}

fn scatter_in_host(
    mover: &mut Mover,
    group: &Group,
    data: &mut Slices,
    range: &Range<usize>,
    reducer: &Reducer,
) -> Result<()> {
    if group.local.len() > 1 { host::reduce_scatter(mover, group, data, &lanes(group, range), reducer) } else { Ok(()) }
}

fn gather_in_host(mover: &mut Mover, group: &Group, data: &mut Slices, range: &Range<usize>) -> Result<()> {
    if group.local.len() > 1 { host::allgather(mover, group, data, &lanes(group, range)) } else { Ok(()) }
}

/// Pipelined: the ring always has the next window to start on, so the network is busy while a host does its own steps.
pub(super) fn with_ring(mover: &mut Mover, group: &Group, data: &mut Slices, reducer: &Reducer) -> Result<()> {
    let share_bytes = (WINDOW_SEGMENTS / group.lanes).max(1) * mover.segment_bytes;
    let (all, window_bytes) = (0..data.bytes(), group.lanes * group.hosts * share_bytes);
    let windows = all.len().div_ceil(window_bytes);
    let window = |index| piece(&all, window_bytes, index);
    let share = |index, host| share(&share(&window(index), group.lanes, group.local.me), group.hosts, host);
    let mut ring = group.lane.as_ref().map(|lane| Ring::new(lane, Steps::Allreduce(reducer), share));

    scatter_in_host(mover, group, data, &window(0), reducer)?;
    for index in 0..windows {
        scatter_in_host(mover, group, data, &window(index + 1), reducer)?;
        if let Some(ring) = &mut ring {
            ring.run(mover, data, index + 1, windows.min(index + 2))?;
        }
        gather_in_host(mover, group, data, &window(index))?;
    }
    Ok(())
}

pub(super) fn with_halving(mover: &mut Mover, group: &Group, data: &mut Slices, reducer: &Reducer) -> Result<()> {
    let all = 0..data.bytes();
    scatter_in_host(mover, group, data, &all, reducer)?;
    if let Some(lane) = &group.lane {
        halving::allreduce(mover, lane, data, share(&all, group.lanes, group.local.me), reducer)?;
    }
    gather_in_host(mover, group, data, &all)
}
