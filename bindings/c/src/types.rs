//! Element types and reductions as numbers. They are not Rust enums, for which a wrong value would be undefined
//! behaviour, and their ranges differ so that swapped arguments are an error.

use sirtaki::{DType, Op, Result};

use crate::status::misuse;

/// The type of a buffer's elements: `SIRTAKI_FLOAT32` and its kin.
pub type sirtaki_dtype = i32;

/// One byte that is 0 or 1.
pub const SIRTAKI_BOOL: sirtaki_dtype = 1;
/// `uint8_t`
pub const SIRTAKI_UINT8: sirtaki_dtype = 2;
/// `int8_t`
pub const SIRTAKI_INT8: sirtaki_dtype = 3;
/// `uint16_t`
pub const SIRTAKI_UINT16: sirtaki_dtype = 4;
/// `int16_t`
pub const SIRTAKI_INT16: sirtaki_dtype = 5;
/// `uint32_t`
pub const SIRTAKI_UINT32: sirtaki_dtype = 6;
/// `int32_t`
pub const SIRTAKI_INT32: sirtaki_dtype = 7;
/// `uint64_t`
pub const SIRTAKI_UINT64: sirtaki_dtype = 8;
/// `int64_t`
pub const SIRTAKI_INT64: sirtaki_dtype = 9;
/// IEEE 754 half precision.
pub const SIRTAKI_FLOAT16: sirtaki_dtype = 10;
/// The upper half of a `float`.
pub const SIRTAKI_BFLOAT16: sirtaki_dtype = 11;
/// `float`
pub const SIRTAKI_FLOAT32: sirtaki_dtype = 12;
/// `double`
pub const SIRTAKI_FLOAT64: sirtaki_dtype = 13;

/// How the ranks' elements are combined: `SIRTAKI_SUM` and its kin.
pub type sirtaki_op = i32;

/// The sum. Integers wrap around.
pub const SIRTAKI_SUM: sirtaki_op = 101;
/// The sum divided by the number of ranks. Integers round toward zero.
pub const SIRTAKI_AVERAGE: sirtaki_op = 102;
/// The least element.
pub const SIRTAKI_MIN: sirtaki_op = 103;
/// The greatest element.
pub const SIRTAKI_MAX: sirtaki_op = 104;
/// The product. Integers wrap around.
pub const SIRTAKI_PRODUCT: sirtaki_op = 105;
/// Orthogonal tensors add, and equal ones average. Only for an allreduce of floats.
pub const SIRTAKI_ADASUM: sirtaki_op = 106;

pub(crate) fn dtype(value: sirtaki_dtype) -> Result<DType> {
    Ok(match value {
        SIRTAKI_BOOL => DType::Bool,
        SIRTAKI_UINT8 => DType::U8,
        SIRTAKI_INT8 => DType::I8,
        SIRTAKI_UINT16 => DType::U16,
        SIRTAKI_INT16 => DType::I16,
        SIRTAKI_UINT32 => DType::U32,
        SIRTAKI_INT32 => DType::I32,
        SIRTAKI_UINT64 => DType::U64,
        SIRTAKI_INT64 => DType::I64,
        SIRTAKI_FLOAT16 => DType::F16,
        SIRTAKI_BFLOAT16 => DType::BF16,
        SIRTAKI_FLOAT32 => DType::F32,
        SIRTAKI_FLOAT64 => DType::F64,
        _ => return Err(misuse(format!("{value} is not a sirtaki_dtype"))),
    })
}

pub(crate) fn op(value: sirtaki_op) -> Result<Op> {
    Ok(match value {
        SIRTAKI_SUM => Op::Sum,
        SIRTAKI_AVERAGE => Op::Average,
        SIRTAKI_MIN => Op::Min,
        SIRTAKI_MAX => Op::Max,
        SIRTAKI_PRODUCT => Op::Product,
        SIRTAKI_ADASUM => Op::Adasum,
        _ => return Err(misuse(format!("{value} is not a sirtaki_op"))),
    })
}
