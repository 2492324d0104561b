//! candle's tensors as Sirtaki's buffers.

use candle_core::{DType, Device, Result, Tensor, WithDType};
use sirtaki::{Buffer, Element, View, ViewMut, bf16, f16};

use crate::error::to_candle_error;

/// Calls `$function::<T>` for the Rust type of a `$dtypes::X` that both libraries have.
macro_rules! for_type {
    ($dtypes:ty, $dtype:expr, $function:ident $arguments:tt) => {
        for_type!($dtypes, $dtype, $function $arguments, U8 u8, U32 u32, I16 i16, I32 i32, I64 i64, BF16 bf16, F16 f16, F32 f32, F64 f64)
    };
    ($dtypes:ty, $dtype:expr, $function:ident $arguments:tt, $($variant:ident $type:ty),*) => {
        match $dtype {
            $(<$dtypes>::$variant => $function::<$type> $arguments,)*
            other => candle_core::bail!("Sirtaki cannot exchange candle tensors of type {other:?}"),
        }
    };
}

pub(crate) fn to_host(tensor: &Tensor) -> Result<sirtaki::Tensor> {
    fn copy<T: WithDType + Element>(tensor: &Tensor) -> Result<sirtaki::Tensor> {
        sirtaki::Tensor::new(tensor.flatten_all()?.to_vec1::<T>()?, tensor.dims()).map_err(to_candle_error)
    }
    for_type!(DType, tensor.dtype(), copy(tensor))
}

pub(crate) fn from_host(tensor: sirtaki::Tensor, device: &Device) -> Result<Tensor> {
    fn take<T: WithDType + Element>(tensor: sirtaki::Tensor, device: &Device) -> Result<Tensor> {
        let shape = tensor.shape().to_vec();
        Tensor::from_vec(tensor.into_vec::<T>().map_err(to_candle_error)?, shape, device)
    }
    for_type!(sirtaki::DType, tensor.dtype(), take(tensor, device))
}

/// A dense copy of a candle tensor, which any of Sirtaki's collectives takes. With the `cuda` feature, the copy of a
/// tensor on a GPU stays there.
///
/// It is a copy because candle may share a tensor's storage with others, which an operation in place would change.
#[derive(Debug)]
pub struct TensorBuffer(Copied);

#[derive(Debug)]
enum Copied {
    /// With the device that it came from.
    Host(sirtaki::Tensor, Device),
    #[cfg(feature = "cuda")]
    Cuda(cuda::Dense),
}

impl TensorBuffer {
    /// Copies `tensor`. Submit the copy on the same thread, since candle gives each thread its own CUDA stream.
    pub fn copy_of(tensor: &Tensor) -> Result<Self> {
        #[cfg(feature = "cuda")]
        if tensor.device().is_cuda() {
            use cuda::dense;
            return for_type!(DType, tensor.dtype(), dense(tensor)).map(|dense| Self(Copied::Cuda(dense)));
        }
        Ok(Self(Copied::Host(to_host(tensor)?, tensor.device().clone())))
    }

    /// The elements as a candle tensor on the device that they came from, with no copy if they never left it.
    pub fn into_tensor(self) -> Result<Tensor> {
        match self.0 {
            Copied::Host(tensor, device) => from_host(tensor, &device),
            #[cfg(feature = "cuda")]
            Copied::Cuda(dense) => Ok(dense.tensor),
        }
    }
}

impl Buffer for TensorBuffer {
    fn view(&self) -> sirtaki::Result<View<'_>> {
        match &self.0 {
            Copied::Host(tensor, _) => tensor.view(),
            #[cfg(feature = "cuda")]
            Copied::Cuda(dense) => dense.view(),
        }
    }

    fn view_mut(&mut self) -> sirtaki::Result<ViewMut<'_>> {
        match &mut self.0 {
            Copied::Host(tensor, _) => tensor.view_mut(),
            #[cfg(feature = "cuda")]
            Copied::Cuda(dense) => dense.view_mut(),
        }
    }
}

#[cfg(feature = "cuda")]
#[allow(unsafe_code)]
mod cuda {
    use candle_core::cuda::CudaDType;
    use candle_core::{Result, Storage, Tensor};
    use sirtaki::{Buffer, Element, Layout, Place, View, ViewMut};

    use crate::error::to_candle_error;

    /// A tensor that shares its storage with no other, and where that storage is.
    #[derive(Debug)]
    pub struct Dense {
        pub tensor: Tensor,
        layout: Layout,
        address: usize,
    }

    pub fn dense<T: CudaDType + Element>(tensor: &Tensor) -> Result<Dense> {
        let tensor = tensor.detach().force_contiguous()?;
        let (layout, address) = match &*tensor.storage_and_layout().0 {
            Storage::Cuda(storage) => {
                let view = storage.as_cuda_slice::<T>()?.view().map_err(to_candle_error)?;
                (view.layout().clone(), view.address())
            }
            _ => candle_core::bail!("a tensor on a CUDA device has other storage"),
        };
        Ok(Dense { tensor, layout, address })
    }

    impl Buffer for Dense {
        fn view(&self) -> sirtaki::Result<View<'_>> {
            let Place::Device(device) = self.layout.place() else { unreachable!("it came from a CUDA slice") };
            // SAFETY: the tensor keeps its storage and its stream alive, and is borrowed.
            unsafe { View::from_device(self.layout.dtype(), self.address, self.layout.len(), device) }
                .with_shape(self.tensor.dims())
        }

        fn view_mut(&mut self) -> sirtaki::Result<ViewMut<'_>> {
            let Place::Device(device) = self.layout.place() else { unreachable!("it came from a CUDA slice") };
            // SAFETY: as above, and no other tensor has this storage.
            unsafe { ViewMut::from_device(self.layout.dtype(), self.address, self.layout.len(), device) }
                .with_shape(self.tensor.dims())
        }
    }
}
