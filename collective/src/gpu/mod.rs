//! Collectives on device memory: over NCCL, through host memory, or both.
//!
//! `plan` decides everything and calls nothing, so it is tested without a GPU. The other modules carry its plans out.
#![allow(unsafe_code)]

mod collectives;
mod nccl;
mod packer;
mod path;
mod plan;
mod staging;

pub(crate) use collectives::Gpu;
#[cfg(feature = "bench-internals")]
pub(crate) use packer::time_packing;
