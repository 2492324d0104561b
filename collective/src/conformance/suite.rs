//! What one rank does in the conformance suite.

use std::time::Duration;

use super::api::{Api, Coordinated, Placed};
use super::reference::{assert_reduced, bytes, input};
use crate::{
    Communicator, Compression, Config, DType, Error, ErrorKind, Op, ProcessSet, Reduction, Tensor, World, bf16, f16,
};

const LENS: [usize; 9] = [0, 1, 2, 7, 31, 127, 257, 1021, 9973];
const OPS: [Op; 5] = [Op::Sum, Op::Average, Op::Min, Op::Max, Op::Product];

/// Odd ranks wait in slices, so both kinds of wait are checked in one run and against each other.
fn coordinated(set: &ProcessSet) -> Coordinated {
    Coordinated { set: set.clone(), slice: set.rank().filter(|rank| rank % 2 == 1).map(|_| Duration::from_micros(10)) }
}

pub(super) fn run(config: Config, is_on_device: bool) {
    let mut comm = Communicator::new(config.clone()).unwrap();
    let world = World::new(config).unwrap();
    let (rank, size) = (world.rank(), world.size());
    Rank::new(&mut comm, rank, size, is_on_device).check_all();
    Rank::new(&mut coordinated(world.all()), rank, size, is_on_device).check_all();

    super::messages::check(&mut comm, &world, is_on_device);
    adasum_beside_joined(&world, is_on_device);

    // Two sets that overlap, and that take only a part of some hosts.
    for left_out in [0, size - 1].into_iter().filter(|_| size > 2) {
        let members = (0..size).filter(|&rank| rank != left_out);
        let (subset, set) = (comm.subset(members.clone()).unwrap(), world.process_set(members).unwrap());
        assert_eq!(subset.as_ref().map(Communicator::rank), set.rank());
        if let Some(mut subset) = subset {
            let rank = subset.rank();
            Rank::new(&mut subset, rank, size - 1, is_on_device).check_lens(&[0, 5, 1021]);
            Rank::new(&mut coordinated(&set), rank, size - 1, is_on_device).check_lens(&[0, 5, 1021]);
        }
    }
}

/// With shared tensors on the ranks that `share`. Gives a digest of the results.
pub(super) fn run_shared(config: Config, shares: impl Fn(usize) -> bool) -> Vec<blake3::Hash> {
    let (mut comm, world) = (Communicator::new(config.clone()).unwrap(), World::new(config).unwrap());
    let (own, size, mut digests) = (world.rank(), world.size(), Vec::new());
    let mut check = |api: &mut dyn Api, job: crate::job::Oversight, rank, size| {
        let mut rank = Rank::new(api, rank, size, false);
        rank.api.sharing = shares(own).then_some(job);
        rank.many();
        rank.wrong_splits();
        rank.check_lens(&[0, 127, 1021, 9973]);
        digests.push(rank.digest.finalize());
    };
    let job = comm.oversight();
    check(&mut comm, job, own, size);
    for first in [0, 1].into_iter().filter(|first| (*first..size).contains(&own)) {
        check(&mut coordinated(&world.process_set(first..size).unwrap()), world.oversight(), own - first, size - first);
    }
    digests
}

/// Every third rank has joined, and counts as zeros.
fn adasum_beside_joined(world: &World, is_on_device: bool) {
    let has_joined = |rank| rank % 3 == 1;
    if !has_joined(world.rank()) {
        let tensor = |rank, len| match has_joined(rank) {
            true => Tensor::zeros(DType::F32, &[len]).unwrap(),
            false => input(DType::F32, rank, &[len]),
        };
        let inputs = [5, 0, 1021].map(|len| (0..world.size()).map(|rank| tensor(rank, len)).collect::<Vec<_>>());
        let own = inputs.iter().map(|all| all[world.rank()].clone()).collect();
        let results = Placed { api: &mut coordinated(world.all()), is_on_device, sharing: None }
            .allreduce_many(own, Op::Adasum.into());
        results.unwrap().iter().zip(&inputs).for_each(|(it, inputs)| assert_reduced(it, 0, inputs, Op::Adasum.into()));
    }
    world.join().unwrap();
}

pub(super) fn run_large(config: Config, is_on_device: bool) {
    let mut comm = Communicator::new(config).unwrap();
    super::messages::check_large(&comm, is_on_device);
    let (rank, size) = (comm.rank(), comm.size());
    let mut rank = Rank::new(&mut comm, rank, size, is_on_device);
    rank.allreduce(DType::F32, 2_500_009, Op::Average.into());
    rank.check_lens(&[100_003]);
}

/// Hosts must have three ranks each. Messages this large do not leave MPI until their receiver asks for them.
#[cfg(feature = "mpi")]
pub(super) fn run_large_on_parts_of_hosts(config: Config) {
    let world = World::new(config).unwrap();
    let set = world.process_set((0..world.size().min(6)).filter(|rank| rank % 3 < 2)).unwrap();
    if let (Some(rank), size) = (set.rank(), set.size()) {
        (0..3).for_each(|_| {
            Rank::new(&mut coordinated(&set), rank, size, false).allreduce(DType::F32, 2_500_009, Op::Sum.into())
        });
    }
    world.barrier().unwrap();
}

/// The last rank joins before it has touched its GPU, and the others' results are as if it were not there.
#[cfg(feature = "gpu")]
pub(super) fn run_beside_joined_on_device(world: &World) {
    let (rank, working, mut all) = (world.rank(), world.size() - 1, coordinated(world.all()));
    world.prefer_device(super::api::device());
    let cases = [DType::F32, DType::BF16, DType::I16, DType::U8, DType::Bool]
        .into_iter()
        .flat_map(|dtype| OPS.map(|op| (dtype, op)));
    for (dtype, op) in cases.filter(|&(_, op)| rank < working && op != Op::Average) {
        let inputs: Vec<_> = (0..working).map(|rank| input(dtype, rank, &[5003])).collect();
        let result =
            Placed { api: &mut all, is_on_device: true, sharing: None }.allreduce(inputs[rank].clone(), op.into());
        assert_reduced(&result.unwrap(), 0, &inputs, op.into());
    }
    world.join().unwrap();
}

/// A flat output for `result`, which holds other values.
fn dirty(result: &Tensor) -> Tensor {
    input(result.dtype(), 9, &[result.shape().iter().product()])
}

struct Rank<'a> {
    api: Placed<'a>,
    rank: usize,
    size: usize,
    /// Of all results that must be the same on every rank.
    digest: blake3::Hasher,
}

impl<'a> Rank<'a> {
    fn new(api: &'a mut dyn Api, rank: usize, size: usize, is_on_device: bool) -> Self {
        Self { api: Placed { api, is_on_device, sharing: None }, rank, size, digest: blake3::Hasher::new() }
    }

    fn check_all(&mut self) {
        for &dtype in DType::ALL {
            let ops = OPS.into_iter().filter(|&op| (dtype, op) != (DType::Bool, Op::Average));
            for (index, op) in ops.enumerate() {
                self.allreduce(dtype, [67, 1031][index % 2], op.into());
                self.reducescatter(dtype, 11, op.into());
                self.reduce(dtype, 67 + index, op.into());
            }
            if dtype != DType::Bool {
                self.allreduce(dtype, 331, Op::Average.prescale(0.75).postscale(0.5));
                self.reducescatter(dtype, 331, Op::Sum.prescale(0.125).postscale(0.5));
            }
            self.broadcast(dtype, 13);
            self.allgather(dtype, 13);
            self.alltoall(dtype, 13);
        }
        for (dtype, compression) in [(DType::F32, Compression::F16), (DType::F64, Compression::BF16)] {
            self.allreduce(dtype, 9973, Op::Average.compression(compression));
            self.reducescatter(dtype, 257, Op::Sum.compression(compression).postscale(3.0));
            self.reduce(dtype, 9973, Op::Average.compression(compression).prescale(0.5));
        }
        self.adasum();
        self.many();
        self.extremes();
        self.wrong_splits();
        self.check_lens(&LENS);
    }

    fn check_lens(&mut self, lens: &[usize]) {
        for &len in lens {
            self.allreduce(DType::F32, len, Op::Sum.into());
            self.allreduce(DType::BF16, len, Op::Average.into());
            self.allreduce(DType::F32, len, Op::Adasum.into());
            self.reducescatter(DType::I32, len, Op::Sum.into());
            self.reducescatter(DType::BF16, len, Op::Average.into());
            self.reduce(DType::F32, len, Op::Average.into());
            self.broadcast(DType::U16, len);
            self.scatter(DType::U16, len);
            self.allgather(DType::U8, len);
            self.alltoall(DType::U8, len);
            self.api.barrier().unwrap();
        }
        let own = self.digest.finalize().as_bytes().to_vec();
        let all = self.api.allgather(Tensor::new(own.clone(), &[1, own.len()]).unwrap()).unwrap();
        assert_eq!(bytes(&all.tensor), own.repeat(self.size), "the ranks' results differ in some bit");
    }

    fn inputs(&self, dtype: DType, shape: &[usize]) -> Vec<Tensor> {
        (0..self.size).map(|rank| input(dtype, rank, shape)).collect()
    }

    fn allreduce(&mut self, dtype: DType, len: usize, reduction: Reduction) {
        let inputs = self.inputs(dtype, &[len]);
        let result = self.api.allreduce(inputs[self.rank].clone(), reduction).unwrap();
        assert_eq!(result.shape(), [len]);
        assert_reduced(&result, 0, &inputs, reduction);
        self.digest.update(bytes(&result));
    }

    /// Tensors of mixed types, whose edges fall inside shares and segments when they are fused.
    fn many(&mut self) {
        let dtypes = [DType::F32, DType::I16, DType::F32, DType::F16].into_iter().cycle();
        let inputs: Vec<_> = dtypes
            .zip([3, 0, 701, 1, 64, 5, 0, 2003, 1, 19, 1500])
            .map(|(dtype, len)| self.inputs(dtype, &[len]))
            .collect();
        for reduction in [Op::Average.into(), Op::Sum.compression(Compression::F16)] {
            let results =
                self.api.allreduce_many(inputs.iter().map(|all| all[self.rank].clone()).collect(), reduction).unwrap();
            assert_eq!(results.len(), inputs.len());
            for (result, inputs) in results.iter().zip(&inputs) {
                assert_reduced(result, 0, inputs, reduction);
                self.digest.update(bytes(result));
            }
        }
    }

    /// Every float type, converted and fused; then the two cases whose answers need no reference.
    fn adasum(&mut self) {
        let dtypes = DType::ALL.iter().filter(|dtype| dtype.is_float());
        let inputs: Vec<_> = dtypes.flat_map(|&dtype| [3, 0, 701, 40].map(|len| self.inputs(dtype, &[len]))).collect();
        let scaled = Op::Adasum.prescale(0.75).postscale(3.0);
        for reduction in [Op::Adasum.into(), scaled, scaled.compression(Compression::F16)] {
            let own = || inputs.iter().map(|all| all[self.rank].clone());
            let fused = self.api.allreduce_many(own().collect(), reduction).unwrap();
            for ((result, inputs), own) in fused.iter().zip(&inputs).zip(own()) {
                assert_reduced(result, 0, inputs, reduction);
                assert!(self.api.allreduce(own, reduction).unwrap() == *result, "fusion changed the bits");
                self.digest.update(bytes(result));
            }
        }

        // The squares of these overflow or vanish in their own types.
        let orthogonal = |rank: Option<usize>| {
            let values = (0..999).map(|at| if rank.is_none_or(|rank| at % self.size == rank) { 1e30f32 } else { 0.0 });
            Tensor::new(values.collect(), &[999]).unwrap()
        };
        assert!(self.api.allreduce(orthogonal(Some(self.rank)), Op::Adasum.into()).unwrap() == orthogonal(None));
        let brains = Tensor::new(vec![bf16::from_f32(1e-30); 99], &[99]).unwrap();
        for equal in [Tensor::new(vec![f16::MAX; 99], &[99]).unwrap(), brains] {
            assert!(self.api.allreduce(equal.clone(), Op::Adasum.into()).unwrap() == equal);
        }
    }

    /// Averages whose sums overflow or whose parts vanish, and a NaN on one rank.
    fn extremes(&mut self) {
        for repeats in [1, 1500] {
            let halves = [40000.0, 65504.0, -65504.0, 6e-8].map(f16::from_f32).repeat(repeats);
            let halves = Tensor::new(halves, &[4 * repeats]).unwrap();
            assert!(self.api.allreduce(halves.clone(), Op::Average.into()).unwrap() == halves);
            // NCCL divides before it sums, and rounds at each step.
            let (huge, tiny, tolerance) = match self.api.is_on_device {
                true => (bf16::from_f32(3e38), bf16::MIN_POSITIVE, 0.03),
                false => (bf16::MAX, bf16::MIN_POSITIVE_SUBNORMAL, 0.0),
            };
            let brains = [huge, -huge, tiny].repeat(repeats);
            let mean = self.api.allreduce(Tensor::new(brains.clone(), &[3 * repeats]).unwrap(), Op::Average.into());
            for (mean, each) in mean.unwrap().into_vec::<bf16>().unwrap().into_iter().zip(brains) {
                assert!((mean.to_f64() / each.to_f64() - 1.0).abs() <= tolerance, "the average of {each} is {mean}");
            }
            for op in [Op::Min, Op::Max] {
                let values =
                    (0..self.size * repeats).map(|index| if index % self.size == self.rank { f32::NAN } else { 1.0 });
                let result = self
                    .api
                    .allreduce(Tensor::new(values.collect(), &[self.size * repeats]).unwrap(), op.into())
                    .unwrap();
                assert!(result.as_slice::<f32>().unwrap().iter().all(|value| value.is_nan()));
            }
        }
    }

    fn reducescatter(&mut self, dtype: DType, rows: usize, reduction: Reduction) {
        let inputs = self.inputs(dtype, &[rows, 3]);
        let result = self.api.reducescatter(inputs[self.rank].clone(), reduction).unwrap();
        let rows_of = |rank| (0..rows).filter(|row| row % self.size == rank).count();
        assert_eq!(result.shape(), [rows_of(self.rank), 3]);
        assert_reduced(&result, 3 * (0..self.rank).map(rows_of).sum::<usize>(), &inputs, reduction);
        let into = self.api.reducescatter_into(inputs[self.rank].clone(), dirty(&result), reduction).unwrap();
        assert_reduced(&into, 3 * (0..self.rank).map(rows_of).sum::<usize>(), &inputs, reduction);
    }

    fn reduce(&mut self, dtype: DType, len: usize, reduction: Reduction) {
        let (inputs, root) = (self.inputs(dtype, &[len]), len % self.size);
        let result = self.api.reduce(inputs[self.rank].clone(), root, reduction).unwrap();
        if self.rank == root {
            assert_reduced(&result, 0, &inputs, reduction);
        } else {
            assert!(result == inputs[self.rank], "a reduce of {len} {dtype} has changed another rank than its root");
        }
    }

    fn scatter(&mut self, dtype: DType, rows: usize) {
        let (root, all) = (rows % self.size, input(dtype, 9, &[rows * self.size, 2]));
        let own = if self.rank == root { all.clone() } else { input(dtype, self.rank, &[self.rank, 2]) };
        let uneven: Vec<_> = (0..self.size).map(|to| rows * (to % 3) / 2).collect();
        for (splits, is_given) in [(vec![rows; self.size], false), (uneven, self.rank == root)] {
            let result = self.api.scatter(own.clone(), root, is_given.then_some(&splits)).unwrap();
            let start = 2 * dtype.bytes() * splits[..self.rank].iter().sum::<usize>();
            assert_eq!(result.shape(), [splits[self.rank], 2]);
            assert!(bytes(&all)[start..].starts_with(bytes(&result)), "scatter of {rows} {dtype}");
        }
    }

    /// The last rank expects a row of rank 0 from itself, so that its total is right.
    fn wrong_splits(&mut self) {
        let (ones, mut received, last) = (vec![1; self.size], vec![1; self.size], self.size - 1);
        if self.rank == last {
            received[0] -= 1;
            received[last] += 1;
        }
        let own = input(DType::U8, self.rank, &[self.size]);
        let error = self.api.alltoall_into(own.clone(), own, Some((&ones, &received))).err();
        assert_eq!(error.as_ref().map(Error::kind), (last > 0).then_some(ErrorKind::Mismatch));
        assert!(
            error.is_none_or(|it| it.to_string().contains("sends 1 rows to") && it.to_string().ends_with("expects 0"))
        );
    }

    fn broadcast(&mut self, dtype: DType, len: usize) {
        for root in [0, len % self.size] {
            let result = self.api.broadcast(input(dtype, self.rank, &[len]), root).unwrap();
            assert!(result == input(dtype, root, &[len]), "broadcast of {len} {dtype} from {root}");
        }
    }

    fn allgather(&mut self, dtype: DType, rows: usize) {
        let splits: Vec<_> = (0..self.size).map(|rank| rows * ((rank + 1) % 3)).collect();
        let inputs: Vec<_> = splits.iter().enumerate().map(|(rank, &rows)| input(dtype, rank, &[rows, 3])).collect();
        let result = self.api.allgather(inputs[self.rank].clone()).unwrap();
        assert_eq!(
            (result.tensor.dtype(), result.tensor.shape(), &result.splits),
            (dtype, &[splits.iter().sum(), 3][..], &splits)
        );
        assert!(
            bytes(&result.tensor) == inputs.iter().map(bytes).collect::<Vec<_>>().concat(),
            "allgather of {rows} {dtype}"
        );
        let into = self.api.allgather_into(inputs[self.rank].clone(), dirty(&result.tensor), Some(&splits)).unwrap();
        assert!(bytes(&into) == bytes(&result.tensor), "allgather_into of {rows} {dtype}");

        let root = rows % self.size;
        let gathered = self.api.gather(inputs[self.rank].clone(), root).unwrap();
        if self.rank == root {
            assert!(gathered.tensor == result.tensor && gathered.splits == splits, "gather of {rows} {dtype}");
        } else {
            assert_eq!((gathered.tensor.shape(), gathered.splits), (&[0, 3][..], vec![0; self.size]));
        }

        let (inputs, output) = (self.inputs(dtype, &[rows]), input(dtype, 9, &[self.size, rows]));
        let into = self.api.allgather_into(inputs[self.rank].clone(), output, None).unwrap();
        assert!(bytes(&into) == inputs.iter().map(bytes).collect::<Vec<_>>().concat(), "even, of {rows} {dtype}");
    }

    fn alltoall(&mut self, dtype: DType, rows: usize) {
        for is_even in [true, false] {
            let split = |from: usize, to: usize| if is_even { rows } else { rows * ((2 * from + to) % 3) / 2 };
            let splits: Vec<_> = (0..self.size).map(|to| split(self.rank, to)).collect();
            let inputs = self.inputs(dtype, &[rows * self.size, 2]);
            let result = self.api.alltoall(inputs[self.rank].clone(), (!is_even).then_some(&splits)).unwrap();

            let block = |from: usize| {
                let start: usize = (0..self.rank).map(|to| split(from, to)).sum();
                &bytes(&inputs[from])[2 * dtype.bytes() * start..][..2 * dtype.bytes() * split(from, self.rank)]
            };
            assert_eq!(result.splits, (0..self.size).map(|from| split(from, self.rank)).collect::<Vec<_>>());
            assert_eq!(result.tensor.shape(), [result.splits.iter().sum(), 2]);
            assert!(
                bytes(&result.tensor) == (0..self.size).map(block).collect::<Vec<_>>().concat(),
                "alltoall of {rows} {dtype}"
            );
            let both = (!is_even).then_some((&splits[..], &result.splits[..]));
            let into = self.api.alltoall_into(inputs[self.rank].clone(), dirty(&result.tensor), both).unwrap();
            assert!(bytes(&into) == bytes(&result.tensor), "alltoall_into of {rows} {dtype}");
        }
    }
}
