//! Keeps the job's sockets out of forked children, which could otherwise hide their parent's death, and keeps those
//! children from writing to their parent's shared tensors.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

struct Open {
    /// Of each [`Unshared`].
    sockets: Vec<RawFd>,
    /// Each [`Mapping`] that is still shared.
    mappings: Vec<Pages>,
}

/// It stays locked across a fork, so the child's copy is exact.
static OPEN: Mutex<Open> = Mutex::new(Open { sockets: Vec::new(), mappings: Vec::new() });
static FORKS: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static LOCKED_FOR_FORK: RefCell<Option<MutexGuard<'static, Open>>> = const { RefCell::new(None) };
}

fn open() -> MutexGuard<'static, Open> {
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
        let Some(mut open) = LOCKED_FOR_FORK.take() else { return };
        open.mappings.drain(..).for_each(Pages::make_private);
        // SAFETY: these are bare system calls. Each descriptor is replaced rather than closed, so the child's copies
        // of their owners still own something, and cannot close a file that the child opens later.
        unsafe {
            let stand_in = libc::eventfd(0, libc::EFD_CLOEXEC);
            for &fd in &open.sockets {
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
        open.sockets.push(socket.as_fd().as_raw_fd());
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
        open.sockets.retain(|&other| other != fd);
        self.0 = None;
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Pages {
    address: usize,
    bytes: usize,
    file: RawFd,
    offset: usize,
}

impl Pages {
    /// At `address`, unless that is 0.
    fn map(self, flags: libc::c_int) -> io::Result<usize> {
        let (place, access) = (std::ptr::with_exposed_provenance_mut(self.address), libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: it makes new pages, or replaces those of a `Mapping` with the same part of the same file.
        match unsafe { libc::mmap(place, self.bytes, access, flags | libc::MAP_NORESERVE, self.file, self.offset as _) }
        {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            start => Ok(start.expose_provenance()),
        }
    }

    fn make_private(self) {
        // Going on would let two processes write to what each takes for its own.
        if self.map(libc::MAP_PRIVATE | libc::MAP_FIXED).is_err() {
            std::process::abort();
        }
    }
}

/// A part of a file in memory, shared with other processes. A forked child's writes to it stay in that child.
#[derive(Debug)]
pub(crate) struct Mapping {
    pages: Pages,
    _file: Arc<OwnedFd>,
}

impl Mapping {
    pub fn new(file: &Arc<OwnedFd>, offset: usize, bytes: usize) -> io::Result<Self> {
        watch_for_forks();
        let (mut open, mut pages) = (open(), Pages { address: 0, bytes, file: file.as_raw_fd(), offset });
        pages.address = pages.map(libc::MAP_SHARED)?;
        open.mappings.push(pages);
        Ok(Self { pages, _file: file.clone() })
    }

    pub fn start(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.pages.address)
    }

    /// Those of the file.
    pub fn offsets(&self) -> std::ops::Range<usize> {
        self.pages.offset..self.pages.offset + self.pages.bytes
    }

    /// From now on, a page that this process writes to becomes a copy, which no other process can reach. Other threads
    /// may use the memory meanwhile.
    pub fn make_private(&self) {
        open().mappings.extract_if(.., |pages| *pages == self.pages).for_each(Pages::make_private);
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let mut open = open();
        open.mappings.retain(|pages| *pages != self.pages);
        // SAFETY: the pages are this value's.
        unsafe { libc::munmap(self.start().cast(), self.pages.bytes) };
    }
}
