//! The arguments of the collectives, as Python gives them.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use sirtaki::{Compression, Op, Reduction};

use crate::dlpack::Foreign;

/// In the order of Horovod's constants.
const OPS: [Op; 6] = [Op::Average, Op::Sum, Op::Adasum, Op::Min, Op::Max, Op::Product];
const COMPRESSIONS: [Compression; 3] = [Compression::None, Compression::F16, Compression::BF16];

pub type Capsules<'py> = Vec<Bound<'py, PyAny>>;

/// The op, the two factors and the compression.
pub type Options = (i64, f64, f64, usize);

pub fn tensors(capsules: Capsules<'_>, stream: usize) -> PyResult<Vec<Foreign>> {
    capsules.into_iter().map(|capsule| Foreign::lent(capsule, stream)).collect()
}

pub fn only(mut capsules: Capsules<'_>, stream: usize) -> PyResult<Foreign> {
    Foreign::lent(capsules.pop().ok_or_else(|| PyValueError::new_err("there is no tensor"))?, stream)
}

pub fn rank_from(root: i64) -> PyResult<usize> {
    root.try_into().map_err(|_| PyValueError::new_err(format!("the root {root} is not a rank")))
}

pub fn counts(splits: Vec<i64>) -> PyResult<Vec<usize>> {
    let counts: Result<_, _> = splits.into_iter().map(usize::try_from).collect();
    counts.map_err(|_| PyValueError::new_err("splits must not be negative"))
}

pub fn reduction((op, prescale, postscale, compression): Options) -> PyResult<Reduction> {
    let unknown = || PyValueError::new_err(format!("op={op} is none of Average, Sum, Adasum, Min, Max and Product"));
    let (op, compression) = OPS.get(op as usize).zip(COMPRESSIONS.get(compression)).ok_or_else(unknown)?;
    Ok(op.prescale(prescale).postscale(postscale).compression(*compression))
}

pub fn peer_from(peer: i64) -> PyResult<usize> {
    peer.try_into().map_err(|_| PyValueError::new_err(format!("there is no rank {peer}")))
}

pub fn both_counts([sent, received]: [Vec<i64>; 2]) -> PyResult<(Vec<usize>, Vec<usize>)> {
    Ok((counts(sent)?, counts(received)?))
}
