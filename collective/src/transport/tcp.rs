//! TCP between ranks. A connection is made on first use, by the lower rank of the two.

use std::collections::hash_map::Entry;
use std::io::{self, IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::event::{PollFd, PollFlags};

use super::Transport;
use super::handshake::{Dial, Pass};
use super::socket::Socket;
use crate::error::Result;
use crate::os::{Event, readable};
use crate::rank::Rank;

/// Where whoever owns the listener leaves the connections that lower ranks have made.
pub(crate) struct Arrivals {
    sockets: Mutex<FxHashMap<Rank, Socket>>,
    event: Event,
}

impl Arrivals {
    pub fn new() -> Result<Self> {
        Ok(Self { sockets: Mutex::default(), event: Event::new()? })
    }

    pub fn deliver(&self, from: Rank, socket: Socket) {
        self.sockets.lock().insert(from, socket);
        self.event.set();
    }
}

/// How one rank reaches the others.
pub(crate) struct Directory {
    pub me: Rank,
    pub addresses: Vec<SocketAddr>,
    pub pass: Pass,
    /// Tells the peer's listener who calls, and for which channel.
    pub purpose: u64,
    pub arrivals: Arc<Arrivals>,
    pub dead_path_timeout: Duration,
}

pub(crate) struct Tcp {
    directory: Directory,
    dials: FxHashMap<Rank, Dial>,
    sockets: FxHashMap<Rank, Socket>,
    /// What calls have been waiting for since `arm`.
    blocked: FxHashMap<Rank, PollFlags>,
}

impl Tcp {
    pub fn new(directory: Directory) -> Self {
        Self { directory, dials: Default::default(), sockets: Default::default(), blocked: Default::default() }
    }

    fn connect(&mut self, peer: Rank) -> io::Result<Option<Socket>> {
        let Directory { me, addresses, pass, purpose, arrivals, .. } = &self.directory;
        if peer < *me {
            return Ok(arrivals.sockets.lock().remove(&peer));
        }
        let mut dial = match self.dials.entry(peer) {
            Entry::Occupied(dial) => dial,
            Entry::Vacant(entry) => entry.insert_entry(Dial::start(addresses[peer.index()].into(), pass, *purpose)?),
        };
        Ok(dial.get_mut().advance()?.then(|| dial.remove().into_socket()))
    }

    fn transfer(
        &mut self,
        peer: Rank,
        needs: PollFlags,
        transfer: impl FnOnce(&Socket) -> io::Result<usize>,
    ) -> io::Result<usize> {
        if !self.sockets.contains_key(&peer)
            && let Some(socket) = self.connect(peer)?
        {
            socket.keep_alive(self.directory.dead_path_timeout)?;
            self.sockets.insert(peer, socket);
        }
        let moved = self.sockets.get(&peer).map_or(Ok(0), transfer)?;
        if moved == 0 {
            *self.blocked.entry(peer).or_insert(needs) |= needs;
        }
        Ok(moved)
    }
}

impl Transport for Tcp {
    fn send(&mut self, to: Rank, bytes: &[IoSlice<'_>]) -> io::Result<usize> {
        self.transfer(to, PollFlags::OUT, |socket| socket.send(bytes))
    }

    fn recv(&mut self, from: Rank, bytes: &mut [IoSliceMut<'_>], _: usize) -> io::Result<usize> {
        self.transfer(from, PollFlags::IN, |socket| socket.recv(bytes))
    }

    fn is_socket(&self) -> bool {
        true
    }

    fn arm(&mut self) {
        self.blocked.clear();
        self.directory.arrivals.event.clear();
    }

    fn wakers(&self) -> Option<Vec<PollFd<'_>>> {
        let waker = |(peer, needs): (&Rank, &PollFlags)| match (self.sockets.get(peer), self.dials.get(peer)) {
            (Some(socket), _) => PollFd::new(socket, *needs),
            (None, Some(dial)) => readable(dial),
            (None, None) => readable(&self.directory.arrivals.event),
        };
        Some(self.blocked.iter().map(waker).collect())
    }
}
