//! Times one case as `peers/mpi_allreduce.c` does: every rank rewrites its input, passes a barrier and times its own
//! call; a round counts as its slowest rank, and the median round is the result.

use std::time::Instant;

use anyhow::{Result, ensure};
use serde::Serialize;
use sirtaki::{Compression, Element, Op, Tensor, Topology, bf16, f16};
use sirtaki_bench::workload::Entry;

use crate::Collective;
use crate::api::Api;

const WARM_UP: u32 = 5;

pub trait Number: Element + PartialEq {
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

pub fn measure<T: Number>(api: &mut Api, case: &Case) -> Result<Measurement> {
    let Topology { rank, size, .. } = api.topology();
    let whole_len = |len: usize| {
        if matches!(case.op, Collective::Allgather | Collective::Alltoall) { len.next_multiple_of(size) } else { len }
    };
    let input_len = |len: usize| whole_len(len) / if case.op == Collective::Allgather { size } else { 1 };
    let total: usize = case.tensors.iter().map(|(_, len)| whole_len(*len)).sum();
    let rounds = case.rounds.unwrap_or(if total > 1 << 20 { 20 } else { 300 });
    // The values of ranks past the first few are 0, so that every partial sum is exact in bf16 too.
    let value = |rank: usize| if rank < 20 { rank + 1 } else { 0 };

    let (mut buffers, mut results, mut seconds) = (vec![Vec::new(); case.tensors.len()], Vec::new(), Vec::new());
    for round in 0..WARM_UP + rounds {
        for (buffer, (_, len)) in buffers.iter_mut().zip(&case.tensors) {
            buffer.clear();
            buffer.resize(input_len(*len), T::of(value(rank)));
        }
        results.clear();
        api.barrier()?;
        let start = Instant::now();
        results = api.step(case.op, Op::Sum.compression(case.compression), &case.tensors, &mut buffers)?;
        let elapsed = start.elapsed();
        seconds.extend((round >= WARM_UP).then_some(elapsed.as_secs_f64()));
    }

    let outputs: Vec<&[T]> = match case.op {
        Collective::Allreduce | Collective::Broadcast => buffers.iter().map(Vec::as_slice).collect(),
        _ => results.iter().map(Tensor::as_slice).collect::<sirtaki::Result<_>>()?,
    };
    for (output, (name, len)) in outputs.into_iter().zip(&case.tensors) {
        let sum = (0..size).map(value).sum();
        let runs: Vec<_> = match case.op {
            Collective::Allreduce => vec![(sum, *len)],
            Collective::Broadcast => vec![(value(0), *len)],
            Collective::Reducescatter => vec![(sum, len / size + usize::from(rank < len % size))],
            Collective::Allgather | Collective::Alltoall => {
                (0..size).map(|from| (value(from), whole_len(*len) / size)).collect()
            }
        };
        let expected = runs.into_iter().flat_map(|(value, len)| std::iter::repeat_n(T::of(value), len));
        ensure!(output.iter().copied().eq(expected), "rank {rank} got a wrong result for {name}");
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
