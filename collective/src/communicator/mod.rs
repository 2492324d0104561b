//! Blocking collectives that all ranks call in the same order.

mod adasum;
mod executor;
mod in_order;
#[cfg(feature = "mpi")]
mod mpi_backend;
mod rows;
pub(crate) mod signature;

pub(crate) use executor::Executor;
pub use in_order::Communicator;
