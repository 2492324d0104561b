//! Training in which all ranks take each step together. It is elastic under a master, and can resume from checkpoints.
//!
//! The lines marked `Sirtaki:` are all that sets it apart from a program for one process.

use std::time::Instant;

use anyhow::Result;
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Module};
use candle_nn::{Optimizer, ParamsAdamW, VarBuilder, VarMap, loss};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use sirtaki::training::{Elastic, Generation, Shards, Snapshot, State};
use sirtaki::{Config, World};
use sirtaki_candle::{AdamW, DistributedOptimizer, Weights};

use crate::dataset::Dataset;
use crate::journal::Journal;
use crate::{Options, model};

const SHARD_LEN: usize = 1024;

/// Sirtaki: all that a worker needs to go on from another's last step.
struct Training {
    weights: Weights,
    optimizer: AdamW,
    shards: Shards,
    step: u64,
}

impl State for Training {
    fn save(&self, into: &mut Snapshot) -> sirtaki::Result<()> {
        self.weights.save(into)?;
        self.optimizer.save(into)?;
        self.shards.save(into)?;
        into.insert_value("step", &self.step)
    }

    fn load(&mut self, from: &Snapshot) -> sirtaki::Result<()> {
        self.weights.load(from)?;
        self.optimizer.load(from)?;
        self.shards.load(from)?;
        from.value("step").map(|step| self.step = step)
    }
}

pub fn train(options: &Options, train: &Dataset, test: &Dataset) -> Result<()> {
    let mut config = Config::from_env()?;
    config.checkpoint_dir = options.checkpoint_dir.clone().or(config.checkpoint_dir);
    let mut elastic = Elastic::new(config)?.checkpoint_every(options.checkpoint_every);
    let device = options.device(elastic.local_rank()?)?;
    let variables = VarMap::new();
    let model = model(VarBuilder::from_varmap(&variables, DType::F32, &device))?;
    let mut training = Training {
        weights: Weights::new(&variables),
        optimizer: AdamW::of(&variables, ParamsAdamW::default())?,
        shards: Shards::new(train.len(), SHARD_LEN)?.shuffled(0),
        step: 0,
    };
    let mut journal = Journal::open(options.journal.as_deref())?;
    let steps = (train.len().div_ceil(options.batch_size) as u64).min(options.steps.unwrap_or(u64::MAX));

    // Sirtaki: join the job, start from the same state, and come back here whenever the workers change.
    let outcome = elastic.run(&mut training, |generation, training| {
        let world = generation.world();
        // Sirtaki: average the gradients.
        let mut optimizer = DistributedOptimizer::wrap(training.optimizer.clone(), &world, &variables);
        let bar = progress_bar(&world, options.epochs * steps)?;
        let (mut start, mut samples) = (Instant::now(), 0);
        // Sirtaki: take a part of each batch.
        while training.shards.epoch() < options.epochs
            && let Some(batch) = training.shards.next_batch(options.batch_size, world.rank(), world.size())
        {
            journal.record(&world, training.step, &variables, &batch.samples)?;
            let mut gradients = GradStore::default();
            if !batch.samples.is_empty() {
                let (images, labels) = train.batch(batch.samples.iter().copied(), &device)?;
                let loss = loss::cross_entropy(&model.forward(&images)?, &labels)?;
                bar.set_message(format!("{:.3}", loss.to_scalar::<f32>()?));
                // Weighted, so that the ranks' average is the whole batch's mean even if their parts are unequal.
                gradients = (loss * ((batch.samples.len() * world.size()) as f64 / batch.len as f64))?.backward()?;
            }
            let progress = training.step as f64 / (options.epochs * steps) as f64;
            optimizer.set_learning_rate(options.learning_rate * (1.0 - progress).max(0.0));
            optimizer.step(&gradients)?;
            (training.step, samples) = (training.step + 1, samples + batch.len);
            bar.set_position(training.step);

            if options.evaluate_every.is_some_and(|every| training.step % every == 0) {
                let (loss, accuracy) = evaluate(generation, &model, test, &device)?;
                let text = format!("test loss {loss:.3}, accuracy {accuracy:.1}%");
                bar.suspend(|| generation.report(format!("step {}", training.step), text));
            }
            if training.shards.remaining() == 0 || options.steps.is_some() && training.step % steps == 0 {
                let speed = samples as f64 / start.elapsed().as_secs_f64();
                let (loss, accuracy) = evaluate(generation, &model, test, &device)?;
                training.shards.next_epoch();
                let text = format!("test loss {loss:.3}, accuracy {accuracy:.1}%, {speed:.0} samples/s");
                bar.suspend(|| generation.report(format!("epoch {}", training.shards.epoch()), text));
                (start, samples) = (Instant::now(), 0);
            }
            generation.commit(training)?; // Sirtaki: never lose this step.
        }
        bar.finish_and_clear();
        journal.record(&world, training.step, &variables, &[])?;
        anyhow::Ok((world.rank(), evaluate(generation, &model, test, &device)?))
    })?;
    if let Some((0, (_, accuracy))) = outcome {
        println!("test accuracy: {accuracy:.1}%");
    }
    Ok(())
}

/// The mean loss on `test`, and the percentage of it that the model gets right.
fn evaluate(generation: &Generation, model: &impl Module, test: &Dataset, device: &Device) -> Result<(f64, f64)> {
    // Sirtaki: each rank checks its part.
    let [loss, correct] = generation.evaluate(test.len(), |part| {
        let (images, labels) = test.batch(part.clone(), device)?;
        let logits = model.forward(&images)?;
        let loss = loss::cross_entropy(&logits, &labels)?.to_scalar::<f32>()? * part.len() as f32;
        let correct = logits.argmax(1)?.eq(&labels)?.to_dtype(DType::F32)?.sum_all()?.to_scalar::<f32>()?;
        anyhow::Ok([loss.into(), correct.into()])
    })?;
    Ok((loss / test.len() as f64, 100.0 * correct / test.len() as f64))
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
