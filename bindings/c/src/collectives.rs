//! The collectives as C calls them: each blocking, and each returning a request.

use std::ffi::{c_int, c_void};

use crate::options::sirtaki_options;
use crate::request::{block_on, hand_over, sirtaki_request};
use crate::result::sirtaki_result;
use crate::start;
use crate::status::sirtaki_status;
use crate::types::{sirtaki_dtype, sirtaki_op};
use crate::world::sirtaki_world;

/// Replaces the `len` elements at `data` with the reduction of all ranks'. All ranks get the same bits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sirtaki_allreduce(
    world: *const sirtaki_world,
    data: *mut c_void,
    len: usize,
    dtype: sirtaki_dtype,
    op: sirtaki_op,
    options: *const sirtaki_options,
) -> sirtaki_status {
    // SAFETY: the contract.
    block_on(|| unsafe { start::allreduce(world, data, len, dtype, op, options) })
}

/// Starts `sirtaki_allreduce`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sirtaki_allreduce_async(
    world: *const sirtaki_world,
    data: *mut c_void,
    len: usize,
    dtype: sirtaki_dtype,
    op: sirtaki_op,
    options: *const sirtaki_options,
    request: *mut *mut sirtaki_request,
) -> sirtaki_status {
    // SAFETY: the contract.
    unsafe { hand_over(request, || start::allreduce(world, data, len, dtype, op, options)) }
}

/// Replaces the `len` elements at `data` with those of `root`, which is a rank of the whole job even in a process set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sirtaki_broadcast(
    world: *const sirtaki_world,
    data: *mut c_void,
    len: usize,
    dtype: sirtaki_dtype,
    root: c_int,
    options: *const sirtaki_options,
) -> sirtaki_status {
    // SAFETY: the contract.
    block_on(|| unsafe { start::broadcast(world, data, len, dtype, root, options) })
}

/// Starts `sirtaki_broadcast`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sirtaki_broadcast_async(
    world: *const sirtaki_world,
    data: *mut c_void,
    len: usize,
    dtype: sirtaki_dtype,
    root: c_int,
    options: *const sirtaki_options,
    request: *mut *mut sirtaki_request,
) -> sirtaki_status {
    // SAFETY: the contract.
    unsafe { hand_over(request, || start::broadcast(world, data, len, dtype, root, options)) }
}

/// Gives every rank all ranks' rows of `row_len` elements, in rank order. Each rank may have its own number of `rows`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sirtaki_allgather(
    world: *const sirtaki_world,
    data: *const c_void,
    rows: usize,
    row_len: usize,
    dtype: sirtaki_dtype,
    options: *const sirtaki_options,
    result: *mut *mut sirtaki_result,
) -> sirtaki_status {
    // SAFETY: the contract.
    block_on(|| unsafe { start::allgather(world, data, [rows, row_len], dtype, options, result) })
}

/// Starts `sirtaki_allgather`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sirtaki_allgather_async(
    world: *const sirtaki_world,
    data: *const c_void,
    rows: usize,
    row_len: usize,
    dtype: sirtaki_dtype,
    options: *const sirtaki_options,
    result: *mut *mut sirtaki_result,
    request: *mut *mut sirtaki_request,
) -> sirtaki_status {
    // SAFETY: the contract.
    unsafe { hand_over(request, || start::allgather(world, data, [rows, row_len], dtype, options, result)) }
}

/// Reduces all ranks' rows, and gives each of `n` ranks `rows / n` of them, and the first `rows % n` ranks one more.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sirtaki_reducescatter(
    world: *const sirtaki_world,
    data: *const c_void,
    rows: usize,
    row_len: usize,
    dtype: sirtaki_dtype,
    op: sirtaki_op,
    options: *const sirtaki_options,
    result: *mut *mut sirtaki_result,
) -> sirtaki_status {
    // SAFETY: the contract.
    block_on(|| unsafe { start::reducescatter(world, data, [rows, row_len], dtype, op, options, result) })
}

/// Starts `sirtaki_reducescatter`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sirtaki_reducescatter_async(
    world: *const sirtaki_world,
    data: *const c_void,
    rows: usize,
    row_len: usize,
    dtype: sirtaki_dtype,
    op: sirtaki_op,
    options: *const sirtaki_options,
    result: *mut *mut sirtaki_result,
    request: *mut *mut sirtaki_request,
) -> sirtaki_status {
    // SAFETY: the contract.
    unsafe { hand_over(request, || start::reducescatter(world, data, [rows, row_len], dtype, op, options, result)) }
}

/// Sends the next `splits[i]` rows to each rank `i` of the process set, or equal parts if `splits` is null. The result
/// is ordered by sender.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sirtaki_alltoall(
    world: *const sirtaki_world,
    data: *const c_void,
    rows: usize,
    row_len: usize,
    dtype: sirtaki_dtype,
    splits: *const usize,
    options: *const sirtaki_options,
    result: *mut *mut sirtaki_result,
) -> sirtaki_status {
    // SAFETY: the contract.
    block_on(|| unsafe { start::alltoall(world, data, [rows, row_len], dtype, splits, options, result) })
}

/// Starts `sirtaki_alltoall`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sirtaki_alltoall_async(
    world: *const sirtaki_world,
    data: *const c_void,
    rows: usize,
    row_len: usize,
    dtype: sirtaki_dtype,
    splits: *const usize,
    options: *const sirtaki_options,
    result: *mut *mut sirtaki_result,
    request: *mut *mut sirtaki_request,
) -> sirtaki_status {
    // SAFETY: the contract.
    unsafe { hand_over(request, || start::alltoall(world, data, [rows, row_len], dtype, splits, options, result)) }
}

/// Returns once all ranks have called it. It has no name, and overtakes operations that only some ranks have started.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sirtaki_barrier(
    world: *const sirtaki_world,
    options: *const sirtaki_options,
) -> sirtaki_status {
    // SAFETY: the contract.
    block_on(|| unsafe { start::barrier(world, options) })
}

/// Starts `sirtaki_barrier`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sirtaki_barrier_async(
    world: *const sirtaki_world,
    options: *const sirtaki_options,
    request: *mut *mut sirtaki_request,
) -> sirtaki_status {
    // SAFETY: the contract.
    unsafe { hand_over(request, || start::barrier(world, options)) }
}

/// Says that this rank has run out of data, returns once all have, and gives the last to do so. Meanwhile this rank
/// adds nothing to the others' allreduces and passes their barriers. Their other operations fail.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sirtaki_join(world: *const sirtaki_world, last_rank: *mut c_int) -> sirtaki_status {
    // SAFETY: the contract.
    block_on(|| unsafe { start::join(world, last_rank) })
}

/// Starts `sirtaki_join`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sirtaki_join_async(
    world: *const sirtaki_world,
    last_rank: *mut c_int,
    request: *mut *mut sirtaki_request,
) -> sirtaki_status {
    // SAFETY: the contract.
    unsafe { hand_over(request, || start::join(world, last_rank)) }
}
