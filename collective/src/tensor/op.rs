//! How the ranks' elements are combined.

use std::fmt;
use std::hash::{Hash, Hasher};

use serde::{Deserialize, Serialize};

use super::DType;
use crate::error::{Error, Result};

/// A reduction. All but `Adasum` work element by element.
///
/// Integer sums and products wrap around. A NaN on any rank gives a NaN. For `bool`, `Sum` and `Max` are "or", and
/// `Product` and `Min` are "and".
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Op {
    /// The sum.
    Sum,
    /// The sum divided by the number of ranks. For integers it is exact, and rounds toward zero.
    Average,
    /// The least element.
    Min,
    /// The greatest element.
    Max,
    /// The product.
    Product,
    /// Adaptive summation of floats, for allreduce only: orthogonal tensors add, and equal ones average.
    ///
    /// Two tensors `a` and `b` give `(1 - a·b / 2|a|²) a + (1 - a·b / 2|b|²) b`, where a zero tensor has the factor
    /// one. Neighbouring ranks are combined in pairs, then the pairs in pairs, and so on. If the ranks are `k` more
    /// than a power of two, the first `2k` pair up beforehand.
    Adasum,
}

/// The type in which `f32` and `f64` elements travel. Other types travel as they are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Compression {
    /// Their own.
    #[default]
    None,
    /// `f16`: 11 significant bits, up to 65504.
    F16,
    /// `bf16`: 8 significant bits, with the range of `f32`.
    BF16,
}

/// An [`Op`] with options. The result is `postscale * op(prescale * input)`.
///
/// ```
/// use sirtaki::{Compression, Op};
///
/// let mut gradient = [8.0f32, 16.0];
/// let reduction = Op::Sum.prescale(0.25).compression(Compression::F16);
/// sirtaki::Communicator::from_env()?.allreduce(&mut gradient, reduction)?;
/// assert_eq!(gradient, [2.0, 4.0]);
/// # Ok::<(), sirtaki::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[must_use]
pub struct Reduction {
    pub(crate) op: Op,
    pub(crate) compression: Compression,
    pub(crate) prescale: f64,
    pub(crate) postscale: f64,
}

impl From<Op> for Reduction {
    fn from(op: Op) -> Self {
        Self { op, compression: Compression::None, prescale: 1.0, postscale: 1.0 }
    }
}

macro_rules! reduction_options {
    ($($type:ty),*) => {$(
        impl $type {
            /// Multiplies each rank's input first. The product is rounded to the element type, integers toward zero.
            pub fn prescale(self, factor: f64) -> Reduction {
                Reduction { prescale: factor, ..self.into() }
            }

            /// Multiplies the result, and rounds as `prescale` does.
            pub fn postscale(self, factor: f64) -> Reduction {
                Reduction { postscale: factor, ..self.into() }
            }

            /// Rounds the prescaled input to 16 bits and reduces it in that type, which at least halves the traffic.
            pub fn compression(self, compression: Compression) -> Reduction {
                Reduction { compression, ..self.into() }
            }
        }
    )*};
}

reduction_options!(Op, Reduction);

impl Reduction {
    #[inline]
    pub(crate) fn is_scaled(&self) -> bool {
        self.prescale != 1.0 || self.postscale != 1.0
    }

    #[inline]
    pub(crate) fn validate(&self, dtype: DType) -> Result<()> {
        if !self.prescale.is_finite() || !self.postscale.is_finite() {
            return Err(Error::misuse(format!("scale factors must be finite: {self}")));
        }
        if self.op == Op::Adasum && !dtype.is_float() {
            return Err(Error::misuse(format!("Adasum takes floats, and the tensor holds {dtype}")));
        }
        if dtype == DType::Bool && (self.op == Op::Average || self.is_scaled()) {
            return Err(Error::misuse("a bool tensor cannot be averaged or scaled"));
        }
        Ok(())
    }

    fn bits(&self) -> (Op, Compression, u64, u64) {
        (self.op, self.compression, self.prescale.to_bits(), self.postscale.to_bits())
    }
}

impl PartialEq for Reduction {
    fn eq(&self, other: &Self) -> bool {
        self.bits() == other.bits()
    }
}

impl Eq for Reduction {}

impl Hash for Reduction {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.bits().hash(state);
    }
}

impl fmt::Display for Reduction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.op)?;
        if self.is_scaled() {
            write!(f, " with prescale {} and postscale {}", self.prescale, self.postscale)?;
        }
        match self.compression {
            Compression::None => Ok(()),
            compression => write!(f, " compressed to {compression:?}"),
        }
    }
}
