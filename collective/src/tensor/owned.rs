//! Tensors that own their elements, as the collectives that make new ones return them.

use super::dtype::Storage;
use super::view::element_count;
use super::{Buffer, DType, Element, Shape, View, ViewMut};
use crate::error::{Error, ErrorKind, Result};

/// A dense, row-major tensor whose element type is known at run time.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    dtype: DType,
    shape: Shape,
    storage: Storage,
}

impl Tensor {
    /// Gives `values` a shape, without copying them.
    pub fn new<T: Element>(values: Vec<T>, shape: &[usize]) -> Result<Self> {
        View::new(&values).with_shape(shape)?;
        Ok(Self { dtype: T::DTYPE, shape: shape.into(), storage: T::store(values) })
    }

    /// A tensor of zeros in host memory.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self> {
        let storage = Storage::zeros(dtype, element_count(shape)?).ok_or_else(|| {
            Error::new(ErrorKind::System, format!("there is no memory for a {dtype} tensor of shape {shape:?}"))
        })?;
        Ok(Self { dtype, shape: shape.into(), storage })
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The extent of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements. It is an error if `T` is not their type.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.require::<T>()?;
        Ok(bytemuck::checked::cast_slice(self.view()?.into_host_bytes()?))
    }

    /// The elements, without a copy. It is an error if `T` is not their type.
    pub fn into_vec<T: Element>(self) -> Result<Vec<T>> {
        self.require::<T>()?;
        Ok(T::retrieve(self.storage).expect("the storage is of type `dtype`"))
    }

    fn require<T: Element>(&self) -> Result<()> {
        if T::DTYPE != self.dtype {
            return Err(Error::misuse(format!("the tensor holds {}, not {}", self.dtype, T::DTYPE)));
        }
        Ok(())
    }
}

impl Buffer for Tensor {
    fn view(&self) -> Result<View<'_>> {
        self.storage.buffer().view()?.with_shape(&self.shape)
    }

    fn view_mut(&mut self) -> Result<ViewMut<'_>> {
        self.storage.buffer_mut().view_mut()?.with_shape(&self.shape)
    }
}

/// The rows that an allgather or an alltoall brought from all ranks.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Received {
    /// The rows, ordered by sender.
    pub tensor: Tensor,
    /// How many rows came from each sender.
    pub splits: Vec<usize>,
}
