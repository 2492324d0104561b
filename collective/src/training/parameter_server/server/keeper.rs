//! Holds what workers have sent until the leader decides, and carries out the leader's orders in their order.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use bytemuck::allocation::try_zeroed_vec;
use bytesize::ByteSize;

use super::Control;
use super::disk::{Disk, Restored, Writing};
use crate::error::{Error, ErrorKind, Result};
use crate::membership::SLICE;
use crate::os;
use crate::training::parameter_server::Model;
use crate::training::parameter_server::leader::Record;
use crate::training::parameter_server::message::{
    Contents, Holdings, ModelId, Order, Outcome, Reply, Request, Session, Version, Wanted,
};
use crate::training::parameter_server::store::{Payload, Push, Step, Store};
use crate::training::parameter_server::table::{MAX_ROWS, Table};

pub(super) struct Keeper {
    /// Its server's index, and the number of servers.
    pub place: (usize, usize),
    /// As they will be when all orders so far are carried out.
    holdings: Holdings,
    /// `None` while the servers are not linked.
    term: Option<u64>,
    held: BTreeMap<Session, Held>,
    /// Pulls of a step that the leader has taken, and whose order is still on its way.
    early_pulls: Vec<(Session, Wanted)>,
    queue: VecDeque<Work>,

    /// Shared with the thread that writes a checkpoint. It can be read meanwhile, and changes wait.
    store: Option<Arc<Store>>,
    step: Option<Step>,
    /// How many steps this process has started.
    changes: u64,
    table_bytes: Option<usize>,
    /// The memory for the new rows of pushes that are accepted and not yet applied.
    promised_bytes: usize,
    spare: Vec<Payload>,
    scratch: Vec<f32>,

    disk: Option<Disk>,
    writing: Option<Writing>,
    /// The step of the last checkpoint that is written or on its way.
    saved: Option<u64>,
    control: Arc<Control>,
}

enum Held {
    Model(Model, Payload),
    /// With the bytes that it was promised.
    Push(Push, usize),
}

enum Work {
    Initialize(ModelId, Model, Payload),
    Step {
        pushes: Vec<(Push, f32)>,
        promised_bytes: usize,
        number: u64,
    },
    Answer(Session, Reply),
    Checkpoint(u64, Option<Box<Record>>),
    /// Holds up the rest of the queue until the checkpoint is written.
    Settle,
}

impl Keeper {
    pub fn new(place: (usize, usize), table_bytes: Option<usize>, disk: Option<Disk>, control: Arc<Control>) -> Self {
        Self {
            place,
            holdings: Holdings { server: place.0, model: None, step: 0, lost: None },
            term: None,
            held: BTreeMap::new(),
            early_pulls: Vec::new(),
            queue: VecDeque::new(),
            store: None,
            step: None,
            changes: 0,
            table_bytes,
            promised_bytes: 0,
            spare: Vec::new(),
            scratch: Vec::new(),
            disk,
            writing: None,
            saved: None,
            control,
        }
    }

    pub fn resume(&mut self, Restored { store, step, lost, .. }: Restored) {
        self.holdings = Holdings { server: self.place.0, model: Some(store.id), step, lost: Some(lost) };
        (self.store, self.saved) = (Some(Arc::new(store)), Some(step));
    }

    pub fn holdings(&self) -> Holdings {
        self.holdings.clone()
    }

    /// What a worker is greeted with, once the servers are linked.
    pub fn welcome(&self) -> Option<Reply> {
        self.term.map(|term| Reply::Welcome { term, model: self.holdings.model })
    }

    fn store(&self) -> Result<&Store> {
        // A term may have begun without the model that this server had.
        let store = self.store.as_deref().filter(|store| Some(store.id) == self.holdings.model);
        store.ok_or_else(|| Error::misuse("no model has been declared"))
    }

    pub fn table(&self, index: usize) -> Result<&Table> {
        self.store()?.tables.get(index).ok_or_else(|| Error::misuse(format!("there is no table {index}")))
    }

    /// Memory for what follows a request, and how many ids and elements that is.
    pub fn make_room(&mut self, request: &Request) -> Result<(Payload, (usize, usize))> {
        request.check()?;
        let (ids, values) = match request {
            Request::Declare(model) => {
                (0, model.share(self.place.0, self.place.1).iter().map(ExactSizeIterator::len).sum())
            }
            Request::Push(_, contents) => self.store()?.measure(contents)?,
            &Request::Lookup { table, rows } => self.table(table)?.embedding.check_rows(rows).map(|()| (rows, 0))?,
            _ => (0, 0),
        };
        let mut payload = if values > 0 { self.spare.pop().unwrap_or_default() } else { Payload::default() };
        // The margin keeps pushes whose rows vary in number from needing new memory. Untouched, it costs none.
        let no_memory = |()| Error::new(ErrorKind::System, format!("there is no memory for {values} elements"));
        if payload.values.len() < values {
            payload.values = try_zeroed_vec(values + values / 8).map_err(no_memory)?;
        }
        if payload.ids.len() < ids {
            payload.ids = try_zeroed_vec(ids).map_err(no_memory)?;
        }
        Ok((payload, (ids, values)))
    }

    pub fn hold_model(&mut self, session: Session, model: Model, payload: Payload) {
        self.held.insert(session, Held::Model(model, payload));
    }

    /// Either promises that the push can be applied, or drops it.
    pub fn hold_push(&mut self, session: Session, contents: Contents, payload: Payload) -> Result<()> {
        let (push, store) = (Push { contents, payload }, self.store()?);
        let (used, mut bytes) = (store.table_bytes(), 0);
        for ((name, table), rows) in store.model.tables.keys().zip(&store.tables).zip(store.new_rows(&push)) {
            bytes += rows * table.row_bytes();
            let limit = match self.table_bytes.filter(|&limit| used + self.promised_bytes + bytes > limit) {
                _ if rows == 0 => continue,
                Some(limit) => format!("{} for all tables (--table-memory)", ByteSize(limit as u64)),
                None if table.len() + self.promised_bytes / table.row_bytes() + rows <= MAX_ROWS => continue,
                None => format!("{MAX_ROWS} rows"),
            };
            let (server, len) = (self.place.0, table.len());
            let problem = format!(
                "the table {name:?} is full: server {server} has {len} rows, and {rows} more would pass its limit of {limit}"
            );
            self.recycle(push.payload);
            return Err(Error::new(ErrorKind::Storage, problem));
        }
        self.promised_bytes += bytes;
        self.held.insert(session, Held::Push(push, bytes));
        Ok(())
    }

    pub fn pull(&mut self, session: Session, wanted: Wanted) {
        if self.term == Some(wanted.least.term) && wanted.least.step > self.holdings.step {
            return self.early_pulls.push((session, wanted));
        }
        if wanted.is_saved {
            // The leader has ordered that checkpoint, but a follower may not have heard yet.
            if self.place.0 > 0 {
                self.checkpoint_once();
            }
            self.queue.push_back(Work::Settle);
        }
        self.answer(session, Ok(Outcome::Applied));
    }

    /// The error is that of an order which no leader gives.
    pub fn obey(&mut self, order: Order) -> Result<()> {
        let impossible = |what| Error::new(ErrorKind::Mismatch, format!("server 0 has ordered {what}"));
        match order {
            Order::Begin(..) if self.term.is_some() => return Err(impossible("a term within a term")),
            Order::Initialize(_) if self.holdings.model.is_some() => return Err(impossible("a second model")),
            Order::Step(sessions) if sessions.is_empty() => return Err(impossible("a step without a push")),
            Order::Begin(version, model) => {
                let has_jumped = model.is_some() && version.step != self.holdings.step;
                self.term = Some(version.term);
                self.holdings = Holdings { server: self.place.0, model, step: version.step, lost: None };
                // The next count of lost updates must start from a step as the leader numbers them.
                if has_jumped {
                    self.checkpoint(None);
                }
            }
            Order::Initialize(session) => {
                let Some(Held::Model(model, payload)) = self.held.remove(&session) else {
                    return Err(impossible("a model that this server does not hold"));
                };
                (self.holdings.model, self.saved) = (Some(session), None);
                self.queue.push_back(Work::Initialize(session, model, payload));
            }
            Order::Step(sessions) => {
                let (mut pushes, mut promised_bytes) = (Vec::new(), 0);
                for (session, weight) in sessions {
                    let Some(Held::Push(push, bytes)) = self.held.remove(&session) else {
                        return Err(impossible("a step with a push that this server does not hold"));
                    };
                    pushes.push((push, weight));
                    promised_bytes += bytes;
                }
                self.holdings.step = self.holdings.step.saturating_add(1);
                let number = self.holdings.step;
                self.queue.push_back(Work::Step { pushes, promised_bytes, number });
                std::mem::take(&mut self.early_pulls).into_iter().for_each(|(session, it)| self.pull(session, it));
            }
            Order::Answer(session, outcome) => {
                self.forget(session);
                self.answer(session, outcome);
            }
            Order::Forget(session) => self.forget(session),
            Order::Checkpoint => self.checkpoint_once(),
            Order::Beat | Order::End | Order::Refused(_) => {}
        }
        Ok(())
    }

    fn checkpoint_once(&mut self) {
        if self.saved != Some(self.holdings.step) {
            self.checkpoint(None);
        }
    }

    pub fn checkpoint(&mut self, record: Option<Box<Record>>) {
        self.saved = Some(self.holdings.step);
        self.queue.push_back(Work::Checkpoint(self.holdings.step, record));
        // Training starts only once there is a checkpoint to go back to.
        self.queue.extend((self.holdings.step == 0).then_some(Work::Settle));
    }

    /// The term has ended, and with it every session.
    pub fn suspend(&mut self) {
        self.term = None;
        self.early_pulls.clear();
        while let Some(&session) = self.held.keys().next() {
            self.forget(session);
        }
    }

    fn answer(&mut self, session: Session, outcome: Result<Outcome>) {
        let version = Version { term: self.term.unwrap_or_default(), step: self.holdings.step };
        let reply = outcome.map_or_else(Reply::Failed, |outcome| Reply::Weights(version, outcome, self.holdings.model));
        self.queue.push_back(Work::Answer(session, reply));
    }

    fn forget(&mut self, session: Session) {
        match self.held.remove(&session) {
            Some(Held::Model(_, payload)) => self.recycle(payload),
            Some(Held::Push(push, bytes)) => {
                self.promised_bytes -= bytes;
                self.recycle(push.payload);
            }
            None => {}
        }
    }

    fn recycle(&mut self, payload: Payload) {
        if !payload.values.is_empty() {
            self.spare.push(payload);
        }
    }

    /// Whether [`work`](Self::work) has more to do at once.
    pub fn is_busy(&self) -> bool {
        self.step.is_some()
    }

    /// Works through the queue, until the next reply or until it must wait.
    pub fn next_reply(&mut self) -> Option<(Session, Reply)> {
        loop {
            let is_free = self.step.is_none() && self.writing.is_none();
            if !is_free && !matches!(self.queue.front()?, Work::Answer(..)) {
                return None;
            }
            match self.queue.pop_front()? {
                Work::Settle => {}
                Work::Answer(session, reply) => return Some((session, reply)),
                Work::Initialize(id, model, mut payload) => {
                    let share = model.share(self.place.0, self.place.1);
                    payload.values.truncate(share.iter().map(ExactSizeIterator::len).sum());
                    self.store = Some(Arc::new(Store::new(id, model, &share, payload.values)));
                }
                Work::Step { pushes, promised_bytes, number } => {
                    self.step = Some(Step::start(exclusive(&mut self.store), pushes, &mut self.scratch));
                    self.promised_bytes -= promised_bytes;
                    self.changes += 1;
                    self.disk.iter().for_each(|disk| disk.note_step(number));
                }
                Work::Checkpoint(step, record) => {
                    let Some((disk, store)) = self.disk.as_mut().zip(self.store.clone()) else { continue };
                    self.writing = Some(disk.write(store, step, record, self.control.clone()));
                }
            }
        }
    }

    /// Goes on with the step in progress by a segment, and notices the end of a checkpoint.
    pub fn work(&mut self) -> Result<()> {
        if self.step.as_mut().is_some_and(|step| step.advance(exclusive(&mut self.store), &mut self.scratch)) {
            self.step.take().into_iter().flat_map(Step::into_payloads).for_each(|payload| self.recycle(payload));
        }
        if let Some(outcome) = self.writing.as_mut().map(|it| it.outcome(Duration::ZERO)).transpose()?.flatten() {
            self.writing = None;
            if let Err(error) = outcome {
                os::warn(format_args!("{error}; training goes on"));
                self.saved = None;
            }
        }
        Ok(())
    }

    pub fn changes(&self) -> u64 {
        self.changes
    }

    /// The weights, as far as they have had this many changes, and whether that is all of them.
    pub fn weights_after(&self, changes: u64) -> (&[f32], bool) {
        let weights = self.store.as_ref().map_or(&[][..], |store| &store.weights);
        match self.step.as_ref().filter(|_| changes == self.changes) {
            Some(step) => (&weights[..step.done], false),
            None => (weights, true),
        }
    }

    /// Carries out what is ordered, and returns once a checkpoint has it all.
    pub fn close(&mut self, record: Option<Box<Record>>) -> Result<()> {
        // A failure so far is mended by the checkpoint that follows.
        if self.drain()?.is_err() || self.saved != Some(self.holdings.step) {
            self.checkpoint(record);
        }
        self.drain()?
    }

    fn drain(&mut self) -> Result<Result<()>> {
        let mut outcome = Ok(());
        while self.step.is_some() || self.writing.is_some() || !self.queue.is_empty() {
            outcome = outcome.and(self.wait_for_writer()?);
            self.work()?;
            self.next_reply();
        }
        Ok(outcome)
    }

    /// The outer error is that of a write which does not end, and the inner one that of a write which has failed.
    pub fn wait_for_writer(&mut self) -> Result<Result<()>> {
        let Some(mut writing) = self.writing.take() else { return Ok(Ok(())) };
        loop {
            if let Some(outcome) = writing.outcome(SLICE)? {
                return Ok(outcome);
            }
        }
    }
}

fn exclusive(store: &mut Option<Arc<Store>>) -> &mut Store {
    store.as_mut().and_then(Arc::get_mut).expect("a step comes after the model, and waits for any checkpoint")
}
