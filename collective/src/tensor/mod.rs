//! Element types, buffers and reduction kernels.

mod arena;
mod blank;
mod buffer;
#[cfg(feature = "gpu")]
pub mod cuda;
mod dtype;
pub(crate) mod kernel;
mod op;
mod owned;
mod ready;
mod slices;
mod span;
mod view;

pub(crate) use arena::Arena;
pub(crate) use blank::Blank;
pub use buffer::Buffer;
pub use dtype::{DType, Element};
pub use op::{Compression, Op, Reduction};
pub use owned::{Received, Tensor};
pub(crate) use ready::{DeviceEvent, Ready};
pub(crate) use slices::Slices;
pub(crate) use span::{BatchMemory, Span};
pub(crate) use view::Shape;
pub use view::{Device, Layout, Place, View, ViewMut};
