//! The monitor's care of the channels' TCP connections: it makes them, and finds those that have stopped carrying.
//!
//! A rank that waits cannot tell a dead link from a slow peer, but the sender's kernel can: the other machine
//! acknowledges whatever reaches it, even if the link is slow or the program there is not reading. A connection whose
//! packets go unanswered, or that is not made at once, is *in doubt*, and after the peer timeout it counts as dead. So
//! is one on which only a part of a record has come.
//! `TCP_USER_TIMEOUT` would not do, since it also ends a connection to a program that is slow to read.

use std::io;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix::event::PollFd;

use super::{lost, unreachable};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::job::purpose::{ChannelId, Purpose};
use crate::job::state::JobState;
use crate::net::{Framed, Socket, beat_interval, time_awake};
use crate::os;
use crate::rank::Rank;

/// The least time between two looks, unless the peer timeout asks for less.
const MIN_INTERVAL: Duration = Duration::from_millis(100);

enum Stage {
    /// This process has had no descriptor to dial with.
    Starved(io::Error),
    Dialing(Box<Framed>),
    Open(Weak<Socket>),
}

struct Watched {
    channel: ChannelId,
    peer: Rank,
    stage: Stage,
    /// For how long it has been found waiting for an answer, if it was at the last look.
    doubt: Option<Duration>,
}

pub(super) struct Connector {
    state: Arc<JobState>,
    dialing: Vec<Watched>,
    open: Vec<Watched>,
    last_look: Instant,
}

impl Connector {
    pub fn new(state: Arc<JobState>) -> Self {
        Self { state, dialing: Vec::new(), open: Vec::new(), last_look: Instant::now() }
    }

    /// Gives a channel a connection, whichever end has dialled.
    pub fn deliver(&mut self, channel: ChannelId, peer: Rank, outcome: io::Result<Socket>) {
        // Keep-alive covers a link on which this rank only receives, from a rank that has left the job.
        let outcome = outcome.and_then(|it| it.keep_alive(self.state.config.peer_timeout).map(|()| Arc::new(it)));
        if let Ok(socket) = &outcome {
            self.open.push(Watched { channel, peer, stage: Stage::Open(Arc::downgrade(socket)), doubt: None });
        }
        self.state.connections[channel as usize].deliver(peer, outcome);
    }

    /// Goes as far as it can without waiting. It fails if a connection is dead.
    pub fn advance(&mut self, now: Instant) -> Result<()> {
        for channel in ChannelId::ALL {
            for peer in self.state.connections[channel as usize].take_requests() {
                self.dial(channel, peer, None);
            }
        }
        for mut watched in std::mem::take(&mut self.dialing) {
            let Watched { channel, peer, doubt, .. } = watched;
            let Stage::Dialing(mut dial) = watched.stage else {
                self.dial(channel, peer, doubt);
                continue;
            };
            match dial.connect() {
                Ok(false) => {
                    watched.stage = Stage::Dialing(dial);
                    self.dialing.push(watched);
                }
                Err(cause) if os::lacks_descriptors(&cause) => self.dial(channel, peer, doubt),
                outcome => self.deliver(channel, peer, outcome.map(|_| dial.socket)),
            }
        }
        if now >= self.next_look() { self.look(now) } else { Ok(()) }
    }

    pub fn has_doubts(&self) -> bool {
        let is_late = |dial: &Watched| dial.doubt > Some(Duration::ZERO);
        self.dialing.iter().any(is_late) || self.open.iter().any(|watched| watched.doubt.is_some())
    }

    pub fn next_look(&self) -> Instant {
        self.last_look + self.interval()
    }

    pub fn wakers(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.dialing.iter().filter_map(|watched| match &watched.stage {
            Stage::Dialing(dial) => Some(dial.waker()),
            _ => None,
        })
    }

    /// A doubt must be known well before the wait that it causes could be taken for a stall.
    fn interval(&self) -> Duration {
        (self.state.config.stall_timeout / 8).max(MIN_INTERVAL).min(beat_interval(self.state.config.peer_timeout))
    }

    fn dial(&mut self, channel: ChannelId, peer: Rank, doubt: Option<Duration>) {
        let purpose = Purpose::Channel { id: channel, from: self.state.rank }.encode();
        let pass = self.state.pass.at(peer);
        let pass = if channel == ChannelId::Negotiation { pass } else { pass.for_tensors() };
        let stage = match Framed::dial(self.state.roster.member(peer).address, &pass, purpose) {
            Ok(dial) => Stage::Dialing(dial.into()),
            Err(cause) if os::lacks_descriptors(&cause) => Stage::Starved(cause),
            Err(cause) => return self.deliver(channel, peer, Err(cause)),
        };
        self.dialing.push(Watched { channel, peer, stage, doubt });
    }

    fn look(&mut self, now: Instant) -> Result<()> {
        let passed = time_awake(now - self.last_look, self.state.config.peer_timeout);
        self.last_look = now;
        for watched in self.dialing.iter_mut().chain(&mut self.open) {
            let silence = match &watched.stage {
                Stage::Open(socket) => {
                    socket.upgrade().and_then(|it| os::tcp::unanswered_for(&it).max(it.cut_off_for()))
                }
                _ => Some(Duration::MAX),
            };
            watched.doubt = silence.map(|silence| watched.doubt.map_or(Duration::ZERO, |it| it + passed).min(silence));
            if watched.doubt >= Some(self.state.config.peer_timeout) {
                return Err(watched.error(&self.state));
            }
        }
        if self.has_doubts() {
            self.state.activity.excuse();
        }
        Ok(())
    }
}

impl Watched {
    fn error(&self, state: &JobState) -> Error {
        let timeout = format!("{:?} (SIRTAKI_PEER_TIMEOUT)", state.config.peer_timeout);
        let cause = match &self.stage {
            Stage::Starved(cause) => return starved(state, self.peer, cause),
            Stage::Dialing(dial) if dial.is_queued() => {
                format!("it has not accepted a connection for {timeout}; it may have too many open files")
            }
            Stage::Dialing(_) => {
                format!("calls to {} have gone unanswered for {timeout}", state.roster.member(self.peer).address)
            }
            Stage::Open(_) => silence(self.channel, &state.config),
        };
        unreachable(&state.roster, state.rank, self.peer, cause)
    }
}

/// The cause of an error on an open connection that has died.
pub(crate) fn silence(channel: ChannelId, config: &Config) -> String {
    format!("their {channel} link has carried nothing for {:?} (SIRTAKI_PEER_TIMEOUT)", config.peer_timeout)
}

/// The error for a rank that has no descriptor with which to dial `peer`.
pub(super) fn starved(state: &JobState, peer: Rank, cause: &io::Error) -> Error {
    let peer = state.roster.member(peer).describe();
    lost(&state.roster, state.rank, &format!("cannot connect to {peer}: {cause}; raise `ulimit -n`"))
}
