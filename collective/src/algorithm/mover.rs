//! Sends and receives parts of a batch, reducing on arrival if asked. The algorithms are made of these steps.

use std::io::IoSliceMut;
use std::ops::Range;

use crate::channel::Channel;
use crate::error::Result;
use crate::rank::Rank;
use crate::tensor::Slices;
use crate::tensor::kernel::{Operand, Reducer};

/// Says to reduce what arrives into the data, and how many ranks each side stands for.
#[derive(Clone, Copy)]
pub(super) struct Merge<'a> {
    pub reducer: &'a Reducer,
    pub theirs: usize,
    pub mine: usize,
}

/// A peer and a range of the data.
pub(super) type Leg = Option<(Rank, Range<usize>)>;

/// The kernel reads a socket with `rep movsb`, which on AMD's Zen 3 is ten times slower if the target lies 1 to 31 bytes
/// further into its page than the source. A large allocation does, and an address with this alignment does not.
const LANDING_ALIGNMENT: usize = 64;

pub(crate) struct Mover {
    pub channel: Channel,
    pub segment_bytes: usize,
    /// Where data arrives that is to be reduced or comes from a socket. Between calls it holds `partial` bytes of an
    /// element that came in two reads.
    landing: Vec<u8>,
    partial: usize,
    /// The outgoing and the incoming message of recursive doubling.
    pub(super) messages: [Vec<u8>; 2],
    /// How much of each has moved, while a swap of them is under way.
    pub(super) swapped: [usize; 2],
    /// How many ranks lend their tensors to the collective that is under way on a board.
    pub(super) lenders: usize,
}

impl Mover {
    pub fn new(channel: Channel) -> Self {
        let segment_bytes = channel.job.config.segment_bytes;
        Self {
            channel,
            segment_bytes,
            landing: vec![0; LANDING_ALIGNMENT + segment_bytes],
            partial: 0,
            messages: Default::default(),
            swapped: [0; 2],
            lenders: 0,
        }
    }

    /// Sends what it can from the start of `range`, and returns how much.
    pub(super) fn push(&mut self, to: Rank, data: &Slices, range: Range<usize>) -> Result<usize> {
        if range.is_empty() {
            return Ok(0);
        }
        // One segment at a time, so that receiving gets its turn.
        self.channel.send(to, &data.io_slices(range.start..range.end.min(range.start + self.segment_bytes)))
    }

    /// Receives what it can into the start of `range`, and returns how much of it is final. The rest must follow.
    pub(super) fn pull(
        &mut self,
        from: Rank,
        data: &mut Slices,
        range: Range<usize>,
        merge: Option<Merge>,
    ) -> Result<usize> {
        if range.is_empty() {
            return Ok(0);
        }
        let (start, bytes) = (range.start, range.len().min(self.segment_bytes));
        if merge.is_none() && !self.channel.is_copied_by_kernel(from) {
            return self.channel.recv(from, &mut data.io_slices_mut(start..start + bytes), range.len());
        }
        let padding = self.landing.as_ptr().align_offset(LANDING_ALIGNMENT);
        let landing = &mut self.landing[padding..][..bytes];
        let room = IoSliceMut::new(&mut landing[self.partial..]);
        let landed = self.partial + self.channel.recv(from, &mut [room], range.len() - self.partial)?;
        let Some(Merge { reducer, theirs, mine }) = merge else {
            data.write(start..start + landed, landing);
            return Ok(landed);
        };
        self.partial = landed % reducer.dtype.bytes();
        let whole = landed - self.partial;
        for (place, piece) in data.pieces_mut(start..start + whole) {
            reducer.fold(&mut [Operand::source(&landing[place], theirs), Operand::target(piece, mine)]);
        }
        landing.copy_within(whole..landed, 0);
        Ok(whole)
    }

    /// Sends one range while it receives another.
    pub(super) fn exchange(
        &mut self,
        data: &mut Slices,
        mut send: Leg,
        mut receive: Leg,
        merge: Option<Merge>,
    ) -> Result<()> {
        while [&send, &receive].into_iter().flatten().any(|(_, range)| !range.is_empty()) {
            let (mut sent, mut received) = (0, 0);
            if let Some((to, range)) = &mut send {
                sent = self.push(*to, data, range.clone())?;
                range.start += sent;
            }
            if let Some((from, range)) = &mut receive {
                received = self.pull(*from, data, range.clone(), merge)?;
                range.start += received;
            }
            if sent + received == 0 {
                self.channel.idle(None, None)?;
            }
        }
        Ok(())
    }
}
