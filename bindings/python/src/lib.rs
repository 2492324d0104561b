//! `sirtaki._native`: the coordinator for Python, on tensors that come and go by DLPack. `_native.pyi` describes it.

mod arguments;
mod communicator;
mod dlpack;
mod error;
mod oversight;
mod parameter_server;
mod pending;
mod rendezvous;
mod training;
mod world;

#[pyo3::pymodule(name = "_native")]
mod native {
    use std::ffi::OsString;
    use std::path::PathBuf;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        communicator::Communicator,
        dlpack::Array,
        oversight::Oversight,
        parameter_server::Client,
        pending::{Completions, Pending},
        rendezvous::Rendezvous,
        training::{Commits, Shards, Worker},
        world::{ProcessSet, World, unnamed_calls, wait_for_memory},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const HAS_MPI: bool = cfg!(feature = "mpi");
    #[pymodule_export]
    const HAS_CUDA: bool = cfg!(feature = "cuda");

    #[pyfunction]
    fn main(py: Python<'_>, program: PathBuf, arguments: Vec<OsString>) -> u8 {
        py.detach(|| sirtaki_launcher::commands::main(&program, arguments))
    }
}
