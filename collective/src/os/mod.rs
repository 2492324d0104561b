//! What Sirtaki needs of the operating system beyond `std`.

pub(crate) mod callbacks;
pub(crate) mod exit;
pub(crate) mod fork;
pub(crate) mod memory;
pub(crate) mod policy;
pub(crate) mod tcp;
pub(crate) mod termination;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::error::{Context, Result};

pub(crate) fn random() -> io::Result<[u8; 32]> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(io::Error::other)?;
    Ok(bytes)
}

/// Tells the user, who may have set up no tracing.
pub(crate) fn warn(message: impl std::fmt::Display) {
    use std::io::Write;
    tracing::warn!("{message}");
    _ = writeln!(io::stderr(), "sirtaki: {message}");
}

/// Whether this process, or the whole system, has too many open files.
pub(crate) fn lacks_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    std::thread::Builder::new().name(name.into()).spawn(work).or_could_not(format_args!("start the thread {name}"))
}

/// Those that this thread may run on, ascending.
pub(crate) fn processors() -> Vec<usize> {
    // This fails only on a machine with more processors than a set holds.
    let allowed = sched_getaffinity(None).ok();
    (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_none_or(|set| set.is_set(cpu))).collect()
}

/// Moves this thread to a wanted one of the processors that it may run on, and leaves it free to run on all of them.
pub(crate) fn move_thread(is_wanted: impl Fn(usize) -> bool) {
    let Ok(allowed) = sched_getaffinity(None) else { return };
    let mut rest = CpuSet::new();
    (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu) && is_wanted(cpu)).for_each(|cpu| rest.set(cpu));
    if rest.count() > 0 && sched_setaffinity(None, &rest).is_ok() {
        // Fails only if the process has been confined further meanwhile, and the kernel then keeps it within that.
        _ = sched_setaffinity(None, &allowed);
    }
}

/// Sleeps until one of `fds` is ready, `timeout` has passed, or a signal arrives. Callers recheck what they wait for.
pub(crate) fn poll(fds: &mut [PollFd<'_>], timeout: Option<Duration>) {
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    // Only a signal or a passing lack of memory can fail this call, and each is just an early return.
    _ = rustix::event::poll(fds, timeout.as_ref());
}

pub(crate) fn poll_until(fds: &mut [PollFd<'_>], deadline: Option<Instant>) {
    poll(fds, deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())));
}

pub(crate) fn readable(fd: &impl AsFd) -> PollFd<'_> {
    PollFd::new(fd, PollFlags::IN)
}

/// A flag that wakes [`poll`], in this process or in any that is given its descriptor.
#[derive(Debug)]
pub(crate) struct Wakeup(OwnedFd);

impl Wakeup {
    pub fn new() -> Result<Self> {
        rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map(Self)
            .or_could_not("make an event")
    }

    pub fn set(&self) {
        // Fails only if the event is set already.
        _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn clear(&self) {
        // Fails only if the event is clear already.
        _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl From<OwnedFd> for Wakeup {
    fn from(fd: OwnedFd) -> Self {
        Self(fd)
    }
}

impl AsFd for Wakeup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The process at the other end of an inherited Unix socket.
pub(crate) fn peer_process(fd: i32) -> Option<i32> {
    peer_credentials(fd).map(|peer| peer.pid).filter(|&pid| pid != 0)
}

/// Who is at the other end of a Unix socket. The pid of a process in another container is 0, which rustix cannot hold.
#[allow(unsafe_code)]
pub(crate) fn peer_credentials(fd: i32) -> Option<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut bytes = size_of::<libc::ucred>() as libc::socklen_t;
    // SAFETY: both pointers are valid for the stated size. A descriptor that is closed or no socket is an error code.
    let code = unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut bytes) };
    (code == 0).then_some(peer)
}
