//! A record of every step, from which the chaos test checks a whole run.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use candle_nn::VarMap;
use sirtaki::World;

pub struct Journal(Option<File>);

impl Journal {
    /// All workers may share one file. With no path, nothing is recorded.
    pub fn open(path: Option<&Path>) -> Result<Self> {
        let open = |path: &Path| {
            File::options().append(true).create(true).open(path).with_context(|| format!("could not open {path:?}"))
        };
        path.map(open).transpose().map(Self)
    }

    /// Appends a line of numbers as a step starts: process, generation, rank, size, step, a hash of the weights, and the
    /// samples.
    pub fn record(&mut self, world: &World, step: u64, variables: &VarMap, samples: &[usize]) -> Result<()> {
        let Some(file) = &mut self.0 else { return Ok(()) };
        let mut hash = 0u64;
        for variable in variables.all_vars() {
            let bytes: Vec<_> = variable.flatten_all()?.to_vec1()?.into_iter().flat_map(f32::to_le_bytes).collect();
            hash ^= u64::from_le_bytes(blake3::hash(&bytes).as_bytes()[..8].try_into()?);
        }
        let (process, generation, rank, size) = (std::process::id(), world.generation(), world.rank(), world.size());
        let samples: String = samples.iter().map(|sample| format!(" {sample}")).collect();
        Ok(file.write_all(format!("{process} {generation} {rank} {size} {step} {hash}{samples}\n").as_bytes())?)
    }
}
