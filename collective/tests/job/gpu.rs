//! What is particular to GPUs. Ranks share one, and NCCL takes them for hosts because their ids differ.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::{Arc, Barrier};
use std::time::Instant;

use rustix::process::Signal;
use sirtaki::cuda::cudarc::driver::{CudaContext, CudaStream, DevicePtr, sys};
use sirtaki::*;

use crate::buffers::OnDevice;
use crate::processes::{Process, command, role, say};
use crate::{assert_fails, matches};

fn launch(size: usize, role: &str, variables: &[&str]) -> (Rendezvous, Vec<Process>) {
    let rendezvous = Rendezvous::bind(([127, 0, 0, 1], 0).into(), size).unwrap();
    let start = |rank: usize| {
        let mut command = command(&[variables, &["NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1"]].concat(), role);
        command.env("SIRTAKI_HOST_ID", (rank / 2).to_string());
        Process::start(command.envs(rendezvous.variables(rank)).env("NCCL_HOSTID", format!("rank{rank}")))
    };
    let ranks = (0..size).map(start).collect();
    (rendezvous, ranks)
}

/// Runs `rank` in two processes.
fn on_two_ranks(variables: &[&str], rank: impl FnOnce(World)) {
    if role().is_some() {
        rank(init().unwrap());
        return say("done");
    }
    launch(2, "", variables).1.iter_mut().for_each(|rank| assert!(rank.line() == "done" && rank.succeeds()));
}

fn new_stream() -> Arc<CudaStream> {
    CudaContext::new(0).unwrap().new_stream().unwrap()
}

#[test]
fn without_a_gpu_a_device_tensor_is_an_error_and_host_tensors_work() {
    on_two_ranks(&["CUDA_VISIBLE_DEVICES=-1"], |world| {
        assert_fails(world.allreduce("w", OnDevice, Op::Sum), ErrorKind::Unsupported, "there is no*; ");
        assert_fails(cuda::default_device(0), ErrorKind::Unsupported, "there is no*; ");
        assert_eq!(world.allreduce("w", [1], Op::Sum).unwrap().wait().unwrap(), [2]);
    });
}

#[test]
#[ignore = "needs a GPU: make test-gpu"]
fn without_nccl_a_device_tensor_is_an_error_on_all_ranks_and_the_job_goes_on() {
    on_two_ranks(&["SIRTAKI_NCCL_LIBRARY=/no/libnccl.so.2"], |world| {
        let (tensor, mut comm) = (Tensor::copy_to_device(&[1f32], 0).unwrap(), Communicator::from_env().unwrap());
        let pattern = "on rank 0 (*): NCCL could not be loaded*SIRTAKI_NCCL_LIBRARY";
        assert_fails(comm.allgather(&tensor), ErrorKind::Unsupported, pattern);
        assert_fails(world.allreduce("w", tensor, Op::Sum).unwrap().wait(), ErrorKind::Unsupported, pattern);
        comm.barrier().and_then(|()| world.barrier()).unwrap();
    });
}

#[test]
#[ignore = "needs a GPU: make test-gpu"]
fn cudarc_slices_and_unaligned_views_go_in_and_come_out() {
    on_two_ranks(&[], |world| {
        let (stream, values) = (new_stream(), (0..20_001).map(|at| (at % 1000) as f32).collect::<Vec<_>>());
        let mut slice = stream.clone_htod(&values).unwrap();
        for reduction in [Op::Sum.into(), Op::Sum.compression(Compression::F16).postscale(0.5)] {
            let (head, tail) = slice.split_at_mut(7);
            world.scope(|scope| scope.grouped_allreduce("halves", [head, tail], reduction)).unwrap();
        }
        let gathered = world.allgather("rows", slice).unwrap().wait().unwrap().tensor;
        let doubled: Vec<_> = values.iter().map(|value| 2.0 * value).collect();
        assert!(stream.clone_dtoh(&gathered.into_cuda_slice::<f32>(&stream).unwrap()).unwrap() == doubled.repeat(2));

        // More tensors than a kernel's block has threads.
        let many: Vec<_> =
            (0..700).map(|index| stream.clone_htod(&vec![index; 1 + index as usize % 5]).unwrap()).collect();
        for (index, sum) in (0i32..).zip(world.grouped_allreduce("many", many, Op::Sum).unwrap().wait().unwrap()) {
            assert_eq!(stream.clone_dtoh(&sum).unwrap(), vec![2 * index; 1 + index as usize % 5]);
        }

        let host = Tensor::new(vec![1f32], &[1]).unwrap();
        let tensor = if world.rank() == 0 { host } else { Tensor::copy_to_device(&host, 0).unwrap() };
        let pattern = "places differ: host memory on rank 0*a GPU on rank 1";
        assert_fails(world.allreduce("where", tensor, Op::Sum).unwrap().wait(), ErrorKind::Mismatch, pattern);
    });
}

/// Sets one word to 7.
const STORE_SEVEN: &std::ffi::CStr = c".version 7.0 .target sm_70 .address_size 64
.visible .entry store(.param .u64 to) { .reg .u64 a; ld.param.u64 a, [to]; st.u32 [a], 7; ret; }";

#[test]
#[ignore = "needs a GPU: make test-gpu"]
fn an_allreduce_waits_for_its_input_and_the_callers_kernels_do_not_wait_for_it() {
    static GATE: Barrier = Barrier::new(2);
    extern "C" fn wait_at_gate(_: *mut c_void) {
        GATE.wait();
    }
    on_two_ranks(&[], |world| {
        let (stream, mut comm) = (new_stream(), Communicator::from_env().unwrap());
        let (mut module, mut kernel) = (std::ptr::null_mut(), std::ptr::null_mut());
        // SAFETY: the pointers are valid, and the stream's context is current.
        unsafe {
            sys::cuModuleLoadData(&mut module, STORE_SEVEN.as_ptr().cast()).result().unwrap();
            sys::cuModuleGetFunction(&mut kernel, module, c"store".as_ptr()).result().unwrap();
        }
        let store_seven = |slice: &dyn DevicePtr<u32>| {
            let mut address = slice.device_ptr(&stream).0;
            let mut arguments = [(&raw mut address).cast()];
            // SAFETY: the kernel takes one address, and the slices outlive it.
            let launched = unsafe {
                sys::cuLaunchKernel(
                    kernel,
                    1,
                    1,
                    1,
                    1,
                    1,
                    1,
                    0,
                    stream.cu_stream(),
                    arguments.as_mut_ptr(),
                    std::ptr::null_mut(),
                )
            };
            launched.result().unwrap();
        };
        let [gradient, other] = [(); 2].map(|()| stream.alloc_zeros::<u32>(1 << 20).unwrap());
        let gradient = world.allreduce("connects NCCL", gradient, Op::Sum).unwrap().wait().unwrap();

        // Rank 1's input is not written until the gate opens, so rank 0's NCCL kernel runs until then.
        if world.rank() == 1 {
            // SAFETY: the function calls nothing of CUDA.
            unsafe { sys::cuLaunchHostFunc(stream.cu_stream(), Some(wait_at_gate), std::ptr::null_mut()) }
                .result()
                .unwrap();
        }
        store_seven(&gradient);
        let mut pending = world.allreduce("gradient", gradient, Op::Sum).unwrap();
        assert!(!pending.wait_timeout(std::time::Duration::from_millis(500)));
        if world.rank() == 0 {
            store_seven(&other);
            assert!(stream.clone_dtoh(&other).unwrap()[0] == 7 && !pending.poll());
        }
        comm.barrier().unwrap();
        if world.rank() == 1 {
            GATE.wait();
        }
        assert_eq!(stream.clone_dtoh(&pending.wait().unwrap()).unwrap()[..2], [14, 0]);
    });
}

#[test]
#[ignore = "needs a GPU: make test-gpu"]
fn a_lost_rank_is_the_same_error_as_on_the_host_and_the_gpu_stays_usable() {
    if role().is_none() {
        let cases = [
            ("nccl", "auto", Signal::KILL, "1h"),
            ("host", "auto", Signal::KILL, "1h"),
            ("nccl", "auto", Signal::STOP, "4"),
            ("nccl", "hierarchical", Signal::STOP, "4"),
        ];
        for (transport, algorithm, signal, timeout) in cases {
            let variables = [
                format!("SIRTAKI_GPU_TRANSPORT={transport}"),
                format!("SIRTAKI_ALGORITHM={algorithm}"),
                format!("SIRTAKI_PEER_TIMEOUT={timeout}"),
            ];
            let (_rendezvous, mut ranks) = launch(3, "", &variables.each_ref().map(String::as_str));
            ranks.iter().for_each(|rank| assert_eq!(rank.line(), "running"));
            std::thread::sleep(std::time::Duration::from_millis(100));
            let start = Instant::now();
            ranks[2].signal(signal);
            for line in ranks[..2].iter().map(Process::line) {
                assert!(matches(&line, "PeerLost: allreduce \"gradient\" failed: rank 2 ("), "{line}");
            }
            println!(
                "{signal:?} over {transport}, {algorithm}: the last survivor had its error after {:.2?}",
                start.elapsed()
            );
            ranks[..2].iter_mut().for_each(|rank| assert!(rank.line() == "[[3, 4]]" && rank.succeeds()));
        }
        return;
    }
    let (world, stream) = (init().unwrap(), new_stream());
    let mut gradient = stream.alloc_zeros::<f32>(1 << 24).unwrap();
    let mut step = || world.scope(|scope| scope.allreduce("gradient", &mut gradient, Op::Sum));
    step().unwrap();
    say("running");
    let error = std::iter::repeat_with(step).find_map(Result::err).unwrap();
    say(format_args!("{:?}: {error}", error.kind()));

    stream.context().synchronize().unwrap();
    let mut alone = Config::default();
    (alone.rank, alone.size) = (Some(0), Some(1));
    let halved = World::new(alone).unwrap().allreduce("a", stream.clone_htod(&[6, 8]).unwrap(), Op::Sum.prescale(0.5));
    say(format_args!("[{:?}]", stream.clone_dtoh(&halved.unwrap().wait().unwrap()).unwrap()));
}
