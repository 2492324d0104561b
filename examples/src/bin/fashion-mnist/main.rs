//! Trains a small classifier on Fashion-MNIST, on any number of ranks:
//!
//! ```sh
//! sirtaki run -np 2 -- fashion-mnist
//! sirtaki run -np 4 --min-np 1 -- fashion-mnist    # goes on when workers are killed
//! sirtaki run -np 2 --servers 1 -- fashion-mnist --strategy parameter-server
//! ```

mod allreduce;
mod dataset;
mod download;
mod journal;
mod parameter_server;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use candle_core::{Device, Module};
use candle_nn::{Activation, VarBuilder, linear};
use clap::{Parser, ValueEnum};

use crate::dataset::{CLASSES, Dataset, PIXELS};

/// Trains a classifier on Fashion-MNIST. Start it with `sirtaki run`, with mpirun, or alone.
#[derive(Parser)]
#[command(name = "fashion-mnist")]
struct Options {
    #[arg(long, value_enum, default_value_t = Strategy::Allreduce)]
    strategy: Strategy,
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..))]
    epochs: u64,
    /// Samples in each step, on all ranks together; with parameter servers, in each worker's gradient
    #[arg(long, default_value_t = 128, default_value_if("strategy", "parameter-server", "64"))]
    batch_size: usize,
    /// At the start; it falls to zero by the end
    #[arg(long, default_value_t = 0.002)]
    learning_rate: f64,
    /// End each epoch after this many steps
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    steps: Option<u64>,
    /// Also evaluate after every N steps
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    evaluate_every: Option<u64>,
    /// Write checkpoints here, and resume from the last [default: SIRTAKI_CHECKPOINT_DIR]
    #[arg(long, value_name = "DIR")]
    checkpoint_dir: Option<PathBuf>,
    /// The steps between two checkpoints
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = clap::value_parser!(u64).range(1..))]
    checkpoint_every: u64,
    /// Append each step's samples and a hash of the weights to this file
    #[arg(long, value_name = "FILE")]
    journal: Option<PathBuf>,
    /// `cuda` takes the GPU of the local rank, in a build with the `cuda` feature
    #[arg(long, default_value = "cpu", value_parser = ["cpu", "cuda"])]
    device: String,
    /// Where the data set is, or is downloaded to [default: Debian's copy, else ~/.cache/sirtaki/fashion-mnist]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// Where to download the data set from
    #[arg(long, value_name = "URL", default_value = download::HOME)]
    mirror: String,
}

#[derive(Clone, Copy, ValueEnum)]
enum Strategy {
    /// All ranks take each step together
    Allreduce,
    /// Workers push gradients at their own pace, in batches of 64, with an evaluation every 50 steps
    ParameterServer,
}

impl Options {
    fn device(&self, local_rank: usize) -> Result<Device> {
        match self.device.as_str() {
            "cpu" => Ok(Device::Cpu),
            #[cfg(feature = "cuda")]
            "cuda" => Ok(Device::new_cuda(sirtaki::cuda::default_device(local_rank)?)?),
            name => anyhow::bail!("local rank {local_rank}: --device {name} needs a build with `--features {name}`"),
        }
    }
}

fn main() -> Result<()> {
    let options = Options::parse();
    let folder = options.data.clone().map_or_else(download::default_folder, Ok)?;
    download::missing_files(&folder, &options.mirror)?;
    let (train, test) = (Dataset::load(&folder, "train")?, Dataset::load(&folder, "t10k")?);
    ensure!((1..=train.len()).contains(&options.batch_size), "--batch-size must be from 1 to {}", train.len());
    match options.strategy {
        Strategy::Allreduce => allreduce::train(&options, &train, &test),
        Strategy::ParameterServer => parameter_server::train(&options, &train, &test),
    }
}

fn model(variables: VarBuilder) -> Result<impl Module + use<>> {
    Ok(candle_nn::seq()
        .add(linear(PIXELS, 256, variables.pp("fc1"))?)
        .add(Activation::Relu)
        .add(linear(256, 128, variables.pp("fc2"))?)
        .add(Activation::Relu)
        .add(linear(128, CLASSES, variables.pp("fc3"))?))
}
