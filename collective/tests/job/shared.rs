//! Tensors in memory that a host's ranks share, beside ranks that freeze, die or fork.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use rustix::process::Signal;
use sirtaki::{Communicator, DType, ErrorKind, Op, Result, Tensor};

use crate::processes::{launch, role, say, wait_for_test};
use crate::{assert_fails, with_communicators};

const LEN: usize = 1 << 18;
const PAGE_BYTES: usize = 64 << 10;

fn filled(tensor: Result<Tensor>, value: f32) -> Tensor {
    let mut tensor = tensor.unwrap();
    tensor.as_mut_slice().unwrap().fill(value);
    tensor
}

fn holds(tensor: &Tensor, value: f32) -> bool {
    tensor.as_slice::<f32>().unwrap().iter().all(|&it| it == value)
}

/// Has this process send itself `signal` when it first touches the page that is three quarters into `tensor`.
fn set_trap(tensor: &Tensor, signal: libc::c_int) {
    static TRAP: [AtomicUsize; 2] = [AtomicUsize::new(0), AtomicUsize::new(0)];
    extern "C" fn spring(_: libc::c_int) {
        // SAFETY: bare system calls, on a page of the tensor.
        unsafe {
            libc::mprotect(TRAP[0].load(SeqCst) as _, PAGE_BYTES, libc::PROT_READ | libc::PROT_WRITE);
            libc::raise(TRAP[1].load(SeqCst) as _);
        }
    }
    let start = tensor.as_slice::<f32>().unwrap().as_ptr().addr();
    TRAP[0].store((start + 3 * LEN).next_multiple_of(PAGE_BYTES), SeqCst);
    TRAP[1].store(signal as usize, SeqCst);
    // SAFETY: the handler makes the page usable again.
    unsafe {
        libc::signal(libc::SIGSEGV, spring as extern "C" fn(_) as usize);
        libc::mprotect(TRAP[0].load(SeqCst) as _, PAGE_BYTES, libc::PROT_NONE);
    }
}

/// Rank 1 stops halfway through its share, which it writes into both tensors.
fn sum_beside_a_trap(way: &str, signal: libc::c_int) -> (Tensor, Result<()>, Box<dyn Send>) {
    let prepare = |tensor, rank: usize| {
        let tensor = filled(tensor, 1.0 + rank as f32);
        (rank == 1).then(|| set_trap(&tensor, signal));
        tensor
    };
    if way == "in order" {
        let mut comm = Communicator::from_env().unwrap();
        let mut tensor = prepare(comm.shared_tensor(DType::F32, &[LEN]), comm.rank());
        let outcome = comm.allreduce(&mut tensor, Op::Sum);
        return (tensor, outcome, Box::new(comm));
    }
    let world = sirtaki::init().unwrap();
    let tensor = Box::into_raw(Box::new(prepare(world.shared_tensor(DType::F32, &[LEN]), world.rank())));
    // SAFETY: as for a C program, the tensor is the operation's until that has been waited for.
    let mut pending = world.allreduce("sum", unsafe { &mut *tensor }, Op::Sum).unwrap();
    while way == "in slices" && !pending.wait_timeout(Duration::from_millis(5)) {}
    let outcome = pending.wait().map(drop);
    // SAFETY: as above.
    (*unsafe { Box::from_raw(tensor) }, outcome, Box::new(world))
}

#[test]
fn a_peer_that_wakes_cannot_write_to_a_tensor_that_its_owner_has_got_back() {
    if let Some(way) = role() {
        let (mut tensor, outcome, _job) = sum_beside_a_trap(&way, libc::SIGSTOP);
        say(format_args!("{:?}", outcome.map_err(|error| error.kind())));
        tensor = filled(Ok(tensor), 7.0);
        say("rewritten");
        wait_for_test();
        let mappings = std::fs::read_to_string("/proc/self/maps").unwrap().matches("sirtaki-tensors").count();
        return say(format_args!("{} with {mappings}", holds(&tensor, 7.0)));
    }
    for (_rendezvous, mut ranks) in
        ["in order", "blocking", "in slices"].map(|way| launch(2, way, &[("SIRTAKI_PEER_TIMEOUT", "5")]))
    {
        assert_eq!([ranks[0].line(), ranks[0].line()], ["Err(PeerLost)", "rewritten"]);
        ranks[1].signal(Signal::CONT);
        // Its partner had finished, but the second half of what it has read is no longer that rank's.
        assert_eq!(ranks[1].line(), "Err(PeerLost)");
        ranks[0].release();
        // The other rank's memory is mapped only if the tensors went directly.
        assert_eq!(ranks[0].line(), "true with 2");
    }
}

#[test]
fn a_peer_that_dies_halfway_is_an_error_and_the_tensor_stays_usable() {
    if let Some(way) = role() {
        let (tensor, outcome, job) = sum_beside_a_trap(&way, libc::SIGKILL);
        assert_fails(outcome, ErrorKind::PeerLost, "rank 1");
        drop(job);
        return say(tensor.as_slice::<f32>().unwrap().iter().all(|value| [1.0, 3.0].contains(value)));
    }
    let (_rendezvous, ranks) = launch(2, "in order", &[]);
    assert_eq!(ranks[0].line(), "true");
}

#[test]
fn a_forked_child_can_neither_write_to_its_parents_tensor_nor_free_it() {
    if role().is_some() {
        let mut comm = Communicator::from_env().unwrap();
        let (mut tensor, mut status) = (filled(comm.shared_tensor(DType::F32, &[LEN]), 2.0), 1);
        // SAFETY: the child only allocates, which the C library allows after a fork, and makes system calls.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                let has_seen_it = holds(&tensor, 2.0);
                drop(filled(Ok(tensor), 9.0));
                drop(filled(comm.shared_tensor(DType::F32, &[LEN]), 9.0));
                libc::_exit(i32::from(!has_seen_it));
            }
            libc::waitpid(child, &mut status, 0);
        }
        comm.allreduce(&mut tensor, Op::Sum).unwrap();
        return say(status == 0 && holds(&tensor, 4.0) && holds(&comm.shared_tensor(DType::F32, &[LEN]).unwrap(), 0.0));
    }
    let (_rendezvous, ranks) = launch(2, "", &[]);
    assert_eq!([ranks[0].line(), ranks[1].line()], ["true"; 2]);
}

#[test]
fn mistakes_and_a_lack_of_memory_are_errors_after_which_the_job_goes_on() {
    with_communicators(4, |mut comm| {
        assert_fails(comm.shared_tensor(DType::U8, &[1 << 46]), ErrorKind::System, "no memory for a u8 tensor");
        let mut tensor = filled(comm.shared_tensor(DType::F32, &[LEN + comm.rank() % 2]), 1.0);
        assert_fails(comm.allreduce(&mut tensor, Op::Sum), ErrorKind::Mismatch, "shapes differ");
        let outcome = if comm.rank() == 0 { comm.barrier() } else { comm.allreduce(&mut tensor, Op::Sum) };
        assert_fails(outcome, ErrorKind::Mismatch, "barrier");
        assert!(holds(&tensor, 1.0));
        // A part of a shared tensor is shared too.
        comm.allreduce(&mut tensor.as_mut_slice::<f32>().unwrap()[5..LEN - 3], Op::Sum).unwrap();
        let values = tensor.clone().into_vec::<f32>().unwrap();
        assert!(values.iter().enumerate().all(|(at, &it)| it == if (5..LEN - 3).contains(&at) { 4.0 } else { 1.0 }));
    });
}
