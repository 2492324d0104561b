//! What other threads can do about a job while one thread is in its call.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::{Activity, Job, JobState};
use crate::error::Result;
use crate::tensor::{DType, Tensor};

/// A hold on the job of a `Communicator` or a `World`, which keeps no rank in it. After the job's end it does nothing.
#[derive(Clone, Debug)]
pub struct Oversight(Weak<JobState>);

impl Oversight {
    pub(crate) fn of(job: &Job) -> Self {
        Self(Arc::downgrade(&job.state))
    }

    fn job(&self) -> Option<Arc<JobState>> {
        self.0.upgrade().filter(|job| !job.is_inherited())
    }

    /// As for a `World`, while another thread may be in a call.
    pub fn shared_tensor(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        self.job().map_or_else(|| Tensor::zeros(dtype, shape), |job| job.shared_tensor(dtype, shape))
    }

    /// The error that has ended the job, if one has.
    pub fn check(&self) -> Result<()> {
        self.job().map_or(Ok(()), |job| job.check())
    }

    /// Ends the job, and tells the other ranks that this one's program has failed with `cause`.
    pub fn fail(&self, cause: &str) {
        self.job().inspect(|job| _ = job.fail_by_program(cause));
    }

    /// Has the job end when an in-order call has waited this long with nothing moving.
    pub fn set_timeout(&self, timeout: Duration) {
        self.job().inspect(|job| *job.call_timeout.lock() = Some(timeout));
    }

    /// Says that a job of some of the same processes is to this one as a subset would be.
    pub fn include(&self, part: &Self) {
        self.job().zip(part.job()).inspect(|(whole, part)| whole.include(part));
    }

    /// Runs `wait`, in which the program waits for a call that another thread makes for it. Should that call be stuck,
    /// the program then counts as blocked, if this is the thread that made the job.
    pub fn while_awaited<T>(&self, wait: impl FnOnce() -> T) -> T {
        let job = self.job().filter(|job| Arc::ptr_eq(&job.activity, &Activity::of_this_thread()));
        let job = job.inspect(|job| _ = job.awaiters.fetch_add(1, Relaxed));
        let outcome = wait();
        job.inspect(|job| _ = job.awaiters.fetch_sub(1, Relaxed));
        outcome
    }
}
