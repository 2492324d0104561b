//! An AdamW whose moments can be saved, which those of candle's cannot.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, Var};
use candle_nn::{Optimizer, ParamsAdamW, VarMap};
use sirtaki::training::{Snapshot, State};

use crate::error::to_sirtaki_error;
use crate::state::{load, save};
use crate::variables::chosen_by_name;

/// AdamW as a [`State`], which is its moments, step counts and learning rate. Its other settings are the program's.
///
/// Clones share everything, as those of a [`VarMap`] do. So one can be in the state, and another in each generation's
/// [`DistributedOptimizer`](crate::DistributedOptimizer).
#[derive(Clone)]
pub struct AdamW(Arc<Mutex<Shared>>);

struct Shared {
    settings: ParamsAdamW,
    moments: Vec<Moments>,
}

struct Moments {
    name: String,
    variable: Var,
    steps: u64,
    first: Tensor,
    second: Tensor,
}

impl Moments {
    fn key(&self, part: &str) -> String {
        format!("adamw/{}/{part}", self.name)
    }

    fn step(&mut self, gradient: &Tensor, settings: &ParamsAdamW) -> Result<()> {
        let (&ParamsAdamW { lr, beta1, beta2, eps, weight_decay }, gradient) = (settings, gradient.detach());
        self.steps += 1;
        self.first = ((&self.first * beta1)? + (&gradient * (1.0 - beta1))?)?;
        self.second = ((&self.second * beta2)? + (gradient.sqr()? * (1.0 - beta2))?)?;
        let [first_bias, second_bias] = [beta1, beta2].map(|beta| 1.0 - beta.powf(self.steps as f64));
        // Both corrections of bias go into the divisor.
        let divisor = self.second.sqrt()?.affine(first_bias / second_bias.sqrt(), first_bias * eps)?;
        let change = ((&self.first / divisor)? * lr)?;
        self.variable.set(&((self.variable.as_detached_tensor() * (1.0 - lr * weight_decay))? - change)?)
    }
}

impl AdamW {
    /// Optimizes all floating-point variables of `variables`.
    pub fn of(variables: &VarMap, settings: ParamsAdamW) -> Result<Self> {
        Self::new(variables.all_vars(), (settings, variables.clone()))
    }

    /// Puts `prefix` before the saved names, as [`Weights::with_prefix`](crate::Weights::with_prefix) does.
    #[must_use]
    pub fn with_prefix(self, prefix: &str) -> Self {
        self.lock().moments.iter_mut().for_each(|moments| moments.name.insert_str(0, prefix));
        self
    }

    fn lock(&self) -> MutexGuard<'_, Shared> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Optimizer for AdamW {
    /// The `VarMap` gives the variables their names.
    type Config = (ParamsAdamW, VarMap);

    fn new(variables: Vec<Var>, (settings, names): Self::Config) -> Result<Self> {
        let mut moments = Vec::new();
        for (name, variable) in chosen_by_name(&variables, &names)? {
            if variable.dtype().is_float() {
                let zeros = variable.zeros_like()?;
                moments.push(Moments { name, variable, steps: 0, first: zeros.clone(), second: zeros });
            }
        }
        Ok(Self(Arc::new(Mutex::new(Shared { settings, moments }))))
    }

    fn step(&mut self, gradients: &GradStore) -> Result<()> {
        let Shared { settings, moments } = &mut *self.lock();
        moments
            .iter_mut()
            .try_for_each(|it| gradients.get(&it.variable).map_or(Ok(()), |found| it.step(found, settings)))
    }

    fn learning_rate(&self) -> f64 {
        self.lock().settings.lr
    }

    fn set_learning_rate(&mut self, rate: f64) {
        self.lock().settings.lr = rate;
    }
}

impl State for AdamW {
    fn save(&self, into: &mut Snapshot) -> sirtaki::Result<()> {
        let Shared { settings, moments } = &*self.lock();
        for moments in moments {
            into.insert_value(moments.key("steps_and_rate"), &(moments.steps, settings.lr))?;
            save(into, moments.key("first"), &moments.first)?;
            save(into, moments.key("second"), &moments.second)?;
        }
        Ok(())
    }

    fn load(&mut self, from: &Snapshot) -> sirtaki::Result<()> {
        let Shared { settings, moments } = &mut *self.lock();
        for moments in moments {
            let load = |part| load(from, &moments.key(part), &moments.variable).map_err(to_sirtaki_error);
            (moments.first, moments.second) = (load("first")?, load("second")?);
            (moments.steps, settings.lr) = from.value(&moments.key("steps_and_rate"))?;
        }
        Ok(())
    }
}

impl fmt::Debug for AdamW {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AdamW").field("settings", &self.lock().settings).finish_non_exhaustive()
    }
}
