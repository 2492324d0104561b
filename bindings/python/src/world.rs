//! The job and its collectives.

use std::collections::BTreeMap;

use pyo3::exceptions::PyLookupError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use sirtaki::internals::claims::{self, Access, Addresses, Claimed, MESSAGE};
use sirtaki::{Error, ErrorKind};
use smallvec::SmallVec;

use crate::arguments::{Capsules, Options, both_counts, counts, only, peer_from, rank_from, reduction, tensors};
use crate::dlpack::Foreign;
use crate::error::raise;
use crate::oversight::Oversight;
use crate::pending::{Outcome, Pending, interruptible, wait_for};

#[pyclass(frozen, module = "sirtaki._native")]
pub struct World {
    world: sirtaki::World,
    #[pyo3(get)]
    rank: usize,
    #[pyo3(get)]
    size: usize,
    #[pyo3(get)]
    local_rank: usize,
    #[pyo3(get)]
    local_size: usize,
    #[pyo3(get)]
    cross_rank: usize,
    #[pyo3(get)]
    cross_size: usize,
    #[pyo3(get)]
    is_homogeneous: bool,
    #[pyo3(get)]
    uses_mpi: bool,
}

impl From<sirtaki::World> for World {
    fn from(world: sirtaki::World) -> Self {
        let sirtaki::Topology { rank, size, local_rank, local_size, cross_rank, cross_size, is_homogeneous, .. } =
            world.topology();
        let uses_mpi = world.uses_mpi();
        Self { world, rank, size, local_rank, local_size, cross_rank, cross_size, is_homogeneous, uses_mpi }
    }
}

#[pymethods]
impl World {
    #[new]
    fn new(py: Python<'_>, settings: BTreeMap<String, String>) -> PyResult<Self> {
        let config = sirtaki::internals::with_variables(settings).map_err(raise)?;
        interruptible(py, |should_give_up| sirtaki::World::new_interruptible(config, should_give_up)).map(Self::from)
    }

    fn subset(&self, py: Python<'_>, ranks: Vec<usize>) -> PyResult<Option<Self>> {
        Ok(py.detach(|| self.world.subset(ranks)).map_err(raise)?.map(Self::from))
    }

    fn process_set(&self, ranks: Vec<usize>) -> PyResult<ProcessSet> {
        self.world.process_set(ranks).map(ProcessSet).map_err(raise)
    }

    fn start_timeline(&self, py: Python<'_>, path: std::path::PathBuf) -> PyResult<()> {
        py.detach(|| self.world.start_timeline(path)).map_err(raise)
    }

    fn stop_timeline(&self, py: Python<'_>) {
        py.detach(|| self.world.stop_timeline());
    }

    #[getter]
    fn oversight(&self) -> Oversight {
        Oversight(self.world.oversight())
    }

    fn prefer_device(&self, ordinal: usize) {
        self.world.prefer_device(ordinal);
    }

    fn send(&self, py: Python<'_>, capsules: Capsules<'_>, stream: usize, to: i64, tag: u64) -> PyResult<Pending> {
        let (to, tensor, all) = (peer_from(to)?, only(capsules, stream)?, ProcessSet(self.world.all().clone()));
        all.claim(py, (MESSAGE, &[tensor.addresses()], Access::Read), || self.world.send(tensor, to, tag))
    }

    fn recv(
        &self,
        py: Python<'_>,
        capsules: Capsules<'_>,
        stream: usize,
        source: Option<i64>,
        tag: u64,
    ) -> PyResult<Pending> {
        let (source, tensor) = (source.map(peer_from).transpose()?, only(capsules, stream)?);
        let all = ProcessSet(self.world.all().clone());
        all.claim(py, (MESSAGE, &[tensor.addresses()], Access::Write), || self.world.recv(tensor, source, tag))
    }

    fn join(&self) -> PyResult<Pending> {
        Pending::new(self.world.start_join().map(Claimed::from))
    }
}

#[pyclass(frozen, module = "sirtaki._native")]
pub struct ProcessSet(sirtaki::ProcessSet);

#[pyfunction]
pub fn unnamed_calls() -> u64 {
    sirtaki::ProcessSet::unnamed_calls()
}

#[pyfunction]
pub fn wait_for_memory(py: Python<'_>, start: usize, end: usize, is_written: bool) -> PyResult<()> {
    let access = if is_written { Access::Write } else { Access::Read };
    while let Some(holder) = claims::holder_of_any(start..end, access) {
        wait_for(py, &holder)?;
    }
    Ok(())
}

impl ProcessSet {
    fn claim<T: Outcome>(
        &self,
        py: Python<'_>,
        (name, addresses, access): (&str, &[Addresses], Access),
        submit: impl FnOnce() -> sirtaki::Result<sirtaki::Pending<T>>,
    ) -> PyResult<Pending> {
        self.wait_for_memory(py, name, addresses, access)?;
        Pending::new(submit().map(|pending| Claimed::new(pending, addresses, access)))
    }

    fn wait_for_memory(&self, py: Python<'_>, name: &str, addresses: &[Addresses], access: Access) -> PyResult<()> {
        while let Some(holder) = claims::holder_of(&self.0, name, addresses, access).map_err(raise)? {
            wait_for(py, &holder)?;
        }
        Ok(())
    }

    /// `tensors` are each input and then its output.
    fn start_into<T: Outcome>(
        &self,
        py: Python<'_>,
        name: &str,
        tensors: Vec<Foreign>,
        submit: impl FnOnce(Vec<(Foreign, Foreign)>) -> sirtaki::Result<sirtaki::Pending<T>>,
    ) -> PyResult<Pending> {
        let mut tensors = tensors.into_iter();
        let pairs: Vec<_> = std::iter::from_fn(|| tensors.next().zip(tensors.next())).collect();
        let (read, written): (Vec<_>, Vec<_>) = pairs.iter().map(|it| (it.0.addresses(), it.1.addresses())).unzip();
        read.iter()
            .zip(&written)
            .try_for_each(|(input, output)| claims::require_apart(input, output))
            .map_err(raise)?;
        self.wait_for_memory(py, name, &written, Access::Write)?;
        self.wait_for_memory(py, name, &read, Access::Read)?;
        Pending::new(submit(pairs).map(|it| Claimed::new(it, &read, Access::Read).and(&written, Access::Write)))
    }

    fn start<T: Outcome>(
        &self,
        py: Python<'_>,
        (name, mut group, access): (&str, Vec<Foreign>, Access),
        submit: impl FnOnce(Vec<Foreign>) -> sirtaki::Result<sirtaki::Pending<T>>,
    ) -> PyResult<Pending> {
        let mut addresses: SmallVec<[_; 1]> = group.iter().map(Foreign::addresses).collect();
        if access == Access::Write {
            let repeats = claims::repeats(&addresses, |a, b| group[a].dtype() == group[b].dtype()).map_err(raise)?;
            for (repeat, first) in repeats {
                group[repeat].stand_in_for(first);
                addresses[repeat] = 0..0;
            }
        }
        self.claim(py, (name, &addresses, access), || submit(group))
    }
}

#[pymethods]
impl ProcessSet {
    fn allreduce(
        &self,
        py: Python<'_>,
        name: &str,
        capsules: Capsules<'_>,
        stream: usize,
        options: Options,
    ) -> PyResult<Pending> {
        let (group, reduction) = (tensors(capsules, stream)?, reduction(options)?);
        self.start(py, (name, group, Access::Write), |group| self.0.grouped_allreduce(name, group, reduction))
    }

    #[allow(unsafe_code)]
    fn allreduce_at(
        &self,
        name: &str,
        owner: Py<PyAny>,
        address: usize,
        dtype: usize,
        shape: &Bound<'_, PyTuple>,
        options: Options,
    ) -> PyResult<Pending> {
        let extents = shape.iter_borrowed().map(|extent| extent.extract()).collect::<PyResult<_>>();
        // SAFETY: this method is private to the package, which gives it only what a tensor says of itself.
        let tensor = extents.and_then(|extents| unsafe { Foreign::at(owner, address, dtype, extents) });
        let (Ok(tensor), Ok(reduction)) = (tensor, reduction(options)) else {
            return Err(PyLookupError::new_err("the tensor or the op is not of the usual kind"));
        };
        self.claim(shape.py(), (name, &[tensor.addresses()], Access::Write), || {
            self.0.allreduce(name, tensor, reduction)
        })
    }

    fn reducescatter(
        &self,
        py: Python<'_>,
        name: &str,
        capsules: Capsules<'_>,
        stream: usize,
        options: Options,
    ) -> PyResult<Pending> {
        let (group, reduction) = (tensors(capsules, stream)?, reduction(options)?);
        self.start(py, (name, group, Access::Read), |group| self.0.grouped_reducescatter(name, group, reduction))
    }

    fn broadcast(
        &self,
        py: Python<'_>,
        name: &str,
        capsules: Capsules<'_>,
        stream: usize,
        root: i64,
    ) -> PyResult<Pending> {
        let (root, group) = (rank_from(root)?, tensors(capsules, stream)?);
        self.start(py, (name, group, Access::Write), |group| self.0.grouped_broadcast(name, group, root))
    }

    fn allgather(&self, py: Python<'_>, name: &str, capsules: Capsules<'_>, stream: usize) -> PyResult<Pending> {
        self.start(py, (name, tensors(capsules, stream)?, Access::Read), |group| self.0.grouped_allgather(name, group))
    }

    fn alltoall(
        &self,
        py: Python<'_>,
        name: &str,
        capsules: Capsules<'_>,
        stream: usize,
        splits: Option<Vec<i64>>,
    ) -> PyResult<Pending> {
        let (splits, tensor) = (splits.map(counts).transpose()?, only(capsules, stream)?);
        self.claim(py, (name, &[tensor.addresses()], Access::Read), || self.0.alltoall(name, tensor, splits.as_deref()))
    }

    fn allgather_into(
        &self,
        py: Python<'_>,
        name: &str,
        capsules: Capsules<'_>,
        stream: usize,
        splits: Option<Vec<i64>>,
    ) -> PyResult<Pending> {
        let splits = splits.map(counts).transpose()?;
        self.start_into(py, name, tensors(capsules, stream)?, |mut pairs| {
            let (input, output) = pairs.remove(0);
            self.0.allgather_into(name, input, output, splits.as_deref())
        })
    }

    fn reducescatter_into(
        &self,
        py: Python<'_>,
        name: &str,
        capsules: Capsules<'_>,
        stream: usize,
        options: Options,
    ) -> PyResult<Pending> {
        let reduction = reduction(options)?;
        self.start_into(py, name, tensors(capsules, stream)?, |pairs| {
            self.0.grouped_reducescatter_into(name, pairs, reduction)
        })
    }

    fn alltoall_into(
        &self,
        py: Python<'_>,
        name: &str,
        capsules: Capsules<'_>,
        stream: usize,
        splits: Option<[Vec<i64>; 2]>,
    ) -> PyResult<Pending> {
        let splits = splits.map(both_counts).transpose()?;
        self.start_into(py, name, tensors(capsules, stream)?, |mut pairs| {
            let (input, output) = pairs.remove(0);
            self.0.alltoall_into(name, input, output, splits.as_ref().map(|(sent, received)| (&**sent, &**received)))
        })
    }

    fn reduce(
        &self,
        py: Python<'_>,
        name: &str,
        capsules: Capsules<'_>,
        stream: usize,
        root_and_options: (i64, Options),
    ) -> PyResult<Pending> {
        let (root, reduction) = (rank_from(root_and_options.0)?, reduction(root_and_options.1)?);
        let tensor = only(capsules, stream)?;
        self.claim(py, (name, &[tensor.addresses()], Access::Write), || self.0.reduce(name, tensor, root, reduction))
    }

    fn gather(
        &self,
        py: Python<'_>,
        name: &str,
        capsules: Capsules<'_>,
        stream: usize,
        root: i64,
    ) -> PyResult<Pending> {
        let (root, tensor) = (rank_from(root)?, only(capsules, stream)?);
        self.claim(py, (name, &[tensor.addresses()], Access::Read), || self.0.gather(name, tensor, root))
    }

    fn scatter(
        &self,
        py: Python<'_>,
        name: &str,
        capsules: Capsules<'_>,
        stream: usize,
        root: i64,
        splits: Option<Vec<i64>>,
    ) -> PyResult<Pending> {
        let (root, splits, tensor) = (rank_from(root)?, splits.map(counts).transpose()?, only(capsules, stream)?);
        self.claim(py, (name, &[tensor.addresses()], Access::Read), || {
            self.0.scatter(name, tensor, root, splits.as_deref())
        })
    }

    fn barrier(&self) -> PyResult<Pending> {
        Pending::new(self.0.start_barrier().map(Claimed::from))
    }

    fn refuse(&self, name: &str, reason: &str) {
        self.0.refuse(name, Error::new(ErrorKind::Misuse, reason));
    }
}
