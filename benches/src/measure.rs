//! Times one case as `peers/mpi_allreduce.c` does: every rank rewrites its input, passes a barrier and times its own
//! call; a round counts as its slowest rank, and the median round is the result.

use std::borrow::Cow;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde::Serialize;
use sirtaki::{Buffer, Compression, Element, Op, Topology, bf16, f16};
use sirtaki_bench::workload::Entry;

use crate::Collective;
use crate::api::Api;

const WARM_UP: u32 = 5;

pub trait Number: Element {
    fn of(value: usize) -> Self;
}

macro_rules! numbers {
    ($($type:ty: $from_f32:expr),*) => {$(
        impl Number for $type {
            fn of(value: usize) -> Self {
                $from_f32(value as f32)
            }
        }
    )*};
}

numbers!(f16: f16::from_f32, bf16: bf16::from_f32, f32: f32::from, f64: f64::from);

/// Where the buffers are.
pub trait Memory<T>: Buffer + Send + Sized + 'static {
    /// `len` copies of `value`, in the memory of `old` if that helps.
    fn filled(old: Option<Self>, value: T, len: usize, api: &Api) -> sirtaki::Result<Self>;

    fn read(buffer: &dyn Buffer) -> sirtaki::Result<Cow<'_, [u8]>> {
        Ok(buffer.view()?.as_bytes().unwrap_or_default().into())
    }
}

impl<T: Number> Memory<T> for Vec<T> {
    fn filled(old: Option<Self>, value: T, len: usize, _: &Api) -> sirtaki::Result<Self> {
        let mut values = old.unwrap_or_default();
        values.clear();
        values.resize(len, value);
        Ok(values)
    }
}

pub type Shared = Box<sirtaki::Tensor>;

impl<T: Number> Memory<T> for Shared {
    fn filled(old: Option<Self>, value: T, len: usize, api: &Api) -> sirtaki::Result<Self> {
        let mut tensor = old.map_or_else(|| api.shared_tensor(T::DTYPE, len).map(Box::new), Ok)?;
        tensor.as_mut_slice()?.fill(value);
        Ok(tensor)
    }
}

#[cfg(feature = "cuda")]
impl<T: Number> Memory<T> for sirtaki::Tensor {
    fn filled(_: Option<Self>, value: T, len: usize, api: &Api) -> sirtaki::Result<Self> {
        Self::copy_to_device(&vec![value; len], sirtaki::cuda::default_device(api.topology().local_rank)?)
    }

    fn read(buffer: &dyn Buffer) -> sirtaki::Result<Cow<'_, [u8]>> {
        Ok(<Vec<T>>::read(&Self::copy_to_host(buffer)?)?.into_owned().into())
    }
}

pub struct Case {
    pub label: String,
    pub tensors: Vec<Entry>,
    pub op: Collective,
    pub compression: Compression,
    pub rounds: Option<u32>,
}

/// Bandwidths are as nccl-tests defines them, in units of 10^9 bytes per second.
#[derive(Clone, Serialize)]
pub struct Measurement {
    pub case: String,
    pub op: Collective,
    pub ranks: usize,
    pub bytes: usize,
    pub microseconds: f64,
    pub algorithm_bandwidth: f64,
    pub bus_bandwidth: f64,
}

pub fn measure<T: Number, B: Memory<T>>(api: &mut Api, case: &Case) -> Result<Measurement> {
    let Topology { rank, size, .. } = api.topology();
    let whole_len = |len: usize| {
        if matches!(case.op, Collective::Allgather | Collective::Alltoall) { len.next_multiple_of(size) } else { len }
    };
    let input_len = |len: usize| whole_len(len) / if case.op == Collective::Allgather { size } else { 1 };
    let total: usize = case.tensors.iter().map(|(_, len)| whole_len(*len)).sum();
    let rounds = case.rounds.unwrap_or(if total > 1 << 20 { 20 } else { 300 });
    // The values of ranks past the first few are 0, so that every partial sum is exact in bf16 too.
    let value = |rank: usize| if rank < 20 { rank + 1 } else { 0 };

    let sum = (0..size).map(value).sum();
    // The result, as runs of equal values.
    let runs = |len: usize| match case.op {
        Collective::Allreduce => vec![(sum, len)],
        Collective::Broadcast => vec![(value(0), len)],
        Collective::Reducescatter => vec![(sum, len / size + usize::from(rank < len % size))],
        Collective::Allgather | Collective::Alltoall => {
            (0..size).map(|it| (value(it), whole_len(len) / size)).collect()
        }
    };

    let is_in_place = matches!(case.op, Collective::Allreduce | Collective::Broadcast);
    let output = |(_, len): &Entry| B::filled(None, T::of(0), runs(*len).iter().map(|run| run.1).sum(), api);
    let mut outputs = case.tensors.iter().filter(|_| !is_in_place).map(output).collect::<sirtaki::Result<_>>()?;
    let (mut buffers, mut seconds) = (Vec::<B>::new(), Vec::new());
    for round in 0..WARM_UP + rounds {
        let mut old = buffers.into_iter();
        let refill = |(_, len): &Entry| B::filled(old.next(), T::of(value(rank)), input_len(*len), api);
        buffers = case.tensors.iter().map(refill).collect::<sirtaki::Result<_>>()?;
        api.barrier()?;
        let start = Instant::now();
        api.step(case.op, Op::Sum.compression(case.compression), &case.tensors, &mut buffers, &mut outputs)?;
        let elapsed = start.elapsed();
        seconds.extend((round >= WARM_UP).then_some(elapsed.as_secs_f64()));
    }

    for (output, (name, len)) in if is_in_place { &buffers } else { &outputs }.iter().zip(&case.tensors) {
        let expected = runs(*len).into_iter().flat_map(|(value, len)| std::iter::repeat_n(T::of(value), len));
        let expected: Vec<T> = expected.collect();
        ensure!(B::read(output)? == <Vec<T>>::read(&expected)?, "rank {rank} got a wrong result for {name}");
    }

    let mut seconds = api.max(seconds)?;
    seconds.sort_by(f64::total_cmp);
    let (median, bytes, others) = (seconds[seconds.len() / 2], total * size_of::<T>(), (size - 1) as f64 / size as f64);
    let algorithm_bandwidth = bytes as f64 / median / 1e9;
    let bus_factor = match case.op {
        Collective::Allreduce => 2.0 * others,
        Collective::Broadcast => 1.0,
        Collective::Allgather | Collective::Reducescatter | Collective::Alltoall => others,
    };
    Ok(Measurement {
        case: case.label.clone(),
        op: case.op,
        ranks: size,
        bytes,
        microseconds: median * 1e6,
        algorithm_bandwidth,
        bus_bandwidth: algorithm_bandwidth * bus_factor,
    })
}
