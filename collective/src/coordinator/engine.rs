//! Connects the negotiation to its links, and runs the batches that come of it. Any one thread may step it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::MutexGuard;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tracing::debug_span;

use super::codec::{Decoder, Encoder};
use super::fusion::{self, BatchPlan, Item};
use super::negotiation::{Directive, Negotiation, Task};
use super::operation::{Contents, Operation};
use super::queued::Queued;
use super::stepper::{Step, Stepper, Submission};
use crate::algorithm::Group;
use crate::channel::{Channel, Halt, Nudge};
use crate::error::{Error, ErrorKind, Result};
use crate::exec::{Call, Cargo, Executor, Operands, Output, Route, Router, Signature, TensorSpec};
use crate::job::{Blocked, ChannelId, Job};
use crate::rank::Rank;
use crate::tensor::{BatchMemory, Layout};

#[derive(Default)]
struct LinkCodec {
    encoder: Encoder,
    decoder: Decoder,
}

/// The order that is being run.
#[derive(Default)]
struct Run {
    /// Each with the number of its items that have not run yet.
    tasks: Vec<(Task<Arc<Operation>>, usize)>,
    batches: VecDeque<BatchPlan>,
}

pub(super) struct Engine {
    negotiation: Negotiation<Submission>,
    control: Channel,
    links: FxHashMap<Rank, LinkCodec>,
    executor: Executor,
    run: Run,
    queued: Queued,
    /// When to give up on leaving in good order.
    leave_by: Option<Instant>,
    /// Tells the other handles of this process while negotiation counts this rank as blocked.
    blocked: Option<Blocked>,
}

impl Engine {
    pub fn open(job: &Arc<Job>) -> Result<Self> {
        job.traffic.await_batch();
        Ok(Self {
            negotiation: Negotiation::new(job.roster.clone(), job.rank, &job.config, Instant::now()),
            control: Channel::open(job, ChannelId::Negotiation)?,
            links: FxHashMap::default(),
            executor: Executor::open(job)?,
            run: Run::default(),
            queued: Queued::default(),
            leave_by: None,
            blocked: None,
        })
    }

    pub fn router(&self) -> &Arc<Router> {
        &self.executor.router
    }
}

impl Stepper for Engine {
    fn submit(&mut self, submission: Submission) {
        self.control.progress();
        self.negotiation.submit(submission.0.request.clone(), submission);
    }

    fn leave(&mut self) {
        // A dead or frozen root is found by health, so this only has to outlast a busy one.
        let config = &self.control.job.config;
        self.leave_by.get_or_insert_with(|| Instant::now() + config.peer_timeout.max(config.start_timeout));
        self.negotiation.leave();
    }

    /// A batch is the longest piece of work.
    fn step(&mut self, deadline: Option<Instant>, is_awaited: &dyn Fn() -> bool) -> Result<Step> {
        self.blocked.take_if(|_| !self.negotiation.is_blocked());
        if self.queued.poll(&mut self.executor)? {
            return Ok(Step::Finished);
        } else if let Some(mut batch) = self.run.batches.pop_front() {
            let step = self.run_batch(&mut batch, deadline)?;
            if !matches!(step, Step::Finished) {
                self.run.batches.push_front(batch);
            }
            return Ok(step);
        }
        let Some(event) = self.negotiation.directives.pop_front() else {
            let may_order = !self.queued.has_backlog() || is_awaited();
            let has_moved = self.negotiate(may_order)? || !self.negotiation.directives.is_empty();
            return Ok(if has_moved { Step::Moved } else { Step::Idle });
        };
        match event {
            Directive::Run(tasks) => {
                match self.deliver_orders(deadline)? {
                    true => self.plan(tasks),
                    false => self.negotiation.directives.push_front(Directive::Run(tasks)),
                }
                return Ok(Step::Moved);
            }
            Directive::Failed((operation, _), error) => {
                self.control.job.note(&error);
                operation.fail(&error);
            }
            Directive::JoinEnded((operation, _), last) => {
                operation.contents.lock().rank = Some(last);
                operation.finish();
            }
            Directive::Warning(warning) => crate::os::warn(warning),
            Directive::Left => {
                self.deliver_orders(None)?;
                self.executor.gpu.finish(&mut self.executor.mover)?;
                while self.queued.poll(&mut self.executor)? {}
                // At exit nothing is dropped.
                self.executor.gpu.close(&self.control.job);
                return Ok(Step::Left);
            }
        }
        Ok(Step::Finished)
    }

    fn abort(&mut self, error: &Error) {
        self.executor.mover.channel.take_back_loans();
        self.executor.gpu.abort();
        self.queued.fail(error);
    }

    fn idle(&mut self, nudge: &Nudge, deadline: Option<Instant>, is_blocked: &dyn Fn(Instant) -> bool) -> Result<()> {
        let tick = self.negotiation.next_tick();
        self.control.idle(Some(nudge), tick.into_iter().chain(self.leave_by).chain(deadline).min())?;
        if self.control.is_spinning() {
            return Ok(());
        }
        let now = Instant::now();
        if self.leave_by.is_some_and(|deadline| now >= deadline) {
            return Err(self.control.job.abandon());
        } else if tick.is_some_and(|tick| now >= tick) {
            self.negotiation.tick(now, is_blocked(now) && self.queued.is_empty() && !self.control.job.doubts_a_link());
            if self.negotiation.is_blocked() {
                self.blocked.get_or_insert_with(|| self.control.job.mark_blocked("a World's operation", true));
            }
        }
        Ok(())
    }

    /// A caller has nothing else to do, and ranks in one step of training are often a millisecond apart, so it stays
    /// awake longer than the background thread.
    fn resume(&mut self, is_caller: bool) {
        self.control.is_patient = is_caller;
    }

    /// A GPU's operations never wait for a thread to wake twice.
    fn is_needed(&self) -> bool {
        !self.run.batches.is_empty() || self.negotiation.is_needed() || self.control.job.device.get().is_some()
    }

    fn pause(&mut self) {
        self.control.progress();
        self.blocked.take_if(|_| !self.negotiation.is_blocked());
    }
}

impl Engine {
    /// Takes in all reports and at most one order, and sends what follows from them. Tells whether anything happened.
    fn negotiate(&mut self, may_order: bool) -> Result<bool> {
        let position = self.negotiation.position();
        let (parent, children): (_, SmallVec<[_; 16]>) =
            (position.parent, position.children.iter().map(|it| it.0).collect());
        let mut has_moved = false;
        for child in children {
            while self.receive(child)? {
                has_moved = true;
            }
        }
        match parent {
            Some(parent) => has_moved |= self.receive(parent)?,
            None if may_order => self.negotiation.decide(Instant::now),
            None => {}
        }
        has_moved |= !self.negotiation.outgoing.is_empty();
        self.send();
        Ok(has_moved)
    }

    fn receive(&mut self, from: Rank) -> Result<bool> {
        let decoder = &mut self.links.entry(from).or_default().decoder;
        loop {
            if let Some(message) = decoder.take().map_err(|cause| self.control.broken(from, cause))? {
                self.negotiation.receive(from, message);
                return Ok(true);
            } else if !decoder.inbox.fill(|bytes| self.control.recv(from, bytes, 1))? {
                return Ok(false);
            }
        }
    }

    /// Sends what it can, and tells whether all that is left is for the parent.
    fn send(&mut self) -> bool {
        for (to, message) in self.negotiation.outgoing.drain(..) {
            self.links.entry(to).or_default().encoder.push(&message);
        }
        let mut is_delivered = true;
        for (&to, LinkCodec { encoder, .. }) in &mut self.links {
            let Ok(()) = encoder
                .outbox
                .flush(|bytes| Ok::<_, std::convert::Infallible>(self.control.send_or_discard(to, bytes)));
            is_delivered &= encoder.outbox.is_empty() || !self.control.job.roster.precedes(self.control.job.rank, to);
        }
        is_delivered
    }

    /// The ranks below must have an order before this one blocks in running it. They can be busy only with earlier
    /// orders, which this rank has done its part of. Tells whether they had it by `deadline`.
    fn deliver_orders(&mut self, deadline: Option<Instant>) -> Result<bool> {
        while !self.send() {
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Ok(false);
            }
            self.control.idle(None, deadline)?;
        }
        self.control.progress();
        Ok(true)
    }

    fn plan(&mut self, tasks: Vec<Task<Submission>>) {
        let _timeline = self.control.job.timeline.attach();
        let _span = debug_span!("fuse", operations = tasks.len()).entered();
        let (deterministic, fusion_bytes) =
            (self.control.job.config.deterministic, self.control.job.config.fusion_bytes);
        let batches = fusion::plan(tasks.iter().map(|task| (&*task.request, task.beside_joined)), |request| {
            let (Signature { kind, tensors }, router) = (&request.signature, &self.executor.router);
            let route = || router.route(kind, Cargo::of_specs(tensors), &router.group(&request.key.ranks));
            if deterministic && route().changes_bits_when_fused() { 0 } else { fusion_bytes }
        });
        self.run.batches = batches.into();
        self.run.tasks.clear();
        self.run.tasks.extend(tasks.into_iter().map(|Task { request, beside_joined, own }| {
            let items = request.signature.tensors.len().max(1);
            (Task { request, beside_joined, own: own.map(|(operation, _span)| operation) }, items)
        }));
    }

    fn run_batch(&mut self, batch: &mut BatchPlan, deadline: Option<Instant>) -> Result<Step> {
        let request = self.run.tasks[batch[0].0].0.request.clone();
        if !request.signature.tensors.is_empty() {
            let group = self.executor.router.group(&request.key.ranks);
            let spec = |&(index, tensor): &Item| &self.run.tasks[index].0.request.signature.tensors[tensor];
            let cargo @ Cargo { is_on_device, .. } = Cargo::of_specs(batch.iter().map(spec));
            let route = self.executor.router.route(&request.signature.kind, cargo, &group);
            if deadline.is_some_and(|deadline| !route.keeps(deadline, cargo)) {
                return Ok(Step::Declined);
            }
            self.executor.mover.channel.resume.open(deadline);
            self.control.job.traffic.begin_batch();
            let paced = if is_on_device { self.keep_pace_with_device(&group, batch) } else { Ok(()) };
            let _timeline = self.control.job.timeline.attach();
            let span = debug_span!("batch", tensors = batch.len()).entered();
            let tasks = batch.chunk_by(|a, b| a.0 == b.0).map(|items| &self.run.tasks[items[0].0].0);
            let tasks = tasks.filter_map(|task| Some(&task.own.as_ref()?.request));
            let spans: Vec<_> =
                tasks.take_while(|_| !span.is_disabled()).map(|it| debug_span!("transfer", operation = %it)).collect();
            match paced
                .map_err(Halt::from)
                .and_then(|()| transfer(&mut self.executor, route, &group, &self.run.tasks, batch))
            {
                Err(Halt::Paused) => return Ok(Step::Moved),
                // All ranks have found that one of them lacks a GPU or NCCL, or has the wrong splits. The operation's other
                // batches still run.
                Err(Halt::Failed(error)) if matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::Mismatch) => {
                    let operations = batch.iter().flat_map(|&(index, _)| &self.run.tasks[index].0.own);
                    operations.for_each(|operation| {
                        operation.contents.lock().error = Some(error.clone().during(&operation.request))
                    });
                }
                outcome => outcome?,
            }
            if let Some(end) = is_on_device.then(|| self.executor.gpu.end()).flatten() {
                self.queued.push(end, spans);
            }
            self.control.job.traffic.await_batch();
        }
        for &(index, _) in &*batch {
            let (task, items) = &mut self.run.tasks[index];
            *items -= 1;
            task.own.take_if(|_| *items == 0).into_iter().for_each(|operation| self.queued.finish_in_turn(operation));
        }
        Ok(Step::Finished)
    }

    /// Puts off to a batch of its own the part of `batch` whose inputs the ranks' GPUs are still far from.
    fn keep_pace_with_device(&mut self, group: &Group, batch: &mut BatchPlan) -> Result<()> {
        self.queued.make_room(&mut self.executor)?;
        let (tasks, operations) = (&self.run.tasks, || batch.chunk_by(|a, b| a.0 == b.0));
        if operations().count() == 1 {
            return Ok(());
        }
        // Other batches' tensors count too, since they would be queued behind this one's last.
        let device_bytes = |index: usize| {
            let tensors = tasks[index].0.request.signature.tensors.iter();
            tensors.filter(|tensor| tensor.is_on_device).map(TensorSpec::bytes).sum()
        };
        let bucket_end = batch[0].0 + fusion::bucket_len((batch[0].0..tasks.len()).map(device_bytes));
        let has_input = |it: &Arc<Operation>| it.contents.lock().ready.events().all(|it| it.has_happened() == Ok(true));
        let near = operations().take_while(|items| items[0].0 < bucket_end).count();
        let ready = || operations().take_while(|items| tasks[items[0].0].0.own.iter().all(has_input)).count();
        let own = if near == operations().count() { near } else { near.max(ready()) };
        let agreed = self.executor.gpu.agree(&mut self.executor.mover, group, own)?;
        let len: usize = operations().take(agreed).map(<[_]>::len).sum();
        if len < batch.len() {
            // Batches stay in the order of their first tensors, on which all ranks agree.
            let place = self.run.batches.partition_point(|other| other[0] < batch[len]);
            self.run.batches.insert(place, batch.drain(len..).collect());
        }
        Ok(())
    }
}

/// Moves the data of one batch.
fn transfer(
    executor: &mut Executor,
    route: Route,
    group: &Group,
    tasks: &[(Task<Arc<Operation>>, usize)],
    batch: &BatchPlan,
) -> Result<(), Halt> {
    let (Task { request, beside_joined, .. }, first) = (&tasks[batch[0].0].0, batch[0].1);
    let (signature, dtype) = (&request.signature, request.signature.tensors[first].dtype);
    let job = executor.job().clone();
    let changed = |error: Error| job.fail_here(Error::misuse(format!("could not run {request}: {error}")));

    let by_task = || batch.chunk_by(|a, b| a.0 == b.0).map(|items| (&tasks[items[0].0].0, items));
    let mut locked: SmallVec<[Option<MutexGuard<Contents>>; 2]> =
        by_task().map(|(task, _)| task.own.as_ref().map(|operation| operation.contents.lock())).collect();
    if signature.tensors[first].is_on_device {
        locked.iter().flatten().for_each(|contents| executor.gpu.wait_for(&contents.ready));
    }

    let digest = |so_far: usize, address: usize| so_far.rotate_left(7).wrapping_add(address);
    let mut run = |operands: Operands, addresses: usize| {
        if !executor.mover.channel.resume.stays_on(addresses) {
            return Err(changed(Error::misuse("a buffer gave other memory while it was in use")).into());
        }
        executor.run(Call { kind: &signature.kind, operands, stamp: None }, route, group)
    };
    if let (false, [Some(contents)]) = (signature.kind.is_in_place(), &mut locked[..]) {
        let Contents { buffers, splits, outputs, results, .. } = &mut **contents;
        let (input, (rows, splits), mut result) = (buffers[first].view().map_err(changed)?, &splits[first], None);
        unchanged(signature, first, input.layout(), Some(*rows)).map_err(changed)?;
        let mut given = outputs.get_mut(first).map(|output| output.view_mut()).transpose().map_err(changed)?;
        let addresses = digest(input.address(), given.as_ref().map_or(0, |output| output.address()));
        let output = match &mut given {
            Some(output) => {
                splits.check_output(&signature.kind, input.layout(), output.layout()).map_err(changed)?;
                Output::Given(output)
            }
            None => Output::New(&mut result),
        };
        run(Operands::Rows { input: &input, splits, output }, addresses)?;
        results.extend(result);
        return Ok(());
    }

    let (mut memory, mut addresses) = (BatchMemory::new(signature.tensors[first].is_on_device), 0);
    for ((task, items), contents) in by_task().zip(&mut locked) {
        let Some(contents) = contents else {
            items.iter().for_each(|&(_, tensor)| memory.push_gap(task.request.signature.tensors[tensor].bytes()));
            continue;
        };
        let mut wanted = items.iter().map(|&(_, tensor)| tensor).peekable();
        let candidates = contents.buffers.iter_mut().enumerate().take(items[items.len() - 1].1 + 1).skip(items[0].1);
        for (tensor, buffer) in candidates.filter(|(tensor, _)| wanted.next_if_eq(tensor).is_some()) {
            let view = buffer.view_mut().map_err(changed)?;
            unchanged(&task.request.signature, tensor, view.layout(), None).map_err(changed)?;
            addresses = digest(addresses, view.address());
            memory.push(view)?;
        }
    }
    run(Operands::InPlace { dtype, memory: &mut memory, beside_joined: *beside_joined }, addresses)
}

/// The other ranks were promised the layout that the buffer had when it was submitted.
fn unchanged(signature: &Signature, tensor: usize, layout: &Layout, rows: Option<usize>) -> Result<()> {
    let has_its_rows = rows.is_none_or(|rows| layout.shape().first() == Some(&rows));
    match has_its_rows && signature.kind.spec(layout) == signature.tensors[tensor] {
        true => Ok(()),
        false => Err(Error::misuse("its buffer changed its type or shape after it was submitted")),
    }
}
