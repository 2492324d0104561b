//! cudarc's slices as buffers, and tensors moved between the host, a device and cudarc.

use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice};

use super::{Context, Memory, Stream};
use crate::error::{Error, Result};
use crate::tensor::{Buffer, Device, Element, Place, Tensor, View, ViewMut};

fn place(stream: &CudaStream) -> Device {
    Device::cuda(stream.context().ordinal(), stream.cu_stream().expose_provenance())
}

macro_rules! cudarc_buffers {
    ($($type:ty),*) => {$(
        /// Asking for the address makes the slice's stream wait for its uses on other streams.
        impl<T: Element> Buffer for $type {
            fn view(&self) -> Result<View<'_>> {
                let stream = DeviceSlice::stream(self);
                // SAFETY: the slice is borrowed, and it keeps its stream alive.
                Ok(unsafe { View::from_device(T::DTYPE, self.device_ptr(stream).0 as usize, self.len(), place(stream)) })
            }

            fn view_mut(&mut self) -> Result<ViewMut<'_>> {
                let (stream, len) = (DeviceSlice::stream(self).clone(), self.len());
                // SAFETY: the slice is borrowed mutably, and it keeps its stream alive.
                Ok(unsafe { ViewMut::from_device(T::DTYPE, self.device_ptr_mut(&stream).0 as usize, len, place(&stream)) })
            }
        }
    )*};
}

cudarc_buffers!(CudaSlice<T>, CudaViewMut<'_, T>);

impl Tensor {
    /// A copy of any buffer on the CUDA device `ordinal`. It blocks until the copy is made.
    pub fn copy_to_device(buffer: &(impl Buffer + ?Sized), ordinal: usize) -> Result<Self> {
        let (view, context) = (buffer.view()?, Context::of_device(ordinal)?);
        let (_entered, stream) = (context.enter()?, Stream::urgent()?);
        let memory = Memory::new(context, view.span().bytes, &stream)?;
        // SAFETY: the new memory is as long as the view.
        unsafe { copy(&view, memory.address(), &stream) }?;
        Ok(Self::on_device(view.layout().dtype(), view.layout().shape(), memory))
    }

    /// A copy of any buffer in host memory. It blocks until the copy is made.
    pub fn copy_to_host(buffer: &(impl Buffer + ?Sized)) -> Result<Self> {
        let view = buffer.view()?;
        let mut tensor = Self::zeros(view.layout().dtype(), view.layout().shape())?;
        let target = tensor.view_mut()?.into_host_bytes()?;
        match view.layout().place() {
            Place::Host => target.copy_from_slice(view.into_host_bytes()?),
            Place::Device(device) => {
                let _entered = Context::of_device(device.ordinal)?.enter()?;
                // SAFETY: the new tensor is as long as the view.
                unsafe { copy(&view, target.as_mut_ptr().expose_provenance(), &Stream::urgent()?) }?;
                // A kernel can leave anything in a bool.
                View::from_bytes(view.layout().dtype(), target)?;
            }
        }
        Ok(tensor)
    }

    /// The elements of a tensor on `stream`'s device, without a copy. It is an error if `T` is not their type.
    pub fn into_cuda_slice<T: Element>(self, stream: &Arc<CudaStream>) -> Result<CudaSlice<T>> {
        let (len, ordinal) = (self.shape().iter().product(), stream.context().ordinal());
        let memory = self.into_memory::<T>()?.filter(|memory| memory.context.ordinal == ordinal);
        let memory = memory.ok_or_else(|| Error::misuse(format!("the tensor is not on CUDA device {ordinal}")))?;
        // SAFETY: the memory holds `len` elements of `T`, no stream is using it, and cudarc frees it as we would.
        Ok(unsafe { stream.upgrade_device_ptr(memory.into_address() as u64, len) })
    }
}

/// # Safety
///
/// `to` must have room for the view.
unsafe fn copy(view: &View, to: usize, stream: &Stream) -> Result<()> {
    if let Place::Device(device) = view.layout().place() {
        stream.wait(&Context::of_device(device.ordinal)?.mark(device.stream)?)?;
    }
    // SAFETY: the caller's promise, and the stream is drained whatever happens.
    unsafe { stream.copy(view.address(), to, view.span().bytes) }.and(stream.drain())
}
