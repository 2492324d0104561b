//! Lends borrowed buffers to the coordinator, as `std::thread::scope` lends them to threads.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use parking_lot::Mutex;

use super::{Pending, ProcessSet};
use crate::error::Result;
use crate::tensor::{Buffer, Reduction};

type Lent = Box<dyn Buffer + Send>;

/// Submits operations on buffers that live for `'env`. See [`ProcessSet::scope`].
#[derive(Debug)]
pub struct Scope<'env> {
    set: ProcessSet,
    pending: Mutex<Vec<Pending<Vec<Lent>>>>,
    /// Invariant, so that `'env` cannot be shortened to admit a buffer that dies within the scope.
    env: PhantomData<&'env mut &'env ()>,
}

impl ProcessSet {
    /// Runs `submit`, waits for all operations that it submitted, and returns the first error of either.
    ///
    /// ```
    /// use sirtaki::Op;
    ///
    /// let world = sirtaki::init()?;
    /// let mut parameters = [0.5f32; 100];
    /// let (weights, biases) = parameters.split_at_mut(90);
    /// world.scope(|scope| {
    ///     scope.allreduce("weights", weights, Op::Average)?;
    ///     scope.allreduce("biases", biases, Op::Average)
    /// })?;
    /// # Ok::<(), sirtaki::Error>(())
    /// ```
    pub fn scope<'env, T>(&self, submit: impl FnOnce(&Scope<'env>) -> Result<T>) -> Result<T> {
        let scope = Scope { set: self.clone(), pending: Mutex::default(), env: PhantomData };
        let outcome = catch_unwind(AssertUnwindSafe(|| submit(&scope)));
        if outcome.is_err() {
            self.handle.job().fail_by_panic();
        }
        // All are waited for before any buffer is dropped, since a drop can panic.
        let results: Vec<_> = scope.pending.into_inner().into_iter().map(Pending::finish_quietly).collect();
        let waited = results.into_iter().try_for_each(|pending| pending.wait().map(drop));
        outcome.unwrap_or_else(|panic| resume_unwind(panic)).and_then(|value| waited.map(|()| value))
    }
}

impl<'env> Scope<'env> {
    /// [`ProcessSet::allreduce`], in place.
    pub fn allreduce(
        &self,
        name: &str,
        buffer: impl Buffer + Send + 'env,
        reduction: impl Into<Reduction>,
    ) -> Result<()> {
        self.grouped_allreduce(name, [buffer], reduction)
    }

    /// [`ProcessSet::grouped_allreduce`], in place.
    pub fn grouped_allreduce(
        &self,
        name: &str,
        group: impl IntoIterator<Item = impl Buffer + Send + 'env>,
        reduction: impl Into<Reduction>,
    ) -> Result<()> {
        self.lend(group, |group| self.set.grouped_allreduce(name, group, reduction))
    }

    /// [`ProcessSet::broadcast`], in place.
    pub fn broadcast(&self, name: &str, buffer: impl Buffer + Send + 'env, root: usize) -> Result<()> {
        self.grouped_broadcast(name, [buffer], root)
    }

    /// [`ProcessSet::grouped_broadcast`], in place.
    pub fn grouped_broadcast(
        &self,
        name: &str,
        group: impl IntoIterator<Item = impl Buffer + Send + 'env>,
        root: usize,
    ) -> Result<()> {
        self.lend(group, |group| self.set.grouped_broadcast(name, group, root))
    }

    fn lend(
        &self,
        group: impl IntoIterator<Item = impl Buffer + Send + 'env>,
        submit: impl FnOnce(Vec<Lent>) -> Result<Pending<Vec<Lent>>>,
    ) -> Result<()> {
        let group: Vec<Box<dyn Buffer + Send + 'env>> = group.into_iter().map(|buffer| Box::new(buffer) as _).collect();
        // SAFETY: only the lifetime changes. A submission that fails or panics drops the buffers at once, and `scope`,
        // which `'env` outlives, takes back and drops those of all others before it returns or unwinds.
        let pending = submit(unsafe { std::mem::transmute::<Vec<Box<dyn Buffer + Send + 'env>>, Vec<Lent>>(group) })?;
        self.pending.lock().push(pending);
        Ok(())
    }
}
