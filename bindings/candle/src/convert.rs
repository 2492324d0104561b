//! Tensors and errors, from one library's types to the other's.

use candle_core::{DType, Device, Error, Result, Tensor};
use sirtaki::{bf16, f16};

/// Calls `$function::<T>` for the Rust type of a `$dtypes::X` that both libraries have.
macro_rules! for_type {
    ($dtypes:ty, $dtype:expr, $function:ident($($argument:expr),*)) => {
        for_type!(@ $dtypes, $dtype, $function ($($argument),*), U8 u8, U32 u32, I16 i16, I32 i32, I64 i64, BF16 bf16, F16 f16, F32 f32, F64 f64)
    };
    (@ $dtypes:ty, $dtype:expr, $function:ident $arguments:tt, $($variant:ident $type:ty),*) => {
        match $dtype {
            $(<$dtypes>::$variant => $function::<$type> $arguments,)*
            other => candle_core::bail!("Sirtaki cannot exchange candle tensors of type {other:?}"),
        }
    };
}

/// A dense copy. candle may share a gradient's storage with other tensors, so it cannot be reduced where it lies.
pub(crate) fn to_sirtaki(tensor: &Tensor) -> Result<sirtaki::Tensor> {
    fn copy<T: candle_core::WithDType + sirtaki::Element>(tensor: &Tensor) -> Result<sirtaki::Tensor> {
        sirtaki::Tensor::new(tensor.flatten_all()?.to_vec1::<T>()?, tensor.dims()).map_err(to_candle_error)
    }
    for_type!(DType, tensor.dtype(), copy(tensor))
}

/// On the CPU this moves the elements without a copy.
pub(crate) fn to_candle(tensor: sirtaki::Tensor, device: &Device) -> Result<Tensor> {
    fn take<T: candle_core::WithDType + sirtaki::Element>(tensor: sirtaki::Tensor, device: &Device) -> Result<Tensor> {
        let shape = tensor.shape().to_vec();
        Tensor::from_vec(tensor.into_vec::<T>().map_err(to_candle_error)?, shape, device)
    }
    for_type!(sirtaki::DType, tensor.dtype(), take(tensor, device))
}

/// candle's I/O variant is the one that keeps the type of what it wraps, and its message as it is.
pub(crate) fn to_candle_error(error: sirtaki::Error) -> Error {
    Error::Io(std::io::Error::other(error))
}

/// The Sirtaki error behind an error from this crate, so that a program can tell a lost peer from a bug.
pub fn sirtaki_error(error: &Error) -> Option<&sirtaki::Error> {
    match error {
        Error::Io(error) => error.get_ref()?.downcast_ref(),
        _ => None,
    }
}
