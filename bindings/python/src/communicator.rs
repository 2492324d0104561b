//! The blocking collectives that all ranks call in one order.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, ReentrantMutex};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use sirtaki::internals::Post;
use sirtaki::internals::claims::{self, Access, Claimed};
use sirtaki::{Error, ErrorKind};

use crate::arguments::{Capsules, Options, both_counts, counts, only, peer_from, rank_from, reduction, tensors};
use crate::dlpack::Foreign;
use crate::error::raise;
use crate::oversight::Oversight;
use crate::pending::{Outcome, Pending, SLICE, interruptible, wait_for};

type Inner = sirtaki::Communicator;
type Splits = Option<Vec<i64>>;

#[pyclass(frozen, module = "sirtaki._native")]
pub struct Communicator {
    /// `None` once it is closed. A thread that has the GIL never blocks on the lock, and one that is in a call gets it
    /// again in a signal's handler.
    inner: ReentrantMutex<RefCell<Option<Inner>>>,
    /// It is the communicator's, and so goes when that is closed.
    post: Weak<Post>,
    /// What a signal's handler has raised during a call.
    interruption: Arc<Mutex<Option<PyErr>>>,
    calls: AtomicU64,
    oversight: sirtaki::internals::Oversight,
    #[pyo3(get)]
    place: (usize, usize, usize, usize),
}

impl From<Inner> for Communicator {
    fn from(mut inner: Inner) -> Self {
        let interruption = Arc::new(Mutex::new(None));
        let raised = interruption.clone();
        inner.interrupt_with(move || {
            let error = Python::try_attach(|py| py.check_signals().err()).flatten();
            error.map(|error| *raised.lock() = Some(error)).is_some()
        });
        let (post, place) =
            (Arc::downgrade(&inner.post()), (inner.rank(), inner.size(), inner.local_rank(), inner.local_size()));
        let oversight = inner.oversight();
        Self { inner: ReentrantMutex::new(Some(inner).into()), post, interruption, calls: 0.into(), oversight, place }
    }
}

fn closed() -> PyErr {
    PyValueError::new_err("the communicator is closed")
}

impl Communicator {
    fn with_inner<T>(&self, py: Python<'_>, work: impl FnOnce(&mut Option<Inner>) -> PyResult<T>) -> PyResult<T> {
        loop {
            if let Some(inner) = self.inner.try_lock() {
                let in_use =
                    |_| PyValueError::new_err("a signal's handler cannot use the communicator that it interrupts");
                return work(&mut *inner.try_borrow_mut().map_err(in_use)?);
            }
            py.detach(|| drop(self.inner.try_lock_for(SLICE)));
            py.check_signals()?;
        }
    }

    /// Returns once no operation in flight is in the way of these tensors.
    fn clear(&self, py: Python<'_>, tensors: &[(&Foreign, Access)]) -> PyResult<Arc<Post>> {
        let post = self.post.upgrade().ok_or_else(closed)?;
        post.check().map_err(raise)?;
        for (tensor, access) in tensors.iter().filter(|(tensor, _)| !tensor.addresses().is_empty()) {
            while let Some(holder) = claims::holder_of_any(tensor.addresses(), *access) {
                wait_for(py, &holder)?;
            }
        }
        Ok(post)
    }

    fn run<T: Send>(&self, py: Python<'_>, call: impl FnOnce(&mut Inner) -> sirtaki::Result<T> + Send) -> PyResult<T> {
        self.with_inner(py, |inner| {
            let inner = inner.as_mut().ok_or_else(closed)?;
            self.calls.fetch_add(1, Relaxed);
            let outcome = py.detach(|| call(inner));
            self.interruption.lock().take().map_or_else(|| outcome.map_err(raise), Err)
        })
    }

    fn on_one<T: Outcome>(
        &self,
        py: Python<'_>,
        (mut tensor, access): (Foreign, Access),
        call: impl FnOnce(&mut Inner, &mut Foreign) -> sirtaki::Result<T> + Send,
    ) -> PyResult<Py<PyAny>> {
        self.clear(py, &[(&tensor, access)])?;
        self.run(py, |inner| call(inner, &mut tensor))?.into_python(py)
    }

    fn on_two(
        &self,
        py: Python<'_>,
        tensors: Vec<Foreign>,
        call: impl FnOnce(&mut Inner, &mut Foreign, &mut Foreign) -> sirtaki::Result<()> + Send,
    ) -> PyResult<()> {
        let [mut input, mut output] =
            tensors.try_into().map_err(|_| PyValueError::new_err("two tensors are needed"))?;
        claims::require_apart(&input.addresses(), &output.addresses()).map_err(raise)?;
        self.clear(py, &[(&input, Access::Read), (&output, Access::Write)])?;
        self.run(py, |inner| call(inner, &mut input, &mut output))
    }

    fn start<T: Outcome>(
        &self,
        py: Python<'_>,
        (tensor, access): (Foreign, Access),
        submit: impl FnOnce(&Post, Foreign) -> sirtaki::Result<sirtaki::Pending<T>>,
    ) -> PyResult<Pending> {
        let (post, addresses) = (self.clear(py, &[(&tensor, access)])?, [tensor.addresses()]);
        Pending::new(submit(&post, tensor).map(|pending| Claimed::new(pending, &addresses, access)))
    }
}

#[pymethods]
impl Communicator {
    #[new]
    #[pyo3(signature = (settings, origins = Vec::new()))]
    fn new(py: Python<'_>, settings: BTreeMap<String, String>, origins: Vec<usize>) -> PyResult<Self> {
        let mut config = sirtaki::internals::with_variables(settings).map_err(raise)?;
        config.origins = origins;
        interruptible(py, |should_give_up| Inner::new_interruptible(config, should_give_up)).map(Self::from)
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let inner = self.with_inner(py, |inner| Ok(inner.take()))?;
        py.detach(|| drop(inner));
        Ok(())
    }

    #[getter]
    fn oversight(&self) -> Oversight {
        Oversight(self.oversight.clone())
    }

    fn calls(&self) -> u64 {
        self.calls.load(Relaxed)
    }

    fn refuse(&self, py: Python<'_>, kind: &str, reason: &str) -> PyResult<()> {
        if self.clear(py, &[]).is_err() {
            return Ok(());
        }
        self.run(py, |inner| Ok(inner.refuse(kind, Error::new(ErrorKind::Misuse, reason)))).map(drop)
    }

    fn subset(&self, py: Python<'_>, ranks: Vec<usize>) -> PyResult<Option<Self>> {
        Ok(self.run(py, |inner| inner.subset(ranks))?.map(Self::from))
    }

    fn barrier(&self, py: Python<'_>) -> PyResult<()> {
        self.run(py, Inner::barrier)
    }

    fn allreduce(
        &self,
        py: Python<'_>,
        capsules: Capsules<'_>,
        stream: usize,
        options: Options,
    ) -> PyResult<Py<PyAny>> {
        let by = reduction(options)?;
        self.on_one(py, (only(capsules, stream)?, Access::Write), |inner, tensor| inner.allreduce(tensor, by))
    }

    /// The short way for a contiguous tensor on the host, which `owner` keeps. False if the call is for the long way.
    #[allow(unsafe_code)]
    fn allreduce_at(
        &self,
        owner: Py<PyAny>,
        address: usize,
        dtype: usize,
        shape: &Bound<'_, PyTuple>,
        options: &Bound<'_, PyAny>,
    ) -> PyResult<bool> {
        let extents = shape.iter_borrowed().map(|extent| extent.extract()).collect::<PyResult<_>>();
        // SAFETY: this method is private to the package, which gives it only what a tensor says of itself.
        let tensor = extents.and_then(|extents| unsafe { Foreign::at(owner, address, dtype, extents) });
        let (Ok(mut tensor), Ok(by)) = (tensor, options.extract().and_then(reduction)) else { return Ok(false) };
        let is_open = self.post.upgrade().is_some_and(|post| post.check().is_ok());
        if !is_open || claims::holder_of_any(tensor.addresses(), Access::Write).is_some() {
            return Ok(false);
        }
        self.run(shape.py(), |inner| inner.allreduce(&mut tensor, by)).map(|()| true)
    }

    fn broadcast(&self, py: Python<'_>, capsules: Capsules<'_>, stream: usize, root: i64) -> PyResult<Py<PyAny>> {
        let root = rank_from(root)?;
        let access = if root == self.place.0 { Access::Read } else { Access::Write };
        self.on_one(py, (only(capsules, stream)?, access), |inner, tensor| inner.broadcast(tensor, root))
    }

    fn reduce(
        &self,
        py: Python<'_>,
        capsules: Capsules<'_>,
        stream: usize,
        root: i64,
        options: Options,
    ) -> PyResult<Py<PyAny>> {
        let (root, by) = (rank_from(root)?, reduction(options)?);
        self.on_one(py, (only(capsules, stream)?, Access::Write), |inner, tensor| inner.reduce(tensor, root, by))
    }

    fn allgather(&self, py: Python<'_>, capsules: Capsules<'_>, stream: usize) -> PyResult<Py<PyAny>> {
        self.on_one(py, (only(capsules, stream)?, Access::Read), |inner, tensor| inner.allgather(tensor))
    }

    fn reducescatter(
        &self,
        py: Python<'_>,
        capsules: Capsules<'_>,
        stream: usize,
        options: Options,
    ) -> PyResult<Py<PyAny>> {
        let by = reduction(options)?;
        self.on_one(py, (only(capsules, stream)?, Access::Read), |inner, tensor| inner.reducescatter(tensor, by))
    }

    fn alltoall(&self, py: Python<'_>, capsules: Capsules<'_>, stream: usize, splits: Splits) -> PyResult<Py<PyAny>> {
        let splits = splits.map(counts).transpose()?;
        self.on_one(py, (only(capsules, stream)?, Access::Read), |inner, tensor| {
            inner.alltoall(tensor, splits.as_deref())
        })
    }

    fn gather(&self, py: Python<'_>, capsules: Capsules<'_>, stream: usize, root: i64) -> PyResult<Py<PyAny>> {
        let root = rank_from(root)?;
        self.on_one(py, (only(capsules, stream)?, Access::Read), |inner, tensor| inner.gather(tensor, root))
    }

    fn scatter(
        &self,
        py: Python<'_>,
        capsules: Capsules<'_>,
        stream: usize,
        root: i64,
        splits: Splits,
    ) -> PyResult<Py<PyAny>> {
        let (root, splits) = (rank_from(root)?, splits.map(counts).transpose()?);
        self.on_one(py, (only(capsules, stream)?, Access::Read), |inner, tensor| {
            inner.scatter(tensor, root, splits.as_deref())
        })
    }

    fn allgather_into(&self, py: Python<'_>, capsules: Capsules<'_>, stream: usize, splits: Splits) -> PyResult<()> {
        let splits = splits.map(counts).transpose()?;
        self.on_two(py, tensors(capsules, stream)?, |inner, input, output| {
            inner.allgather_into(input, output, splits.as_deref())
        })
    }

    fn reducescatter_into(
        &self,
        py: Python<'_>,
        capsules: Capsules<'_>,
        stream: usize,
        options: Options,
    ) -> PyResult<()> {
        let by = reduction(options)?;
        self.on_two(py, tensors(capsules, stream)?, |inner, input, output| inner.reducescatter_into(input, output, by))
    }

    fn alltoall_into(
        &self,
        py: Python<'_>,
        capsules: Capsules<'_>,
        stream: usize,
        splits: Option<[Vec<i64>; 2]>,
    ) -> PyResult<()> {
        let splits = splits.map(both_counts).transpose()?;
        let splits = splits.as_ref().map(|(sent, received)| (&**sent, &**received));
        self.on_two(py, tensors(capsules, stream)?, |inner, input, output| inner.alltoall_into(input, output, splits))
    }

    fn send(&self, py: Python<'_>, capsules: Capsules<'_>, stream: usize, to: i64, tag: u64) -> PyResult<Pending> {
        let to = peer_from(to)?;
        self.start(py, (only(capsules, stream)?, Access::Read), |post, tensor| post.send(tensor, to, tag))
    }

    fn recv(
        &self,
        py: Python<'_>,
        capsules: Capsules<'_>,
        stream: usize,
        source: Option<i64>,
        tag: u64,
    ) -> PyResult<Pending> {
        let source = source.map(peer_from).transpose()?;
        self.start(py, (only(capsules, stream)?, Access::Write), |post, tensor| post.recv(tensor, source, tag))
    }
}
