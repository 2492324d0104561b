//! `sirtaki-bench`: times one collective at a range of sizes, or over the gradients of a model.

mod api;
mod measure;
mod report;

use std::path::PathBuf;

use anyhow::Result;
use bytesize::ByteSize;
use clap::{Parser, ValueEnum};
use serde::Serialize;
use sirtaki::{Communicator, Compression, bf16, f16};
use sirtaki_bench::workload;

use crate::api::Api;
use crate::measure::{Case, Number, Shared, measure};
use crate::report::{Format, Report};

/// Times Sirtaki's collectives and checks their results. Start it with `sirtaki run` or mpirun.
#[derive(Parser)]
#[command(name = "sirtaki-bench", version)]
struct Options {
    #[arg(long, value_enum, default_value = "allreduce")]
    op: Collective,
    /// [default: coordinator for a workload, else communicator]
    #[arg(long, value_enum)]
    api: Option<ApiKind>,
    /// Time one step over all tensors in a file of `name<TAB>elements` lines
    #[arg(long, value_name = "FILE.tsv", conflicts_with = "sizes")]
    workload: Option<PathBuf>,
    /// Each a rank's whole buffer, or for allgather its whole result
    #[arg(long, value_delimiter = ',', default_value = "1KiB,4KiB,16KiB,64KiB,256KiB,1MiB,4MiB,16MiB,64MiB")]
    sizes: Vec<ByteSize>,
    #[arg(long, value_enum, default_value = "f32")]
    dtype: Type,
    #[arg(long, value_enum, default_value = "none")]
    compression: Wire,
    #[arg(long, value_enum, default_value = "cpu")]
    device: Device,
    #[arg(long, value_enum, default_value = "heap", conflicts_with = "device")]
    memory: MemoryKind,
    /// Timed rounds for each case [default: 300, or 20 above 2^20 elements]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: Option<u32>,
    #[arg(long, value_enum, default_value = "table")]
    format: Format,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Collective {
    Allreduce,
    Broadcast,
    Allgather,
    Reducescatter,
    Alltoall,
}

#[derive(Clone, Copy, ValueEnum)]
enum ApiKind {
    Communicator,
    Coordinator,
}

#[derive(Clone, Copy, ValueEnum)]
enum Device {
    Cpu,
    /// That of the local rank. Needs the `cuda` feature
    Cuda,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum MemoryKind {
    Heap,
    /// Tensors that the ranks of a host share
    Shared,
}

#[derive(Clone, Copy, ValueEnum)]
enum Type {
    F16,
    Bf16,
    F32,
    F64,
}

#[derive(Clone, Copy, ValueEnum)]
enum Wire {
    None,
    F16,
    Bf16,
}

fn main() -> Result<()> {
    let options = Options::parse();
    match options.dtype {
        Type::F16 => run::<f16>(&options),
        Type::Bf16 => run::<bf16>(&options),
        Type::F32 => run::<f32>(&options),
        Type::F64 => run::<f64>(&options),
    }
}

fn run<T: Number>(options: &Options) -> Result<()> {
    let of_size = |size: &ByteSize| (size.0.to_string(), vec![(size.0.to_string(), size.0 as usize / size_of::<T>())]);
    let (cases, default_api) = match &options.workload {
        Some(path) => (vec![("step".to_owned(), workload::load(path)?)], ApiKind::Coordinator),
        None => (options.sizes.iter().map(of_size).collect(), ApiKind::Communicator),
    };
    let compression = match options.compression {
        Wire::None => Compression::None,
        Wire::F16 => Compression::F16,
        Wire::Bf16 => Compression::BF16,
    };
    let measure = match options.device {
        Device::Cpu if options.memory == MemoryKind::Shared => measure::<T, Shared>,
        Device::Cpu => measure::<T, Vec<T>>,
        #[cfg(feature = "cuda")]
        Device::Cuda => measure::<T, sirtaki::Tensor>,
        #[cfg(not(feature = "cuda"))]
        Device::Cuda => anyhow::bail!("--device cuda needs a build with `--features cuda`"),
    };
    let mut api = match options.api.unwrap_or(default_api) {
        ApiKind::Communicator => Api::Communicator(Box::new(Communicator::from_env()?)),
        ApiKind::Coordinator => Api::Coordinator(sirtaki::init()?),
    };
    let mut report = (api.topology().rank == 0).then(|| Report::start(options.format, api.topology())).transpose()?;
    for (label, tensors) in cases {
        let case = Case { label, tensors, op: options.op, compression, rounds: options.rounds };
        let measurement = measure(&mut api, &case)?;
        report.iter_mut().try_for_each(|report| report.add(measurement.clone()))?;
    }
    report.map_or(Ok(()), Report::finish)
}
