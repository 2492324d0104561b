//! Holds what workers have sent until the leader decides, and carries out the leader's orders in their order.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};

use bytemuck::allocation::try_zeroed_vec;
use bytesize::ByteSize;

use super::Control;
use super::disk::{Disk, Restored};
use crate::error::{Error, ErrorKind, Result};
use crate::os;
use crate::training::parameter_server::Model;
use crate::training::parameter_server::leader::Record;
use crate::training::parameter_server::message::{
    Contents, Holdings, ModelId, Order, Outcome, Reply, Request, Session, Version,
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
    early_pulls: Vec<(Session, u64)>,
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
    writing: Option<Receiver<Result<()>>>,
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
    Step { pushes: Vec<(Push, f32)>, promised_bytes: usize, number: u64 },
    Answer(Session, Reply),
    Checkpoint(u64, Option<Box<Record>>),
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
        self.store.as_deref().ok_or_else(|| Error::misuse("no model has been declared"))
    }

    pub fn table(&self, index: usize) -> Result<&Table> {
        self.store()?.tables.get(index).ok_or_else(|| Error::misuse(format!("there is no table {index}")))
    }

    /// Memory for what follows a request, and how many ids and elements that is.
    pub fn make_room(&mut self, request: &Request) -> Result<(Payload, (usize, usize))> {
        let (ids, values) = match request {
            Request::Declare(model) => {
                model.check()?;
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
        payload.ids.resize(ids, 0);
        Ok((payload, (ids, values)))
    }

    pub fn hold_model(&mut self, session: Session, model: Model, payload: Payload) {
        self.held.insert(session, Held::Model(model, payload));
    }

    /// Either promises that the push can be applied, or drops it.
    pub fn hold_push(&mut self, session: Session, contents: Contents, payload: Payload) -> Result<()> {
        let (push, store) = (Push { contents, payload }, self.store()?);
        let mut bytes = 0;
        let used: usize = store.tables.iter().map(|table| table.len() * table.row_bytes()).sum();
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

    pub fn pull(&mut self, session: Session, least: Version) {
        if self.term == Some(least.term) && least.step > self.holdings.step {
            self.early_pulls.push((session, least.step));
        } else {
            self.answer(session, Ok(Outcome::Applied));
        }
    }

    pub fn obey(&mut self, order: Order) {
        match order {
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
                    unreachable!("the leader initializes only with what every server holds")
                };
                self.holdings.model = Some(session);
                self.queue.push_back(Work::Initialize(session, model, payload));
            }
            Order::Step(sessions) => {
                let (mut pushes, mut promised_bytes) = (Vec::new(), 0);
                for (session, weight) in sessions {
                    let Some(Held::Push(push, bytes)) = self.held.remove(&session) else {
                        unreachable!("the leader steps only with what every server holds")
                    };
                    pushes.push((push, weight));
                    promised_bytes += bytes;
                }
                self.holdings.step += 1;
                let number = self.holdings.step;
                self.queue.push_back(Work::Step { pushes, promised_bytes, number });
                let due: Vec<_> = self.early_pulls.extract_if(.., |(_, step)| *step <= number).collect();
                due.into_iter().for_each(|(session, _)| self.answer(session, Ok(Outcome::Applied)));
            }
            Order::Answer(session, outcome) => {
                self.forget(session);
                self.answer(session, outcome);
            }
            Order::Forget(session) => self.forget(session),
            Order::Checkpoint => self.checkpoint(None),
            Order::Beat | Order::End | Order::Refused(_) => {}
        }
    }

    pub fn checkpoint(&mut self, record: Option<Box<Record>>) {
        self.saved = Some(self.holdings.step);
        self.queue.push_back(Work::Checkpoint(self.holdings.step, record));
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
            let may_start = match self.queue.front()? {
                // Training starts only once there is a checkpoint to go back to.
                Work::Answer(_, Reply::Weights(version, ..)) => version.step > 0 || self.writing.is_none(),
                Work::Answer(..) => true,
                _ => is_free,
            };
            match may_start.then(|| self.queue.pop_front())?? {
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
    pub fn work(&mut self) {
        if self.step.as_mut().is_some_and(|step| step.advance(exclusive(&mut self.store), &mut self.scratch)) {
            self.step.take().into_iter().flat_map(Step::into_payloads).for_each(|payload| self.recycle(payload));
        }
        match self.writing.as_ref().map(Receiver::try_recv) {
            None | Some(Err(TryRecvError::Empty)) => return,
            Some(Ok(Err(error))) => {
                os::warn(format_args!("{error}; training goes on"));
                self.saved = None;
            }
            Some(_) => {}
        }
        self.writing = None;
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
        if self.drain().is_err() || self.saved != Some(self.holdings.step) {
            self.checkpoint(record);
        }
        self.drain()
    }

    fn drain(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        while self.step.is_some() || self.writing.is_some() || !self.queue.is_empty() {
            outcome = outcome.and(self.wait_for_writer());
            self.work();
            self.next_reply();
        }
        outcome
    }

    pub fn wait_for_writer(&mut self) -> Result<()> {
        self.writing.take().and_then(|writing| writing.recv().ok()).unwrap_or(Ok(()))
    }
}

fn exclusive(store: &mut Option<Arc<Store>>) -> &mut Store {
    store.as_mut().and_then(Arc::get_mut).expect("a step comes after the model, and waits for any checkpoint")
}
