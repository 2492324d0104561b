//! The whole job, as a program that uses the coordinator sees it.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::driver::Driver;
use super::engine::Engine;
use super::mail::Post;
use super::message::Label;
use super::operation::Contents;
use super::{Pending, ProcessSet, Scope};
use crate::algorithm::consecutive;
use crate::config::Config;
use crate::error::Result;
use crate::exec::signature::{self};
use crate::exec::{Kind, Signature};
use crate::job::{Job, Oversight, Topology};
use crate::join::join;
use crate::rank::RankSet;
use crate::tensor::{Buffer, Received, Reduction, Tensor};

/// One generation of a job, with a coordinator that runs named operations in the background.
///
/// Ranks submit operations in any order and from any thread. Each runs once all its ranks have submitted it, fused with
/// whatever else is ready by then. The collectives here are those of [`ProcessSet`], on all ranks.
///
/// This rank leaves the job when the last clone, `ProcessSet` and [`Pending`] are dropped, or the process exits. A
/// panic in a thread that holds any of them ends the job on all ranks.
#[derive(Clone)]
pub struct World {
    post: Arc<Post>,
    all: ProcessSet,
    topology: Topology,
}

/// Defines a method that calls its namesake on the set of all ranks.
macro_rules! on_all_ranks {
    ($(fn $name:ident<$($buffer:ident),*>($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        #[doc = concat!("[`ProcessSet::", stringify!($name), "`] on all ranks.")]
        pub fn $name<$($buffer: Buffer + Send + 'static),*>(&self, $($argument: $type),*) -> Result<Pending<$result>> {
            self.all.$name($($argument),*)
        }
    )*};
}

impl World {
    /// Like [`init`](crate::init), with these settings.
    pub fn new(config: Config) -> Result<Self> {
        Self::new_interruptible(config, || false)
    }

    /// Like [`new`](Self::new), but asks `should_give_up` at least every 100 ms while it waits for the other ranks, and
    /// fails with [`Startup`](crate::ErrorKind::Startup) once that says yes. The ranks that are already waiting then
    /// fail too. MPI's own start cannot be interrupted.
    pub fn new_interruptible(config: Config, mut should_give_up: impl FnMut() -> bool) -> Result<Self> {
        Self::open(join(config, &mut should_give_up)?)
    }

    pub(crate) fn open(job: Arc<Job>) -> Result<Self> {
        let topology = job.roster.topology(job.rank);
        let (engine, mut post) = (Engine::open(&job)?, Post::open(&job)?);
        let router = Some(engine.router().clone());
        let handle = Driver::start(job, Box::new(engine), router)?;
        post.keep(handle.clone());
        Ok(Self { post: Arc::new(post), all: ProcessSet { handle, ranks: RankSet::all(topology.size) }, topology })
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.topology.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.topology.size
    }

    /// This process's number among the ranks of its host.
    pub fn local_rank(&self) -> usize {
        self.topology.local_rank
    }

    /// The number of ranks on this host.
    pub fn local_size(&self) -> usize {
        self.topology.local_size
    }

    /// Everything about where this rank stands.
    pub fn topology(&self) -> Topology {
        self.topology
    }

    /// A number that is the same on all ranks, and greater than that of any earlier `World` of theirs. A
    /// [`subset`](Self::subset) has its parent's.
    pub fn generation(&self) -> u64 {
        self.all.handle.job().roster.generation
    }

    /// A tensor of zeros in memory that the ranks of this host share. If they all give such tensors to a collective, or
    /// parts of them, each works on the others' in place, and nothing is copied on the way. The results are the same.
    ///
    /// No other rank takes part in this call. The tensor may outlive the job, and to any other job it is an ordinary
    /// one. Making it is slower than making a vector, so keep it from step to step.
    ///
    /// ```
    /// use sirtaki::{DType, Op};
    ///
    /// let world = sirtaki::init()?;
    /// let mut gradient = world.shared_tensor(DType::F32, &[256, 784])?;
    /// gradient.as_mut_slice()?.fill(world.rank() as f32);
    /// let gradient = world.allreduce("fc1.weight", gradient, Op::Average)?.wait()?;
    /// # Ok::<(), sirtaki::Error>(())
    /// ```
    pub fn shared_tensor(&self, dtype: crate::DType, shape: &[usize]) -> Result<Tensor> {
        self.all.handle.job().shared_tensor(dtype, shape)
    }

    /// Whether data between hosts goes through MPI. That takes the `mpi` feature, mpirun, and more than one rank.
    pub fn uses_mpi(&self) -> bool {
        self.all.handle.job().uses_mpi()
    }

    /// Starts a [timeline](Config::timeline) while the job runs. Every rank calls this, and rank 0 writes to its `path`.
    pub fn start_timeline(&self, path: impl AsRef<Path>) -> Result<()> {
        self.all.handle.job().start_timeline(path.as_ref())
    }

    /// Ends the timeline, if there is one, as the end of the job does. Every rank calls this. On rank 0 it returns once
    /// the file has all ranks' spans, or after 2 s.
    pub fn stop_timeline(&self) {
        let job = self.all.handle.job();
        if !job.is_inherited() {
            job.timeline.stop();
        }
    }

    /// The set of all ranks.
    pub fn all(&self) -> &ProcessSet {
        &self.all
    }

    /// The set of these ranks. This involves no other rank: sets with the same members are the same set.
    pub fn process_set(&self, ranks: impl IntoIterator<Item = usize>) -> Result<ProcessSet> {
        Ok(ProcessSet { ranks: signature::rank_set(ranks, self.size())?, handle: self.all.handle.clone() })
    }

    /// Makes a `World` of `ranks` alone, numbered from 0 in ascending order. It returns once all of them have called
    /// it. Any other rank gets `None` at once, and need not call it at all.
    ///
    /// The new `World` has its own links and may outlive this one. Its errors name ranks by their numbers in the whole
    /// job.
    pub fn subset(&self, ranks: impl IntoIterator<Item = usize>) -> Result<Option<Self>> {
        let (set, job) = (self.process_set(ranks)?, self.all.handle.job());
        let Some(index) = set.rank() else { return Ok(None) };
        let (application, entry) = job.apply_for_subset()?;
        let Received { tensor, splits } = set.exchange(Label::Subset, entry)?;
        let all = tensor.as_slice::<u8>()?;
        let entries: Vec<_> = consecutive(splits).into_iter().map(|place| &all[place]).collect();
        Self::open(job.subset(application, &entries, index)?).map(Some)
    }

    #[doc(hidden)]
    pub fn oversight(&self) -> Oversight {
        Oversight::of(self.all.handle.job())
    }

    on_all_ranks! {
        fn allreduce<B>(name: &str, buffer: B, reduction: impl Into<Reduction>) -> B;
        fn grouped_allreduce<B>(name: &str, group: Vec<B>, reduction: impl Into<Reduction>) -> Vec<B>;
        fn broadcast<B>(name: &str, buffer: B, root: usize) -> B;
        fn grouped_broadcast<B>(name: &str, group: Vec<B>, root: usize) -> Vec<B>;
        fn allgather<B>(name: &str, buffer: B) -> Received;
        fn grouped_allgather<B>(name: &str, group: Vec<B>) -> Vec<Received>;
        fn reducescatter<B>(name: &str, buffer: B, reduction: impl Into<Reduction>) -> Tensor;
        fn grouped_reducescatter<B>(name: &str, group: Vec<B>, reduction: impl Into<Reduction>) -> Vec<Tensor>;
        fn alltoall<B>(name: &str, buffer: B, splits: Option<&[usize]>) -> Received;
        fn allgather_into<B, O>(name: &str, input: B, output: O, splits: Option<&[usize]>) -> (B, O);
        fn reducescatter_into<B, O>(name: &str, input: B, output: O, reduction: impl Into<Reduction>) -> (B, O);
        fn grouped_reducescatter_into<B, O>(name: &str, group: Vec<(B, O)>, by: impl Into<Reduction>) -> Vec<(B, O)>;
        fn alltoall_into<B, O>(name: &str, input: B, output: O, splits: Option<(&[usize], &[usize])>) -> (B, O);
        fn reduce<B>(name: &str, buffer: B, root: usize, reduction: impl Into<Reduction>) -> B;
        fn gather<B>(name: &str, buffer: B, root: usize) -> Received;
        fn scatter<B>(name: &str, buffer: B, root: usize, splits: Option<&[usize]>) -> Tensor;
    }

    /// Sends `buffer` to rank `to`, and is done once a [`recv`](Self::recv) there has it. No other rank takes part.
    ///
    /// Sends and receives may be started in any order. Those of one pair of ranks with one tag meet oldest first. If
    /// their types or numbers of elements differ, both fail with a [`Mismatch`](crate::ErrorKind::Mismatch).
    ///
    /// ```
    /// let world = sirtaki::init()?;
    /// let sent = world.send([world.rank() as i64], (world.rank() + 1) % world.size(), 7)?;
    /// let ([value], sender) = world.recv([0i64], None, 7)?.wait()?;
    /// assert_eq!(value, sender as i64);
    /// sent.wait()?;
    /// # Ok::<(), sirtaki::Error>(())
    /// ```
    pub fn send<B: Buffer + Send + 'static>(&self, buffer: B, to: usize, tag: u64) -> Result<Pending<B>> {
        self.post.send(buffer, to, tag)
    }

    /// Fills `buffer` with what rank `from`, or with `None` any rank, [sends](Self::send) under `tag`. The result also
    /// says which rank that was.
    pub fn recv<B: Buffer + Send + 'static>(
        &self,
        buffer: B,
        from: impl Into<Option<usize>>,
        tag: u64,
    ) -> Result<Pending<(B, usize)>> {
        self.post.recv(buffer, from.into(), tag)
    }

    /// [`ProcessSet::barrier`] on all ranks.
    pub fn barrier(&self) -> Result<()> {
        self.all.barrier()
    }

    /// [`ProcessSet::start_barrier`] on all ranks.
    pub fn start_barrier(&self) -> Result<Pending<()>> {
        self.all.start_barrier()
    }

    /// [`ProcessSet::scope`] on all ranks.
    pub fn scope<'env, T>(&self, submit: impl FnOnce(&Scope<'env>) -> Result<T>) -> Result<T> {
        self.all.scope(submit)
    }

    /// Names the GPU that this rank is to use if it [joins](Self::join) before it has had a tensor on one. Without this,
    /// it uses that of its local rank.
    pub fn prefer_device(&self, ordinal: usize) {
        *self.all.handle.job().preferred_device.lock() = Some(ordinal);
    }

    /// Says that this rank has run out of data, blocks until all ranks have, and returns the last one to do so.
    ///
    /// Meanwhile this rank takes part in the others' allreduces with a value that changes nothing (an average still
    /// divides by all ranks), and passes their barriers. Their other collectives fail.
    pub fn join(&self) -> Result<usize> {
        self.start_join()?.wait()
    }

    /// [`join`](Self::join) without the wait. Until it is done, this rank's new operations fail.
    pub fn start_join(&self) -> Result<Pending<usize>> {
        let last = |contents: Contents| contents.rank.expect("a join that succeeds has a last rank").index();
        self.all.start(Label::Join, Signature::new(Kind::Barrier), Contents::default(), last)
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("World").field("rank", &self.rank()).field("size", &self.size()).finish_non_exhaustive()
    }
}

impl AsRef<ProcessSet> for World {
    fn as_ref(&self) -> &ProcessSet {
        &self.all
    }
}
