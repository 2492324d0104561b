//! What a thread is blocked in. A job asks this of the thread that made it, and so sees ranks that wait for each other
//! in different `Communicator`s or `World`s, where neither can see the deadlock alone.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

#[derive(Default)]
pub(super) struct Activity(Mutex<Option<(Instant, &'static str)>>);

thread_local!(static CURRENT: Arc<Activity> = Arc::default());

impl Activity {
    pub fn of_this_thread() -> Arc<Self> {
        CURRENT.try_with(Arc::clone).unwrap_or_default()
    }

    /// What the thread is blocked in, if nothing has moved for `duration`.
    pub fn stuck_for(&self, duration: Duration) -> Option<&'static str> {
        self.0.lock().filter(|(since, _)| since.elapsed() >= duration).map(|(_, what)| what)
    }
}

/// Marks the thread that made it as blocked, until it is dropped.
pub(super) struct Blocked(Arc<Activity>);

impl Blocked {
    pub fn new(what: &'static str) -> Self {
        let activity = Activity::of_this_thread();
        *activity.0.lock() = Some((Instant::now(), what));
        Self(activity)
    }
}

impl Drop for Blocked {
    fn drop(&mut self) {
        *self.0.0.lock() = None;
    }
}
