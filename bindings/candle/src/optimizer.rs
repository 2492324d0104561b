//! An optimizer that steps on the average of all ranks' gradients.

use std::fmt;

use candle_core::backprop::GradStore;
use candle_core::{Result, Var};
use candle_nn::{Optimizer, VarMap};
use sirtaki::{Op, Pending, ProcessSet, Reduction};

use crate::buffer::TensorBuffer;
use crate::error::to_candle_error;
use crate::variables::{by_name, chosen_by_name};

/// Wraps any [`Optimizer`], so that all ranks take the same step.
///
/// A rank that has no gradient for a variable counts as having zeros. A variable for which no rank has one is left
/// alone, as it would be in one process.
pub struct DistributedOptimizer<O> {
    inner: O,
    ranks: ProcessSet,
    variables: Vec<(String, Var)>,
    reduction: Reduction,
}

impl<O: Optimizer> DistributedOptimizer<O> {
    /// Averages the gradients of `variables` over `ranks`, a `World` or a `ProcessSet`, before each step of `inner`.
    pub fn wrap(inner: O, ranks: impl AsRef<ProcessSet>, variables: &VarMap) -> Self {
        Self { inner, ranks: ranks.as_ref().clone(), variables: by_name(variables), reduction: Op::Average.into() }
    }

    /// Combines gradients in another way, such as `Op::Average.compression(Compression::F16)`.
    #[must_use]
    pub fn with_reduction(self, reduction: impl Into<Reduction>) -> Self {
        Self { reduction: reduction.into(), ..self }
    }

    /// The combined gradients. To clip them, call this and then step [`inner_mut`](Self::inner_mut).
    pub fn reduce(&self, gradients: &GradStore) -> Result<GradStore> {
        let mut pending = Vec::new();
        for (name, variable) in &self.variables {
            let gradient = gradients.get(variable).cloned().map_or_else(|| variable.zeros_like(), Ok)?;
            pending.push(
                self.ranks
                    .allreduce(name, TensorBuffer::copy_of(&gradient)?, self.reduction)
                    .map_err(to_candle_error)?,
            );
        }
        let is_used: Vec<_> = self.variables.iter().map(|(_, variable)| gradients.get(variable).is_some()).collect();
        let is_used = self.ranks.allreduce("(which variables have gradients)", is_used, Op::Max);
        // All are waited for even if one fails, so that their names are free for the next step.
        let results: Vec<_> = pending.into_iter().map(Pending::wait).collect();
        let is_used = is_used.and_then(Pending::wait);
        let results = results.into_iter().collect::<sirtaki::Result<Vec<_>>>().map_err(to_candle_error)?;

        let mut reduced = GradStore::default();
        for (((_, variable), gradient), is_used) in
            self.variables.iter().zip(results).zip(is_used.map_err(to_candle_error)?)
        {
            if is_used {
                reduced.insert(variable, gradient.into_tensor()?);
            }
        }
        Ok(reduced)
    }

    /// The wrapped optimizer.
    pub fn inner(&self) -> &O {
        &self.inner
    }

    /// The wrapped optimizer, whose own steps involve no other rank.
    pub fn inner_mut(&mut self) -> &mut O {
        &mut self.inner
    }
}

/// What [`Optimizer::new`] needs to make a [`DistributedOptimizer`], for code that is generic over optimizers.
#[derive(Clone)]
pub struct DistributedConfig<C> {
    inner: C,
    ranks: ProcessSet,
    names: VarMap,
}

impl<C> DistributedConfig<C> {
    /// `names` must hold every variable that the optimizer will be given.
    pub fn new(inner: C, ranks: impl AsRef<ProcessSet>, names: &VarMap) -> Self {
        Self { inner, ranks: ranks.as_ref().clone(), names: names.clone() }
    }
}

impl<O: Optimizer> Optimizer for DistributedOptimizer<O> {
    type Config = DistributedConfig<O::Config>;

    fn new(variables: Vec<Var>, config: Self::Config) -> Result<Self> {
        let named = chosen_by_name(&variables, &config.names)?;
        Ok(Self { variables: named, ..Self::wrap(O::new(variables, config.inner)?, config.ranks, &config.names) })
    }

    fn step(&mut self, gradients: &GradStore) -> Result<()> {
        self.inner.step(&self.reduce(gradients)?)
    }

    fn learning_rate(&self) -> f64 {
        self.inner.learning_rate()
    }

    fn set_learning_rate(&mut self, rate: f64) {
        self.inner.set_learning_rate(rate);
    }
}

impl<O> fmt::Debug for DistributedOptimizer<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DistributedOptimizer")
            .field("ranks", &self.ranks)
            .field("reduction", &self.reduction)
            .finish_non_exhaustive()
    }
}

impl<C> fmt::Debug for DistributedConfig<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DistributedConfig").field("ranks", &self.ranks).finish_non_exhaustive()
    }
}
