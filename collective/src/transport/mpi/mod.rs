//! MPI, through rsmpi's raw bindings: its safe wrappers drop error codes and panic on unfinished requests.
//!
//! No call here blocks, and MPI is given no memory but ours, since an MPI operation cannot be cancelled.
#![allow(unsafe_code)]

mod comm;
mod runtime;
mod streams;

pub(crate) use comm::{Buffers, Comm, Request};
pub(crate) use runtime::never_finalize;
pub(crate) use streams::Streams;
