//! Follows a job from outside, over its leader's restarts.

use std::collections::HashSet;
use std::io;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::cluster::Cluster;
use super::event::{Event, Progress};
use super::message::{Caller, News};
use crate::config::Config;
use crate::error::Result;
use crate::membership::SLICE;
use crate::os::{self, readable};

const TIME_TO_FINISH: Duration = Duration::from_secs(5);

/// Gets a job's [`Event`]s from its servers, for a launcher to print. It keeps calling them until it is dropped.
///
/// Each evaluation comes once, even if it is older than the observer or a restarted server repeats it.
#[derive(Debug)]
pub struct Observer {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Debug)]
struct Shared {
    progress: Mutex<Progress>,
    /// When to end at the latest.
    deadline: OnceLock<Instant>,
    changed: os::Event,
}

impl Observer {
    /// Uses the servers and the token of `config`. `on_event` runs on a thread of its own.
    pub fn start(config: &Config, on_event: impl FnMut(Event) + Send + 'static) -> Result<Self> {
        Self::spawn(Cluster::find(config)?.0, Caller::Observer, on_event)
    }

    pub(super) fn spawn(
        cluster: Cluster,
        caller: Caller,
        on_event: impl FnMut(Event) + Send + 'static,
    ) -> Result<Self> {
        let shared = Shared { progress: Mutex::default(), deadline: OnceLock::new(), changed: os::Event::new()? };
        let shared = Arc::new(shared);
        let watch = Watch { cluster, caller, shared: shared.clone(), seen: HashSet::new(), on_event };
        Ok(Self { shared, thread: Some(os::spawn("sirtaki-observer", move || watch.run())?) })
    }

    /// How far the job was about a second ago.
    pub fn progress(&self) -> Progress {
        self.shared.progress.lock().clone()
    }

    /// Delivers all that has happened until now, if the servers answer within 5 s, and ends.
    pub fn finish(mut self) -> Progress {
        self.end_by(Instant::now() + TIME_TO_FINISH);
        _ = self.thread.take().map(JoinHandle::join);
        self.progress()
    }

    fn end_by(&self, deadline: Instant) {
        self.shared.deadline.get_or_init(|| deadline);
        self.shared.changed.set();
    }
}

impl Drop for Observer {
    /// Does not wait for the thread, which may be looking up a name, or be left behind by a fork.
    fn drop(&mut self) {
        self.end_by(Instant::now());
    }
}

impl Shared {
    fn is_over(&self) -> bool {
        self.deadline.get().is_some_and(|&deadline| Instant::now() >= deadline)
    }

    fn is_ending(&self) -> bool {
        self.deadline.get().is_some()
    }
}

struct Watch<F> {
    cluster: Cluster,
    caller: Caller,
    shared: Arc<Shared>,
    /// What tells apart the events that the leader repeats to each new connection.
    seen: HashSet<String>,
    on_event: F,
}

impl<F: FnMut(Event)> Watch<F> {
    fn run(mut self) {
        loop {
            let is_last = self.shared.is_ending();
            match self.follow() {
                Err(error) if !is_last => tracing::debug!(%error, "no connection to server 0"),
                _ => return,
            }
            os::poll(&mut [readable(&self.shared.changed)], Some(SLICE));
            self.shared.changed.clear();
        }
    }

    /// Returns when the observer ends or the connection does.
    fn follow(&mut self) -> io::Result<()> {
        if self.shared.is_over() {
            return Ok(());
        }
        let mut link = self.cluster.call(0, self.caller.clone(), &mut || self.shared.is_over())?;
        let (mut next_beat, mut unanswered, mut has_sent_last) = (Instant::now(), 0, false);
        while !self.shared.is_over() {
            if !has_sent_last && (self.shared.is_ending() || Instant::now() >= next_beat) {
                has_sent_last = self.shared.is_ending();
                link.send(&());
                (next_beat, unanswered) = (Instant::now() + self.cluster.beat(), unanswered + 1);
            }
            match link.recv()? {
                Some(News::Event(event)) => self.deliver(event),
                Some(News::Beat(_)) if unanswered == 0 => return Err(io::ErrorKind::InvalidData.into()),
                Some(News::Beat(progress)) => (*self.shared.progress.lock(), unanswered) = (progress, unanswered - 1),
                None if self.cluster.beat() * unanswered > self.cluster.peer_timeout => {
                    return Err(io::ErrorKind::TimedOut.into());
                }
                None => {
                    os::poll(&mut [link.waker(), readable(&self.shared.changed)], Some(self.cluster.beat()));
                    self.shared.changed.clear();
                }
            }
            if has_sent_last && unanswered == 0 {
                break;
            }
        }
        Ok(())
    }

    fn deliver(&mut self, event: Event) {
        let key = match &event {
            Event::Evaluation(evaluation) => Some(evaluation.step.to_string()),
            Event::Resumed { .. } | Event::Chief { .. } | Event::Finished => Some(event.to_string()),
            _ => None,
        };
        if let Event::Progress(progress) = &event {
            self.shared.progress.lock().clone_from(progress);
        }
        self.shared.progress.lock().is_finished |= event == Event::Finished;
        if key.is_none_or(|key| self.seen.insert(key)) {
            (self.on_event)(event);
        }
    }
}
