//! Calls a service by its name, and again if it is not there yet. These are the only calls in `net` that block for an answer.

use std::io::{self, ErrorKind};
use std::net::ToSocketAddrs;
use std::time::{Duration, Instant};

use super::frame::Framed;
use super::liveness::SLICE;
use super::pass::Pass;
use crate::error::{self, Error, Result};
use crate::os;

/// How long one of a name's addresses may keep a caller from trying the others.
const DIAL_TIMEOUT: Duration = Duration::from_secs(10);

/// A program's say in whether a wait goes on.
pub(crate) struct Interrupt<'a> {
    ask: &'a mut dyn FnMut() -> bool,
    is_raised: bool,
}

impl<'a> Interrupt<'a> {
    pub fn new(ask: &'a mut dyn FnMut() -> bool) -> Self {
        Self { ask, is_raised: false }
    }

    /// The program need say yes only once.
    pub fn is_raised(&mut self) -> bool {
        self.is_raised = self.is_raised || (self.ask)();
        self.is_raised
    }

    /// How long the next sleep may be.
    fn slice(&mut self, deadline: Instant) -> io::Result<Duration> {
        if self.is_raised() { Err(ErrorKind::Interrupted.into()) } else { Ok(time_left(deadline)?.min(SLICE)) }
    }

    /// Repeats `attempt` whenever `link` has news, until it gives something.
    pub fn wait<T>(
        &mut self,
        link: &mut Framed,
        deadline: Instant,
        attempt: impl Fn(&mut Framed) -> io::Result<Option<T>>,
    ) -> io::Result<T> {
        loop {
            if let Some(outcome) = attempt(link)? {
                return Ok(outcome);
            }
            os::poll(&mut [link.waker()], Some(self.slice(deadline)?));
        }
    }

    pub fn sleep_until(&mut self, end: Instant) {
        while let Ok(slice) = self.slice(end) {
            std::thread::sleep(slice);
        }
    }
}

pub(crate) fn time_left(deadline: Instant) -> io::Result<Duration> {
    deadline.checked_duration_since(Instant::now()).ok_or_else(|| ErrorKind::TimedOut.into())
}

/// Tries each address that `name` has now, since a service that has restarted may have a new one.
pub(crate) fn dial(name: &str, pass: &Pass, deadline: Instant, interrupt: &mut Interrupt) -> io::Result<Framed> {
    let mut outcome = Err(ErrorKind::NotFound.into());
    for address in name.to_socket_addrs()? {
        outcome = outcome.or_else(|_| {
            let (mut link, deadline) = (Framed::dial(address, pass, 0)?, deadline.min(Instant::now() + DIAL_TIMEOUT));
            interrupt.wait(&mut link, deadline, |link| Ok(link.connect()?.then_some(()))).map(|()| link)
        });
    }
    outcome
}

/// When to call a service again, and when to give up on it.
pub(crate) struct Redial {
    /// Since when the service has been out of reach.
    pub since: Instant,
    pub start_timeout: Duration,
    pub longest_pause: Duration,
    /// That of the error when the time is up.
    pub kind: error::ErrorKind,
    /// Whether it was there before this process started, so that it will not come back.
    pub is_for_good: bool,
}

impl Redial {
    /// The time of the next call, after one to `place` has failed. The pauses lengthen a wait by a tenth at most.
    pub fn after(&self, cause: &io::Error, place: &str) -> Result<Instant> {
        let (now, timeout) = (Instant::now(), self.start_timeout);
        if self.is_for_good || is_refusal(cause) {
            return Err(Error::startup(format!("could not join {place}: {cause}")));
        } else if now >= self.since + timeout {
            let problem = format!("could not reach {place} in {timeout:?} (SIRTAKI_START_TIMEOUT): {cause}");
            return Err(Error::new(self.kind, problem));
        }
        let pause = ((now - self.since) / 10).clamp(Duration::from_millis(1), self.longest_pause);
        Ok((now + pause).min(self.since + timeout))
    }
}

/// Whether the other end is there, and will never take this one.
fn is_refusal(cause: &io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::PermissionDenied | ErrorKind::InvalidData)
}
