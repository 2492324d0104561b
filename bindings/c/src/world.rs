//! The job and its process sets.

use std::ffi::{c_int, c_void};

use sirtaki::{Config, ProcessSet, Rendezvous, Result, World};

use crate::pointer::{self, Out, borrow};
use crate::status::{guard, misuse, sirtaki_status};

/// This process's part in a job.
pub struct sirtaki_world(pub(crate) World);

/// Some of a world's ranks.
pub struct sirtaki_process_set {
    set: ProcessSet,
    /// That of its world, which no other world of this process has.
    generation: u64,
}

impl sirtaki_process_set {
    pub(crate) fn within(&self, world: &sirtaki_world) -> Result<&ProcessSet> {
        match self.generation == world.0.generation() {
            true => Ok(&self.set),
            false => Err(misuse("the process set belongs to another world")),
        }
    }
}

pub(crate) fn rank_from(rank: c_int) -> Result<usize> {
    rank.try_into().map_err(|_| misuse(format!("there is no rank {rank}")))
}

/// Answers a question about a handle. Each pointer comes with its name.
unsafe fn tell<T>(
    handle: (*const T, &str),
    out: (*mut c_int, &str),
    answer: fn(&T) -> Option<usize>,
) -> sirtaki_status {
    guard(|| {
        // SAFETY: the contract.
        let (handle, out) = unsafe { (borrow(handle.0, handle.1)?, Out::new(out.0, out.1)?) };
        out.set(answer(handle).map_or(-1, |count| count as c_int));
        Ok(())
    })
}

/// Joins the job that this process's launcher started, with the settings in the environment, and returns once all ranks
/// have. With no launcher the job has one rank. Each call makes a new world.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sirtaki_init(world: *mut *mut sirtaki_world) -> sirtaki_status {
    guard(|| {
        // SAFETY: the contract.
        let out = unsafe { Out::for_handle(world, "world") }?;
        sirtaki::init().map(|world| out.give(sirtaki_world(world)))
    })
}

/// Like `sirtaki_init`, as `rank` of `size` ranks that find each other through an exchange of the program's own, such as
/// `MPI_Allgather` or a key-value store. `exchange` is called twice. It must put the `bytes` at `own` of every rank into
/// `all`, in the ranks' order, bound its own wait, and return 0 if it succeeds. The bytes hold no secret.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sirtaki_init_through(
    rank: c_int,
    size: c_int,
    exchange: Option<
        unsafe extern "C" fn(user: *mut c_void, own: *const c_void, all: *mut c_void, bytes: usize) -> c_int,
    >,
    user: *mut c_void,
    world: *mut *mut sirtaki_world,
) -> sirtaki_status {
    guard(|| {
        // SAFETY: the contract.
        let (out, rank, config) = (unsafe { Out::for_handle(world, "world") }?, rank_from(rank)?, Config::from_env()?);
        let size = usize::try_from(size).map_err(|_| misuse(format!("a job cannot have {size} ranks")))?;
        let exchange = exchange.ok_or_else(|| misuse("`exchange` is a null pointer"))?;
        let rendezvous = Rendezvous::through(rank, size, &config, |own| {
            let mut all = vec![0; size * own.len()];
            // SAFETY: the contract, and both buffers are as long as it says.
            match unsafe { exchange(user, own.as_ptr().cast(), all.as_mut_ptr().cast(), own.len()) } {
                0 => Ok(all.chunks(own.len()).map(Vec::from).collect()),
                status => Err(format!("`exchange` returned {status}")),
            }
        })?;
        World::new(rendezvous.configure(rank, config)).map(|world| out.give(sirtaki_world(world)))
    })
}

/// Frees `world`, which may be null. This rank leaves the job once its process sets and requests are gone too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sirtaki_finalize(world: *mut sirtaki_world) -> sirtaki_status {
    // SAFETY: the contract.
    guard(|| unsafe { pointer::free(world, "world") })
}

/// This process's number, from 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sirtaki_rank(world: *const sirtaki_world, rank: *mut c_int) -> sirtaki_status {
    // SAFETY: the contract.
    unsafe { tell((world, "world"), (rank, "rank"), |world| Some(world.0.topology().rank)) }
}

/// The number of ranks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sirtaki_size(world: *const sirtaki_world, size: *mut c_int) -> sirtaki_status {
    // SAFETY: the contract.
    unsafe { tell((world, "world"), (size, "size"), |world| Some(world.0.topology().size)) }
}

/// This process's number among the ranks of its host.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sirtaki_local_rank(world: *const sirtaki_world, rank: *mut c_int) -> sirtaki_status {
    // SAFETY: the contract.
    unsafe { tell((world, "world"), (rank, "rank"), |world| Some(world.0.topology().local_rank)) }
}

/// The number of ranks on this host.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sirtaki_local_size(world: *const sirtaki_world, size: *mut c_int) -> sirtaki_status {
    // SAFETY: the contract.
    unsafe { tell((world, "world"), (size, "size"), |world| Some(world.0.topology().local_size)) }
}

/// This process's number among the ranks that have its local rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sirtaki_cross_rank(world: *const sirtaki_world, rank: *mut c_int) -> sirtaki_status {
    // SAFETY: the contract.
    unsafe { tell((world, "world"), (rank, "rank"), |world| Some(world.0.topology().cross_rank)) }
}

/// The number of ranks that have its local rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sirtaki_cross_size(world: *const sirtaki_world, size: *mut c_int) -> sirtaki_status {
    // SAFETY: the contract.
    unsafe { tell((world, "world"), (size, "size"), |world| Some(world.0.topology().cross_size)) }
}

/// Makes the set of these `count` ranks. It involves no other rank: sets with the same members are the same set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sirtaki_process_set_create(
    world: *const sirtaki_world,
    ranks: *const c_int,
    count: usize,
    set: *mut *mut sirtaki_process_set,
) -> sirtaki_status {
    guard(|| {
        // SAFETY: the contract.
        let (out, world, ranks) = unsafe {
            (Out::for_handle(set, "set")?, &borrow(world, "world")?.0, pointer::slice(ranks, count, "ranks")?)
        };
        let ranks: Vec<_> = ranks.iter().copied().map(rank_from).collect::<Result<_>>()?;
        out.give(sirtaki_process_set { set: world.process_set(ranks)?, generation: world.generation() });
        Ok(())
    })
}

/// Frees `set`, which may be null. Its operations in flight go on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sirtaki_process_set_free(set: *mut sirtaki_process_set) -> sirtaki_status {
    // SAFETY: the contract.
    guard(|| unsafe { pointer::free(set, "set") })
}

/// This process's position among the members in ascending order, or -1 if it is not one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sirtaki_process_set_rank(set: *const sirtaki_process_set, rank: *mut c_int) -> sirtaki_status {
    // SAFETY: the contract.
    unsafe { tell((set, "set"), (rank, "rank"), |set| set.set.rank()) }
}

/// The number of members.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sirtaki_process_set_size(set: *const sirtaki_process_set, size: *mut c_int) -> sirtaki_status {
    // SAFETY: the contract.
    unsafe { tell((set, "set"), (size, "size"), |set| Some(set.set.size())) }
}
