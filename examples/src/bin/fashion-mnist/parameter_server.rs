//! Training in which servers keep the model and hand out the samples, and workers come and go as they like.
//!
//! The lines marked `Sirtaki:` are all that sets it apart from a program for one process.

use anyhow::{Result, bail, ensure};
use candle_core::{DType, Module};
use candle_nn::{Optimizer, VarBuilder, VarMap, loss};
use sirtaki::Config;
use sirtaki::training::parameter_server::{Adam, Client, Data, Model, Task};
use sirtaki_candle::ServerOptimizer;

use crate::dataset::Dataset;
use crate::{Options, model};

const SHARD_BATCHES: usize = 10;
const EVALUATE_EVERY: u64 = 50;
/// A worker prints its mean loss over this many of its batches.
const PRINT_EVERY: usize = 25;

pub fn train(options: &Options, train: &Dataset, test: &Dataset) -> Result<()> {
    ensure!(
        options.checkpoint_dir.is_none(),
        "the servers write the checkpoints; give --checkpoint-dir to the launcher"
    );
    ensure!(options.journal.is_none(), "--journal needs --strategy allreduce");
    let config = Config::from_env()?;
    let device = options.device(config.slot.unwrap_or(0))?;
    let variables = VarMap::new();
    let network = model(VarBuilder::from_varmap(&variables, DType::F32, &device))?;
    // A stale gradient overshoots. Centred pixels, little momentum and a rate that falls early all damp that.
    let centre = train.batch(0..train.len().min(1000), &device)?.0.mean_keepdim(0)?;
    let mut adam = Adam::new(options.learning_rate);
    adam.beta1 = 0.3;

    let most = options.steps.map_or(usize::MAX, |steps| options.batch_size.saturating_mul(steps as usize));
    let mut data = Data::new(train.len().min(most));
    (data.epochs, data.shard_len, data.seed) = (options.epochs, SHARD_BATCHES * options.batch_size, Some(0));
    (data.evaluation_len, data.evaluate_every) = (test.len(), options.evaluate_every.or(Some(EVALUATE_EVERY)));
    let mut model = Model::new(adam);
    model.set_data(data);
    // Sirtaki: join the job, and take its weights.
    let mut optimizer = ServerOptimizer::declare(Client::new(config)?, model, &variables)?;

    let mut losses = Vec::new();
    // Sirtaki: the servers say what to do next.
    while let Some(task) = optimizer.next_task(options.batch_size)? {
        match task {
            Task::Train { samples, progress, .. } => {
                let (images, labels) = train.batch(samples.into_iter(), &device)?;
                let loss = loss::cross_entropy(&network.forward(&images.broadcast_sub(&centre)?)?, &labels)?;
                let early_decay = (1.0 / (1.0 + optimizer.client().step() as f64 / 50.0)).max(0.2);
                optimizer.set_learning_rate(options.learning_rate * early_decay * (1.0 - progress));
                optimizer.backward_step(&loss)?; // Sirtaki: push the gradients, and pull the weights.
                losses.push(loss.to_scalar::<f32>()?);
                if losses.len() == PRINT_EVERY {
                    let mean = losses.drain(..).sum::<f32>() / PRINT_EVERY as f32;
                    println!("step {}: loss {mean:.3}", optimizer.client().step());
                }
            }
            Task::Evaluate { samples, .. } => {
                let (images, labels) = test.batch(samples, &device)?;
                let logits = network.forward(&images.broadcast_sub(&centre)?)?;
                let loss = loss::cross_entropy(&logits, &labels)?.to_scalar::<f32>()?;
                let accuracy = logits.argmax(1)?.eq(&labels)?.to_dtype(DType::F32)?.mean_all()?.to_scalar::<f32>()?;
                // Sirtaki: the servers put the workers' parts together.
                optimizer.client_mut().report(&[("accuracy", accuracy.into()), ("loss", loss.into())])?;
            }
            other => bail!("this program does not know the task {other:?}"),
        }
    }
    let client = optimizer.client();
    if let Some(evaluation) = client.last_evaluation().filter(|_| client.is_chief()) {
        println!("test accuracy: {:.1}%", 100.0 * evaluation.metrics[0].1);
    }
    Ok(())
}
