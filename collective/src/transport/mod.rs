//! Bytes between two ranks. Nothing here blocks, or knows what a broken link means for the job.

#[cfg(test)]
pub(crate) mod in_process;
#[cfg(feature = "mpi")]
pub(crate) mod mpi;
pub(crate) mod shm;
pub(crate) mod tcp;

use std::io::{self, IoSlice, IoSliceMut};

use rustix::event::PollFd;
use serde::{Deserialize, Serialize};

use crate::rank::Rank;
use crate::tensor::kernel::copy_some;

/// An ordered stream of bytes to and from each peer.
///
/// To sleep until progress is possible: `arm`, try every send and receive once more, poll `wakers`, then `disarm`.
pub(crate) trait Transport: Send {
    /// Takes as many bytes as it can at once, which may be none. The next call must start with the rest.
    fn send(&mut self, to: Rank, bytes: &[IoSlice<'_>]) -> io::Result<usize>;

    /// Gives as many bytes as have arrived. The caller promises to go on until it has had `coming` bytes.
    fn recv(&mut self, from: Rank, bytes: &mut [IoSliceMut<'_>], coming: usize) -> io::Result<usize>;

    fn is_socket(&self) -> bool {
        false
    }

    /// Whether the kernel does the copying in `recv`.
    fn is_copied_by_kernel(&self, _from: Rank) -> bool {
        false
    }

    /// Moves bytes that `send` took. True once they will all arrive with no further call.
    fn flush(&mut self) -> io::Result<bool> {
        Ok(true)
    }

    fn arm(&mut self) {}

    /// What becomes ready when a call that moved nothing since `arm` could move something. `None` if there is no
    /// such descriptor, and the caller must look again soon.
    fn wakers(&self) -> Option<Vec<PollFd<'_>>>;

    fn disarm(&mut self) {}
}

/// Where a rank receives over MPI. Builds without MPI know this type too, so that all builds share one protocol.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct MpiEndpoint {
    rank: i32,
    tag: i32,
}

/// Copies `pieces` until they or `target` end, and returns the count.
#[inline]
fn gather(pieces: &[IoSlice<'_>], target: &mut [u8]) -> usize {
    pieces.iter().fold(0, |done, piece| done + copy_some(piece, &mut target[done..]))
}

/// The inverse of [`gather`].
#[inline]
fn scatter(source: &[u8], pieces: &mut [IoSliceMut<'_>]) -> usize {
    pieces.iter_mut().fold(0, |done, piece| done + copy_some(&source[done..], piece))
}
