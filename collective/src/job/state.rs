//! What the threads of one rank share of a job, and how they end it.

use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Once, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::activity::{Activity, Blocked, Site};
use super::backlog::{Handles, Waits};
use super::blame;
use super::health::{Goodbye, lost, unreachable};
use super::history::History;
use super::purpose::{ChannelId, Purpose};
use super::roster::Roster;
use super::traffic::Traffic;
use crate::config::{Algorithm, Config, Token, TransportKind};
use crate::error::{Error, ErrorKind, Result};
use crate::net::Pass;
use crate::os::fork::Origin;
use crate::os::{self, Wakeup, readable};
use crate::rank::{Rank, RankSet};
use crate::tensor::{Arena, DType, Tensor};
use crate::timeline::{Station, Timeline};
use crate::transport::tcp::Connections;

/// How long a rank whose data link broke waits to learn why, since the peer may itself be reacting to a third rank.
pub(crate) const VERDICT: Duration = Duration::from_millis(500);

#[cfg(feature = "mpi")]
pub(super) type Mpi = Arc<crate::transport::mpi::Comm>;
#[cfg(not(feature = "mpi"))]
pub(super) type Mpi = std::convert::Infallible;

/// What the monitor thread and the job's users share.
pub(crate) struct JobState {
    pub rank: Rank,
    pub roster: Arc<Roster>,
    pub config: Config,
    /// Set if all ranks can use MPI.
    pub mpi: Option<Mpi>,
    /// False for a subset of the ranks that were launched, and for a job that only serves another.
    pub is_whole: bool,
    /// How many in-order calls this rank has finished. Its goodbye tells the others.
    pub calls: AtomicU64,
    /// How long one of them may wait with nothing moving.
    pub call_timeout: Mutex<Option<Duration>>,
    /// How many waits for another thread's call the thread that made the job is in.
    pub awaiters: AtomicUsize,
    /// The GPU that this rank uses, once it has used one.
    pub device: OnceLock<usize>,
    /// The program's choice until then, or in a subset the [`device_hint`](Self::device_hint) of its parent.
    pub preferred_device: Mutex<Option<usize>>,
    /// Where shared tensors come from. The data channel sets it, unless this rank shares memory with no other.
    pub arena: OnceLock<Arc<Arena>>,
    pub history: History,
    pub timeline: Arc<Timeline>,
    pub traffic: Traffic,
    pub waits: Waits,
    pub(super) handles: Arc<Handles<Self>>,
    /// Set by a stall, until the monitor has seen it.
    pub(super) has_stalled: AtomicBool,
    /// That of the thread that made the job.
    pub(super) activity: Arc<Activity>,
    pub(super) subsets: Mutex<Vec<Weak<JobState>>>,
    pub(super) parent: OnceLock<Weak<JobState>>,
    pub(super) origin: Origin,
    pub(super) token: Token,
    pub pass: Pass,
    pub connections: [Arc<Connections>; ChannelId::ALL.len()],
    /// The first cause. `alarm` is set with it, and never cleared.
    pub(super) failure: OnceLock<Error>,
    pub alarm: Wakeup,
    pub(super) departed: Mutex<Vec<Goodbye>>,
    pub(super) has_missed_peer: AtomicBool,
    pub(super) blaming: Once,
    pub(super) goodbye: OnceLock<u64>,
    pub(super) wake_monitor: Arc<Wakeup>,
}

impl JobState {
    /// Whether the job can go on.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if !self.origin.is_here() {
            return Err(Error::misuse("a forked child cannot take part in its parent's job"));
        }
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Whether data goes through MPI wherever shared memory does not carry it.
    pub fn uses_mpi(&self) -> bool {
        let Config { transport, algorithm, .. } = self.config;
        self.mpi.is_some()
            && (matches!(transport, TransportKind::Auto | TransportKind::Mpi)
                || algorithm == Algorithm::Mpi && self.is_whole)
    }

    /// The GPU of this rank or else its local rank in the whole job, for when it has to pick one.
    pub fn device_hint(&self) -> usize {
        let known = self.device.get().copied().or(*self.preferred_device.lock());
        known.unwrap_or_else(|| self.roster.topology(self.rank).local_rank)
    }

    pub fn is_inherited(&self) -> bool {
        !self.origin.is_here()
    }

    /// Ends the job on all ranks, and returns the first cause.
    pub fn fail(&self, error: Error) -> Error {
        #[cfg(feature = "mpi")]
        if self.mpi.is_some() {
            crate::transport::mpi::never_finalize();
        }
        let first = self.failure.get_or_init(|| error).clone();
        self.alarm.set();
        self.wake_monitor.set();
        self.note(&first);
        // A subset cannot tell a deadlock from a wait for outsiders, so it learns of one from the whole job. In an elastic
        // job it also ends with its generation.
        if first.kind() == ErrorKind::Stalled || self.config.master.is_some() {
            self.subsets.lock().iter().filter_map(Weak::upgrade).for_each(|subset| _ = subset.fail(first.clone()));
        }
        first
    }

    pub(super) fn include(self: &Arc<Self>, subset: &Arc<Self>) {
        _ = subset.parent.set(Arc::downgrade(self));
        *subset.preferred_device.lock() = Some(self.device_hint());
        let mut subsets = self.subsets.lock();
        subsets.retain(|subset| subset.strong_count() > 0);
        subsets.push(Arc::downgrade(subset));
    }

    /// Counts the thread that made the job as blocked, whichever thread is waiting.
    pub fn mark_blocked(&self, what: &'static str, is_refereed: bool) -> Blocked {
        self.activity.clone().block(Site { what, job: self.roster.tag(), is_refereed })
    }

    /// Whether a link of this rank has lately been in doubt, so that a wait may be no fault of the program.
    pub fn doubts_a_link(&self) -> bool {
        self.activity.was_excused_within(self.config.stall_timeout / 4)
    }

    /// Ends the job because of something that happened on this rank alone.
    pub fn fail_here(&self, error: Error) -> Error {
        let member = self.roster.member(self.rank);
        let error = Error::new(error.kind(), format!("{} {error}", member.describe()));
        self.fail(if error.kind() == ErrorKind::System { error.blaming(member.origin) } else { error })
    }

    /// Takes note of an error, which may have ended only one operation.
    pub fn note(&self, error: &Error) {
        self.has_missed_peer.fetch_or(matches!(error.kind(), ErrorKind::PeerLeft | ErrorKind::PeerLost), Relaxed);
        if error.kind() == ErrorKind::Stalled {
            self.has_stalled.store(true, Relaxed);
            self.wake_monitor.set();
        }
        // The launcher knows only its own numbers, and not those of a job that one of its ranks has started.
        let is_launched = self.is_whole && self.config.size == Some(self.roster.size());
        if let Some(culprit) = error.rank().map(Rank::new).filter(|&rank| is_launched && rank != self.rank) {
            self.blaming.call_once(|| blame::tell_launcher(culprit));
        }
        self.parent.get().and_then(Weak::upgrade).inspect(|parent| parent.note(error));
    }

    pub fn shared_tensor(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let arena = self.arena.get().filter(|arena| arena.can_lend());
        arena.map_or_else(|| Tensor::zeros(dtype, shape), |arena| Tensor::shared(arena, dtype, shape))
    }

    pub fn start_timeline(&self, path: &Path) -> Result<()> {
        self.check()?;
        let (own, first) = (self.roster.member(self.rank), self.roster.member(Rank(0)));
        let station = Station {
            rank: self.rank,
            size: self.roster.size(),
            title: own.describe(),
            address: first.address,
            pass: self.pass.at(Rank(0)),
            purpose: |number| Purpose::Timeline { number }.encode(),
            shares_clock: own.machine == first.machine,
        };
        self.timeline.start(path, station)
    }

    /// Whether an operation has failed for want of a rank, in a subset too.
    pub fn has_missed_peer(&self) -> bool {
        self.has_missed_peer.load(Relaxed)
    }

    pub fn fail_by_panic(&self) -> Error {
        let member = self.roster.member(self.rank);
        self.fail(Error::new(ErrorKind::Panicked, format!("{} panicked", member.describe())).blaming(member.origin))
    }

    /// Ends the job because this rank's program has met an error of its own.
    pub fn fail_by_program(&self, cause: &str) -> Error {
        self.fail(lost(&self.roster, self.rank, &format!("has failed with {cause}")))
    }

    /// Ends the job because this rank goes without the others' leave.
    pub fn abandon(&self) -> Error {
        self.fail(lost(&self.roster, self.rank, "exited while the others were too busy to let it go"))
    }

    /// The ranks that have said goodbye.
    pub fn departed(&self) -> RankSet {
        self.departed.lock().iter().map(|(rank, _)| *rank).collect()
    }

    /// Whether the job can go on, and no rank has left before finishing the in-order call number `call`.
    pub fn check_call(&self, call: u64) -> Result<()> {
        self.check()?;
        let absent = self.departed.lock().iter().min_by_key(|(_, calls)| *calls).copied();
        absent.filter(|(_, calls)| *calls < call).map_or(Ok(()), |(rank, _)| Err(self.roster.left(rank)))
    }

    /// The error for a link to `peer` that broke during the in-order call number `call`.
    pub fn explain(&self, peer: Rank, call: u64, cause: std::io::Error) -> Error {
        self.verdict(call).err().unwrap_or_else(|| self.fail(unreachable(&self.roster, self.rank, peer, cause)))
    }

    /// Like [`fail_here`](Self::fail_here), for an error that the loss of some rank may be behind.
    #[cfg(feature = "gpu")]
    pub fn explain_own(&self, error: Error) -> Error {
        self.verdict(0).err().unwrap_or_else(|| self.fail_here(error))
    }

    fn verdict(&self, call: u64) -> Result<()> {
        let deadline = Instant::now() + VERDICT;
        while Instant::now() < deadline {
            self.check_call(call)?;
            os::poll(&mut [readable(&self.alarm)], Some(VERDICT / 50));
        }
        Ok(())
    }
}
