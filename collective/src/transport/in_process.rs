//! A transport between threads, for tests. It cuts every transfer at a random byte and buffers very little, so an
//! algorithm that counts on whole elements or on room in a socket fails here.

use std::collections::{HashMap, VecDeque};
use std::io::{self, IoSlice, IoSliceMut};
use std::sync::{Arc, LazyLock, Weak};

use parking_lot::Mutex;
use rand::prelude::*;
use rustix::event::PollFd;

use super::{Transport, gather, scatter};
use crate::rank::Rank;

const CAPACITY_BYTES: usize = 701;

/// The bytes under way from one rank to another.
type Queues = Mutex<HashMap<(Rank, Rank), VecDeque<u8>>>;

pub(crate) struct InProcess {
    me: Rank,
    queues: Arc<Queues>,
    random: StdRng,
}

impl InProcess {
    /// Joins the threads that give the same `name`.
    pub fn new(name: Vec<u8>, me: Rank) -> Self {
        static NETWORKS: LazyLock<Mutex<HashMap<Vec<u8>, Weak<Queues>>>> = LazyLock::new(Mutex::default);
        let mut networks = NETWORKS.lock();
        let queues = networks.get(&name).and_then(Weak::upgrade).unwrap_or_default();
        networks.insert(name, Arc::downgrade(&queues));
        Self { me, queues, random: StdRng::seed_from_u64(me.0.into()) }
    }
}

impl Transport for InProcess {
    fn send(&mut self, to: Rank, bytes: &[IoSlice<'_>]) -> io::Result<usize> {
        let mut queues = self.queues.lock();
        let queue = queues.entry((self.me, to)).or_default();
        let room = self.random.random_range(1..=CAPACITY_BYTES).min(CAPACITY_BYTES - queue.len());
        let buffer = &mut [0; CAPACITY_BYTES][..room];
        let sent = gather(bytes, buffer);
        queue.extend(&buffer[..sent]);
        Ok(sent)
    }

    fn recv(&mut self, from: Rank, bytes: &mut [IoSliceMut<'_>], _: usize) -> io::Result<usize> {
        let mut queues = self.queues.lock();
        let queue = queues.entry((from, self.me)).or_default();
        let offered = self.random.random_range(1..=CAPACITY_BYTES).min(queue.len());
        let received = scatter(&queue.make_contiguous()[..offered], bytes);
        queue.drain(..received);
        Ok(received)
    }

    fn wakers(&self) -> Option<Vec<PollFd<'_>>> {
        None
    }
}
