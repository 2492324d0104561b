//! Ranks that disagree get an error with both sides, never a wrong result or a hang, and the job goes on.

use std::time::Duration;

use sirtaki::ErrorKind::{Mismatch, Misuse, Stalled};
use sirtaki::*;

use crate::{assert_fails, config, on_both_layouts, with_communicators, with_worlds};

/// What most ranks pass, what the last passes, and the error. The lengths would each pick another algorithm.
fn cases() -> Vec<([(Tensor, Reduction); 2], &'static str)> {
    let ones = |shape: &[usize]| Tensor::new(vec![1f32; shape.iter().product()], shape).unwrap();
    let (sum, deep) = (Reduction::from(Op::Sum), |last| [[1; 60].as_slice(), &[last]].concat());
    let integers = Tensor::new(vec![1i32; 4], &[4]).unwrap();
    vec![
        ([(ones(&[4]), sum), (ones(&[500_000]), sum)], "shapes differ: [4] on ranks 0-3 (*), [500000] on rank 4 ("),
        ([(ones(&[0]), sum), (ones(&[9]), sum)], "shapes differ: [0] on ranks 0-3*[9] on rank 4"),
        ([(ones(&[2, 3]), sum), (ones(&[3, 2]), sum)], "shapes differ: [2, 3] on*[3, 2] on"),
        ([(ones(&deep(2)), sum), (ones(&deep(3)), sum)], "shapes differ: *1, 2] on*1, 3] on"),
        ([(ones(&[4]), sum), (integers, sum)], "types differ: f32 on ranks 0-3*i32 on rank 4"),
        (
            [(ones(&[4]), sum), (ones(&[4]), Op::Max.into())],
            "operations differ: allreduce by Sum on*allreduce by Max on rank 4",
        ),
        (
            [(ones(&[4]), sum.prescale(2.0)), (ones(&[4]), sum.compression(Compression::F16))],
            "prescale 2 *compressed to F16",
        ),
    ]
}

#[test]
fn in_order_calls_that_differ_fail_everywhere_and_change_nothing() {
    with_communicators(5, |mut comm| {
        let is_last = comm.rank() == 4;
        for (sides, pattern) in cases() {
            let (original, reduction) = &sides[usize::from(is_last)];
            let mut tensor = original.clone();
            assert_fails(comm.allreduce(&mut tensor, *reduction), Mismatch, &format!("allreduce failed: *{pattern}"));
            assert!(tensor == *original);
        }
        let mut values = [comm.rank() as u8];
        assert_fails(
            comm.broadcast(&mut values, usize::from(is_last)),
            Mismatch,
            "from rank 0 on*from rank 1 on rank 4",
        );
        assert_eq!(values, [comm.rank() as u8]);
        let rows = Tensor::zeros(DType::F32, &[comm.rank(), if is_last { 3 } else { 2 }]).unwrap();
        assert_fails(comm.allgather(&rows), Mismatch, ", 2] on ranks 0-3*, 3] on rank 4");
        let other = if is_last { comm.alltoall(&[0; 5], None).map(drop) } else { comm.barrier() };
        assert_fails(other, Mismatch, "operations differ: barrier on ranks 0-3*alltoall on rank 4");
        assert_fails(
            comm.subset([0, if is_last { 4 } else { 1 }]),
            Mismatch,
            "subset of ranks 0-1*subset of ranks 0, 4",
        );

        comm.allreduce(&mut values, Op::Sum).unwrap();
        assert_eq!(values, [10]);
    });
}

/// Within a host, data travels with the stamps, and two ranks swap their slots from time to time.
#[test]
fn long_calls_that_differ_leave_the_ranks_in_step() {
    for size in [2, 3] {
        with_communicators(size, move |mut comm| {
            let (rank, len) = (comm.rank(), 600_000);
            let original = vec![rank as u32 + 1; len];
            for round in 0..9 {
                let mut values = original.clone();
                let outcome = match round % 3 {
                    _ if rank > 0 => comm.allreduce(&mut values, Op::Sum),
                    0 => comm.allreduce(&mut values[1..], Op::Sum),
                    1 => comm.reducescatter(&values, Op::Sum).map(drop),
                    _ => comm.allgather(&values).map(drop),
                };
                assert_fails(outcome, Mismatch, "differ");
                assert!(values == original);
                comm.allreduce(&mut values, Op::Sum).unwrap();
                assert!(values == vec![(size * (size + 1) / 2) as u32; len]);
            }
        });
    }
}

#[test]
fn broadcasts_that_differ_change_no_buffer() {
    for size in [2, 3] {
        with_communicators(size, move |mut comm| {
            let rank = comm.rank();
            for len in [1, 5_000, 600_000] {
                let original = vec![rank as u32; len];
                for round in 0..3 {
                    let mut values = original.clone();
                    let outcome = match round {
                        _ if rank > 0 => comm.broadcast(&mut values, 1),
                        0 => comm.broadcast(&mut values[..0], 1),
                        1 => comm.broadcast(&mut values, 0),
                        _ => comm.allreduce(&mut values, Op::Sum),
                    };
                    assert_fails(outcome, Mismatch, "differ");
                    assert!(values == original);
                    comm.broadcast(&mut values, 1).unwrap();
                    assert!(values == vec![1; len]);
                }
            }
        });
    }
}

#[test]
fn wrong_arguments_on_one_rank_fail_that_call_on_all() {
    with_communicators(3, |mut comm| {
        let (splits, kind) = if comm.rank() == 1 { ([2, 2, 2], Misuse) } else { ([1, 1, 1], Mismatch) };
        assert_fails(
            comm.alltoall(&[0; 3], Some(&splits)),
            kind,
            "the splits [2, 2, 2] add up to more than the 3 rows",
        );
        comm.barrier().unwrap();
    });
}

#[test]
fn named_operations_that_differ_fail_everywhere_and_spare_the_others() {
    with_worlds(5, |world| {
        let is_last = world.rank() == 4;
        for (sides, pattern) in cases() {
            let (tensor, reduction) = sides[usize::from(is_last)].clone();
            let (bad, good) = (world.allreduce("fc1.weight", tensor, reduction), world.allreduce("good", [1], Op::Sum));
            assert_fails(bad.unwrap().wait(), Mismatch, &format!("allreduce \"fc1.weight\" failed: *{pattern}"));
            assert_eq!(good.unwrap().wait().unwrap(), [5]);
        }
        let other = if is_last { world.broadcast("x", [0], 0) } else { world.allreduce("x", [0], Op::Sum) };
        assert_fails(other.unwrap().wait(), Mismatch, "allreduce by Sum on ranks 0-3*broadcast from rank 0 on rank 4");
        let group = world.grouped_allreduce("g", vec![vec![0], vec![0; 1 + usize::from(is_last)]], Op::Sum);
        assert_fails(group.unwrap().wait(), Mismatch, "shapes of tensor 1 differ: [1] on*[2] on");
        let group = world.grouped_allreduce("g", vec![[0]; 1 + usize::from(is_last)], Op::Sum);
        assert_fails(group.unwrap().wait(), Mismatch, "group sizes differ: 1*2 tensors on rank 4");
    });
}

#[test]
fn wrong_arguments_are_refused_at_once() {
    with_worlds(2, |world| {
        let others = world.process_set([1 - world.rank()]).unwrap();
        assert_fails(others.allreduce("a", [1], Op::Sum), Misuse, "is not in the process set of rank");
        assert_fails(world.process_set([0, 2]), Misuse, "there is no rank 2 in a job of 2");
        assert_fails(world.process_set([]), Misuse, "empty");
        assert_fails(
            world.broadcast("a", [1], usize::MAX),
            Misuse,
            "broadcast \"a\" failed: the root, rank *, is not among ranks 0-1",
        );
        assert_fails(world.allreduce("a", [true], Op::Average), Misuse, "bool");
        assert_fails(world.allreduce("a", [1], Op::Adasum), Misuse, "Adasum takes floats, and the tensor holds i32");
        assert_fails(world.reducescatter("a", [1.0], Op::Adasum), Misuse, "only an allreduce takes it");
        assert_fails(world.allreduce("a", [1.0], Op::Sum.postscale(f64::NAN)), Misuse, "finite");
        assert_fails(world.allgather("a", Tensor::zeros(DType::F32, &[]).unwrap()), Misuse, "a scalar has no rows");
        assert_fails(world.alltoall("a", [1; 3], None), Misuse, "3 rows do not divide among 2 ranks");
        assert_fails(world.alltoall("a", [1; 3], Some(&[3])), Misuse, "1 splits for 2 ranks");
        assert_fails(world.allreduce(&"a".repeat(2000), [1], Op::Sum), Misuse, "at most 1024 bytes");
        assert_fails(world.grouped_allreduce("a", vec![[1]; 20_000], Op::Sum), Misuse, "at most 16384 tensors");
    });
}

#[test]
fn ranks_that_wait_for_each_other_are_told_for_what_and_go_on() {
    on_both_layouts(3, config(|it| it.stall_timeout = Duration::from_secs(1)), |config| {
        let world = World::new(config).unwrap();
        // A rank that is only slow is no stall.
        if world.rank() == 1 {
            std::thread::sleep(Duration::from_millis(2500));
        }
        world.barrier().unwrap();

        let mut pending = world.allreduce(if world.rank() == 2 { "b" } else { "a" }, [1], Op::Sum).unwrap();
        while world.rank() == 1 && !pending.wait_timeout(Duration::from_millis(10)) {}
        let pattern = match world.rank() {
            2 => {
                "\"b\" was submitted by rank 2 * but not by ranks 0-1 *; ranks 0-1 * submitted allreduce \"a\" instead"
            }
            _ => "\"a\" was submitted by ranks 0-1 * but not by rank 2 *; rank 2 * submitted allreduce \"b\" instead",
        };
        assert_fails(pending.wait(), Stalled, pattern);
        assert_eq!(world.allreduce("a", [1], Op::Sum).unwrap().wait().unwrap(), [3]);
    });
}

fn impatient() -> Config {
    config(|it| it.stall_timeout = Duration::from_millis(300))
}

#[test]
fn ranks_that_wait_in_different_handles_do_not_hang() {
    on_both_layouts(3, impatient(), |config| {
        let (world, mut comm) = (World::new(config.clone()).unwrap(), Communicator::new(config).unwrap());
        let outcome = if world.rank() == 0 {
            let mut pending = world.allreduce("a", [1], Op::Sum).unwrap();
            while !pending.wait_timeout(Duration::from_millis(10)) {}
            pending.wait().map(drop)
        } else {
            comm.allreduce(&mut [1], Op::Sum)
        };
        // Whichever handle notices first fails, and its ranks' departure may be what frees the others.
        if outcome.as_ref().map_err(Error::kind) != Err(ErrorKind::PeerLeft) {
            let pattern = "all ranks are waiting*rank 0 (*) in a World's operation, ranks 1-2 (*) in allreduce";
            assert_fails(outcome, Stalled, pattern);
        }
    });
}

#[test]
fn ranks_that_wait_in_different_subsets_do_not_hang() {
    on_both_layouts(2, impatient(), |config| {
        let mut comm = Communicator::new(config).unwrap();
        let mut subsets = [(); 2].map(|()| comm.subset([0, 1]).unwrap().unwrap());
        assert_fails(subsets[comm.rank()].barrier(), Stalled, "ranks 0-1 (*) in barrier");
    });
}
