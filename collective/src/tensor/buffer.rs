//! The one trait through which every collective reaches a caller's memory.

use super::{Element, View, ViewMut};
use crate::error::{Error, Result};

/// Anything that holds a dense tensor: it tells the element type, the shape and the place at run time.
///
/// Slices, arrays and vectors of any [`Element`] are one-dimensional buffers, and a [`Tensor`](super::Tensor) is a
/// buffer of any shape. An operation may ask for a view more than once, on any thread, and must get the same layout
/// each time.
///
/// ```
/// use sirtaki::{Buffer, DType, Op, Result, View, ViewMut};
///
/// /// An array from another library, whose element type is not known at compile time.
/// struct Foreign {
///     dtype: DType,
///     shape: Vec<usize>,
///     bytes: Vec<u8>,
/// }
///
/// impl Buffer for Foreign {
///     fn view(&self) -> Result<View<'_>> {
///         View::from_bytes(self.dtype, &self.bytes)?.with_shape(&self.shape)
///     }
///
///     fn view_mut(&mut self) -> Result<ViewMut<'_>> {
///         ViewMut::from_bytes(self.dtype, &mut self.bytes)?.with_shape(&self.shape)
///     }
/// }
///
/// let array = Foreign { dtype: DType::F16, shape: vec![2, 3], bytes: vec![0; 12] };
/// let array = sirtaki::init()?.allreduce("array", array, Op::Sum)?.wait()?;
/// # Ok::<(), sirtaki::Error>(())
/// ```
pub trait Buffer {
    /// The tensor, for reading.
    fn view(&self) -> Result<View<'_>>;

    /// The tensor, for writing in place. It is called several times for one operation, and must give the same memory.
    fn view_mut(&mut self) -> Result<ViewMut<'_>>;
}

macro_rules! contiguous_buffers {
    ($({$($generics:tt)*} $type:ty),*) => {$(
        impl<$($generics)*> Buffer for $type {
            #[inline]
            fn view(&self) -> Result<View<'_>> {
                Ok(View::new(self))
            }

            #[inline]
            fn view_mut(&mut self) -> Result<ViewMut<'_>> {
                Ok(ViewMut::new(self))
            }
        }
    )*};
}

contiguous_buffers!({T: Element} [T], {T: Element} Vec<T>, {T: Element, const N: usize} [T; N]);

macro_rules! pointer_buffers {
    ($($type:ty),*) => {$(
        impl<B: Buffer + ?Sized> Buffer for $type {
            fn view(&self) -> Result<View<'_>> {
                (**self).view()
            }

            fn view_mut(&mut self) -> Result<ViewMut<'_>> {
                (**self).view_mut()
            }
        }
    )*};
}

pointer_buffers!(Box<B>, &mut B);

impl Buffer for View<'_> {
    fn view(&self) -> Result<View<'_>> {
        Ok(self.clone())
    }

    fn view_mut(&mut self) -> Result<ViewMut<'_>> {
        Err(Error::misuse("a View cannot be written to; pass a ViewMut"))
    }
}

impl Buffer for ViewMut<'_> {
    fn view(&self) -> Result<View<'_>> {
        Ok(View { layout: self.layout.clone(), address: self.address, host: self.host })
    }

    fn view_mut(&mut self) -> Result<ViewMut<'_>> {
        Ok(ViewMut { layout: self.layout.clone(), address: self.address, host: self.host })
    }
}
