//! Trains a small classifier on Fashion-MNIST, on any number of ranks:
//!
//! ```sh
//! sirtaki run -np 2 -- fashion-mnist
//! ```
//!
//! The lines marked `Sirtaki:` are all that sets it apart from a program for one process.

mod dataset;
mod download;

use std::ops::Range;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Module};
use candle_nn::{Activation, AdamW, Optimizer, VarBuilder, VarMap, linear, loss};
use clap::Parser;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use rand::prelude::*;
use sirtaki::{Op, World};
use sirtaki_candle::{DistributedOptimizer, broadcast_variables};

use crate::dataset::{CLASSES, Dataset, PIXELS};

/// Trains a classifier on Fashion-MNIST. Start it with `sirtaki run`, with mpirun, or alone.
#[derive(Parser)]
#[command(name = "fashion-mnist")]
struct Options {
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..))]
    epochs: u64,
    /// Samples in each step, on all ranks together
    #[arg(long, default_value_t = 128)]
    batch_size: usize,
    /// At the start; it falls to zero by the end
    #[arg(long, default_value_t = 0.002)]
    learning_rate: f64,
    /// End each epoch after this many steps
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    steps: Option<u64>,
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

fn main() -> Result<()> {
    let options = Options::parse();
    let world = sirtaki::init()?; // Sirtaki: join the job.
    let device = device(&options.device, &world)?;
    let folder = options.data.clone().map_or_else(download::default_folder, Ok)?;
    if world.local_rank() == 0 {
        download::missing_files(&folder, &options.mirror)?;
    }
    world.barrier()?;
    let (train, test) = (Dataset::load(&folder, "train")?, Dataset::load(&folder, "t10k")?);
    let allowed = world.size()..=train.len();
    ensure!(
        allowed.contains(&options.batch_size),
        "--batch-size must be from {} to {}",
        allowed.start(),
        allowed.end()
    );

    let variables = VarMap::new();
    let model = model(VarBuilder::from_varmap(&variables, DType::F32, &device))?;
    broadcast_variables(&world, &variables, 0)?; // Sirtaki: start from the same weights.
    let optimizer = AdamW::new_lr(variables.all_vars(), options.learning_rate)?;
    let mut optimizer = DistributedOptimizer::wrap(optimizer, &world, &variables); // Sirtaki: average the gradients.

    let steps = ((train.len() / options.batch_size) as u64).min(options.steps.unwrap_or(u64::MAX));
    let (mut order, mut accuracy) = ((0..train.len()).collect::<Vec<_>>(), 0.0);
    for epoch in 0..options.epochs {
        order.shuffle(&mut StdRng::seed_from_u64(epoch));
        let (bar, start, mut total_loss) = (progress_bar(&world, steps)?, Instant::now(), 0.0);
        for (step, batch) in (0..steps).zip(order.chunks(options.batch_size)) {
            let batch = &batch[share(&world, batch.len())]; // Sirtaki: take a part of each batch.
            let (images, labels) = train.batch(batch.iter().copied(), &device)?;
            // Weighted, so that the ranks' average is the whole batch's mean even if their parts are unequal.
            let weight = (batch.len() * world.size()) as f64 / options.batch_size as f64;
            let loss = (loss::cross_entropy(&model.forward(&images)?, &labels)? * weight)?;
            let progress = (epoch * steps + step) as f64 / (options.epochs * steps) as f64;
            optimizer.set_learning_rate(options.learning_rate * (1.0 - progress));
            optimizer.backward_step(&loss)?;
            total_loss += loss.to_scalar::<f32>()?;
            bar.set_message(format!("{:.3}", total_loss / (step + 1) as f32));
            bar.inc(1);
        }
        let speed = (steps as usize * options.batch_size) as f64 / start.elapsed().as_secs_f64();
        bar.finish_and_clear();

        let [loss] = world.allreduce("loss", [total_loss / steps as f32], Op::Average)?.wait()?;
        accuracy = evaluate(&world, &model, &test, &device)?;
        if world.rank() == 0 {
            println!("epoch {}: loss {loss:.3}, test accuracy {accuracy:.1}%, {speed:.0} samples/s", epoch + 1);
        }
    }
    if world.rank() == 0 {
        println!("test accuracy: {accuracy:.1}%");
    }
    Ok(())
}

fn device(name: &str, world: &World) -> Result<Device> {
    match name {
        "cpu" => Ok(Device::Cpu),
        #[cfg(feature = "cuda")]
        "cuda" => Ok(Device::new_cuda(sirtaki::cuda::default_device(world.local_rank())?)?),
        _ => anyhow::bail!("rank {}: --device {name} needs a build with `--features {name}`", world.rank()),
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

/// This rank's part of `len` samples.
fn share(world: &World, len: usize) -> Range<usize> {
    len * world.rank() / world.size()..len * (world.rank() + 1) / world.size()
}

/// The percentage of `test` that the model gets right. Each rank checks its part.
fn evaluate(world: &World, model: &impl Module, test: &Dataset, device: &Device) -> Result<f32> {
    let (images, labels) = test.batch(share(world, test.len()), device)?;
    let correct =
        model.forward(&images)?.argmax(1)?.eq(&labels)?.to_dtype(DType::F32)?.sum_all()?.to_scalar::<f32>()?;
    let [correct] = world.allreduce("correct", [correct], Op::Sum)?.wait()?;
    Ok(100.0 * correct / test.len() as f32)
}

/// Rank 0 draws on the terminal itself, since launchers give their ranks pipes.
fn progress_bar(world: &World, steps: u64) -> Result<ProgressBar> {
    let target = match std::fs::File::options().read(true).write(true).open("/dev/tty") {
        Ok(tty) if world.rank() == 0 => {
            ProgressDrawTarget::term(console::Term::read_write_pair(tty.try_clone()?, tty), 10)
        }
        _ => ProgressDrawTarget::hidden(),
    };
    let style = ProgressStyle::with_template("{bar:40} {pos}/{len} steps, loss {msg}")?;
    Ok(ProgressBar::with_draw_target(Some(steps), target).with_style(style))
}
