//! A private set of links to all ranks of a job, and the one place where a rank waits for them.
//!
//! Every wait also watches the job's health, which is why no algorithm can hang.

mod host_memory;
mod nudge;
mod placement;
mod resume;

use std::io::{self, IoSlice, IoSliceMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

pub(crate) use self::nudge::Nudge;
use self::placement::Placement;
pub(crate) use self::resume::Halt;
use self::resume::Resume;
use crate::config::TransportKind;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::job::activity::{Activity, Blocked, Site};
use crate::job::health::connector::silence;
use crate::job::health::unreachable;
use crate::job::{ChannelId, Job};
use crate::os::{self, readable};
use crate::rank::Rank;
use crate::transport::Transport;
use crate::transport::shm::{Board, Geometry, Loans, Pipes};
use crate::transport::tcp::Tcp;

/// A wait spins for this long, unless ranks outnumber processors...
const SPIN: Duration = Duration::from_micros(5);
/// ...then yields the processor between looks until this much time has passed, and then sleeps.
const YIELD: Duration = Duration::from_micros(300);
/// The same for a channel that [is patient](Channel::is_patient).
const PATIENT_YIELD: Duration = Duration::from_millis(2);
/// A yield that takes this long has given a whole time slice to a thread that computes. Waits then go straight to sleep
/// for a while, since a thread that is woken gets the processor back at once.
const HOGGED: Duration = Duration::from_millis(1);
/// How much of that while crowded ranks let pass. The thread is then often just a peer, and sleeping makes each of their
/// turns several times as long.
const CROWDED_TOLERANCE: Duration = Duration::from_millis(100);
/// Spins between two looks at the clock.
const SPINS_PER_CLOCK: u32 = 32;
/// The longest sleep in an in-order call, since a rank that leaves wakes nobody.
const DEPARTURE_CHECK: Duration = Duration::from_millis(100);

/// What the pipes of one rank may take up together.
const PIPES_BYTES: usize = 8 << 20;

/// How far the present wait has come.
#[derive(Default)]
struct Wait {
    spins: u32,
    since: Option<Instant>,
    is_armed: bool,
    warnings: u32,
    /// Whether the job's traffic says that it is under way.
    is_reported: bool,
    blocked: Option<Blocked>,
    /// Of the program's thread, while that waits for this one.
    awaiter_blocked: Option<Blocked>,
}

pub(crate) struct Channel {
    /// First, so that the goodbye is said before any link closes.
    pub job: Arc<Job>,
    id: ChannelId,
    local: Option<Pipes>,
    remote: Option<Box<dyn Transport>>,
    boards: Option<[Board; 2]>,
    loans: Option<Loans>,
    /// Whether this machine has more ranks than processors, so that spinning keeps a peer from running.
    pub is_crowded: bool,
    /// Each hogged yield moves this on by ten times its length.
    hogged_until: Instant,
    placement: Placement,
    /// Whether waits put off sleeping for longer.
    pub is_patient: bool,
    wait: Wait,
    pub resume: Resume,
    /// The number of the in-order call under way, from 1. It stays 0 if the ranks leave by agreement instead.
    pub call: u64,
    /// What this channel is being used for, in reports.
    pub task: &'static str,
    /// Asked during a long wait whether the program gives up, which ends the job.
    pub should_give_up: Option<Box<dyn FnMut() -> bool + Send>>,
}

impl Channel {
    /// All ranks must open the same channels in the same order.
    pub fn open(job: &Arc<Job>, id: ChannelId) -> Result<Self> {
        let (roster, segment_bytes) = (&job.roster, job.config.segment_bytes);
        let neighbours = roster.neighbours(job.rank);
        let mut channel = Self {
            job: job.clone(),
            id,
            local: None,
            remote: None,
            boards: None,
            loans: None,
            is_crowded: roster.is_crowded(job.rank),
            hogged_until: Instant::now(),
            placement: Placement::new(roster, job.rank),
            is_patient: false,
            wait: Wait::default(),
            resume: Resume::default(),
            call: 0,
            task: "a World's operation",
            should_give_up: None,
        };
        let shares_memory = Self::shares_memory(job, id);
        if shares_memory && neighbours.len() > 1 {
            let seats = neighbours.len();
            let pipe_bytes = (segment_bytes / 2).min(PIPES_BYTES / 2 / seats.next_power_of_two());
            let geometry = match id {
                ChannelId::Data => Geometry {
                    seats,
                    // Among crowded ranks each turn costs a round of thread switches.
                    slot_bytes: (segment_bytes / if channel.is_crowded { 1 } else { 2 })
                        .max(256 * seats.next_power_of_two()),
                    pipe_bytes,
                },
                ChannelId::Negotiation => Geometry { seats, slot_bytes: 0, pipe_bytes: segment_bytes / 16 },
                ChannelId::Messages => Geometry { seats, slot_bytes: 0, pipe_bytes },
            };
            let region;
            (region, channel.loans) = host_memory::share(job, id, geometry)?;
            channel.loans.iter().for_each(|loans| _ = job.arena.set(loans.lender.arena.clone()));
            channel.boards = Some(Board::pair(&region));
            channel.local = Some(Pipes::new(region, neighbours.to_vec()));
        }
        if roster.size() > if shares_memory { neighbours.len() } else { 1 } {
            channel.remote = Some(Self::remote_transport(job, id));
        }
        Ok(channel)
    }

    /// Whether the ranks of each host talk through shared memory.
    pub fn shares_memory(job: &Job, id: ChannelId) -> bool {
        match job.config.transport {
            TransportKind::Auto | TransportKind::SharedMemoryAndTcp => true,
            TransportKind::Tcp => false,
            TransportKind::Mpi => id != ChannelId::Data,
        }
    }

    fn remote_transport(job: &Job, id: ChannelId) -> Box<dyn Transport> {
        #[cfg(test)]
        if let Some(network) = &job.config.in_process {
            return Box::new(network.join([&job.roster.id[..], &[id as u8]].concat(), job.rank));
        }
        // The other channels never use MPI, in which a rank that only listens could not sleep.
        #[cfg(feature = "mpi")]
        if let (Some(comm), ChannelId::Data, TransportKind::Auto | TransportKind::Mpi) =
            (&job.mpi, id, job.config.transport)
        {
            let endpoints = job.roster.members.iter().filter_map(|member| member.mpi).collect();
            return Box::new(crate::transport::mpi::Streams::new(
                comm.clone(),
                job.rank,
                endpoints,
                job.config.segment_bytes,
            ));
        }
        Box::new(Tcp::new(job.rank, job.connections[id as usize].clone()))
    }

    /// The board of the whole host, or the one for a part of it.
    #[inline]
    pub fn board(&mut self, is_whole_host: bool) -> &mut Board {
        &mut self.boards.as_mut().expect("ranks that share a host have boards")[usize::from(!is_whole_host)]
    }

    pub fn board_and_loans(&mut self, is_whole_host: bool) -> (&mut Board, &mut Loans) {
        let (boards, loans) = self.boards.as_mut().zip(self.loans.as_mut()).expect("ranks that share a host have both");
        (&mut boards[usize::from(!is_whole_host)], loans)
    }

    /// For a collective that was paused, and will not be taken up again.
    pub fn take_back_loans(&self) {
        self.loans.iter().for_each(|loans| loans.lender.take_back());
    }

    /// See [`Transport::send`]. Call [`flush`](Self::flush) before an operation ends.
    pub fn send(&mut self, to: Rank, bytes: &[IoSlice<'_>]) -> Result<usize> {
        self.transfer(to, |transport| transport.send(to, bytes)).map_err(|cause| self.job.explain(to, self.call, cause))
    }

    /// Like `send`, but a broken link takes everything, for a peer whose last message may say that it has left.
    pub fn send_or_discard(&mut self, to: Rank, bytes: &[IoSlice<'_>]) -> usize {
        self.transfer(to, |transport| transport.send(to, bytes))
            .unwrap_or_else(|_| bytes.iter().map(|it| it.len()).sum())
    }

    /// See [`Transport::recv`].
    pub fn recv(&mut self, from: Rank, bytes: &mut [IoSliceMut<'_>], coming: usize) -> Result<usize> {
        self.transfer(from, |transport| transport.recv(from, bytes, coming)).map_err(|cause| self.broken(from, cause))
    }

    pub fn is_socket(&mut self, peer: Rank) -> bool {
        self.transport(peer).is_socket()
    }

    /// See [`Transport::is_copied_by_kernel`].
    pub fn is_copied_by_kernel(&mut self, from: Rank) -> bool {
        self.transport(from).is_copied_by_kernel(from)
    }

    /// The error for a link that cannot be used any more.
    pub fn broken(&self, peer: Rank, cause: io::Error) -> Error {
        if cause.kind() != io::ErrorKind::TimedOut {
            return self.job.explain(peer, self.call, cause);
        }
        // On a link that had nothing to carry, the kernel's keep-alive gives up before the monitor does. That is no
        // reaction to another failure, and the peer, which sees only a reset, is now waiting to hear of it.
        let silent = || unreachable(&self.job.roster, self.job.rank, peer, silence(self.id, &self.job.config));
        self.job.check_call(self.call).err().unwrap_or_else(|| self.job.fail(silent()))
    }

    /// Uses the link to `peer`, and leaves it to the caller what an error means.
    #[inline]
    pub fn transfer(
        &mut self,
        peer: Rank,
        transfer: impl FnOnce(&mut dyn Transport) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let moved = transfer(self.transport(peer))?;
        if moved > 0 {
            self.progress();
        }
        Ok(moved)
    }

    #[inline]
    fn transport(&mut self, peer: Rank) -> &mut dyn Transport {
        let roster = &self.job.roster;
        match (&mut self.local, &mut self.remote) {
            (Some(local), _) if roster.host(peer) == roster.host(self.job.rank) => local,
            (_, remote) => remote.as_deref_mut().expect("every peer has a transport"),
        }
    }

    /// Waits until all that was sent will arrive without this rank's help.
    #[inline]
    pub fn flush(&mut self) -> Result<()> {
        self.wait_until(Self::push)
    }

    /// One attempt at [`flush`](Self::flush).
    #[inline]
    pub fn push(&mut self) -> Result<bool> {
        let Some(remote) = &mut self.remote else { return Ok(true) };
        remote.flush().or_could_not("send").map_err(|error| self.job.fail_here(error))
    }

    /// Like [`wait_until`](Self::wait_until), as a step of a collective that can be paused. See [`Resume`].
    #[inline]
    pub fn step(&mut self, attempt: impl FnMut(&mut Self) -> Result<bool>) -> Result<(), Halt> {
        if self.resume.reach() {
            if !self.wait_before(self.resume.pause_at, attempt)? {
                self.resume.is_paused = true;
                return Err(Halt::Paused);
            }
            self.resume.finish_step();
        }
        Ok(())
    }

    /// A [`step`](Self::step) that never waits.
    #[inline]
    pub fn quick_step(&mut self, work: impl FnOnce(&mut Self)) {
        if self.resume.reach() {
            work(self);
            self.resume.finish_step();
        }
    }

    /// Calls `attempt` until it returns true. It must try everything that it waits for each time.
    #[inline]
    pub fn wait_until(&mut self, attempt: impl FnMut(&mut Self) -> Result<bool>) -> Result<()> {
        self.wait_before(None, attempt).map(drop)
    }

    /// Returns false at `deadline`. The next wait then goes on from this one, on whichever thread.
    #[inline]
    fn wait_before(
        &mut self,
        deadline: Option<Instant>,
        mut attempt: impl FnMut(&mut Self) -> Result<bool>,
    ) -> Result<bool> {
        let outcome = loop {
            match attempt(self) {
                Ok(false) if deadline.is_some_and(|it| !self.is_spinning() && Instant::now() >= it) => {
                    return Ok(false);
                }
                Ok(false) => {}
                outcome => break outcome,
            }
            if let Err(error) = self.idle(None, deadline) {
                break Err(error);
            }
        };
        self.progress();
        outcome
    }

    /// Ends the present wait, so that the next one starts by spinning.
    #[inline]
    pub fn progress(&mut self) {
        if self.wait.since.is_some() {
            self.disarm();
            if self.wait.is_reported {
                self.job.traffic.set_waiting(None);
            }
            self.wait = Wait::default();
        }
        self.wait.spins = 0;
    }

    /// Whether the present wait is still too short to be worth a look at the clock.
    pub fn is_spinning(&self) -> bool {
        self.wait.spins > 0 && self.wait.spins < SPINS_PER_CLOCK
    }

    /// Waits a little, and longer each time, for any of the calls that have moved nothing since the last `idle`.
    /// It returns by `deadline`, or when `nudge` is raised.
    #[inline]
    pub fn idle(&mut self, nudge: Option<&Nudge>, deadline: Option<Instant>) -> Result<()> {
        self.push()?;
        if !self.is_crowded && self.wait.spins < SPINS_PER_CLOCK && self.remote.is_none() {
            self.wait.spins += 1;
            std::hint::spin_loop();
            return Ok(());
        }
        self.idle_by_the_clock(nudge, deadline)
    }

    fn idle_by_the_clock(&mut self, nudge: Option<&Nudge>, deadline: Option<Instant>) -> Result<()> {
        self.job.check()?;
        let now = Instant::now();
        let waited = now - *self.wait.since.get_or_insert(now);
        let patience = if self.is_patient && !self.is_crowded { PATIENT_YIELD } else { YIELD };
        let tolerance = if self.is_crowded { CROWDED_TOLERANCE } else { Duration::ZERO };
        if !self.is_crowded && waited < SPIN {
            self.wait.spins = 0;
        } else if waited < patience && self.hogged_until <= now + tolerance {
            std::thread::yield_now();
            let away = now.elapsed();
            if away > HOGGED {
                self.hogged_until = self.hogged_until.max(now) + 10 * away.min(10 * HOGGED);
            }
            self.placement.after_yield(now, away, self.local.as_ref());
        } else if !self.wait.is_armed {
            self.wait.is_armed = true;
            self.transports().for_each(|transport| transport.arm());
        } else {
            self.check_wait(waited)?;
            self.report(waited);
            self.sleep(waited, nudge, deadline.map(|deadline| deadline.saturating_duration_since(now)));
            self.disarm();
        }
        Ok(())
    }

    fn check_wait(&mut self, waited: Duration) -> Result<()> {
        if waited >= DEPARTURE_CHECK && self.should_give_up.as_mut().is_some_and(|ask| ask()) {
            return Err(self.job.fail_by_program("an interruption"));
        }
        self.job.check_call(self.call)?;
        let Some(timeout) = self.job.call_timeout.lock().filter(|&it| self.call > 0 && waited >= it) else {
            return Ok(());
        };
        let problem = format!("has reached its timeout of {timeout:?} in {}, waiting for a slower rank", self.task);
        Err(self.job.fail_here(Error::new(ErrorKind::Stalled, problem)))
    }

    fn sleep(&self, waited: Duration, nudge: Option<&Nudge>, timeout: Option<Duration>) {
        let mut wakers = vec![readable(&self.job.alarm)];
        let mut timeout = timeout.into_iter().chain((self.call > 0).then_some(DEPARTURE_CHECK)).min();
        if self.job.traffic.watch_device() {
            timeout = Some(nap(waited));
        }
        let local = self.local.as_ref().map(Transport::wakers);
        for found in local.into_iter().chain(self.remote.as_ref().map(|remote| remote.wakers())) {
            match found {
                Some(found) => wakers.extend(found),
                None => timeout = Some(nap(waited)),
            }
        }
        match nudge {
            Some(nudge) => nudge.sleep(wakers, timeout),
            None => os::poll(&mut wakers, timeout),
        }
    }

    /// Like [`wait_until`](Self::wait_until), for something that wakes nobody. The wait counts as being blocked only if
    /// it `needs_peers`, and the GPU is not behind its callers' kernels.
    #[cfg(any(feature = "mpi", feature = "gpu"))]
    pub fn poll_until<T>(&mut self, needs_peers: bool, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        let mut found = None;
        self.wait_until(|channel| {
            found = attempt()?;
            if found.is_none() && channel.wait.is_armed {
                let waited = channel.wait.since.map_or(Duration::ZERO, |since| since.elapsed());
                channel.check_wait(waited)?;
                channel.job.traffic.watch_device();
                if needs_peers && !channel.job.traffic.is_device_awaiting_callers() {
                    channel.report(waited);
                }
                os::poll(&mut [readable(&channel.job.alarm)], Some(nap(waited)));
                channel.disarm();
            }
            Ok(found.is_some())
        })?;
        Ok(found.expect("the wait ended"))
    }

    fn report(&mut self, waited: Duration) {
        if self.id == ChannelId::Data && !std::mem::replace(&mut self.wait.is_reported, true) {
            self.job.traffic.set_waiting(self.wait.since);
        }
        // All ranks have agreed to a `World`'s batch, so a wait in one is no part of a deadlock.
        if self.id == ChannelId::Negotiation || self.call > 0 {
            let site = Site { what: self.task, job: self.job.roster.tag(), is_refereed: true };
            self.wait.blocked.get_or_insert_with(|| Activity::of_this_thread().block(site));
            let marked = self.wait.awaiter_blocked.take();
            self.wait.awaiter_blocked = (self.job.awaiters.load(Relaxed) > 0)
                .then(|| marked.unwrap_or_else(|| self.job.mark_blocked(self.task, true)));
        }
        if self.call > 0 && waited > self.job.config.stall_warning * (self.wait.warnings + 1) {
            self.wait.warnings += 1;
            let me = self.job.roster.member(self.job.rank).describe();
            os::warn(format_args!("{me} has waited {} s in {} for a slower rank", waited.as_secs(), self.task));
        }
    }

    fn disarm(&mut self) {
        if std::mem::take(&mut self.wait.is_armed) {
            self.transports().for_each(|transport| transport.disarm());
        }
    }

    fn transports(&mut self) -> impl Iterator<Item = &mut (dyn Transport + 'static)> {
        self.local.iter_mut().map(|local| local as &mut dyn Transport).chain(self.remote.as_deref_mut())
    }
}

/// The sleep between two looks at MPI or a GPU. It adds a few percent at most to a wait, and little load to a long one.
fn nap(waited: Duration) -> Duration {
    (waited / 32).min(Duration::from_millis(2))
}
