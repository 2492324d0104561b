//! Shared memory between the ranks of one host: a pipe between each two, and boards that all of them work on.
//!
//! A rank's position among those of its host is its *seat*.
#![allow(unsafe_code)]

mod board;
#[cfg(test)]
mod model;
mod pipes;
mod protocol;
mod region;

pub(crate) use board::{Board, Slots};
pub(crate) use pipes::Pipes;
pub(crate) use protocol::Phase;
pub(crate) use region::{Geometry, Region};
