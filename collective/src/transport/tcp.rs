//! TCP between ranks. A connection is made on first use, by the lower rank of the two.

use std::io::{self, IoSlice, IoSliceMut};
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::event::{PollFd, PollFlags};

use super::Transport;
use crate::error::Result;
use crate::net::Socket;
use crate::os::{Wakeup, readable};
use crate::rank::Rank;

/// Where a [`Tcp`] gets its connections from the thread that owns the listener. That thread also dials, so that a
/// connection is made or given up in time whatever the transport's own thread is doing.
pub(crate) struct Connections {
    table: Mutex<Table>,
    has_request: Arc<Wakeup>,
    has_arrival: Wakeup,
}

#[derive(Default)]
struct Table {
    /// `None` from the request until the outcome. A socket stays here, and so stays open until after the goodbye.
    outcomes: FxHashMap<Rank, Option<io::Result<Arc<Socket>>>>,
    requests: Vec<Rank>,
}

impl Connections {
    pub fn new(has_request: Arc<Wakeup>) -> Result<Self> {
        Ok(Self { table: Mutex::default(), has_request, has_arrival: Wakeup::new()? })
    }

    /// The ranks to dial.
    pub fn take_requests(&self) -> Vec<Rank> {
        std::mem::take(&mut self.table.lock().requests)
    }

    /// The first outcome is final, since a second connection would lack what was meant for the first.
    pub fn deliver(&self, peer: Rank, outcome: io::Result<Arc<Socket>>) {
        self.table.lock().outcomes.entry(peer).or_default().get_or_insert(outcome);
        self.has_arrival.set();
    }

    fn get(&self, peer: Rank, must_dial: bool) -> io::Result<Option<Arc<Socket>>> {
        let Table { outcomes, requests } = &mut *self.table.lock();
        let outcome = outcomes.entry(peer).or_insert_with(|| {
            if must_dial {
                requests.push(peer);
                self.has_request.set();
            }
            None
        });
        match outcome {
            Some(Err(cause)) => Err(io::Error::new(cause.kind(), cause.to_string())),
            Some(Ok(socket)) => Ok(Some(socket.clone())),
            None => Ok(None),
        }
    }
}

pub(crate) struct Tcp {
    me: Rank,
    connections: Arc<Connections>,
    sockets: FxHashMap<Rank, Arc<Socket>>,
    /// What calls have been waiting for since `arm`.
    blocked: FxHashMap<Rank, PollFlags>,
}

impl Tcp {
    pub fn new(me: Rank, connections: Arc<Connections>) -> Self {
        Self { me, connections, sockets: Default::default(), blocked: Default::default() }
    }

    fn transfer(
        &mut self,
        peer: Rank,
        needs: PollFlags,
        transfer: impl FnOnce(&Socket) -> io::Result<usize>,
    ) -> io::Result<usize> {
        if !self.sockets.contains_key(&peer)
            && let Some(socket) = self.connections.get(peer, self.me < peer)?
        {
            self.sockets.insert(peer, socket);
        }
        let moved = self.sockets.get(&peer).map_or(Ok(0), |socket| transfer(socket))?;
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

    fn is_copied_by_kernel(&self, from: Rank) -> bool {
        self.sockets.get(&from).is_none_or(|socket| !socket.is_encrypted())
    }

    fn arm(&mut self) {
        self.blocked.clear();
        self.connections.has_arrival.clear();
    }

    fn wakers(&self) -> Option<Vec<PollFd<'_>>> {
        let waker = |(peer, needs): (&Rank, &PollFlags)| match self.sockets.get(peer) {
            Some(socket) => PollFd::new(socket, *needs),
            None => readable(&self.connections.has_arrival),
        };
        Some(self.blocked.iter().map(waker).collect())
    }
}
