//! The schedules of the collectives, each written once for every transport.

pub(crate) mod adasum;
mod backend;
pub(crate) mod cost;
mod delivery;
mod direct;
pub(crate) mod doubling;
mod group;
mod halving;
mod hierarchical;
pub(crate) mod host;
mod mover;
mod pairwise;
mod ranges;
mod ring;
mod schedules;
mod stamp;
mod turns;

pub(crate) use backend::Backend;
pub(crate) use delivery::{Blocks, deliver};
pub(crate) use group::Group;
pub(crate) use mover::Mover;
pub(crate) use ranges::{consecutive, only_share, piece, piece_count, share};
pub(crate) use schedules::Schedules;
pub(crate) use stamp::Stamp;
