//! A service's door: callers prove themselves, say who they are, and in the end get a last word.

use std::time::{Duration, Instant};

use rustix::event::PollFd;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::frame::Framed;
use super::gate::Gate;
use super::linger::Linger;
use super::pass::Pass;
use super::peer::Peer;
use super::socket::Socket;

/// How long a caller gets to say hello, and again to read the last word.
const PATIENCE: Duration = Duration::from_secs(10);

pub(crate) struct Lobby {
    pub gate: Gate,
    newcomers: Vec<Peer>,
    leaving: Linger,
}

impl Lobby {
    pub fn new(listener: Socket, pass: Pass) -> Self {
        Self { gate: Gate::new(listener, pass), newcomers: Vec::new(), leaving: Linger::default() }
    }

    /// Goes as far as it can without waiting, and gives those who have said hello since the last call.
    pub fn advance<Hello: DeserializeOwned>(&mut self, now: Instant) -> Vec<(Hello, Framed)> {
        self.leaving.advance(now);
        let proven = self.gate.admit().into_iter().map(|(_, socket)| Peer::new(Framed::new(socket), PATIENCE, now));
        let mut arrivals = Vec::new();
        for mut newcomer in std::mem::take(&mut self.newcomers).into_iter().chain(proven) {
            match newcomer.recv(now) {
                Ok(Some(hello)) => arrivals.push((hello, newcomer.link)),
                Ok(None) => self.newcomers.push(newcomer),
                Err(_) => {}
            }
        }
        arrivals
    }

    pub fn dismiss(&mut self, mut link: Framed, last_word: &impl Serialize) {
        link.send(last_word);
        self.leaving.add(link, PATIENCE);
    }

    /// Whether it must be advanced now and then, even if none of its wakers says so.
    pub fn is_busy(&self) -> bool {
        self.gate.is_starved() || !self.newcomers.is_empty() || self.leaving.deadline().is_some()
    }

    pub fn wakers(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.gate.wakers().chain(self.newcomers.iter().map(|it| it.link.waker())).chain(self.leaving.wakers())
    }

    /// Stops listening, and gives those who have been dismissed and are still there.
    pub fn close(self) -> Linger {
        self.leaving
    }
}
