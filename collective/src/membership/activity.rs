//! What a thread is blocked in. A job asks this of the thread that made it, and so sees ranks that wait for each other
//! in different `Communicator`s or `World`s, where neither can see the deadlock alone.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

#[derive(Default)]
pub(super) struct Activity(Mutex<Vec<(Instant, &'static str)>>);

thread_local!(static CURRENT: Arc<Activity> = Arc::default());

impl Activity {
    pub fn of_this_thread() -> Arc<Self> {
        CURRENT.try_with(Arc::clone).unwrap_or_default()
    }

    pub fn block(self: Arc<Self>, what: &'static str) -> Blocked {
        let mark = (Instant::now(), what);
        self.0.lock().push(mark);
        Blocked { activity: self, mark }
    }

    /// What the thread is blocked in, if nothing has moved there for `duration`.
    pub fn stuck_for(&self, duration: Duration) -> Option<&'static str> {
        self.0.lock().iter().find(|(since, _)| since.elapsed() >= duration).map(|(_, what)| *what)
    }
}

/// Marks a thread as blocked, until it is dropped.
pub(crate) struct Blocked {
    activity: Arc<Activity>,
    mark: (Instant, &'static str),
}

impl Drop for Blocked {
    fn drop(&mut self) {
        self.activity.0.lock().retain(|mark| *mark != self.mark);
    }
}
