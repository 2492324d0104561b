//! Checks the arguments of each collective and submits it. The pointers must keep to the crate's contract.

use std::ffi::{c_int, c_void};

use sirtaki::{Received, Result};

use crate::buffer::Foreign;
use crate::options::{Call, sirtaki_options};
use crate::pointer::{self, Out, borrow};
use crate::request::sirtaki_request;
use crate::result::{give, sirtaki_result};
use crate::types::{sirtaki_dtype, sirtaki_op};
use crate::world::{rank_from, sirtaki_world};

pub(crate) unsafe fn allreduce(
    world: *const sirtaki_world,
    data: *mut c_void,
    len: usize,
    dtype: sirtaki_dtype,
    op: sirtaki_op,
    options: *const sirtaki_options,
) -> Result<sirtaki_request> {
    // SAFETY: the contract.
    let (call, buffer) = unsafe { arguments(world, data, [len], dtype, options) }?;
    Ok(sirtaki_request::new(call.set.allreduce(call.name, buffer, call.reduction(op)?)?, |_| Ok(())))
}

pub(crate) unsafe fn broadcast(
    world: *const sirtaki_world,
    data: *mut c_void,
    len: usize,
    dtype: sirtaki_dtype,
    root: c_int,
    options: *const sirtaki_options,
) -> Result<sirtaki_request> {
    // SAFETY: the contract.
    let (call, buffer) = unsafe { arguments(world, data, [len], dtype, options) }?;
    Ok(sirtaki_request::new(call.set.broadcast(call.name, buffer, rank_from(root)?)?, |_| Ok(())))
}

pub(crate) unsafe fn allgather(
    world: *const sirtaki_world,
    data: *const c_void,
    shape: [usize; 2],
    dtype: sirtaki_dtype,
    options: *const sirtaki_options,
    result: *mut *mut sirtaki_result,
) -> Result<sirtaki_request> {
    // SAFETY: the contract.
    let (out, (call, buffer)) =
        unsafe { (Out::for_handle(result, "result")?, arguments(world, data, shape, dtype, options)?) };
    let deliver = move |received: Received| give(&out, received.tensor, Some(received.splits));
    Ok(sirtaki_request::new(call.set.allgather(call.name, buffer)?, deliver))
}

pub(crate) unsafe fn reducescatter(
    world: *const sirtaki_world,
    data: *const c_void,
    shape: [usize; 2],
    dtype: sirtaki_dtype,
    op: sirtaki_op,
    options: *const sirtaki_options,
    result: *mut *mut sirtaki_result,
) -> Result<sirtaki_request> {
    // SAFETY: the contract.
    let (out, (call, buffer)) =
        unsafe { (Out::for_handle(result, "result")?, arguments(world, data, shape, dtype, options)?) };
    let pending = call.set.reducescatter(call.name, buffer, call.reduction(op)?)?;
    Ok(sirtaki_request::new(pending, move |tensor| give(&out, tensor, None)))
}

pub(crate) unsafe fn alltoall(
    world: *const sirtaki_world,
    data: *const c_void,
    shape: [usize; 2],
    dtype: sirtaki_dtype,
    splits: *const usize,
    options: *const sirtaki_options,
    result: *mut *mut sirtaki_result,
) -> Result<sirtaki_request> {
    // SAFETY: the contract.
    let (out, (call, buffer)) =
        unsafe { (Out::for_handle(result, "result")?, arguments(world, data, shape, dtype, options)?) };
    // SAFETY: the contract, by which there is one for each member.
    let splits =
        (!splits.is_null()).then(|| unsafe { pointer::slice(splits, call.set.size(), "splits") }).transpose()?;
    let deliver = move |received: Received| give(&out, received.tensor, Some(received.splits));
    Ok(sirtaki_request::new(call.set.alltoall(call.name, buffer, splits)?, deliver))
}

pub(crate) unsafe fn barrier(world: *const sirtaki_world, options: *const sirtaki_options) -> Result<sirtaki_request> {
    // SAFETY: the contract.
    let call = unsafe { Call::new(world, options) }?;
    Ok(sirtaki_request::new(call.set.start_barrier()?, Ok))
}

pub(crate) unsafe fn join(world: *const sirtaki_world, last_rank: *mut c_int) -> Result<sirtaki_request> {
    // SAFETY: the contract.
    let (world, out) = unsafe { (borrow(world, "world")?, Out::new(last_rank, "last_rank")?) };
    Ok(sirtaki_request::new(world.0.start_join()?, move |last| {
        out.set(last as c_int);
        Ok(())
    }))
}

unsafe fn arguments<'a, const DIMENSIONS: usize>(
    world: *const sirtaki_world,
    data: *const c_void,
    shape: [usize; DIMENSIONS],
    dtype: sirtaki_dtype,
    options: *const sirtaki_options,
) -> Result<(Call<'a>, Foreign<DIMENSIONS>)> {
    // SAFETY: the contract.
    unsafe {
        let call = Call::new(world, options)?;
        Foreign::new(data, shape, dtype, call.place).map(|buffer| (call, buffer))
    }
}
