//! Shared memory between the ranks of one host: a pipe between each two, boards that all of them work on, and their
//! shared tensors.
//!
//! A rank's position among those of its host is its *seat*.
#![allow(unsafe_code)]

mod board;
mod loans;
#[cfg(test)]
mod model;
mod pipes;
mod protocol;
mod region;

pub(crate) use board::{Board, Slots};
pub(crate) use loans::{Lender, Lent, Loans};
pub(crate) use pipes::Pipes;
pub(crate) use protocol::Phase;
pub(crate) use region::{Geometry, Region};
