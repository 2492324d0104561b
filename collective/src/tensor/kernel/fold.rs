//! Combines several ranks' elements in one pass.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use half::{bf16, f16};
use smallvec::SmallVec;

use super::cache::{LEAD_BYTES, claim, fetch, start_claiming};
use super::isa::{Isa, Kernel, Level};
use super::lane::{Lane, Number, map};
use crate::tensor::{DType, Op};

/// The elements of one rank, or the partial result of several.
pub(crate) struct Operand<'a> {
    start: *mut u8,
    bytes: usize,
    /// 0 if it is no input.
    ranks: usize,
    is_target: bool,
    ahead: usize,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> Operand<'a> {
    /// An input that stands for `ranks` ranks.
    #[inline]
    pub fn source(bytes: &'a [u8], ranks: usize) -> Self {
        Self {
            start: bytes.as_ptr().cast_mut(),
            bytes: bytes.len(),
            ranks,
            is_target: false,
            ahead: 0,
            borrow: PhantomData,
        }
    }

    /// An input that the result then replaces.
    #[inline]
    pub fn target(bytes: &'a mut [u8], ranks: usize) -> Self {
        Self { start: bytes.as_mut_ptr(), bytes: bytes.len(), ranks, is_target: true, ahead: 0, borrow: PhantomData }
    }

    /// Unless `ahead` is 0, the fold also brings as many bytes from that far after these into the cache.
    #[inline]
    pub fn fetching(self, ahead: usize) -> Self {
        Self { ahead, ..self }
    }

    /// A target that is no input.
    #[inline]
    pub fn output(bytes: &'a mut [MaybeUninit<u8>]) -> Self {
        Self {
            start: bytes.as_mut_ptr().cast(),
            bytes: bytes.len(),
            ranks: 0,
            is_target: true,
            ahead: 0,
            borrow: PhantomData,
        }
    }
}

/// One reduction over a number of ranks, applied in any number of partial steps.
///
/// A partial average of `f32` or `f64` is a sum, which the step that completes it divides. A partial average of a
/// 16-bit type is the mean of the ranks so far, so it neither overflows nor vanishes when it is stored between steps.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reducer {
    pub dtype: DType,
    pub op: Op,
    pub ranks: usize,
    pub(super) level: Level,
}

impl Reducer {
    /// Integers are averaged by a [`Wire`](super::Wire), not here.
    #[inline]
    pub fn new(dtype: DType, op: Op, ranks: usize) -> Self {
        debug_assert!(op != Op::Average || dtype.is_float());
        let (dtype, op) = match (dtype, op) {
            (DType::Bool, Op::Min | Op::Product) => (DType::U8, Op::Min),
            (DType::Bool, _) => (DType::U8, Op::Max),
            other => other,
        };
        Self { dtype, op, ranks, level: Level::best() }
    }

    /// Combines `operands` from first to last, and stores the result in those that are targets.
    #[inline]
    pub fn fold(&self, operands: &mut [Operand<'_>]) {
        // A block fills half of the AVX2 registers.
        match self.dtype {
            DType::Bool | DType::U8 => self.fold_as::<u8, 256>(operands),
            DType::I8 => self.fold_as::<i8, 256>(operands),
            DType::U16 => self.fold_as::<u16, 128>(operands),
            DType::I16 => self.fold_as::<i16, 128>(operands),
            DType::U32 => self.fold_as::<u32, 64>(operands),
            DType::I32 => self.fold_as::<i32, 64>(operands),
            DType::U64 => self.fold_as::<u64, 32>(operands),
            DType::I64 => self.fold_as::<i64, 32>(operands),
            DType::F16 => self.fold_as::<f16, 32>(operands),
            DType::BF16 => self.fold_as::<bf16, 64>(operands),
            DType::F32 => self.fold_as::<f32, 64>(operands),
            DType::F64 => self.fold_as::<f64, 32>(operands),
        }
    }

    #[inline(never)]
    fn fold_as<T: Lane, const BLOCK: usize>(&self, operands: &mut [Operand<'_>]) {
        let ranks: usize = operands.iter().map(|operand| operand.ranks).sum();
        // Scaling by a power of two is exact, and keeps a sum of bf16 values within the range of f32.
        let headroom = ranks.next_power_of_two() as f64;
        let is_mean = self.op == Op::Average && T::NARROW;
        let weight = |operand: &Operand| if is_mean { operand.ranks as f64 / headroom } else { 1.0 };
        let scale = match self.op {
            Op::Average if is_mean => Some(headroom / ranks as f64),
            Op::Average if ranks == self.ranks => Some(1.0 / ranks as f64),
            _ => None,
        };

        let bytes = operands[0].bytes;
        assert!(bytes.is_multiple_of(size_of::<T>()) && operands.iter().all(|operand| operand.bytes == bytes));
        let (mut inputs, mut targets, mut fetched) = (SmallVec::<[_; 8]>::new(), SmallVec::<[*mut T; 8]>::new(), None);
        for operand in &*operands {
            if operand.ranks > 0 {
                inputs.push((operand.start.cast_const().cast(), Number::from_f64(weight(operand))));
            }
            if operand.is_target {
                targets.push(operand.start.cast());
            }
            if operand.ahead > 0 {
                fetched = Some(operand.start.wrapping_add(operand.ahead).cast_const().cast());
            }
        }
        let pass = Pass::<T, BLOCK> {
            inputs: &inputs,
            targets: &targets,
            fetched,
            claiming: start_claiming(targets.iter().map(|target| target.cast_const().cast()), bytes) / size_of::<T>(),
            len: bytes / size_of::<T>(),
            scale: scale.map(Number::from_f64),
        };
        match self.op {
            Op::Sum | Op::Average => self.level.run((pass, T::Number::add)),
            Op::Min => self.level.run((pass, T::Number::min)),
            Op::Max => self.level.run((pass, T::Number::max)),
            Op::Product => self.level.run((pass, T::Number::mul)),
            Op::Adasum => unreachable!("Adasum has a schedule of its own"),
        }
    }
}

/// Every pointer is valid for `len` elements, which need not be aligned. A target may also be an input.
struct Pass<'a, T: Lane, const BLOCK: usize> {
    inputs: &'a [(*const T, T::Number)],
    targets: &'a [*mut T],
    /// Where to fetch from, which may be anywhere.
    fetched: Option<*const T>,
    /// Up to this element, the lines ahead of the targets are claimed.
    claiming: usize,
    len: usize,
    scale: Option<T::Number>,
}

impl<T: Lane, F: Fn(T::Number, T::Number) -> T::Number, const BLOCK: usize> Kernel for (Pass<'_, T, BLOCK>, F) {
    #[inline(always)]
    fn run(self, isa: impl Isa) {
        let (pass, combine) = self;
        // Two ranks are common, and their pointers then stay in registers.
        let done = match (pass.inputs, pass.targets) {
            (&[a, b], &[c]) => {
                Pass::<T, BLOCK> { inputs: &[a, b], targets: &[c], ..pass }.blocks::<BLOCK>(isa, 0, &combine)
            }
            (&[a, b], &[c, d]) => {
                Pass::<T, BLOCK> { inputs: &[a, b], targets: &[c, d], ..pass }.blocks::<BLOCK>(isa, 0, &combine)
            }
            _ => pass.blocks::<BLOCK>(isa, 0, &combine),
        };
        let done = pass.blocks::<8>(isa, done, &combine);
        pass.blocks::<1>(isa, done, &combine);
    }
}

impl<T: Lane, const BLOCK: usize> Pass<'_, T, BLOCK> {
    /// Handles as many blocks of `N` elements as fit after `at`, and returns where they end.
    #[inline(always)]
    fn blocks<const N: usize>(
        &self,
        isa: impl Isa,
        mut at: usize,
        combine: &impl Fn(T::Number, T::Number) -> T::Number,
    ) -> usize {
        while self.len - at >= N {
            // SAFETY: `at + N <= len`.
            let mut result = unsafe { Self::load::<N>(isa, self.inputs[0], at) };
            for &input in &self.inputs[1..] {
                // SAFETY: `at + N <= len`.
                let values = unsafe { Self::load::<N>(isa, input, at) };
                for i in 0..N {
                    result[i] = combine(result[i], values[i]);
                }
            }
            if let Some(scale) = self.scale {
                result = map(result, |value| value.mul(scale));
            }
            let result = T::narrow_shuffled(isa, result);
            for target in self.targets {
                // SAFETY: `at + N <= len`, the targets are borrowed mutably, and this block of each has been read.
                unsafe { target.add(at).cast::<[T; N]>().write_unaligned(result) };
            }
            if N == BLOCK && at + N <= self.claiming {
                for target in self.targets {
                    claim(target.wrapping_add(at).wrapping_byte_add(LEAD_BYTES).cast(), size_of::<[T; N]>());
                }
            }
            if let Some(start) = self.fetched {
                fetch(start.wrapping_add(at).cast(), size_of::<[T; N]>());
            }
            at += N;
        }
        at
    }

    /// # Safety
    ///
    /// `input` must have `at + N` elements.
    #[inline(always)]
    unsafe fn load<const N: usize>(isa: impl Isa, (input, weight): (*const T, T::Number), at: usize) -> [T::Number; N] {
        // SAFETY: the caller's promise; any bytes are a valid `T`.
        let values = T::widen_shuffled(isa, unsafe { input.add(at).cast::<[T; N]>().read_unaligned() });
        if T::NARROW { map(values, |value| value.mul(weight)) } else { values }
    }
}
