//! Keeps the job's sockets out of forked children, which could otherwise hide their parent's death.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

/// Every open [`Unshared`] descriptor. It stays locked across a fork, so the child's copy is exact.
static OPEN: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());
static FORKS: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static LOCKED_FOR_FORK: RefCell<Option<MutexGuard<'static, Vec<RawFd>>>> = const { RefCell::new(None) };
}

fn open() -> MutexGuard<'static, Vec<RawFd>> {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn watch_for_forks() {
    extern "C" fn before() {
        LOCKED_FOR_FORK.set(Some(open()));
    }
    extern "C" fn in_parent() {
        LOCKED_FOR_FORK.take();
    }
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Relaxed);
        let Some(open) = LOCKED_FOR_FORK.take() else { return };
        // SAFETY: these are bare system calls. Each descriptor is replaced rather than closed, so the child's copies
        // of their owners still own something, and cannot close a file that the child opens later.
        unsafe {
            let stand_in = libc::eventfd(0, libc::EFD_CLOEXEC);
            for &fd in open.iter() {
                libc::dup3(stand_in, fd, libc::O_CLOEXEC);
            }
            libc::close(stand_in);
        }
    }
    static INSTALLED: Once = Once::new();
    // SAFETY: the handlers live as long as the process and do not unwind.
    INSTALLED.call_once(|| unsafe {
        libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child));
    });
}

/// Remembers which process made a value, without the system call that asking for the process id costs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Origin(u32);

impl Origin {
    pub fn here() -> Self {
        watch_for_forks();
        Self(FORKS.load(Relaxed))
    }

    /// False in a forked child, where the value's threads and sockets are gone.
    pub fn is_here(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }
}

/// A socket that a forked child does not get.
#[derive(Debug)]
pub(crate) struct Unshared<T: AsFd>(Option<T>);

impl<T: AsFd> Unshared<T> {
    /// Holds up forks while `make` runs, so `make` must not block.
    pub fn new(make: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        watch_for_forks();
        let mut open = open();
        let socket = make()?;
        open.push(socket.as_fd().as_raw_fd());
        Ok(Self(Some(socket)))
    }
}

impl<T: AsFd> Deref for Unshared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only `drop` takes the socket")
    }
}

impl<T: AsFd> AsFd for Unshared<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        (**self).as_fd()
    }
}

impl<T: AsFd> Drop for Unshared<T> {
    fn drop(&mut self) {
        let fd = self.as_fd().as_raw_fd();
        let mut open = open();
        open.retain(|&other| other != fd);
        self.0 = None;
    }
}
