//! Tensors that cross to and from any framework without a copy, in DLPack's capsules.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::ptr::{self, NonNull};
use std::slice;

use pyo3::exceptions::PyValueError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict, PyTuple};
use sirtaki::internals::claims::Addresses;
use sirtaki::{Buffer, DType, Device, Place, Tensor, View, ViewMut};
use smallvec::SmallVec;

use crate::error::raise;

/// A consumer renames the capsule when it takes over the duty to free the tensor.
const UNUSED: &CStr = c"dltensor";

const CPU: i32 = 1;
const CUDA: i32 = 2;
const PINNED: i32 = 3;

/// Each type with its code in DLPack and its letter in NumPy, which has no `bf16`.
const TYPES: [(DType, u8, char); 13] = [
    (DType::F32, 2, 'f'),
    (DType::F16, 2, 'f'),
    (DType::F64, 2, 'f'),
    (DType::BF16, 4, 'V'),
    (DType::I8, 0, 'i'),
    (DType::I16, 0, 'i'),
    (DType::I32, 0, 'i'),
    (DType::I64, 0, 'i'),
    (DType::U8, 1, 'u'),
    (DType::U16, 1, 'u'),
    (DType::U32, 1, 'u'),
    (DType::U64, 1, 'u'),
    (DType::Bool, 6, 'b'),
];

/// `DLManagedTensor`, with the structs in it written out.
#[repr(C)]
struct Managed {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// Null means row-major.
    strides: *const i64,
    byte_offset: u64,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Managed)>,
}

type Shape = SmallVec<[usize; 4]>;

/// A framework's tensor. Its owner, such as a capsule that stays unused, keeps the memory alive. So dropping this needs
/// no GIL: PyO3 puts off the release until some thread has it.
pub struct Foreign {
    _owner: Py<PyAny>,
    dtype: DType,
    shape: Shape,
    len: usize,
    address: usize,
    device: Option<Device>,
}

impl Foreign {
    /// `stream` is the one on which a CUDA tensor becomes ready.
    pub fn new(capsule: Bound<'_, PyCapsule>, stream: usize) -> PyResult<Self> {
        // SAFETY: by DLPack's rules, a capsule of this name holds a `Managed` that is valid while it lives.
        let tensor = unsafe { capsule.pointer_checked(Some(UNUSED))?.cast::<Managed>().as_ref() };
        let read = |values: *const i64| match NonNull::new(values.cast_mut()) {
            // SAFETY: the shape and the strides, unless null, have one value for each dimension.
            Some(values) => unsafe { slice::from_raw_parts(values.as_ptr(), tensor.ndim as usize) },
            None => &[],
        };
        let shape: SmallVec<_> = read(tensor.shape).iter().map(|&extent| extent as usize).collect();
        let len = shape.iter().product();

        let is_wanted = |&&(it, code, _): &&(DType, _, _)| (code, 8 * it.bytes()) == (tensor.code, tensor.bits.into());
        let Some(&(dtype, ..)) = TYPES.iter().find(is_wanted).filter(|_| tensor.lanes == 1) else {
            return Err(PyValueError::new_err("a tensor must hold bool, integers, or real floats of 16 to 64 bits"));
        };
        let mut step = 1;
        for (&extent, &stride) in shape.iter().zip(read(tensor.strides)).rev() {
            if len > 0 && extent > 1 && stride as usize != step {
                return Err(PyValueError::new_err("a tensor must be contiguous"));
            }
            step *= extent;
        }
        let device = match tensor.device_type {
            CPU | PINNED => None,
            CUDA => Some(Device::cuda(tensor.device_id as usize, stream)),
            _ => return Err(PyValueError::new_err("a tensor must be on the CPU or on a CUDA device")),
        };
        let start = tensor.data.expose_provenance();
        if start == 0 && len > 0 {
            return Err(PyValueError::new_err("a tensor must have its elements in memory"));
        }
        let address = if len == 0 { align_of::<u64>() } else { start + tensor.byte_offset as usize };
        Ok(Self { _owner: capsule.into_any().unbind(), dtype, shape, len, address, device })
    }

    /// Takes a capsule, or in a fraction of its time the owner, address, type and length of a flat tensor on the host.
    pub fn lent(tensor: Bound<'_, PyAny>, stream: usize) -> PyResult<Self> {
        let Ok(parts) = tensor.cast_exact::<PyTuple>() else { return Self::new(tensor.cast_into()?, stream) };
        let (owner, address, dtype, len) = parts.extract()?;
        // SAFETY: the module is private to the package, which gives it only what a tensor says of itself.
        unsafe { Self::at(owner, address, dtype, Shape::from_slice(&[len])) }
    }

    /// `dtype` is a place in [`TYPES`].
    ///
    /// # Safety
    ///
    /// `address` must be 0, or that of contiguous elements of this type and shape in host memory that `owner` keeps.
    pub unsafe fn at(owner: Py<PyAny>, address: usize, dtype: usize, shape: Shape) -> PyResult<Self> {
        let len = shape.iter().product();
        let address = if len == 0 { align_of::<u64>() } else { address };
        let Some(&(dtype, ..)) = TYPES.get(dtype).filter(|_| address != 0) else {
            return Err(PyValueError::new_err("a tensor must have a known type, and its elements in memory"));
        };
        Ok(Self { _owner: owner, dtype, len, shape, address, device: None })
    }

    /// A copy of a tensor that is in host memory.
    ///
    /// # Panics
    /// If it is on a device.
    pub fn copy(&self) -> sirtaki::Result<Tensor> {
        let (source, mut copy) = (self.view()?, Tensor::zeros(self.dtype, &self.shape)?);
        let bytes = source.as_bytes().expect("the tensor is on the host");
        let target = ptr::with_exposed_provenance_mut(copy.view_mut()?.address());
        // SAFETY: the copy is ours, and has the same type and shape.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), target, bytes.len()) };
        Ok(copy)
    }

    pub fn addresses(&self) -> Addresses {
        self.address..self.address + self.len * self.dtype.bytes()
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Empties a tensor that repeats the one at `index` in its group. Ranks that repeat others then differ in its shape.
    pub fn stand_in_for(&mut self, index: usize) {
        (self.shape, self.len) = (SmallVec::from_slice(&[0, index]), 0);
    }

    fn bytes(&self) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(ptr::with_exposed_provenance_mut(self.address), self.len * self.dtype.bytes())
    }
}

impl Buffer for Foreign {
    fn view(&self) -> sirtaki::Result<View<'_>> {
        // SAFETY: the owner keeps `len` contiguous elements alive, which the program leaves alone while in flight.
        let view = unsafe {
            match self.device {
                Some(device) => View::from_device(self.dtype, self.address, self.len, device),
                None => View::from_bytes(self.dtype, &*self.bytes())?,
            }
        };
        view.with_shape(&self.shape)
    }

    fn view_mut(&mut self) -> sirtaki::Result<ViewMut<'_>> {
        if (self.dtype, self.device) == (DType::Bool, None) {
            // What `empty` gives for an output holds any bytes, and to the frameworks all but 0 are true.
            // SAFETY: as in `view`.
            unsafe { &mut *self.bytes() }.iter_mut().filter(|byte| **byte > 1).for_each(|byte| *byte = 1);
        }
        // SAFETY: as in `view`.
        let view = unsafe {
            match self.device {
                Some(device) => ViewMut::from_device(self.dtype, self.address, self.len, device),
                None => ViewMut::from_bytes(self.dtype, &mut *self.bytes())?,
            }
        };
        view.with_shape(&self.shape)
    }
}

/// A result that a framework can take over, and then writes to as it likes.
#[pyclass(frozen, module = "sirtaki._native")]
pub struct Array {
    tensor: std::sync::Arc<Tensor>,
    address: usize,
}

/// What a capsule of ours points to.
#[repr(C)]
struct Export {
    managed: Managed,
    shape: Vec<i64>,
    tensor: std::sync::Arc<Tensor>,
}

impl Array {
    pub fn new(mut tensor: Tensor) -> PyResult<Self> {
        Ok(Self { address: tensor.view_mut().map_err(raise)?.address(), tensor: tensor.into() })
    }

    fn codes(&self) -> (u8, char) {
        let (_, code, letter) = TYPES.iter().find(|it| it.0 == self.tensor.dtype()).expect("it came in as one of them");
        (*code, *letter)
    }
}

#[pymethods]
impl Array {
    fn capsule<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let shape: Vec<_> = self.tensor.shape().iter().map(|&extent| extent as i64).collect();
        let (device_type, device_id) = match self.tensor.place() {
            Place::Device(device) => (CUDA, device.ordinal as i32),
            _ => (CPU, 0),
        };
        let managed = Managed {
            data: ptr::with_exposed_provenance_mut(self.address),
            device_type,
            device_id,
            ndim: shape.len() as i32,
            code: self.codes().0,
            bits: 8 * self.tensor.dtype().bytes() as u8,
            lanes: 1,
            shape: shape.as_ptr(),
            strides: ptr::null(),
            byte_offset: 0,
            context: ptr::null_mut(),
            deleter: Some(free),
        };
        let export = Box::into_raw(Box::new(Export { managed, shape, tensor: self.tensor.clone() }));
        // SAFETY: the name is static, and either the consumer or `free_if_unused` frees the export, once.
        unsafe {
            Bound::from_owned_ptr_or_err(py, ffi::PyCapsule_New(export.cast(), UNUSED.as_ptr(), Some(free_if_unused)))
        }
    }

    #[getter]
    fn is_bool_on_host(&self) -> bool {
        (self.tensor.dtype(), self.tensor.place()) == (DType::Bool, Place::Host)
    }

    /// Unlike DLPack, this gives every version of NumPy an array that it may write to.
    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        if self.tensor.place() != Place::Host {
            return Err(PyValueError::new_err("NumPy cannot read a tensor on a device"));
        }
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("shape", PyTuple::new(py, self.tensor.shape())?)?;
        interface.set_item("typestr", format!("={}{}", self.codes().1, self.tensor.dtype().bytes()))?;
        interface.set_item("data", (self.address, false))?;
        Ok(interface)
    }
}

/// # Safety
///
/// `managed` is the start of a boxed `Export`, which nothing uses afterwards.
unsafe extern "C" fn free(managed: *mut Managed) {
    // SAFETY: the caller's promise.
    drop(unsafe { Box::from_raw(managed.cast::<Export>()) });
}

/// # Safety
///
/// `capsule` came from `Array::capsule`, and is being destroyed.
unsafe extern "C" fn free_if_unused(capsule: *mut ffi::PyObject) {
    // SAFETY: while the capsule has this name, it still owns the export.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, UNUSED.as_ptr()) != 0 {
            free(ffi::PyCapsule_GetPointer(capsule, UNUSED.as_ptr()).cast());
        }
    }
}
