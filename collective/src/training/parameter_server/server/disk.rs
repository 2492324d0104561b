//! One server's checkpoints, which are written straight from its store and become its store again with no copy.

use std::fs::{File, TryLockError};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::Control;
use crate::error::{Error, ErrorKind, Result};
use crate::membership::SLICE;
use crate::os;
use crate::tensor::{Element, View};
use crate::training::parameter_server::Model;
use crate::training::parameter_server::leader::Record;
use crate::training::parameter_server::message::ModelId;
use crate::training::parameter_server::store::Store;
use crate::training::{Checkpoints, Snapshot};

const FORMAT: u32 = 1;

/// A disk that is slower than this counts as stuck.
const LEAST_BYTES_A_SECOND: usize = 1 << 20;
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

pub(super) struct Disk {
    path: PathBuf,
    place: (usize, usize),
    checkpoints: Arc<Checkpoints>,
    /// That of the last checkpoint. Steps would not do, because they go back when the leader does.
    number: u64,
    /// Has the number of the last step, so that a restart can tell how many it lost. Its lock guards the folder.
    last_step: File,
    timeout: Duration,
}

/// A checkpoint that another thread is writing.
pub(super) struct Writing {
    result: Receiver<Result<()>>,
    path: PathBuf,
    start: Instant,
    timeout: Duration,
    warnings: u32,
}

pub(super) struct Restored {
    pub store: Store,
    pub step: u64,
    pub lost: u64,
    /// Empty for a follower.
    pub record: Record,
}

/// All of a checkpoint but its tensors.
#[derive(Serialize, Deserialize)]
struct Summary {
    server: usize,
    servers: usize,
    step: u64,
    id: ModelId,
    model: Model,
    /// How many steps each variable has taken, and then each table.
    steps: Vec<u64>,
    record: Option<Box<Record>>,
}

impl Disk {
    /// Waits for a server that is being replaced to finish its last checkpoint.
    pub fn open(folder: &Path, place: (usize, usize), timeout: Duration) -> Result<Self> {
        let path = folder.join(format!("server-{}", place.0));
        let checkpoints = Arc::new(Checkpoints::new(&path)?.keep(2));
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path.join("last-step"));
        let last_step = file.map_err(|cause| storage(&path, cause))?;
        let start = Instant::now();
        // Some network file systems have no locks.
        for attempt in (0..).take_while(|_| matches!(last_step.try_lock(), Err(TryLockError::WouldBlock))) {
            if start.elapsed() >= timeout {
                return Err(storage(&path, "another server is using it"));
            } else if attempt == 10 {
                os::warn(format_args!("waiting for another server to let go of {}", path.display()));
            }
            std::thread::sleep(SLICE);
        }
        Ok(Self { path, place, checkpoints, number: 0, last_step, timeout })
    }

    pub fn note_step(&self, step: u64) {
        // Only the count in a message depends on it.
        _ = self.last_step.write_all_at(format!("{step:20}\n").as_bytes(), 0);
    }

    pub fn restore(&mut self) -> Result<Option<Restored>> {
        let Some((number, snapshot)) = self.checkpoints.latest()? else { return Ok(None) };
        let mut restored = load(snapshot, self.place).map_err(|cause| storage(&self.path, cause))?;
        let last_step = std::io::read_to_string(&self.last_step).ok().and_then(|text| text.trim().parse::<u64>().ok());
        restored.lost = last_step.unwrap_or(0).saturating_sub(restored.step);
        self.number = number;
        self.note_step(restored.step);
        Ok(Some(restored))
    }

    /// Has another thread write a checkpoint. It lets go of the store before it gives its result.
    pub fn write(
        &mut self,
        store: Arc<Store>,
        step: u64,
        record: Option<Box<Record>>,
        control: Arc<Control>,
    ) -> Writing {
        self.number += 1;
        self.note_step(step);
        let (checkpoints, number, (server, servers)) = (self.checkpoints.clone(), self.number, self.place);
        let steps = store.parts.iter().map(|it| it.steps).chain(store.tables.iter().map(|it| it.steps)).collect();
        let summary = Summary { server, servers, step, id: store.id, model: store.model.clone(), steps, record };
        let seconds = store.bytes() / LEAST_BYTES_A_SECOND;
        let (sender, receiver) = channel();
        let result = sender.clone();
        let started = os::spawn("sirtaki-checkpoint", move || {
            let outcome = save(&checkpoints, number, &store, &summary);
            drop(store);
            _ = result.send(outcome);
            control.wake.set();
        });
        _ = started.map_err(|error| sender.send(Err(error)));
        let timeout = self.timeout + Duration::from_secs(seconds as u64);
        Writing { result: receiver, path: self.path.clone(), start: Instant::now(), timeout, warnings: 0 }
    }
}

impl Writing {
    /// Its result, if it has one within `wait`. It is an error if the disk is stuck.
    pub fn outcome(&mut self, wait: Duration) -> Result<Option<Result<()>>> {
        match (self.result.recv_timeout(wait), self.start.elapsed()) {
            (Ok(outcome), _) => return Ok(Some(outcome)),
            (Err(RecvTimeoutError::Disconnected), _) => return Err(storage(&self.path, "their writer has panicked")),
            (_, time) if time >= self.timeout => {
                return Err(storage(&self.path, format_args!("writing one has not ended in {:?}", self.timeout)));
            }
            (_, time) if time >= WARNING_INTERVAL * (self.warnings + 1) => {
                self.warnings += 1;
                os::warn(format_args!("a checkpoint in {} has taken {} s so far", self.path.display(), time.as_secs()));
            }
            _ => {}
        }
        Ok(None)
    }
}

fn storage(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Storage, format!("could not use the checkpoints in {}: {cause}", path.display()))
}

fn save(checkpoints: &Checkpoints, number: u64, store: &Store, summary: &Summary) -> Result<()> {
    let mut views = vec![("weights".to_owned(), View::new(&store.weights))];
    for (name, part) in store.model.variables.keys().zip(&store.parts) {
        views.extend(part.state.iter().enumerate().map(|(i, plane)| (format!("state/{i}/{name}"), View::new(plane))));
    }
    for (name, table) in store.model.tables.keys().zip(&store.tables) {
        let (ids, chunks) = table.contents();
        views.push((format!("ids/{name}"), View::new(ids)));
        for (i, chunk) in chunks.iter().enumerate() {
            let shape = [chunk.len() / table.row_len(), table.row_len()];
            views.push((format!("rows/{i}/{name}"), View::new(chunk).with_shape(&shape)?));
        }
    }
    let mut values = Snapshot::new();
    values.insert_value("server_format", &FORMAT)?;
    values.insert_value("server", summary)?;
    checkpoints.write_borrowed(number, &views, &values)
}

fn load(mut snapshot: Snapshot, place: (usize, usize)) -> Result<Restored> {
    let format: u32 = snapshot.value("server_format")?;
    if format > FORMAT {
        return Err(Error::misuse(format!("they have format {format}, and this Sirtaki reads up to {FORMAT}")));
    }
    let Summary { server, servers, step, id, model, steps, record } = snapshot.value("server")?;
    if (server, servers) != place {
        let (ours, all) = place;
        return Err(Error::misuse(format!("they are of server {server} of {servers}, and this is {ours} of {all}")));
    }
    model.check()?;
    let share = model.share(server, servers);
    let weights = take(&mut snapshot, "weights", Some(share.iter().map(ExactSizeIterator::len).sum()))?;
    let mut store = Store::new(id, model, &share, weights);
    let mut steps = steps.into_iter();
    for ((name, part), steps) in store.model.variables.keys().zip(&mut store.parts).zip(steps.by_ref()) {
        part.steps = steps;
        for (i, plane) in part.state.iter_mut().enumerate() {
            *plane = take(&mut snapshot, &format!("state/{i}/{name}"), Some(plane.len()))?;
        }
    }
    for ((name, table), steps) in store.model.tables.keys().zip(&mut store.tables).zip(steps) {
        table.steps = steps;
        let ids = take(&mut snapshot, &format!("ids/{name}"), None)?;
        table.restore(ids, |i, len| take(&mut snapshot, &format!("rows/{i}/{name}"), Some(len)))?;
    }
    Ok(Restored { store, step, lost: 0, record: record.map(|record| *record).unwrap_or_default() })
}

fn take<T: Element>(snapshot: &mut Snapshot, name: &str, len: Option<usize>) -> Result<Vec<T>> {
    let tensor = snapshot.tensors.remove(name).ok_or_else(|| Error::misuse(format!("{name:?} is missing")))?;
    let values = tensor.into_vec()?;
    match len.filter(|&len| len != values.len()) {
        Some(len) => Err(Error::misuse(format!("{name:?} has {} elements, not {len}", values.len()))),
        None => Ok(values),
    }
}
