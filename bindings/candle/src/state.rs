//! A model's variables as the state of an elastic job.

use candle_core::{Result, Tensor};
use candle_nn::VarMap;
use sirtaki::training::{Snapshot, State};

use crate::buffer::{from_host, to_host};
use crate::error::to_sirtaki_error;
use crate::variables::by_name;

/// The variables of a [`VarMap`] as a [`State`].
///
/// They are saved under their own names, so [`VarMap::load`] can read a checkpoint's `tensors.safetensors`.
#[derive(Clone)]
pub struct Weights(VarMap);

impl Weights {
    /// It shares the variables, those that are made later too.
    pub fn new(variables: &VarMap) -> Self {
        Self(variables.clone())
    }
}

impl State for Weights {
    fn save(&self, into: &mut Snapshot) -> sirtaki::Result<()> {
        by_name(&self.0).into_iter().try_for_each(|(name, variable)| save(into, name, &variable))
    }

    fn load(&mut self, from: &Snapshot) -> sirtaki::Result<()> {
        let set = |(name, variable): (String, candle_core::Var)| variable.set(&load(from, &name, &variable)?);
        by_name(&self.0).into_iter().try_for_each(set).map_err(to_sirtaki_error)
    }
}

pub(crate) fn save(into: &mut Snapshot, name: String, tensor: &Tensor) -> sirtaki::Result<()> {
    into.insert(name, to_host(tensor).map_err(to_sirtaki_error)?)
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
