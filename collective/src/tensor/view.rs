//! Borrowed tensors whose type, shape and place are known at run time.
#![allow(unsafe_code)]

use smallvec::{SmallVec, smallvec};

use super::{DType, Element};
use crate::error::{Error, Result};

pub(crate) type Shape = SmallVec<[usize; 4]>;

const MAX_DIMENSIONS: usize = 64;

/// Where a tensor's elements are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Place {
    /// In this process's ordinary memory.
    Host,
    /// In a device's memory.
    Device(Device),
}

/// A CUDA device, and the stream on which a tensor there is produced and consumed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Device {
    /// The device's number.
    pub ordinal: usize,
    /// The address of a `CUstream`.
    pub stream: usize,
}

impl Device {
    /// A stream of a CUDA device.
    pub fn cuda(ordinal: usize, stream: usize) -> Self {
        Self { ordinal, stream }
    }
}

/// All that there is to know about a dense, row-major tensor but its contents.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    dtype: DType,
    shape: Shape,
    place: Place,
}

impl Layout {
    #[inline]
    fn flat(dtype: DType, len: usize, place: Place) -> Self {
        Self { dtype, shape: smallvec![len], place }
    }

    fn of_bytes(dtype: DType, bytes: &[u8]) -> Result<Self> {
        if !bytes.len().is_multiple_of(dtype.bytes()) {
            return Err(Error::misuse(format!("{} bytes are not a whole number of {dtype} elements", bytes.len())));
        }
        if dtype == DType::Bool && bytes.iter().any(|&byte| byte > 1) {
            return Err(Error::misuse("the bytes of a bool tensor must be 0 or 1"));
        }
        Ok(Self::flat(dtype, bytes.len() / dtype.bytes(), Place::Host))
    }

    fn reshaped(self, shape: &[usize]) -> Result<Self> {
        if element_count(shape)? != self.len() {
            return Err(Error::misuse(format!("the shape {shape:?} does not hold {} elements", self.len())));
        }
        Ok(Self { shape: Shape::from_slice(shape), ..self })
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The extent of each dimension. A scalar has none.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Where the elements are.
    pub fn place(&self) -> Place {
        self.place
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.len() * self.dtype.bytes()
    }

    #[inline]
    pub(crate) fn is_on_device(&self) -> bool {
        self.place != Place::Host
    }

    #[inline]
    fn require_host(&self) -> Result<()> {
        if self.is_on_device() { Err(Error::misuse("the tensor is on a device")) } else { Ok(()) }
    }
}

/// The number of elements in `shape`. Any product of its extents is then known to fit, in bytes too.
pub(super) fn element_count(shape: &[usize]) -> Result<usize> {
    if shape.len() > MAX_DIMENSIONS {
        return Err(Error::misuse(format!("a shape has at most {MAX_DIMENSIONS} dimensions, not {}", shape.len())));
    }
    match shape.iter().try_fold(size_of::<u128>(), |bytes, &extent| bytes.checked_mul(extent.max(1))) {
        Some(_) => Ok(shape.iter().product()),
        None => Err(Error::misuse(format!("the shape {shape:?} is too large"))),
    }
}

/// A tensor borrowed for reading.
#[derive(Clone, Debug)]
pub struct View<'a> {
    pub(super) layout: Layout,
    pub(super) address: usize,
    /// Empty for a tensor on a device.
    pub(super) host: &'a [u8],
}

/// A tensor borrowed for writing.
#[derive(Debug)]
pub struct ViewMut<'a> {
    pub(super) layout: Layout,
    pub(super) address: usize,
    /// Empty for a tensor on a device. If the type is `Bool`, only 0 and 1 may be written.
    pub(super) host: &'a mut [u8],
}

macro_rules! view_methods {
    ($view:ident, $bytes:ty) => {
        impl<'a> $view<'a> {
            /// A one-dimensional view of elements in native byte order. They need no alignment.
            pub fn from_bytes(dtype: DType, bytes: $bytes) -> Result<Self> {
                Ok(Self {
                    layout: Layout::of_bytes(dtype, bytes)?,
                    address: bytes.as_ptr().expose_provenance(),
                    host: bytes,
                })
            }

            /// A one-dimensional view of `len` elements in a device's memory.
            ///
            /// # Safety
            ///
            /// For the lifetime `'a`, `address` must point to that many aligned elements on `device`, which are used as the
            /// rules for a borrowed slice allow, and the device's stream must exist. After
            /// [`wait_on_stream`](crate::Pending::wait_on_stream), they must last until that stream has come that far.
            pub unsafe fn from_device(dtype: DType, address: usize, len: usize, device: Device) -> Self {
                Self { layout: Layout::flat(dtype, len, Place::Device(device)), address, host: Default::default() }
            }

            /// The same elements in another shape.
            pub fn with_shape(self, shape: &[usize]) -> Result<Self> {
                Ok(Self { layout: self.layout.reshaped(shape)?, ..self })
            }

            /// The element type, shape and place.
            #[inline]
            pub fn layout(&self) -> &Layout {
                &self.layout
            }

            /// The address of the first element, in the memory of its place.
            pub fn address(&self) -> usize {
                self.address
            }

            /// For bytes that are known to be a tensor of this type and shape.
            #[inline]
            pub(super) fn of_tensor(dtype: DType, shape: &Shape, bytes: $bytes) -> Self {
                let layout = Layout { dtype, shape: Shape::from_slice(shape), place: Place::Host };
                Self { layout, address: bytes.as_ptr().expose_provenance(), host: bytes }
            }

            #[inline]
            pub(crate) fn into_host_bytes(self) -> Result<$bytes> {
                self.layout.require_host().map(|()| self.host)
            }
        }
    };
}

view_methods!(View, &'a [u8]);
view_methods!(ViewMut, &'a mut [u8]);

impl<'a> View<'a> {
    /// A one-dimensional view of `values`.
    #[inline]
    pub fn new<T: Element>(values: &'a [T]) -> Self {
        let layout = Layout::flat(T::DTYPE, values.len(), Place::Host);
        Self { layout, address: values.as_ptr().expose_provenance(), host: bytemuck::cast_slice(values) }
    }

    /// The elements' bytes, if they are in host memory.
    pub fn as_bytes(&self) -> Option<&'a [u8]> {
        (self.layout.place == Place::Host).then_some(self.host)
    }

    #[inline]
    pub(crate) fn host_bytes(&self) -> Result<&'a [u8]> {
        self.layout.require_host().map(|()| self.host)
    }

    /// A copy of the elements' bytes. On a device, the tensor's stream must be done with them.
    pub(crate) fn read(&self) -> Result<Vec<u8>> {
        #[cfg(feature = "gpu")]
        if let Place::Device(Device { ordinal, .. }) = self.layout.place {
            let mut bytes = vec![0; self.layout.bytes()];
            // SAFETY: both are that long, and the view is borrowed.
            unsafe {
                super::cuda::copy_at_once(ordinal, self.address, bytes.as_mut_ptr().expose_provenance(), bytes.len())
            }?;
            return Ok(bytes);
        }
        Ok(self.host.to_vec())
    }
}

impl<'a> ViewMut<'a> {
    /// A one-dimensional view of `values`.
    #[inline]
    pub fn new<T: Element>(values: &'a mut [T]) -> Self {
        let layout = Layout::flat(T::DTYPE, values.len(), Place::Host);
        // SAFETY: elements have no padding, and any bytes make a valid element, except for `bool`. These bytes never
        // leave the crate, which writes to a `Bool` tensor only copies, minima and maxima of other `Bool` tensors.
        let host = unsafe { std::slice::from_raw_parts_mut(values.as_mut_ptr().cast::<u8>(), size_of_val(values)) };
        Self { layout, address: host.as_ptr().expose_provenance(), host }
    }

    #[inline]
    pub(crate) fn host_bytes(&mut self) -> Result<&mut [u8]> {
        self.layout.require_host().map(|()| &mut *self.host)
    }

    /// The inverse of [`View::read`].
    pub(crate) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        assert_eq!(Layout::of_bytes(self.layout.dtype, bytes)?.len(), self.layout.len());
        #[cfg(feature = "gpu")]
        if let Place::Device(Device { ordinal, .. }) = self.layout.place {
            // SAFETY: both are that long, and the view is borrowed.
            return unsafe {
                super::cuda::copy_at_once(ordinal, bytes.as_ptr().expose_provenance(), self.address, bytes.len())
            };
        }
        self.host.copy_from_slice(bytes);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_that_are_no_tensor_are_refused() {
        assert!(View::from_bytes(DType::F32, &[0; 6]).unwrap_err().to_string().contains("6 bytes"));
        assert!(View::from_bytes(DType::Bool, &[0, 2]).unwrap_err().to_string().contains("0 or 1"));
    }

    #[test]
    fn a_shape_must_hold_the_elements() {
        assert_eq!(View::new(&[0u8; 6]).with_shape(&[2, 3]).unwrap().layout().shape(), [2, 3]);
        assert_eq!(View::new(&[0u8]).with_shape(&[]).unwrap().layout().len(), 1);
        assert!(View::new(&[0u8; 6]).with_shape(&[4, 2]).is_err());
        assert!(View::new::<u8>(&[]).with_shape(&[0, usize::MAX, 2]).is_err());
        assert!(View::new(&[0u8]).with_shape(&[1; 65]).is_err());
    }
}
