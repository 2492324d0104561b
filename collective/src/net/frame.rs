//! Typed messages on a byte stream: four bytes of length, then the message in postcard's format.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read};

use rustix::event::{PollFd, PollFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::SockAddr;

use super::handshake::Dial;
use super::pass::Pass;
use super::socket::Socket;

/// The longest message. A longer one is refused on its first four bytes.
pub(crate) const MAX_FRAME_BYTES: usize = 16 << 20;

const HEADER_BYTES: usize = size_of::<u32>();
const READ_BYTES: usize = 4 << 10;

/// Messages that the stream has not taken yet.
#[derive(Default)]
pub(crate) struct Outbox {
    bytes: Vec<u8>,
    sent: usize,
}

impl Outbox {
    pub fn push(&mut self, message: &impl Serialize) {
        let header = self.bytes.len();
        self.bytes.extend([0; HEADER_BYTES]);
        postcard::to_io(message, &mut self.bytes).expect("our messages serialize, and a vector takes any bytes");
        let length = u32::try_from(self.bytes.len() - header - HEADER_BYTES).unwrap_or(u32::MAX);
        self.bytes[header..][..HEADER_BYTES].copy_from_slice(&length.to_le_bytes());
    }

    /// For bytes that the last message has announced.
    pub fn push_raw(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Offers all that is queued to `send`, until it takes no more.
    pub fn flush<E>(&mut self, mut send: impl FnMut(&[IoSlice<'_>]) -> Result<usize, E>) -> Result<(), E> {
        while self.sent < self.bytes.len() {
            match send(&[IoSlice::new(&self.bytes[self.sent..])])? {
                0 => {
                    // A stream that is always behind would otherwise keep all that it has ever sent.
                    if self.sent > self.bytes.len() / 2 {
                        self.bytes.drain(..std::mem::take(&mut self.sent));
                    }
                    return Ok(());
                }
                sent => self.sent += sent,
            }
        }
        self.bytes.clear();
        self.bytes.shrink_to(MAX_FRAME_BYTES);
        self.sent = 0;
        Ok(())
    }
}

/// Bytes that have arrived and are not yet taken as messages.
#[derive(Default)]
pub(crate) struct Inbox {
    bytes: Vec<u8>,
    start: usize,
    end: usize,
}

impl Inbox {
    /// Calls `recv` once, and tells whether it gave anything.
    pub fn fill<E>(&mut self, recv: impl FnOnce(&mut [IoSliceMut<'_>]) -> Result<usize, E>) -> Result<bool, E> {
        if self.start > 0 {
            self.bytes.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        if self.bytes.len() - self.end < READ_BYTES {
            self.bytes.resize(2 * self.end + READ_BYTES, 0);
        }
        let received = recv(&mut [IoSliceMut::new(&mut self.bytes[self.end..])])?;
        self.end += received;
        Ok(received > 0)
    }

    /// Gives what has arrived as raw bytes, and returns their count.
    pub fn take_raw(&mut self, target: &mut [IoSliceMut<'_>]) -> usize {
        let taken = (&self.bytes[self.start..self.end]).read_vectored(target).expect("a slice can be read");
        self.start += taken;
        taken
    }

    /// The next message, if all of it is here.
    pub fn take<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let Some((header, rest)) = self.bytes[self.start..self.end].split_first_chunk() else { return Ok(None) };
        let length = u32::from_le_bytes(*header) as usize;
        if length > MAX_FRAME_BYTES {
            let problem = format!("a message of {length} bytes is over the limit of {MAX_FRAME_BYTES}");
            return Err(io::Error::new(ErrorKind::InvalidData, problem));
        }
        let Some(frame) = rest.get(..length) else { return Ok(None) };
        self.start += HEADER_BYTES + length;
        postcard::from_bytes(frame).map(Some).map_err(|error| io::Error::new(ErrorKind::InvalidData, error))
    }
}

/// A socket that carries messages.
pub(crate) struct Framed {
    pub socket: Socket,
    /// Until the handshake of a call is over.
    dial: Option<Box<Dial>>,
    /// An owner of many links sets this when its `poll` has found nothing here, which saves `recv` a system call.
    pub is_idle: bool,
    inbox: Inbox,
    outbox: Outbox,
}

impl Framed {
    pub fn new(socket: Socket) -> Self {
        Self { socket, dial: None, is_idle: false, inbox: Inbox::default(), outbox: Outbox::default() }
    }

    /// Starts a call. Messages wait for the end of its handshake, which `recv` or `connect` brings about.
    pub fn dial(address: impl Into<SockAddr>, pass: &Pass, purpose: u64) -> io::Result<Self> {
        let (socket, dial) = Dial::start(address.into(), pass, purpose)?;
        Ok(Self { dial: Some(dial.into()), ..Self::new(socket) })
    }

    /// Takes the handshake as far as it goes, and tells whether it [is over](Self::is_open).
    pub fn connect(&mut self) -> io::Result<bool> {
        if let Some(dial) = &mut self.dial
            && dial.advance(&mut self.socket)?
        {
            self.dial = None;
        }
        Ok(self.is_open())
    }

    pub fn is_open(&self) -> bool {
        self.dial.is_none()
    }

    /// See [`Dial::is_queued`].
    pub fn is_queued(&self) -> bool {
        self.dial.as_ref().is_some_and(|dial| dial.is_queued(&self.socket))
    }

    /// Queues a message and sends what it can. A broken connection shows in `recv`, after all that came before.
    pub fn send(&mut self, message: &impl Serialize) {
        self.outbox.push(message);
        self.flush();
    }

    /// True once nothing is left to send.
    pub fn flush(&mut self) -> bool {
        if self.is_open() && self.outbox.flush(|bytes| self.socket.send(bytes)).is_err() {
            self.outbox = Outbox::default();
        }
        self.outbox.is_empty()
    }

    pub fn recv<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        if std::mem::take(&mut self.is_idle) {
            return self.inbox.take();
        } else if !self.connect()? {
            return Ok(None);
        }
        self.flush();
        loop {
            let message = self.inbox.take()?;
            if message.is_some() || !self.inbox.fill(|bytes| self.socket.recv(bytes))? {
                return Ok(message);
            }
        }
    }

    pub fn queue(&mut self, message: &impl Serialize) {
        self.outbox.push(message);
    }

    /// Queues raw bytes, which the last message has announced.
    pub fn queue_raw(&mut self, bytes: &[u8]) {
        self.outbox.bytes.extend_from_slice(bytes);
    }

    /// Sends what it can of raw bytes, after all that is queued and with no copy.
    pub fn send_raw(&mut self, bytes: &[IoSlice<'_>]) -> io::Result<usize> {
        if self.flush() { self.socket.send(bytes) } else { Ok(0) }
    }

    /// Receives raw bytes that follow the last message. `bytes` must not be empty.
    pub fn recv_raw(&mut self, bytes: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        if self.inbox.start < self.inbox.end { Ok(self.inbox.take_raw(bytes)) } else { self.socket.recv(bytes) }
    }

    /// Sends what is left, drops some of what arrives, and tells whether the other end has yet to close.
    pub(super) fn wind_down(&mut self) -> bool {
        let mut step = || {
            if self.connect()? {
                self.flush().then(|| self.socket.close_sending());
                self.socket.recv(&mut [IoSliceMut::new(&mut [0; READ_BYTES])])?;
            }
            io::Result::Ok(())
        };
        step().is_ok()
    }

    pub fn waker(&self) -> PollFd<'_> {
        let has_more = self.is_open() && !self.outbox.is_empty();
        PollFd::new(&self.socket, if has_more { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_survive_arriving_a_byte_at_a_time() {
        let messages = ["".to_owned(), "x".repeat(3 * READ_BYTES), "last".to_owned()];
        let (mut outbox, mut inbox, mut received) = (Outbox::default(), Inbox::default(), Vec::<String>::new());
        messages.iter().for_each(|message| outbox.push(message));
        let pass_one_byte = |bytes: &[IoSlice]| {
            inbox.fill(|into| (&bytes[0][..1]).read_vectored(into))?;
            received.extend(inbox.take()?);
            io::Result::Ok(1)
        };
        outbox.flush(pass_one_byte).unwrap();
        assert_eq!(received, messages);
    }

    #[test]
    fn an_oversized_message_is_refused_on_its_header() {
        let mut inbox = Inbox::default();
        inbox.fill(|into| (MAX_FRAME_BYTES as u32 + 1).to_le_bytes().as_slice().read_vectored(into)).unwrap();
        assert!(inbox.take::<String>().unwrap_err().to_string().contains("over the limit"));
    }

    #[test]
    fn a_damaged_stream_takes_no_more_memory_than_what_has_arrived() {
        let (mut outbox, mut outcomes) = (Outbox::default(), [0; 2]);
        (0..4).for_each(|len| outbox.push(&vec!["text"; len]));
        for (index, stream) in crate::fuzz::bytes(&outbox.bytes).take(5000).enumerate() {
            let mut inbox = Inbox::default();
            let outcome = stream.chunks(1 + index % 9).try_for_each(|mut piece| {
                inbox.fill(|into| piece.read_vectored(into))?;
                while let Some(message) = inbox.take::<Vec<String>>()? {
                    assert!(message.capacity() <= stream.len());
                }
                io::Result::Ok(())
            });
            assert!(inbox.bytes.len() <= 2 * stream.len() + READ_BYTES);
            outcomes[usize::from(outcome.is_ok())] += 1;
        }
        assert!(outcomes.iter().all(|&count| count > 500), "{outcomes:?}");
    }
}
