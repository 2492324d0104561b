//! One rank's membership in one generation of a job, from its start to the goodbye.

pub(crate) mod activity;
pub(crate) mod backlog;
mod blame;
pub(crate) mod health;
mod history;
pub(crate) mod inspection;
mod oversight;
mod purpose;
mod roster;
pub(crate) mod start;
mod state;
mod traffic;
mod tree;

use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Once, OnceLock};
use std::thread::JoinHandle;

use parking_lot::Mutex;

use self::activity::Activity;
pub(crate) use self::activity::Blocked;
use self::backlog::{Handles, Waits};
pub use self::blame::Blame;
use self::health::monitor::Monitor;
pub(crate) use self::history::Entry;
use self::history::History;
use self::inspection::Reception;
pub use self::oversight::Oversight;
pub(crate) use self::purpose::ChannelId;
pub use self::roster::Topology;
pub(crate) use self::roster::{Member, Roster};
use self::start::admission::Admission;
pub use self::start::rendezvous::Rendezvous;
use self::state::Mpi;
pub(crate) use self::state::{JobState, VERDICT};
use self::traffic::Traffic;
pub(crate) use self::tree::Position;
use crate::config::Config;
use crate::error::{Context, Result};
use crate::net::{Pass, Socket, listen};
use crate::os::callbacks::Callbacks;
use crate::os::exit::{Finish, Presence, finish_at_exit};
use crate::os::fork::Origin;
use crate::os::{self, Wakeup};
use crate::rank::Rank;
use crate::timeline::Timeline;
use crate::transport::tcp::Connections;

/// Dropping it says goodbye.
pub(crate) struct Job {
    state: Arc<JobState>,
    monitor: Mutex<Option<JoinHandle<()>>>,
    /// Keeps a program that takes part in only one generation of an elastic job connected to the master.
    pub master_link: OnceLock<Arc<dyn Send + Sync>>,
    pub callbacks: Callbacks,
    presence: Presence,
}

impl Deref for Job {
    type Target = JobState;

    fn deref(&self) -> &JobState {
        &self.state
    }
}

impl Job {
    /// The first half of forming a job among some of this one's ranks. They must then exchange their entries.
    pub fn apply_for_subset(&self) -> Result<(Application, Vec<u8>)> {
        let mut member = self.roster.member(self.rank).clone();
        let listener;
        (listener, member.address) = listen((member.address.ip(), 0))?;
        #[cfg(feature = "mpi")]
        (member.mpi = self.mpi.as_ref().map(|comm| comm.fresh_endpoint()));
        let entry = (member, os::random().or_could_not("make a job id")?);
        Ok((Application(listener), postcard::to_stdvec(&entry).expect("a member serializes")))
    }

    /// `entries` are those of the subset's ranks, and this rank's is number `index`.
    pub fn subset(&self, application: Application, entries: &[&[u8]], index: usize) -> Result<Arc<Self>> {
        let entries: Result<Vec<(Member, [u8; 32])>, _> = entries.iter().map(|it| postcard::from_bytes(it)).collect();
        let (members, ids): (Vec<_>, Vec<_>) =
            entries.map_err(std::io::Error::other).or_could_not("read a subset")?.into_iter().unzip();
        let listener = (members.len() > 1).then_some(application.0);
        let roster = Roster::new(ids[0], self.roster.generation, members);
        let admission = Admission { roster, token: self.token.clone(), listener };
        let subset = Self::start(admission, Rank::new(index), self.config.clone(), self.mpi.as_ref().cloned(), false)?;
        self.state.include(&subset.state);
        Ok(subset)
    }

    pub fn start(
        admission: Admission,
        rank: Rank,
        config: Config,
        mpi: Option<Mpi>,
        is_whole: bool,
    ) -> Result<Arc<Self>> {
        Self::start_watched(admission, rank, config, mpi, is_whole, |_| ())
    }

    /// Returns once this rank's neighbours watch it, and it watches them. `watch` is called before any wait.
    pub(super) fn start_watched(
        admission: Admission,
        rank: Rank,
        config: Config,
        mpi: Option<Mpi>,
        is_whole: bool,
        watch: impl FnOnce(&Arc<JobState>),
    ) -> Result<Arc<Self>> {
        let Admission { roster, token, listener } = admission;
        let wake_monitor = Arc::new(Wakeup::new()?);
        let connections = || Connections::new(wake_monitor.clone()).map(Arc::new);
        let state = Arc::new(JobState {
            rank,
            pass: Pass::for_job(&token, &roster.id, roster.generation, format!("{:?}", config.shared()).as_bytes())
                .with_encryption_of(&config),
            roster: Arc::new(roster),
            config,
            mpi,
            is_whole,
            calls: AtomicU64::new(0),
            call_timeout: Mutex::default(),
            awaiters: 0.into(),
            device: OnceLock::new(),
            preferred_device: Mutex::default(),
            arena: OnceLock::new(),
            history: History::default(),
            timeline: Arc::new(Timeline::new()?),
            traffic: Traffic::default(),
            waits: Waits::default(),
            handles: Handles::of_this_process(),
            has_stalled: false.into(),
            activity: Activity::of_this_thread(),
            subsets: Mutex::default(),
            parent: OnceLock::new(),
            origin: Origin::here(),
            token,
            connections: [connections()?, connections()?, connections()?],
            failure: OnceLock::new(),
            alarm: Wakeup::new()?,
            departed: Mutex::default(),
            has_missed_peer: false.into(),
            blaming: Once::new(),
            goodbye: OnceLock::new(),
            wake_monitor,
        });
        watch(&state);
        let (starting, started) = crossbeam::channel::bounded(0);
        let (reception, own) = (Reception::new(state.clone()), state.clone());
        let monitor = match listener {
            Some(listener) => {
                let monitor = Monitor::new(state.clone(), listener, reception, starting);
                Some(os::spawn("sirtaki-health", move || {
                    _ = catch_unwind(AssertUnwindSafe(|| monitor.run())).map_err(|_| own.fail_by_panic());
                })?)
            }
            None => {
                drop(starting);
                os::spawn("sirtaki-inspect", move || reception.run_alone()).ok()
            }
        };
        state.handles.add(state.clone());
        let (master_link, callbacks, presence) = Default::default();
        let job = Arc::new(Self { state, monitor: Mutex::new(monitor), master_link, callbacks, presence });
        finish_at_exit(&job, &job.presence);
        // The monitor sends nothing. It hangs up when its links are open, or the peer timeout has failed the job.
        _ = started.recv();
        job.check()?;
        if let Some(path) = job.config.timeline.as_ref().filter(|_| is_whole) {
            // A process's later handles, and an elastic job's later generations, each get a file.
            let extension = format!("{}.{}", job.roster.generation, path.extension().unwrap_or_default().display());
            let numbered = path.with_extension(extension.trim_end_matches('.'));
            let path = if job.roster.generation == 0 { path } else { &numbered };
            job.start_timeline(path).map_err(|error| job.fail_here(error))?;
        }
        Ok(job)
    }
}

/// The listener that a rank will have in a subset.
pub(crate) struct Application(Socket);

impl Finish for Job {
    /// The monitor bounds this wait: each of its own ends within the peer timeout.
    fn finish(&self) {
        if std::thread::panicking() {
            self.fail_by_panic();
        }
        self.timeline.stop();
        self.goodbye.get_or_init(|| self.calls.load(Relaxed));
        self.wake_monitor.set();
        _ = self.monitor.lock().take().map(JoinHandle::join);
        self.handles.remove(&self.state);
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if self.is_inherited() {
            std::mem::forget((self.monitor.get_mut().take(), std::mem::take(&mut self.callbacks)));
        } else {
            self.finish();
        }
    }
}
