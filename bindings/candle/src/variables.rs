//! A model's variables, in an order and under names that all ranks share.

use std::sync::PoisonError;

use candle_core::{Result, Var};
use candle_nn::VarMap;
use sirtaki::ProcessSet;

use crate::buffer::TensorBuffer;
use crate::error::to_candle_error;

pub(crate) fn by_name(variables: &VarMap) -> Vec<(String, Var)> {
    let mut named: Vec<_> =
        variables.data().lock().unwrap_or_else(PoisonError::into_inner).clone().into_iter().collect();
    named.sort_by(|(one, _), (other, _)| one.cmp(other));
    named
}

/// Those of `names` that are `chosen`, all of which must be there.
pub(crate) fn chosen_by_name(chosen: &[Var], names: &VarMap) -> Result<Vec<(String, Var)>> {
    let mut unnamed: std::collections::HashSet<_> = chosen.iter().map(|variable| variable.id()).collect();
    let named = by_name(names).into_iter().filter(|(_, variable)| unnamed.remove(&variable.id())).collect();
    if !unnamed.is_empty() {
        candle_core::bail!("{} of the optimizer's variables have no name in the VarMap", unnamed.len());
    }
    Ok(named)
}

/// Gives every rank of `ranks`, a `World` or a `ProcessSet`, the values that the variables have on rank `root`.
pub fn broadcast_variables(ranks: impl AsRef<ProcessSet>, variables: &VarMap, root: usize) -> Result<()> {
    let mut pending = Vec::new();
    for (name, variable) in by_name(variables) {
        let broadcast = ranks.as_ref().broadcast(&name, TensorBuffer::copy_of(&variable)?, root);
        pending.push((variable, broadcast.map_err(to_candle_error)?));
    }
    // Every operation is waited for before any variable changes, so a failure leaves the model whole.
    let finished: Vec<_> = pending.into_iter().map(|(variable, pending)| Ok((variable, pending.wait()?))).collect();
    for (variable, value) in finished.into_iter().collect::<sirtaki::Result<Vec<_>>>().map_err(to_candle_error)? {
        variable.set(&value.into_tensor()?)?;
    }
    Ok(())
}
