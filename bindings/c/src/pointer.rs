//! Checks what can be checked of the pointers that C passes. The rest is the crate's contract.

use std::ptr::{NonNull, null_mut};

use sirtaki::Result;

use crate::status::misuse;

/// `name` is the argument's, for messages.
fn checked<T>(pointer: *const T, name: &str) -> Result<NonNull<T>> {
    match NonNull::new(pointer.cast_mut()) {
        None => Err(misuse(format!("`{name}` is a null pointer"))),
        Some(pointer) if !pointer.is_aligned() => Err(misuse(format!("`{name}` is not aligned"))),
        Some(pointer) => Ok(pointer),
    }
}

pub(crate) unsafe fn borrow<'a, T>(pointer: *const T, name: &str) -> Result<&'a T> {
    // SAFETY: the contract.
    Ok(unsafe { checked(pointer, name)?.as_ref() })
}

pub(crate) unsafe fn borrow_mut<'a, T>(pointer: *mut T, name: &str) -> Result<&'a mut T> {
    // SAFETY: the contract.
    Ok(unsafe { checked(pointer, name)?.as_mut() })
}

/// For an argument that may be null.
pub(crate) unsafe fn optional<'a, T>(pointer: *const T, name: &str) -> Result<Option<&'a T>> {
    // SAFETY: the contract.
    (!pointer.is_null()).then(|| unsafe { borrow(pointer, name) }).transpose()
}

pub(crate) unsafe fn slice<'a, T>(pointer: *const T, len: usize, name: &str) -> Result<&'a [T]> {
    if len > isize::MAX as usize / size_of::<T>() {
        return Err(misuse(format!("`{name}` cannot have {len} elements")));
    }
    // SAFETY: the contract.
    Ok(unsafe { NonNull::slice_from_raw_parts(checked(pointer, name)?, len).as_ref() })
}

/// Drops a handle that [`Out::give`] made, unless it is null.
pub(crate) unsafe fn free<T>(handle: *mut T, name: &str) -> Result<()> {
    if !handle.is_null() {
        // SAFETY: the contract.
        drop(unsafe { Box::from_raw(checked(handle, name)?.as_ptr()) });
    }
    Ok(())
}

/// Where C wants a value. It need not hold one yet.
pub(crate) struct Out<T>(NonNull<T>);

impl<T> Out<T> {
    /// `pointer` must stay valid for as long as the result.
    pub unsafe fn new(pointer: *mut T, name: &str) -> Result<Self> {
        checked(pointer, name).map(Self)
    }

    pub fn set(&self, value: T) {
        // SAFETY: the promise made to `new`.
        unsafe { self.0.write(value) }
    }
}

impl<T> Out<*mut T> {
    /// Like `new`, and sets the handle to null, as it will be after a failure.
    pub unsafe fn for_handle(pointer: *mut *mut T, name: &str) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::new(pointer, name) }.inspect(|out| out.set(null_mut()))
    }

    pub fn give(&self, value: T) {
        self.set(Box::into_raw(Box::new(value)));
    }
}
