//! Tensors that own their elements, as the collectives that make new ones return them.

use std::sync::Arc;

use super::arena::{Arena, Block};
#[cfg(feature = "gpu")]
use super::cuda::Memory;
use super::dtype::Storage;
use super::view::element_count;
use super::{Buffer, DType, Element, Place, Shape, View, ViewMut};
use crate::error::{Error, ErrorKind, Result};

/// A dense, row-major tensor whose element type and place are known at run time.
///
/// Cloning or comparing one that is on a device copies it, and panics if that fails. The clone of a
/// [shared](crate::World::shared_tensor) one is in ordinary memory.
#[derive(Debug)]
pub struct Tensor {
    dtype: DType,
    shape: Shape,
    elements: Elements,
}

#[derive(Debug)]
enum Elements {
    Host(Storage),
    Shared(Block),
    #[cfg(feature = "gpu")]
    Device(Memory),
}

impl Tensor {
    /// Gives `values` a shape, without copying them.
    pub fn new<T: Element>(values: Vec<T>, shape: &[usize]) -> Result<Self> {
        View::new(&values).with_shape(shape)?;
        Ok(Self::on_host(T::DTYPE, shape.into(), T::store(values)))
    }

    /// A tensor of zeros in host memory.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self> {
        let storage = Storage::zeros(dtype, element_count(shape)?).ok_or_else(|| no_memory(dtype, shape))?;
        Ok(Self::on_host(dtype, shape.into(), storage))
    }

    pub(crate) fn shared(arena: &Arc<Arena>, dtype: DType, shape: &[usize]) -> Result<Self> {
        let block = arena.allocate(element_count(shape)? * dtype.bytes());
        let block =
            block.map_err(|cause| Error::new(ErrorKind::System, format!("{}: {cause}", no_memory(dtype, shape))))?;
        Ok(Self { dtype, shape: shape.into(), elements: Elements::Shared(block) })
    }

    #[inline]
    pub(super) fn on_host(dtype: DType, shape: Shape, storage: Storage) -> Self {
        Self { dtype, shape, elements: Elements::Host(storage) }
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The extent of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Where the elements are. On a device, their stream is the default one.
    pub fn place(&self) -> Place {
        match &self.elements {
            Elements::Host(_) | Elements::Shared(_) => Place::Host,
            #[cfg(feature = "gpu")]
            Elements::Device(memory) => Place::Device(super::Device::cuda(memory.context.ordinal, 0)),
        }
    }

    /// The elements. It is an error if `T` is not their type, or they are not in host memory.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.require::<T>()?;
        Ok(bytemuck::checked::cast_slice(self.view()?.into_host_bytes()?))
    }

    /// Like [`as_slice`](Self::as_slice), for writing.
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        self.require::<T>()?;
        Ok(bytemuck::checked::cast_slice_mut(self.view_mut()?.into_host_bytes()?))
    }

    /// The elements, with a copy only if they are shared. It is an error if `T` is not their type, or they are not in host memory.
    pub fn into_vec<T: Element>(self) -> Result<Vec<T>> {
        self.require::<T>()?;
        self.view()?.into_host_bytes()?;
        match self.elements {
            Elements::Host(storage) => Ok(T::retrieve(storage).expect("the storage is of type `dtype`")),
            Elements::Shared(_) => self.as_slice().map(Vec::from),
            #[cfg(feature = "gpu")]
            Elements::Device(_) => unreachable!("it has host bytes"),
        }
    }

    fn require<T: Element>(&self) -> Result<()> {
        if T::DTYPE != self.dtype {
            return Err(Error::misuse(format!("the tensor holds {}, not {}", self.dtype, T::DTYPE)));
        }
        Ok(())
    }
}

#[cold]
pub(super) fn no_memory(dtype: DType, shape: &[usize]) -> Error {
    Error::new(ErrorKind::System, format!("there is no memory for a {dtype} tensor of shape {shape:?}"))
}

#[cfg(feature = "gpu")]
impl Tensor {
    pub(crate) fn on_device(dtype: DType, shape: &[usize], memory: Memory) -> Self {
        assert_eq!(shape.iter().product::<usize>() * dtype.bytes(), memory.bytes());
        Self { dtype, shape: shape.into(), elements: Elements::Device(memory) }
    }

    #[cfg(feature = "cuda")]
    pub(super) fn into_memory<T: Element>(self) -> Result<Option<Memory>> {
        self.require::<T>()?;
        Ok(if let Elements::Device(memory) = self.elements { Some(memory) } else { None })
    }
}

/// Runs `$body` on the vector of `$storage`, whatever its type.
macro_rules! with_values {
    ($storage:expr, $values:ident => $body:expr) => {
        with_values!($storage, $values => $body; Bool U8 I8 U16 I16 U32 I32 U64 I64 F16 BF16 F32 F64)
    };
    ($storage:expr, $values:ident => $body:expr; $($variant:ident)*) => {
        match $storage { $(Storage::$variant($values) => $body,)* }
    };
}

#[cfg_attr(feature = "gpu", allow(unsafe_code))]
impl Buffer for Tensor {
    #[inline]
    fn view(&self) -> Result<View<'_>> {
        let view = match &self.elements {
            Elements::Host(storage) => with_values!(storage, values => View::new(values)),
            Elements::Shared(block) => return Ok(View::of_tensor(self.dtype, &self.shape, block.bytes())),
            #[cfg(feature = "gpu")]
            // SAFETY: the memory is borrowed, and the default stream always exists.
            Elements::Device(memory) => unsafe {
                View::from_device(
                    self.dtype,
                    memory.address(),
                    self.shape.iter().product(),
                    super::Device::cuda(memory.context.ordinal, 0),
                )
            },
        };
        view.with_shape(&self.shape)
    }

    #[inline]
    fn view_mut(&mut self) -> Result<ViewMut<'_>> {
        let view = match &mut self.elements {
            Elements::Host(storage) => with_values!(storage, values => ViewMut::new(values)),
            Elements::Shared(block) => return Ok(ViewMut::of_tensor(self.dtype, &self.shape, block.bytes_mut())),
            #[cfg(feature = "gpu")]
            // SAFETY: the memory is borrowed mutably, and the default stream always exists.
            Elements::Device(memory) => unsafe {
                ViewMut::from_device(
                    self.dtype,
                    memory.address(),
                    self.shape.iter().product(),
                    super::Device::cuda(memory.context.ordinal, 0),
                )
            },
        };
        view.with_shape(&self.shape)
    }
}

impl Clone for Tensor {
    fn clone(&self) -> Self {
        match &self.elements {
            Elements::Host(storage) => Self::on_host(self.dtype, self.shape.clone(), storage.clone()),
            Elements::Shared(block) => {
                let mut copy = Self::zeros(self.dtype, &self.shape).expect("a tensor could not be cloned");
                copy.view_mut()
                    .and_then(ViewMut::into_host_bytes)
                    .expect("it is in host memory")
                    .copy_from_slice(block.bytes());
                copy
            }
            #[cfg(feature = "gpu")]
            Elements::Device(memory) => {
                Self::copy_to_device(self, memory.context.ordinal).expect("a tensor could not be cloned")
            }
        }
    }
}

/// Tensors are equal if their types, shapes and elements are, wherever they are.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        match (&self.elements, &other.elements) {
            (Elements::Host(mine), Elements::Host(theirs)) => self.shape == other.shape && mine == theirs,
            (Elements::Shared(_), _) => self.clone() == *other,
            (_, Elements::Shared(_)) => *self == other.clone(),
            #[cfg(feature = "gpu")]
            _ => {
                let [mine, theirs] =
                    [self, other].map(|it| Self::copy_to_host(it).expect("a tensor could not be read"));
                mine == theirs
            }
        }
    }
}

/// The rows that an allgather or an alltoall brought from all ranks.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Received {
    /// The rows, ordered by sender, in the place of the input.
    pub tensor: Tensor,
    /// How many rows came from each sender.
    pub splits: Vec<usize>,
}
