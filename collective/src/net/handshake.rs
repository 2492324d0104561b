//! Both ends of a new connection prove themselves and agree on fresh keys, by the Noise protocol.
//!
//! ```text
//! listener -> caller   greeting:      e                and the listener's card
//! caller -> listener   answer:        e, ee, psk       and the call's purpose
//! listener -> caller   confirmation:  the first record, of one byte
//! ```
//!
//! That is `NNpsk2`, with the key that the token gives. It enters after the ephemeral keys have met, so a recording
//! gives no way to test a guess at the token. And the listener begins, so neither does calling it. Where the ends know
//! each other's public keys instead, it is `KX`. All messages have a fixed size, so nothing from a stranger is parsed.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};

use bytemuck::{Pod, Zeroable, bytes_of, bytes_of_mut};
use snow::HandshakeState;
use socket2::SockAddr;

use super::pass::{Card, Pass, PublicKey};
use super::records::{HEADER_BYTES, Opener, Sealer, TAG_BYTES, damaged};
use super::socket::Socket;

/// Changes with the meaning of any byte that ranks exchange.
const PROTOCOL_VERSION: u8 = 3;
/// The greeting's first bytes.
const PROLOGUE: [u8; 8] = [b's', b'i', b'r', b't', b'a', b'k', b'i', PROTOCOL_VERSION];

/// How often a caller tries again when a busy listener hangs up on it, or a message is damaged.
const REDIALS: u32 = 8;

/// More than any message.
const ROOM: usize = 128;
const CONFIRMATION_BYTES: usize = HEADER_BYTES + 1 + TAG_BYTES;
/// It takes the confirmation's place, and lets the caller tell a bad token from a lost connection.
const REFUSAL: [u8; CONFIRMATION_BYTES] = [0; CONFIRMATION_BYTES];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Request {
    /// Why the caller calls. It means something only to the two ends' owners.
    purpose: [u8; 8],
    is_plain: u8,
}

fn greeting_bytes(pass: &Pass) -> usize {
    PROLOGUE.len() + size_of::<PublicKey>() + size_of::<Card>() + if pass.has_keys() { 0 } else { TAG_BYTES }
}

fn answer_bytes(pass: &Pass) -> usize {
    (size_of::<PublicKey>() + TAG_BYTES) * if pass.has_keys() { 2 } else { 1 } + size_of::<Request>()
}

/// A message of fixed size that is still arriving.
struct Arriving {
    bytes: [u8; ROOM],
    filled: usize,
}

impl Arriving {
    const NOTHING: Self = Self { bytes: [0; ROOM], filled: 0 };

    /// After a whole message it starts on the next.
    fn read(&mut self, socket: &Socket, bytes: usize) -> io::Result<Option<&[u8]>> {
        self.filled += socket.recv(&mut [IoSliceMut::new(&mut self.bytes[self.filled..bytes])])?;
        Ok((self.filled == bytes).then(|| &self.bytes[..std::mem::take(&mut self.filled)]))
    }
}

fn send(socket: &Socket, prefix: &[u8], handshake: &mut HandshakeState, payload: &[u8]) -> io::Result<()> {
    let mut message = [0; ROOM];
    let bytes = handshake.write_message(payload, &mut message).map_err(io::Error::other)?;
    socket.send_whole(&[prefix, &message[..bytes]].concat())
}

fn read<T: Pod>(handshake: &mut HandshakeState, message: &[u8]) -> Option<T> {
    let mut payload = T::zeroed();
    handshake.read_message(message, bytes_of_mut(&mut payload)).ok().map(|_| payload)
}

fn halves(handshake: &mut HandshakeState) -> (Sealer, Opener) {
    let (from_listener, from_caller) = handshake.dangerously_get_raw_split();
    let (own, theirs) =
        if handshake.is_initiator() { (from_listener, from_caller) } else { (from_caller, from_listener) };
    (Sealer::new(&own), Opener::new(&theirs))
}

fn wrong_token() -> io::Error {
    io::Error::new(ErrorKind::PermissionDenied, "the two ends have different tokens")
}

/// The listener's side of a handshake. Call `advance` whenever it is readable.
pub(super) struct Challenge {
    pub socket: Socket,
    handshake: Box<HandshakeState>,
    answer: Arriving,
}

impl Challenge {
    pub fn start(socket: Socket, pass: &Pass) -> io::Result<Self> {
        let mut handshake = Box::new(pass.begin(&PROLOGUE, true).map_err(io::Error::other)?);
        send(&socket, &PROLOGUE, &mut handshake, bytes_of(&pass.card))?;
        Ok(Self { socket, handshake, answer: Arriving::NOTHING })
    }

    /// The caller's purpose, once it has proved itself.
    pub fn advance(&mut self, pass: &Pass) -> io::Result<Option<u64>> {
        let Some(answer) = self.answer.read(&self.socket, answer_bytes(pass))? else { return Ok(None) };
        let Some(request) = read::<Request>(&mut self.handshake, answer).filter(|_| pass.knows(&self.handshake)) else {
            self.socket.send_whole(&REFUSAL)?;
            return Err(wrong_token());
        };
        let (mut sealer, opener) = halves(&mut self.handshake);
        sealer.send(&[IoSlice::new(&[0])], |record| self.socket.send_whole(record).map(|()| record.len()))?;
        if request.is_plain == 0 {
            self.socket.encrypt(sealer, opener);
        }
        Ok(Some(u64::from_le_bytes(request.purpose)))
    }
}

/// The caller's side of a handshake. Call `advance` whenever its socket is readable.
pub(super) struct Dial {
    address: SockAddr,
    pass: Pass,
    purpose: u64,
    redials: u32,
    message: Arriving,
    /// Once it has answered.
    halves: Option<(Sealer, Opener)>,
}

impl Dial {
    pub fn start(address: SockAddr, pass: &Pass, purpose: u64) -> io::Result<(Socket, Self)> {
        let (socket, pass) = (Socket::connect(&address)?, pass.clone());
        Ok((socket, Self { address, pass, purpose, redials: 0, message: Arriving::NOTHING, halves: None }))
    }

    /// True once both ends have proved themselves, and the socket is ready for use. Before that it may be replaced.
    pub fn advance(&mut self, socket: &mut Socket) -> io::Result<bool> {
        match self.exchange(socket) {
            Err(error) if may_pass(&error) && self.redials < REDIALS => {
                *socket = Socket::connect(&self.address)?;
                (self.redials, self.message, self.halves) = (self.redials + 1, Arriving::NOTHING, None);
                Ok(false)
            }
            result => result,
        }
    }

    fn exchange(&mut self, socket: &mut Socket) -> io::Result<bool> {
        // Nothing leaves this machine by a Unix socket.
        let is_plain = self.address.is_unix() || self.pass.asks_for_plain();
        if self.halves.is_none() {
            let greeting = self.message.read(socket, greeting_bytes(&self.pass))?.map(Vec::from);
            check_prologue(greeting.as_deref().unwrap_or(&self.message.bytes[..self.message.filled]))?;
            let Some(greeting) = greeting else { return Ok(false) };
            let mut handshake = self.pass.begin(&PROLOGUE, false).map_err(io::Error::other)?;
            self.pass.check(&read(&mut handshake, &greeting[PROLOGUE.len()..]).ok_or_else(damaged)?)?;
            let request = Request { purpose: self.purpose.to_le_bytes(), is_plain: is_plain.into() };
            send(socket, &[], &mut handshake, bytes_of(&request))?;
            self.halves = Some(halves(&mut handshake));
        }
        let Some(mut confirmation) = self.message.read(socket, CONFIRMATION_BYTES)? else { return Ok(false) };
        if confirmation == REFUSAL {
            return Err(wrong_token());
        }
        let (sealer, mut opener) = self.halves.take().expect("it has answered");
        if opener.recv(&mut [IoSliceMut::new(&mut [0])], |room| io::Read::read(&mut confirmation, room))? == 0 {
            return Err(damaged());
        } else if !is_plain {
            socket.encrypt(sealer, opener);
        }
        Ok(true)
    }

    /// Whether the other machine has taken the call, but the listener has not, or has dropped it.
    pub fn is_queued(&self, socket: &Socket) -> bool {
        self.redials > 0 || self.halves.is_none() && self.message.filled == 0 && socket.is_connected()
    }
}

/// `start` may be only a part of the greeting, since that of another version may be shorter.
fn check_prologue(start: &[u8]) -> io::Result<()> {
    let difference = match start.first_chunk() {
        None | Some(&PROLOGUE) => return Ok(()),
        Some([magic @ .., version]) if PROLOGUE.starts_with(magic) => {
            format!("the other end speaks protocol version {version}, this one {PROTOCOL_VERSION}")
        }
        Some(_) => "the other end is not Sirtaki".to_owned(),
    };
    Err(io::Error::new(ErrorKind::InvalidData, difference))
}

/// A hang-up may, and so may a refusal, since one damaged message looks the same.
fn may_pass(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, InvalidData, PermissionDenied, UnexpectedEof};
    matches!(
        error.kind(),
        UnexpectedEof | ConnectionReset | ConnectionAborted | BrokenPipe | InvalidData | PermissionDenied
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Token;
    use crate::net::KeyPair;
    use crate::net::socket::local_address;

    /// Those of a listener and its caller.
    fn passes(has_keys: bool) -> [Pass; 2] {
        let [listener, caller] = [(); 2].map(|()| KeyPair::generate().unwrap());
        match (has_keys, listener.public, caller.public) {
            (true, theirs, own) => [Pass::for_keys(listener, vec![[9; 32], own]), Pass::for_keys(caller, vec![theirs])],
            (false, ..) => [(); 2].map(|()| Pass::for_rendezvous(&Token::new("token"))),
        }
    }

    /// Whether the listener and the caller each take the other, with `relay` between them, which has the messages' numbers.
    fn outcomes([own, callers]: &[Pass; 2], mut relay: impl FnMut(usize, &mut Vec<u8>)) -> [bool; 2] {
        let address = local_address(&crate::os::random().unwrap());
        let listener = Socket::listen(&address).unwrap();
        let (mut socket, mut dial) = Dial::start(address.clone(), callers, 7).unwrap();
        let (to_caller, to_listener) = (listener.accept().unwrap(), Socket::connect(&address).unwrap());
        let mut challenge = Challenge::start(listener.accept().unwrap(), own).unwrap();
        let mut pass_on = |number, from: &Socket, to: &Socket| {
            let mut message = vec![0; ROOM];
            let bytes = from.recv(&mut [IoSliceMut::new(&mut message)]).unwrap();
            message.truncate(bytes);
            relay(number, &mut message);
            to.send_whole(&message).unwrap();
        };
        pass_on(0, &to_listener, &to_caller);
        if dial.exchange(&mut socket).is_err() {
            return [false; 2];
        }
        pass_on(1, &to_caller, &to_listener);
        let is_admitted = challenge.advance(own).is_ok_and(|purpose| purpose == Some(7));
        pass_on(2, &to_listener, &to_caller);
        [is_admitted, dial.exchange(&mut socket).unwrap_or(false)]
    }

    #[test]
    fn a_change_to_any_byte_of_the_handshake_stops_it() {
        for passes in [false, true].map(passes) {
            let mut lengths = Vec::new();
            assert_eq!(outcomes(&passes, |_, message| lengths.push(message.len())), [true; 2]);
            for (damaged, at) in (0..3).flat_map(|number| (0..lengths[number]).map(move |at| (number, at))) {
                let flip =
                    |number, message: &mut Vec<u8>| _ = (number == damaged).then(|| message[at] ^= 1 << (at % 8));
                assert_eq!(outcomes(&passes, flip), [damaged == 2, false], "byte {at} of message {damaged}");
            }
        }
    }

    #[test]
    fn no_recorded_message_serves_again() {
        for passes in [false, true].map(passes) {
            let mut recording = Vec::new();
            outcomes(&passes, |_, message| recording.push(message.clone()));
            for (old, recorded) in recording.iter().enumerate().take(3) {
                let replay = |number, message: &mut Vec<u8>| _ = (number == old).then(|| message.clone_from(recorded));
                assert_eq!(outcomes(&passes, replay), [old == 2, false]);
            }
        }
    }

    #[test]
    fn public_keys_let_in_nobody_who_has_only_read_them() {
        let [listener, stranger] = [(); 2].map(|()| KeyPair::generate().unwrap());
        let (public, [impostor, caller]) = (listener.public, passes(true));
        let listener = Pass::for_keys(listener, vec![KeyPair::generate().unwrap().public]);
        assert_eq!(outcomes(&[listener.clone(), Pass::for_keys(stranger, vec![public])], |_, _| ()), [false; 2]);
        assert_eq!(outcomes(&[impostor, caller.clone()], |_, _| ()), [true; 2]);
        assert_eq!(outcomes(&[listener, caller], |_, _| ()), [false; 2]);
    }
}
