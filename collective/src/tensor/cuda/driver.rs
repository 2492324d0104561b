//! The few things of the CUDA driver that Sirtaki owns, on cudarc's raw bindings.
//!
//! cudarc's safe types change the calling thread's current context, and some wait for the device when dropped. A
//! library that runs on its caller's thread may do neither.

use std::ffi::CStr;
use std::marker::PhantomData;
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUresult};

use crate::error::{Error, ErrorKind, Result};

/// That of CUDA 12.1, which compiled the kernels.
const MIN_DRIVER: i32 = 12_010;

pub(crate) trait Check {
    /// `action` completes the sentence "could not ...".
    fn check(self, action: &str) -> Result<()>;
}

impl Check for CUresult {
    fn check(self, action: &str) -> Result<()> {
        if self == Self::CUDA_SUCCESS {
            return Ok(());
        }
        let mut text = null();
        // SAFETY: the driver gives static text that ends with a zero, or null.
        let text = unsafe {
            _ = sys::cuGetErrorString(self, &mut text);
            if text.is_null() { c"" } else { CStr::from_ptr(text) }
        };
        Err(Error::new(ErrorKind::System, format!("could not {action}: {} ({self:?})", text.to_string_lossy())))
    }
}

/// What the dynamic linker said.
pub(crate) fn cause(error: &libloading::Error) -> String {
    std::error::Error::source(error).map_or_else(|| error.to_string(), ToString::to_string)
}

/// Starts the driver. cudarc may be called only after this has succeeded, since it panics if there is none.
pub(super) fn devices() -> Result<&'static [OnceLock<Result<Context>>]> {
    static DEVICES: OnceLock<Result<Vec<OnceLock<Result<Context>>>>> = OnceLock::new();
    let devices = DEVICES.get_or_init(|| start("libcuda.so.1").map(|count| vec![OnceLock::new(); count]));
    devices.as_deref().map_err(Error::clone)
}

fn start(library: &str) -> Result<usize> {
    let unusable = |problem: String| Error::new(ErrorKind::Unsupported, problem);
    // SAFETY: loading the driver runs its initializers, which is what it is built for.
    std::mem::forget(unsafe { libloading::Library::new(library) }.map_err(|error| {
        unusable(format!(
            "there is no CUDA driver ({}); install NVIDIA's driver, or give the container a GPU",
            cause(&error)
        ))
    })?);
    let (mut version, mut count) = (0, 0);
    // SAFETY: the driver is loaded, and the pointers are valid.
    let started = unsafe {
        (sys::cuDriverGetVersion(&mut version).check("ask the driver's version"))
            .and_then(|()| sys::cuInit(0).check("start CUDA"))
            .and_then(|()| sys::cuDeviceGetCount(&mut count).check("count the devices"))
    };
    let advice = "check nvidia-smi and CUDA_VISIBLE_DEVICES";
    match started {
        Err(error) => Err(unusable(format!("there is no usable GPU: {error}; {advice}"))),
        Ok(()) if count == 0 => Err(unusable(format!("there is no GPU; {advice}"))),
        Ok(()) if version < MIN_DRIVER => Err(unusable(format!(
            "the driver has CUDA {}.{}; install one with 12.1 or later",
            version / 1000,
            version % 1000 / 10
        ))),
        Ok(()) => Ok(count as usize),
    }
}

/// A device's primary context, which is the one that cudarc, candle and PyTorch use. It is never released.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Context {
    pub ordinal: usize,
    device: sys::CUdevice,
    handle: usize,
}

/// Keeps a context current on this thread, and puts the one before it back when dropped.
pub(crate) struct Entered(PhantomData<*const ()>);

impl Context {
    pub fn of_device(ordinal: usize) -> Result<Self> {
        let devices = devices()?;
        let slot = devices
            .get(ordinal)
            .ok_or_else(|| Error::misuse(format!("there is no CUDA device {ordinal} among {}", devices.len())))?;
        let retain = || {
            let (mut device, mut handle) = (0, null_mut());
            // SAFETY: the driver is started, and the pointers are valid.
            unsafe {
                sys::cuDeviceGet(&mut device, ordinal as i32).check("find the device")?;
                sys::cuDevicePrimaryCtxRetain(&mut handle, device).check("open the device")?;
            }
            Ok(Self { ordinal, device, handle: handle.expose_provenance() })
        };
        slot.get_or_init(retain).clone()
    }

    pub fn enter(&self) -> Result<Entered> {
        // SAFETY: the context is never released.
        unsafe { sys::cuCtxPushCurrent_v2(self.handle as _) }.check("use the device").map(|()| Entered(PhantomData))
    }

    pub fn uuid(&self) -> Result<[u8; 16]> {
        let mut uuid = sys::CUuuid { bytes: [0; 16] };
        // SAFETY: the pointer is valid.
        unsafe { sys::cuDeviceGetUuid_v2(&mut uuid, self.device) }
            .check("identify the device")
            .map(|()| bytemuck::cast(uuid.bytes))
    }

    /// An event at the present end of a stream that a view has named.
    pub fn mark(&self, stream: usize) -> Result<Event> {
        let (_entered, event) = (self.enter()?, Event::new()?);
        // SAFETY: whoever made the view has promised that the stream exists.
        unsafe { event.record_on(stream as _) }.map(|()| event)
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: this thread pushed a context.
        _ = unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) };
    }
}

/// Making one needs a context to be entered, as does making a [`Stream`].
pub(crate) struct Event(usize);

impl Event {
    pub fn new() -> Result<Self> {
        let (mut event, flags) = (null_mut(), sys::CUevent_flags::CU_EVENT_DISABLE_TIMING);
        // SAFETY: the pointer is valid.
        unsafe { sys::cuEventCreate(&mut event, flags as u32) }
            .check("make an event")
            .map(|()| Self(event.expose_provenance()))
    }

    pub fn record(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { self.record_on(stream.handle()) }
    }

    unsafe fn record_on(&self, stream: sys::CUstream) -> Result<()> {
        // SAFETY: the event is live, and the stream is the caller's promise.
        unsafe { sys::cuEventRecord(self.0 as _, stream) }.check("record an event")
    }

    pub fn has_happened(&self) -> Result<bool> {
        // SAFETY: the event is live.
        match unsafe { sys::cuEventQuery(self.0 as _) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => result.check("finish its work on the device").map(|()| true),
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is live, and the driver keeps it for as long as a stream needs it.
        _ = unsafe { sys::cuEventDestroy_v2(self.0 as _) };
    }
}

pub(crate) struct Stream(usize);

impl Stream {
    /// One that waits for no other stream, and whose kernels go ahead of theirs.
    pub fn urgent() -> Result<Self> {
        let (mut stream, flags) = (null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING);
        // SAFETY: the pointer is valid, and the driver clamps the priority.
        unsafe { sys::cuStreamCreateWithPriority(&mut stream, flags as u32, -100) }.check("make a stream")?;
        Ok(Self(stream.expose_provenance()))
    }

    pub fn handle(&self) -> sys::CUstream {
        self.0 as _
    }

    pub fn wait(&self, event: &Event) -> Result<()> {
        // SAFETY: both are live.
        unsafe { sys::cuStreamWaitEvent(self.handle(), event.0 as _, 0) }.check("wait for an event")
    }

    /// Queues a copy between any two kinds of memory.
    ///
    /// # Safety
    ///
    /// Both must stay valid until the stream has done it.
    pub unsafe fn copy(&self, from: usize, to: usize, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { sys::cuMemcpyAsync(to as u64, from as u64, bytes, self.handle()) }.check("copy a tensor")
    }

    /// Blocks until the stream has done everything, or never will.
    pub fn drain(&self) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { sys::cuStreamSynchronize(self.handle()) }.check("finish its work on the device")
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is live, and the driver keeps it until it is empty.
        _ = unsafe { sys::cuStreamDestroy_v2(self.handle()) };
    }
}

/// Device memory from the stream-ordered allocator, which unlike `cuMemFree` never waits for the device. It is freed in
/// the order of the default stream, so other streams must be done with it by then.
#[derive(Debug)]
pub(crate) struct Memory {
    pub context: Context,
    address: usize,
    bytes: usize,
}

impl Memory {
    pub fn empty(context: Context) -> Self {
        Self { context, address: 0, bytes: 0 }
    }

    /// Any bytes at all, which `stream` may use at once. The context must be entered.
    pub fn new(context: Context, bytes: usize, stream: &Stream) -> Result<Self> {
        let mut address = 0;
        if bytes > 0 {
            // SAFETY: the pointer is valid, and the stream live.
            unsafe { sys::cuMemAllocAsync(&mut address, bytes, stream.handle()) }.check("allocate device memory")?;
        }
        Ok(Self { context, address: address as usize, bytes })
    }

    /// Grows to at least `bytes`, and then holds zeros. Only `stream` may be using it.
    pub fn reserve(&mut self, bytes: usize, stream: &Stream) -> Result<()> {
        if bytes > self.bytes {
            self.free_on(stream.handle());
            *self = Self::new(self.context, bytes, stream)?;
            // SAFETY: the memory is that long.
            unsafe { sys::cuMemsetD8Async(self.address as u64, 0, self.bytes, stream.handle()) }
                .check("clear device memory")?;
        }
        Ok(())
    }

    pub fn address(&self) -> usize {
        self.address
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Gives the memory to whoever will free it.
    pub fn into_address(mut self) -> usize {
        self.bytes = 0;
        self.address
    }

    fn free_on(&mut self, stream: sys::CUstream) {
        if std::mem::take(&mut self.bytes) > 0 {
            // SAFETY: the memory is ours, and the stream is live.
            _ = self.context.enter().map(|_entered| unsafe { sys::cuMemFreeAsync(self.address as u64, stream) });
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.free_on(null_mut());
    }
}

/// Host memory that the device can copy to and from by itself.
pub(crate) struct Pinned {
    address: usize,
    bytes: usize,
}

impl Pinned {
    /// A context must be entered, now and when it is dropped.
    pub fn new(bytes: usize) -> Result<Self> {
        let mut start = null_mut();
        // SAFETY: the pointer is valid, and on success points to that many bytes.
        unsafe {
            sys::cuMemHostAlloc(&mut start, bytes, 0).check("allocate pinned memory")?;
            start.cast::<u8>().write_bytes(0, bytes);
        }
        Ok(Self { address: start.expose_provenance(), bytes })
    }

    pub fn address(&self) -> usize {
        self.address
    }

    /// # Safety
    ///
    /// No copy to or from it may be under way.
    pub unsafe fn as_mut_slice(&mut self) -> &mut [u8] {
        // SAFETY: the memory is ours and initialized, and the device is the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.address as _, self.bytes) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the memory is ours.
        _ = unsafe { sys::cuMemFreeHost(self.address as _) };
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_missing_driver_is_an_error_that_says_what_to_do() {
        let message = super::start("libcuda-missing.so.1").unwrap_err().to_string();
        assert!(
            message.contains("no CUDA driver (libcuda-missing.so.1: cannot open") && message.contains("install"),
            "{message}"
        );
    }
}
