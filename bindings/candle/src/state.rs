//! A model's variables as the state of an elastic job.

use std::fmt;

use candle_core::{Result, Tensor, Var};
use candle_nn::VarMap;
use sirtaki::ErrorKind;
use sirtaki::training::{Snapshot, State};

use crate::buffer::{from_host, to_host};
use crate::error::to_sirtaki_error;
use crate::variables::by_name;

/// The variables of a [`VarMap`] as a [`State`].
///
/// They are saved under their own names, so [`VarMap::load`] can read a checkpoint's `tensors.safetensors`.
#[derive(Clone)]
pub struct Weights {
    variables: VarMap,
    count: usize,
    prefix: String,
}

impl Weights {
    /// It shares the variables, all of which must have been made: a newcomer could not take in one that it lacks.
    pub fn new(variables: &VarMap) -> Self {
        Self { variables: variables.clone(), count: variables.all_vars().len(), prefix: String::new() }
    }

    /// Puts `prefix` before the saved names, for a state with two models whose variables have the same names.
    #[must_use]
    pub fn with_prefix(self, prefix: &str) -> Self {
        Self { prefix: format!("{prefix}{}", self.prefix), ..self }
    }

    fn named(&self) -> sirtaki::Result<impl Iterator<Item = (String, Var)>> {
        let all = by_name(&self.variables);
        if all.len() != self.count {
            let problem = format!("the VarMap had {} variables at `Weights::new`, and has {}", self.count, all.len());
            return Err(sirtaki::Error::new(ErrorKind::Misuse, problem));
        }
        Ok(all.into_iter().map(|(name, variable)| (format!("{}{name}", self.prefix), variable)))
    }
}

impl State for Weights {
    fn save(&self, into: &mut Snapshot) -> sirtaki::Result<()> {
        self.named()?.try_for_each(|(name, variable)| save(into, name, &variable))
    }

    fn load(&mut self, from: &Snapshot) -> sirtaki::Result<()> {
        self.named()?.try_for_each(|(name, it)| it.set(&load(from, &name, &it)?)).map_err(to_sirtaki_error)
    }
}

pub(crate) fn save(into: &mut Snapshot, name: String, tensor: &Tensor) -> sirtaki::Result<()> {
    into.insert_tensor(name, to_host(tensor).map_err(to_sirtaki_error)?)
}

/// The tensor `name`, on the device of `like`, whose type and shape it must have.
pub(crate) fn load(from: &Snapshot, name: &str, like: &Tensor) -> Result<Tensor> {
    let saved = from_host(from.tensor(name).map_err(crate::error::to_candle_error)?.clone(), like.device())?;
    let [found, wanted] = [&saved, like].map(|tensor| (tensor.dtype().as_str(), tensor.dims()));
    if found != wanted {
        candle_core::bail!(
            "the saved {name:?} is {} {:?}, and the model's is {} {:?}",
            found.0,
            found.1,
            wanted.0,
            wanted.1
        );
    }
    Ok(saved)
}

impl fmt::Debug for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Weights").field("count", &self.count).field("prefix", &self.prefix).finish_non_exhaustive()
    }
}
