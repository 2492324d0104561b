//! The tensors that the library makes for a C program.

use std::ffi::c_void;
use std::ptr::{null, null_mut, with_exposed_provenance_mut};

use sirtaki::{Buffer, Result, Tensor};

use crate::pointer::{self, Out};
use crate::status::{guard, sirtaki_status};
use crate::types::{self, sirtaki_dtype};
use crate::world::sirtaki_world;

/// The rows that a collective has made. Only the library makes one, since it may grow.
#[repr(C)]
pub struct sirtaki_result {
    /// The rows, with the input's type, row length and place. It is null if there are no elements.
    pub data: *mut c_void,
    /// How many there are.
    pub rows: usize,
    /// How many came from each rank of the process set, in order. It is null after a reducescatter or a scatter.
    pub splits: *const usize,
}

/// C sees only the start of this, which points into the rest.
#[repr(C)]
struct Owner {
    result: sirtaki_result,
    tensor: Tensor,
    splits: Option<Vec<usize>>,
}

pub(crate) fn give(out: &Out<*mut sirtaki_result>, mut tensor: Tensor, splits: Option<Vec<usize>>) -> Result<()> {
    let view = tensor.view_mut()?;
    let result = sirtaki_result {
        data: if view.layout().is_empty() { null_mut() } else { with_exposed_provenance_mut(view.address()) },
        rows: view.layout().shape()[0],
        splits: splits.as_ref().map_or(null(), Vec::as_ptr),
    };
    out.set(Box::into_raw(Box::new(Owner { result, tensor, splits })).cast());
    Ok(())
}

/// Makes `len` zeros in memory that the ranks of this host share, as a result of that many rows. If they all give such
/// memory to a collective, nothing is copied on the way. No other rank takes part in this call, and a failure ends nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sirtaki_shared_tensor(
    world: *const sirtaki_world,
    len: usize,
    dtype: sirtaki_dtype,
    result: *mut *mut sirtaki_result,
) -> sirtaki_status {
    guard(|| {
        // SAFETY: the contract.
        let (out, world) = unsafe { (Out::for_handle(result, "result")?, pointer::borrow(world, "world")?) };
        give(&out, world.0.shared_tensor(types::dtype(dtype)?, &[len])?, None)
    })
}

/// Frees a result and its data. `result` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sirtaki_result_free(result: *mut sirtaki_result) -> sirtaki_status {
    // SAFETY: the contract, and every result is the start of an `Owner`.
    guard(|| unsafe { pointer::free(result.cast::<Owner>(), "result") })
}
