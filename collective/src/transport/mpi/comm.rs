//! A private copy of `MPI_COMM_WORLD`, and nonblocking operations that own their memory.

use std::ffi::c_int;
use std::io;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use mpi::ffi;

use super::runtime::{self, call, never_finalize};
use crate::tensor::{DType, Op};
use crate::transport::MpiEndpoint;

/// The memory of one operation. Counts fit an `int` because buffers are a few segments long at most.
#[derive(Default)]
pub(crate) struct Buffers {
    pub input: Vec<u8>,
    pub output: Vec<u8>,
    /// Counts and displacements, which MPI also reads until the operation ends.
    layout: Vec<c_int>,
}

impl Buffers {
    pub fn with_input(input: Vec<u8>) -> Self {
        Self { input, ..Self::default() }
    }

    /// Appends the counts and displacements of consecutive blocks to `layout`, and returns their total.
    fn lay_out(&mut self, blocks: &[usize]) -> usize {
        self.layout.extend(blocks.iter().map(|&block| int(block)));
        blocks.iter().fold(0, |offset, block| {
            self.layout.push(int(offset));
            offset + block
        })
    }
}

fn int(count: usize) -> c_int {
    count.try_into().expect("MPI is given a few segments at a time")
}

/// An operation in flight. If it is dropped unfinished, its memory is leaked, since MPI may still use it.
pub(crate) struct Request {
    handle: ffi::MPI_Request,
    buffers: Option<Buffers>,
}

// SAFETY: a handle may be used by any thread while `call` keeps the others out.
unsafe impl Send for Request {}

impl Request {
    fn start(
        mut buffers: Buffers,
        start: impl FnOnce(&mut Buffers, *mut ffi::MPI_Request) -> c_int,
    ) -> io::Result<Self> {
        // SAFETY: a constant.
        let mut handle = unsafe { ffi::RSMPI_REQUEST_NULL };
        let started = call(|| start(&mut buffers, &mut handle));
        let request = Self { handle, buffers: Some(buffers) };
        started.map(|()| request)
    }

    /// The buffers, once the operation has finished.
    pub fn test(&mut self) -> io::Result<Option<Buffers>> {
        Ok(self.test_with_status()?.map(|(buffers, _)| buffers))
    }

    /// For a receive: the buffers, and how many bytes of `output` the message filled.
    pub(super) fn test_receive(&mut self) -> io::Result<Option<(Buffers, usize)>> {
        let Some((buffers, status)) = self.test_with_status()? else { return Ok(None) };
        let mut bytes = 0;
        // SAFETY: a finished receive has filled in its status.
        call(|| unsafe { ffi::MPI_Get_count(status.as_ptr(), ffi::RSMPI_UINT8_T, &mut bytes) })?;
        Ok(Some((buffers, bytes as usize)))
    }

    fn test_with_status(&mut self) -> io::Result<Option<(Buffers, MaybeUninit<ffi::MPI_Status>)>> {
        let (mut is_done, mut status) = (0, MaybeUninit::uninit());
        // SAFETY: the handle is live or null, and the pointers are valid.
        call(|| unsafe { ffi::MPI_Test(&mut self.handle, &mut is_done, status.as_mut_ptr()) })?;
        Ok(self.buffers.take_if(|_| is_done != 0).map(|buffers| (buffers, status)))
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if let Some(buffers) = self.buffers.take() {
            never_finalize();
            std::mem::forget(buffers);
        }
    }
}

pub(crate) struct Comm {
    handle: ffi::MPI_Comm,
    pub rank: usize,
    pub size: usize,
    /// False if the program started MPI for one thread only. Only the thread that made this may then use it.
    pub allows_threads: bool,
    next_tag: AtomicI32,
}

// SAFETY: a handle may be used by any thread while `call` keeps the others out.
unsafe impl Send for Comm {}
// SAFETY: as above.
unsafe impl Sync for Comm {}

impl Comm {
    /// Starts MPI if need be. `finish` waits for a request that all ranks must start.
    pub fn world(finish: impl FnOnce(Request) -> io::Result<Buffers>) -> io::Result<Self> {
        let allows_threads = runtime::start()?;
        // MPI may store the new handle as late as when the request finishes, so it goes in the request's own memory.
        let buffers = Buffers { layout: vec![0; 4], ..Buffers::default() };
        let place = |buffers: &mut Buffers| {
            let start = buffers.layout.as_mut_ptr();
            start.wrapping_add(start.align_offset(size_of::<u64>())).cast::<ffi::MPI_Comm>()
        };
        // SAFETY: a handle is an int or a pointer, so `place` has room for it and is aligned.
        let request = Request::start(buffers, |it, request| unsafe {
            ffi::MPI_Comm_idup(ffi::RSMPI_COMM_WORLD, place(it), request)
        })?;
        let mut buffers = finish(request)?;
        let (mut rank, mut size) = (0, 0);
        // SAFETY: the finished request has stored a live handle.
        let handle = unsafe {
            let handle = place(&mut buffers).read();
            call(|| ffi::MPI_Comm_set_errhandler(handle, ffi::RSMPI_ERRORS_RETURN))?;
            call(|| ffi::MPI_Comm_rank(handle, &mut rank))?;
            call(|| ffi::MPI_Comm_size(handle, &mut size))?;
            handle
        };
        Ok(Self { handle, rank: rank as usize, size: size as usize, allows_threads, next_tag: AtomicI32::new(0) })
    }

    /// A place where this rank receives nothing else.
    pub fn fresh_endpoint(&self) -> MpiEndpoint {
        MpiEndpoint { rank: int(self.rank), tag: self.next_tag.fetch_add(1, Relaxed) }
    }

    /// Sends the first `bytes` of `input`.
    pub(super) fn send(&self, buffers: Buffers, bytes: usize, to: i32, tag: i32) -> io::Result<Request> {
        // SAFETY: the request owns the memory, which is as long as stated.
        Request::start(buffers, |it, request| unsafe {
            ffi::MPI_Isend(
                it.input[..bytes].as_ptr().cast(),
                int(bytes),
                ffi::RSMPI_UINT8_T,
                to,
                tag,
                self.handle,
                request,
            )
        })
    }

    /// Receives one message that fits `output`.
    pub(super) fn receive(&self, buffers: Buffers, from: i32, tag: i32) -> io::Result<Request> {
        // SAFETY: the request owns the memory, which is as long as stated.
        Request::start(buffers, |Buffers { output, .. }, request| unsafe {
            ffi::MPI_Irecv(
                output.as_mut_ptr().cast(),
                int(output.len()),
                ffi::RSMPI_UINT8_T,
                from,
                tag,
                self.handle,
                request,
            )
        })
    }

    /// Replaces `output` with the root's, which must be as long.
    pub fn broadcast(&self, buffers: Buffers, root: usize) -> io::Result<Request> {
        // SAFETY: the request owns the memory, which is as long as stated.
        Request::start(buffers, |Buffers { output, .. }, request| unsafe {
            ffi::MPI_Ibcast(
                output.as_mut_ptr().cast(),
                int(output.len()),
                ffi::RSMPI_UINT8_T,
                int(root),
                self.handle,
                request,
            )
        })
    }

    /// Reduces `input` into `output`.
    pub fn allreduce(&self, mut buffers: Buffers, dtype: DType, op: Op) -> io::Result<Request> {
        buffers.output.resize(buffers.input.len(), 0);
        let len = int(buffers.input.len() / dtype.bytes());
        // SAFETY: the request owns the memory, and both buffers hold `len` elements.
        Request::start(buffers, |Buffers { input, output, .. }, request| unsafe {
            let (input, output) = (input.as_ptr().cast(), output.as_mut_ptr().cast());
            ffi::MPI_Iallreduce(input, output, len, datatype(dtype), operation(op), self.handle, request)
        })
    }

    /// Reduces `input`, which has a block of `lens` elements for each rank, and keeps this rank's in `output`.
    pub fn reduce_scatter(&self, mut buffers: Buffers, lens: &[usize], dtype: DType, op: Op) -> io::Result<Request> {
        buffers.layout.clear();
        assert!(lens.len() == self.size && buffers.lay_out(lens) * dtype.bytes() == buffers.input.len());
        buffers.output.resize(lens[self.rank] * dtype.bytes(), 0);
        // SAFETY: the request owns the memory, whose lengths were just checked and set.
        Request::start(buffers, |Buffers { input, output, layout }, request| unsafe {
            let (input, output) = (input.as_ptr().cast(), output.as_mut_ptr().cast());
            ffi::MPI_Ireduce_scatter(
                input,
                output,
                layout.as_ptr(),
                datatype(dtype),
                operation(op),
                self.handle,
                request,
            )
        })
    }

    /// Joins the ranks' `input`s, which are `blocks` bytes long, in `output`.
    pub fn allgather(&self, mut buffers: Buffers, blocks: &[usize]) -> io::Result<Request> {
        buffers.layout.clear();
        assert!(blocks.len() == self.size && blocks[self.rank] == buffers.input.len());
        let total = buffers.lay_out(blocks);
        buffers.output.resize(total, 0);
        // SAFETY: the request owns the memory, whose lengths were just checked and set.
        Request::start(buffers, |Buffers { input, output, layout }, request| unsafe {
            let ([counts, offsets], byte) = ([0, 1].map(|row| layout[row * self.size..].as_ptr()), ffi::RSMPI_UINT8_T);
            let (sent, input, output) = (int(input.len()), input.as_ptr().cast(), output.as_mut_ptr().cast());
            ffi::MPI_Iallgatherv(input, sent, byte, output, counts, offsets, byte, self.handle, request)
        })
    }

    /// Sends each rank its block of `input`, and joins the blocks from all ranks in `output`.
    pub fn alltoall(&self, mut buffers: Buffers, sent: &[usize], received: &[usize]) -> io::Result<Request> {
        buffers.layout.clear();
        assert!(sent.len() == self.size && received.len() == self.size && buffers.lay_out(sent) == buffers.input.len());
        let total = buffers.lay_out(received);
        buffers.output.resize(total, 0);
        // SAFETY: the request owns the memory, whose lengths were just checked and set.
        Request::start(buffers, |Buffers { input, output, layout }, request| unsafe {
            let [sent, from, received, to] = [0, 1, 2, 3].map(|row| layout[row * self.size..].as_ptr());
            let (input, output, byte) = (input.as_ptr().cast(), output.as_mut_ptr().cast(), ffi::RSMPI_UINT8_T);
            ffi::MPI_Ialltoallv(input, sent, from, byte, output, received, to, byte, self.handle, request)
        })
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and MPI keeps the communicator until operations on it have ended.
        _ = call(|| unsafe { ffi::MPI_Comm_free(&mut self.handle) });
    }
}

fn datatype(dtype: DType) -> ffi::MPI_Datatype {
    // SAFETY: constants.
    unsafe {
        match dtype {
            DType::I64 => ffi::RSMPI_INT64_T,
            DType::F32 => ffi::RSMPI_FLOAT,
            DType::F64 => ffi::RSMPI_DOUBLE,
            other => unreachable!("{other} is converted before MPI reduces it"),
        }
    }
}

fn operation(op: Op) -> ffi::MPI_Op {
    // SAFETY: constants.
    unsafe {
        match op {
            Op::Sum | Op::Average => ffi::RSMPI_SUM,
            Op::Min => ffi::RSMPI_MIN,
            Op::Max => ffi::RSMPI_MAX,
            Op::Product => ffi::RSMPI_PROD,
            Op::Adasum => unreachable!("Adasum has a schedule of its own"),
        }
    }
}
