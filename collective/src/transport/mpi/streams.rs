//! The MPI transport: byte streams made of point-to-point messages of at most one segment.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use rustix::event::PollFd;

use super::{Buffers, Comm, Request};
use crate::rank::Rank;
use crate::transport::{MpiEndpoint, Transport, gather, scatter};

/// How many messages may be under way to a peer, and how many receives may be posted for one.
const DEPTH: usize = 4;

#[derive(Default)]
struct Incoming {
    posted: VecDeque<Request>,
    /// A message and the part of it that is still unread.
    current: Option<(Buffers, Range<usize>)>,
}

pub(crate) struct Streams {
    sends: Vec<(Rank, Request)>,
    incoming: FxHashMap<Rank, Incoming>,
    spare_inputs: Vec<Buffers>,
    spare_outputs: Vec<Buffers>,
    /// Whether a send has been outstanding since `arm`.
    is_sending: bool,
    endpoints: Vec<MpiEndpoint>,
    tag: i32,
    segment_bytes: usize,
    comm: Arc<Comm>,
}

impl Streams {
    pub fn new(comm: Arc<Comm>, me: Rank, endpoints: Vec<MpiEndpoint>, segment_bytes: usize) -> Self {
        let (sends, incoming, spare_inputs, spare_outputs) = Default::default();
        let tag = endpoints[me.index()].tag;
        Self { sends, incoming, spare_inputs, spare_outputs, is_sending: false, endpoints, tag, segment_bytes, comm }
    }
}

impl Transport for Streams {
    fn send(&mut self, to: Rank, bytes: &[IoSlice<'_>]) -> io::Result<usize> {
        self.flush()?;
        // The bound on all peers together keeps the buffers few. Sends to one peer never wait for those to another,
        // since each algorithm step sends to one peer only and the earlier steps' messages are being received.
        if self.sends.iter().filter(|(peer, _)| *peer == to).count() >= DEPTH || self.sends.len() >= 4 * DEPTH {
            return Ok(0);
        }
        let mut buffers = self.spare_inputs.pop().unwrap_or_default();
        buffers.input.resize(self.segment_bytes, 0);
        let sent = gather(bytes, &mut buffers.input);
        let MpiEndpoint { rank, tag } = self.endpoints[to.index()];
        self.sends.push((to, self.comm.send(buffers, sent, rank, tag)?));
        Ok(sent)
    }

    fn recv(&mut self, from: Rank, bytes: &mut [IoSliceMut<'_>], coming: usize) -> io::Result<usize> {
        let incoming = self.incoming.entry(from).or_default();
        // Posts only receives that are sure to be matched, however the sender cuts the stream.
        let unread = incoming.current.as_ref().map_or(0, |(_, unread)| unread.len());
        while incoming.posted.len() < coming.saturating_sub(unread).div_ceil(self.segment_bytes).min(DEPTH) {
            let mut buffers = self.spare_outputs.pop().unwrap_or_default();
            buffers.output.resize(self.segment_bytes, 0);
            incoming.posted.push_back(self.comm.receive(buffers, self.endpoints[from.index()].rank, self.tag)?);
        }
        if incoming.current.is_none()
            && let Some(request) = incoming.posted.front_mut()
            && let Some((buffers, filled)) = request.test_receive()?
        {
            incoming.posted.pop_front();
            incoming.current = Some((buffers, 0..filled));
        }
        let Some((buffers, unread)) = &mut incoming.current else { return Ok(0) };
        let received = scatter(&buffers.output[unread.clone()], bytes);
        unread.start += received;
        self.spare_outputs.extend(incoming.current.take_if(|(_, unread)| unread.start == unread.end).map(|it| it.0));
        Ok(received)
    }

    fn flush(&mut self) -> io::Result<bool> {
        for index in (0..self.sends.len()).rev() {
            if let Some(buffers) = self.sends[index].1.test()? {
                self.sends.swap_remove(index);
                self.spare_inputs.push(buffers);
            }
        }
        self.is_sending |= !self.sends.is_empty();
        Ok(self.sends.is_empty())
    }

    fn arm(&mut self) {
        self.is_sending = false;
    }

    fn wakers(&self) -> Option<Vec<PollFd<'_>>> {
        (!self.is_sending && self.incoming.values().all(|incoming| incoming.posted.is_empty())).then(Vec::new)
    }
}
