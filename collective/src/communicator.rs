//! The `Communicator`, which checks each call against the other ranks' before it runs it.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::algorithm::{Group, consecutive};
use crate::channel::Halt;
use crate::config::Config;
use crate::coordinator::{Pending, Post};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::exec::signature::{self};
use crate::exec::{Call, Cargo, Executor, GivenSplits, Kind, Operands, Output, Signature, Splits};
use crate::job::{Entry, Job, Oversight, Topology};
use crate::join::join;
use crate::rank::{Rank, RankSet};
use crate::tensor::{Buffer, DType, Layout, Ready, Received, Reduction, Tensor, View};

/// Blocking collectives that every rank calls in the same order. This is the fastest way to use Sirtaki: there is no
/// negotiation, and the calling thread does the work.
///
/// Each call first compares its operation, type and shape with the other ranks'. If they differ, or one rank's
/// arguments are wrong, it fails everywhere, no buffer changes, and the next call works. Dropping a `Communicator`
/// leaves the job, and the calls that still need this rank fail.
///
/// ```
/// use sirtaki::{Communicator, Op};
///
/// let mut comm = Communicator::from_env()?;
/// let mut values = [comm.rank() as f32; 4];
/// comm.allreduce(&mut values, Op::Sum)?;
/// # Ok::<(), sirtaki::Error>(())
/// ```
pub struct Communicator {
    post: Arc<Post>,
    pub(crate) executor: Executor,
    pub(crate) group: Arc<Group>,
    /// Set once a call has stopped halfway, after which the ranks' streams are out of step.
    ended: Option<Error>,
}

impl Communicator {
    /// Joins the job that this process's launcher started, or makes one of a single rank if there is no launcher.
    /// All ranks must make their `Communicator`s and [`World`](crate::World)s in the same order.
    pub fn from_env() -> Result<Self> {
        Self::new(Config::from_env()?)
    }

    /// Like [`from_env`](Self::from_env), with these settings.
    pub fn new(config: Config) -> Result<Self> {
        Self::new_interruptible(config, || false)
    }

    /// Like [`World::new_interruptible`](crate::World::new_interruptible).
    pub fn new_interruptible(config: Config, mut should_give_up: impl FnMut() -> bool) -> Result<Self> {
        Self::open(&join(config, &mut should_give_up)?)
    }

    /// Has a collective that waits ask `should_give_up` about every 100 ms. A yes ends the job on all ranks, since the
    /// call has stopped halfway.
    pub fn interrupt_with(&mut self, should_give_up: impl FnMut() -> bool + Send + 'static) {
        self.executor.mover.channel.should_give_up = Some(Box::new(should_give_up));
    }

    fn open(job: &Arc<Job>) -> Result<Self> {
        let (executor, post) = (Executor::open(job)?, Arc::new(Post::open(job)?));
        Ok(Self { post, group: executor.router.group(&RankSet::all(job.roster.size())), executor, ended: None })
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.group.me
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.group.len()
    }

    /// This process's number among the ranks of its host.
    pub fn local_rank(&self) -> usize {
        self.topology().local_rank
    }

    /// The number of ranks on this host.
    pub fn local_size(&self) -> usize {
        self.topology().local_size
    }

    /// Everything about where this rank stands.
    pub fn topology(&self) -> Topology {
        self.executor.job().roster.topology(self.executor.job().rank)
    }

    /// See [`World::shared_tensor`](crate::World::shared_tensor).
    pub fn shared_tensor(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        self.executor.job().shared_tensor(dtype, shape)
    }

    /// Replaces `buffer` with the reduction of all ranks' buffers. All ranks get the same bits.
    pub fn allreduce<B: Buffer + ?Sized>(&mut self, buffer: &mut B, reduction: impl Into<Reduction>) -> Result<()> {
        self.in_place(&Kind::Allreduce(reduction.into()), buffer)
    }

    /// Replaces `buffer` with that of rank `root`.
    pub fn broadcast<B: Buffer + ?Sized>(&mut self, buffer: &mut B, root: usize) -> Result<()> {
        let kind = Kind::Broadcast { root: self.root("broadcast", root)? };
        self.in_place(&kind, buffer)
    }

    /// Joins all ranks' buffers along the first dimension, the only one in which they may differ.
    pub fn allgather<B: Buffer + ?Sized>(&mut self, buffer: &B) -> Result<Received> {
        self.with_rows(&Kind::Allgather, buffer, None)
    }

    /// Reduces all ranks' buffers and returns this rank's rows. Of `d` rows each of `n` ranks gets `d / n`, and the
    /// first `d % n` ranks get one more.
    pub fn reducescatter<B: Buffer + ?Sized>(&mut self, buffer: &B, reduction: impl Into<Reduction>) -> Result<Tensor> {
        Ok(self.with_rows(&Kind::Reducescatter(reduction.into()), buffer, None)?.tensor)
    }

    /// Sends the next `splits[r]` rows to each rank `r`, or equal parts if there are no `splits`. Rows beyond their sum
    /// are not sent.
    pub fn alltoall<B: Buffer + ?Sized>(&mut self, buffer: &B, splits: Option<&[usize]>) -> Result<Received> {
        self.with_rows(&Kind::Alltoall, buffer, splits)
    }

    /// [`allgather`](Self::allgather) into `output`, which must have as many elements as the result, in any shape.
    /// `splits` are the rows of each rank, and the same on all. Without them, all ranks' inputs have one shape.
    pub fn allgather_into<B: Buffer + ?Sized, O: Buffer + ?Sized>(
        &mut self,
        input: &B,
        output: &mut O,
        splits: Option<&[usize]>,
    ) -> Result<()> {
        self.write_rows(&Kind::AllgatherInto(splits.map(Box::from)), input, output, [None; 2])
    }

    /// [`reducescatter`](Self::reducescatter) into `output`, which must have as many elements as this rank's rows.
    pub fn reducescatter_into<B: Buffer + ?Sized, O: Buffer + ?Sized>(
        &mut self,
        input: &B,
        output: &mut O,
        reduction: impl Into<Reduction>,
    ) -> Result<()> {
        self.write_rows(&Kind::Reducescatter(reduction.into()), input, output, [None; 2])
    }

    /// [`alltoall`](Self::alltoall) into `output`, which must have as many elements as the result. `splits` are the rows
    /// sent to each rank and the rows received from each. Either all ranks give them, or all inputs have one shape.
    pub fn alltoall_into<B: Buffer + ?Sized, O: Buffer + ?Sized>(
        &mut self,
        input: &B,
        output: &mut O,
        splits: Option<(&[usize], &[usize])>,
    ) -> Result<()> {
        self.write_rows(&Kind::AlltoallInto { has_splits: splits.is_some() }, input, output, splits.unzip().into())
    }

    /// Replaces the buffer of rank `root` with the reduction of all ranks' buffers. The others' stay as they are.
    pub fn reduce<B: Buffer + ?Sized>(
        &mut self,
        buffer: &mut B,
        root: usize,
        reduction: impl Into<Reduction>,
    ) -> Result<()> {
        let kind = Kind::Reduce { root: self.root("reduce", root)?, reduction: reduction.into() };
        self.in_place(&kind, buffer)
    }

    /// An [`allgather`](Self::allgather) whose result only rank `root` gets. That of the others has no rows.
    pub fn gather<B: Buffer + ?Sized>(&mut self, buffer: &B, root: usize) -> Result<Received> {
        let kind = Kind::Gather { root: self.root("gather", root)? };
        self.with_rows(&kind, buffer, None)
    }

    /// Gives each rank `r` the next `splits[r]` rows of rank `root`, or equal parts if that gives no `splits`. Of the
    /// other ranks' arguments only the type and the shape of a row count, so they need have no rows.
    pub fn scatter<B: Buffer + ?Sized>(&mut self, buffer: &B, root: usize, splits: Option<&[usize]>) -> Result<Tensor> {
        let kind = Kind::Scatter { root: self.root("scatter", root)? };
        Ok(self.with_rows(&kind, buffer, splits)?.tensor)
    }

    /// A blocking [`World::send`](crate::World::send). Sends and receives have no place in the order of the collectives.
    pub fn send<B: Buffer + ?Sized>(&self, buffer: &B, to: usize, tag: u64) -> Result<()> {
        self.post.send_borrowed(buffer.view()?, to, tag)
    }

    /// A blocking [`World::recv`](crate::World::recv), which returns the sender.
    pub fn recv<B: Buffer + ?Sized>(&self, buffer: &mut B, from: impl Into<Option<usize>>, tag: u64) -> Result<usize> {
        self.post.recv_borrowed(buffer.view_mut()?, from.into(), tag)
    }

    /// [`send`](Self::send) without the wait. It goes on in the background, during collectives too.
    pub fn start_send<B: Buffer + Send + 'static>(&self, buffer: B, to: usize, tag: u64) -> Result<Pending<B>> {
        self.post.send(buffer, to, tag)
    }

    /// [`recv`](Self::recv) without the wait.
    pub fn start_recv<B: Buffer + Send + 'static>(
        &self,
        buffer: B,
        from: impl Into<Option<usize>>,
        tag: u64,
    ) -> Result<Pending<(B, usize)>> {
        self.post.recv(buffer, from.into(), tag)
    }

    /// Returns once all ranks have called it.
    pub fn barrier(&mut self) -> Result<()> {
        self.call(&Kind::Barrier, None, Operands::None)
    }

    /// Makes a `Communicator` of `ranks` alone, numbered from 0 in ascending order. Every rank calls this with the same
    /// `ranks`, and those that are not among them get `None`. It has its own links and may outlive this one. Its errors
    /// name ranks by their numbers in the whole job.
    pub fn subset(&mut self, ranks: impl IntoIterator<Item = usize>) -> Result<Option<Self>> {
        let job = self.executor.job().clone();
        let ranks = signature::rank_set(ranks, self.size()).map_err(|error| self.refuse("subset", error))?;
        let (application, entry) = job.apply_for_subset().map_err(|error| self.refuse("subset", error))?;
        self.call(&Kind::Subset(ranks.clone()), None, Operands::None)?;
        let Received { tensor, splits } = self.allgather(&entry)?;
        let (all, places) = (tensor.as_slice::<u8>()?, consecutive(splits));
        let entries: Vec<_> = ranks.iter().map(|rank| &all[places[rank.index()].clone()]).collect();
        let Some(index) = ranks.iter().position(|rank| rank == job.rank) else { return Ok(None) };
        Self::open(&job.subset(application, &entries, index).map_err(|error| self.end(error).during("subset"))?)
            .map(Some)
    }

    /// For sending and receiving while another thread is in a collective.
    #[doc(hidden)]
    pub fn post(&self) -> Arc<Post> {
        self.post.clone()
    }

    #[doc(hidden)]
    pub fn oversight(&self) -> Oversight {
        Oversight::of(self.executor.job())
    }

    #[inline(always)]
    fn in_place<B: Buffer + ?Sized>(&mut self, kind: &Kind, buffer: &mut B) -> Result<()> {
        let mut view = buffer.view_mut().map_err(|error| self.refuse(kind.name(), error))?;
        let (layout, memory) = &mut view.as_batch();
        self.call(kind, Some(layout), Operands::InPlace { dtype: layout.dtype(), memory, beside_joined: false })
    }

    #[inline(always)]
    fn with_rows<B: Buffer + ?Sized>(&mut self, kind: &Kind, buffer: &B, splits: Option<&[usize]>) -> Result<Received> {
        let (mut result, input) = (None, &buffer.view().map_err(|error| self.refuse(kind.name(), error))?);
        let splits = &self.splits_of(kind, input, [splits, None])?;
        self.call(kind, Some(input.layout()), Operands::Rows { input, splits, output: Output::New(&mut result) })?;
        Ok(result.expect("a call that is done has its result"))
    }

    #[inline(always)]
    fn write_rows<B: Buffer + ?Sized, O: Buffer + ?Sized>(
        &mut self,
        kind: &Kind,
        input: &B,
        output: &mut O,
        splits: GivenSplits,
    ) -> Result<()> {
        let input = &input.view().map_err(|error| self.refuse(kind.name(), error))?;
        let splits = &self.splits_of(kind, input, splits)?;
        let output = &mut output.view_mut().map_err(|error| self.refuse(kind.name(), error))?;
        let fits = splits.check_output(kind, input.layout(), output.layout());
        fits.and_then(|()| self.await_stream(output.layout())).map_err(|error| self.refuse(kind.name(), error))?;
        self.call(kind, Some(input.layout()), Operands::Rows { input, splits, output: Output::Given(output) })
    }

    #[inline(always)]
    fn splits_of(&mut self, kind: &Kind, input: &View, given: GivenSplits) -> Result<Splits> {
        kind.accept(input.layout()).map_err(|error| self.refuse(kind.name(), error))?;
        Splits::new(kind, input.layout(), given, &self.group).map_err(|error| self.refuse(kind.name(), error))
    }

    fn root(&mut self, operation: &str, root: usize) -> Result<Rank> {
        signature::root(root, &RankSet::all(self.size())).map_err(|error| self.refuse(operation, error))
    }

    /// Each kind of call gets its own copy of the way down to its algorithm. Handing the operands from function to
    /// function would be a tenth of a short call.
    #[inline(always)]
    fn call(&mut self, kind: &Kind, layout: Option<&Layout>, operands: Operands) -> Result<()> {
        let _timeline = self.executor.job().timeline.attach();
        let _span = tracing::trace_span!("call", operation = kind.name()).entered();
        if let Some(layout) = layout {
            kind.accept(layout)
                .and_then(|()| self.await_stream(layout))
                .map_err(|error| self.refuse(kind.name(), error))?;
        }
        self.checked(kind, layout, operands).map_err(|error| error.during(kind.name()))
    }

    /// On a device, the call will wait for what the tensor's stream has queued by now.
    #[inline]
    fn await_stream(&mut self, layout: &Layout) -> Result<()> {
        if layout.is_on_device() {
            let mut ready = Ready::default();
            ready.mark(layout.place(), &self.executor.job().device)?;
            self.executor.gpu.wait_for(&ready);
        }
        Ok(())
    }

    /// Fails a call whose arguments are wrong on this rank. The other ranks are told, since they would otherwise pair
    /// this call with this rank's next one.
    #[doc(hidden)]
    #[cold]
    pub fn refuse(&mut self, name: &str, refusal: Error) -> Error {
        match self.checked(&Kind::Refused(refusal.to_string()), None, Operands::None) {
            Err(error) if error.kind() != ErrorKind::Mismatch => error.during(name),
            _ => refusal.during(name),
        }
    }

    #[inline(always)]
    fn checked(&mut self, kind: &Kind, layout: Option<&Layout>, operands: Operands) -> Result<()> {
        if let Some(error) = &self.ended {
            return Err(error.clone());
        }
        let (job, cargo) = (self.executor.job(), Cargo::of(layout));
        job.check()?;
        // The history thus counts as the channel does.
        job.history.push(Entry::Called(kind.name(), layout.map(Layout::len)), cargo.bytes);
        let channel = &mut self.executor.mover.channel;
        (channel.call, channel.task) = (channel.call + 1, kind.name());
        let outcome = match self.run(Call { kind, operands, stamp: Some(&kind.stamp(layout)) }, cargo) {
            Ok(()) if cargo.is_on_device => self.executor.gpu.finish(&mut self.executor.mover),
            Err(Halt::Disagreed) => Err(self.diagnose(&Signature::of(kind, layout))),
            outcome => outcome.map_err(Error::from),
        };
        match outcome {
            Err(error) if !matches!(error.kind(), ErrorKind::Mismatch | ErrorKind::Unsupported) => Err(self.end(error)),
            outcome => {
                self.executor.job().calls.store(self.executor.mover.channel.call, Relaxed);
                outcome
            }
        }
    }

    #[inline(always)]
    fn run(&mut self, call: Call, cargo: Cargo) -> Result<(), Halt> {
        let route = self.executor.router.route(call.kind, cargo, &self.group);
        self.executor.run(call, route, &self.group)
    }

    #[cold]
    fn end(&mut self, error: Error) -> Error {
        self.executor.mover.channel.progress();
        // Every rank learns of a departure by itself. Of anything else they must be told.
        if error.kind() == ErrorKind::PeerLeft {
            self.executor.job().note(&error);
        } else {
            self.executor.job().fail(error.clone());
        }
        self.ended.insert(error).clone()
    }

    /// All ranks know that their stamps differ, and now show each other their whole signatures.
    #[cold]
    fn diagnose(&mut self, signature: &Signature) -> Error {
        let own = postcard::to_stdvec(signature).expect("a signature serializes");
        let signatures = self.gather_messages(&own).and_then(|messages| {
            let signatures: Result<Vec<Signature>, _> = messages.iter().map(|it| postcard::from_bytes(it)).collect();
            signatures.map_err(std::io::Error::other).or_could_not("read another rank's signature")
        });
        match signatures {
            Ok(all) => signature::mismatch(
                &self.executor.job().roster,
                all.iter().zip(self.group.ranks.iter().copied().map(RankSet::one)),
            ),
            Err(error) => error,
        }
    }

    /// For ranks that are known to agree on doing this.
    fn gather_messages(&mut self, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        let (input, mut output) = (&View::new(own), None);
        let cargo = Cargo::of(Some(input.layout()));
        let splits = &Splits::new(&Kind::Allgather, input.layout(), [None; 2], &self.group)?;
        let operands = Operands::Rows { input, splits, output: Output::New(&mut output) };
        self.run(Call { kind: &Kind::Allgather, operands, stamp: None }, cargo)?;
        let Received { tensor, splits } = output.expect("a call that is done has its result");
        let all = tensor.as_slice::<u8>()?;
        Ok(consecutive(splits).into_iter().map(|place| all[place].to_vec()).collect())
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Communicator").field("rank", &self.rank()).field("size", &self.size()).finish_non_exhaustive()
    }
}
