//! The loops that touch every element, compiled for each instruction set and chosen at run time.
//!
//! Every instruction set does the same operations in the same order, so hosts with different processors agree.
#![allow(unsafe_code)]

mod adasum;
mod cache;
mod convert;
mod copy;
mod descent;
mod fold;
mod isa;
mod lane;
#[cfg(test)]
mod tests;

pub(crate) use adasum::Products;
pub(crate) use cache::claims_lines;
#[cfg(feature = "gpu")]
pub(crate) use convert::Coding;
pub(crate) use convert::Wire;
pub(crate) use copy::{copy, copy_and_fetch, copy_some, fill, fill_past_cache};
pub(crate) use descent::{Descent, add_multiple};
pub(crate) use fold::{Operand, Reducer};
