//! What workers, servers and observers say to each other.
//!
//! Each connection starts with a [`Hello`]. A worker then has one [`Request`] open at a time. Elements and ids follow
//! their message raw.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::event::{Evaluation, Event, Progress};
use super::model::Model;
use super::optimizer::Optimizer;
use crate::error::{Error, Result};

const MAX_BATCH_LEN: usize = 1 << 20;
const MAX_METRICS: usize = 64;
const MAX_METRIC_NAME_BYTES: usize = 256;

/// One worker's connections to all servers. When any of them breaks, the worker starts a new session.
pub(super) type Session = u64;

/// Tells one declared model from another, and so one job's checkpoints from another's.
pub(super) type ModelId = u64;

/// Which weights these are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Version {
    /// Drawn anew whenever the servers have linked up. All sessions end with their term, and no gradient of one term's
    /// weights is applied in another, so no push is applied twice whatever a restarted server has forgotten.
    pub term: u64,
    pub step: u64,
}

/// What became of a push.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Outcome {
    /// It is part of a step.
    Applied,
    /// It was dropped, because the model has moved on or must stand still for an evaluation. Samples that the servers
    /// had handed out for it will be handed out again.
    Stale,
}

/// What a worker is to do next.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Task {
    /// [Push](super::Client::push) the gradient of the mean loss of these samples.
    #[non_exhaustive]
    Train {
        /// Their numbers.
        samples: Vec<usize>,
        /// How many epochs are finished.
        epoch: u64,
        /// The part of the whole job that is done, from 0 to 1.
        progress: f64,
    },
    /// [Report](super::Client::report) how the model does on these evaluation samples.
    #[non_exhaustive]
    Evaluate {
        /// Their numbers.
        samples: Range<usize>,
    },
}

#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    /// The index of the server that the caller means to call, and the number of servers.
    pub callee: (usize, usize),
    pub caller: Caller,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Caller {
    Worker(Session, Identity),
    Follower(Holdings),
    /// Sends `()` now and then, and gets [`News`].
    Observer,
    /// The heartbeat of a worker: an observer that gets no events.
    Pulse(Identity),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Identity {
    /// The same in all of a worker's sessions.
    pub id: u64,
    pub name: String,
    pub is_evaluator: bool,
}

/// What a server has when it links up.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Holdings {
    pub server: usize,
    pub model: Option<ModelId>,
    pub step: u64,
    /// The updates that it lost, if it has resumed from a checkpoint and not been part of a term since.
    pub lost: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// The server's share of the initial values follows.
    Declare(Model),
    /// The ids follow, then the server's share of each dense gradient, then the rows.
    Push(Stamp, Contents),
    Pull(Wanted),
    /// The ids follow.
    Lookup {
        table: usize,
        rows: usize,
    },
    /// Only the leader takes this and the following ones.
    NextTask {
        batch_len: usize,
        basis: Version,
    },
    Report(Vec<(String, f64)>),
    Finish,
}

impl Request {
    /// Checks the limits that do not depend on the servers' model. Both ends do.
    pub fn check(&self) -> Result<()> {
        match self {
            Self::Declare(model) => model.check(),
            Self::NextTask { batch_len, .. } if !(1..=MAX_BATCH_LEN).contains(batch_len) => {
                Err(Error::misuse(format!("a batch has from 1 to {MAX_BATCH_LEN} samples, not {batch_len}")))
            }
            Self::Report(metrics)
                if metrics.len() > MAX_METRICS
                    || metrics.iter().any(|(name, _)| name.len() > MAX_METRIC_NAME_BYTES) =>
            {
                let limits = format!("{MAX_METRICS} metrics, with names of up to {MAX_METRIC_NAME_BYTES} bytes");
                Err(Error::misuse(format!("an evaluation has at most {limits}")))
            }
            _ => Ok(()),
        }
    }
}

/// The weights that a pull waits for.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Wanted {
    pub least: Version,
    /// Whether they must be in a checkpoint, as a job's final ones must.
    pub is_saved: bool,
}

/// What the leader needs to know of a push.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Stamp {
    /// Counts the worker's pushes. One that is sent again has the same number.
    pub number: u64,
    /// The weights that it is a gradient of.
    pub basis: Version,
    /// Whether it is the gradient of a [`Task::Train`].
    pub has_batch: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Contents {
    pub optimizers: Vec<Optimizer>,
    /// Whether each variable has a gradient.
    pub variables: Vec<bool>,
    /// For each table that has a gradient, how many rows of it are for this server.
    pub tables: Vec<Option<usize>>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Reply {
    /// The server is alive, and the reply is still to come.
    Beat,
    Welcome {
        term: u64,
        model: Option<ModelId>,
    },
    /// The server's share of the weights follows.
    Weights(Version, Outcome, Option<ModelId>),
    /// The rows follow.
    Rows,
    /// The weights must be pulled first if a version is given.
    Task(Task, Option<Version>),
    Finished {
        version: Version,
        is_first: bool,
        evaluation: Option<Evaluation>,
    },
    Noted,
    Failed(Error),
}

/// From the leader to every server, itself included.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Order {
    Beat,
    /// All servers are linked, and workers may come.
    Begin(Version, Option<ModelId>),
    /// This session's declaration becomes the model, whose id is the session's.
    Initialize(Session),
    /// Take a step with the sum of these sessions' pushes, each times its weight.
    Step(Vec<(Session, f32)>),
    /// Drop what is still held for the session, and send it the weights or the error.
    Answer(Session, Result<Outcome>),
    /// The session has ended.
    Forget(Session),
    Checkpoint,
    /// The job is over.
    End,
    /// The leader will not link with this server.
    Refused(Error),
}

/// From a follower to the leader.
#[derive(Serialize, Deserialize)]
pub(super) enum Report {
    Beat,
    /// All of the session's declaration or push has arrived, and this is whether the server can apply it.
    Held(Session, Result<()>),
}

/// From the leader to an observer.
#[derive(Serialize, Deserialize)]
pub(super) enum News {
    /// The answer to each of its beats.
    Beat(Progress),
    Event(Event),
}
