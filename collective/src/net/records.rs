//! An encrypted stream of bytes, in the transport messages of the Noise protocol with AES-256-GCM.
//!
//! A record is two messages: the length of its body, and the body. A changed length is so found at once, and cannot
//! leave the reader waiting for bytes that will never come. Each message has its number for a nonce, which is why none
//! can be dropped, repeated or moved. `snow` could write the same messages, but not in place or from pieces.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::ops::Range;
use std::time::{Duration, Instant};

use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};

use crate::tensor::kernel::copy_some;

pub(super) const TAG_BYTES: usize = 16;
pub(super) const HEADER_BYTES: usize = size_of::<u16>() + TAG_BYTES;
/// Noise's messages are under 64 KiB, and this divides a segment.
const BODY_BYTES: usize = 32 << 10;
/// The most bodies' bytes for one system call.
const BURST_BYTES: usize = 256 << 10;
const FIRST_ROOM: usize = 4 << 10;
const MOST_ROOM: usize = BURST_BYTES / BODY_BYTES * (HEADER_BYTES + BODY_BYTES + TAG_BYTES);
/// A key then covers at most 2^35 bytes, a tenth of what TLS 1.3 allows for this cipher.
const MESSAGES_PER_KEY: u64 = if cfg!(test) { 1 << 6 } else { 1 << 21 };

/// Like a reset, it says nothing against another connection.
pub(super) fn damaged() -> io::Error {
    io::Error::new(ErrorKind::ConnectionAborted, "data was changed on its way between the two")
}

/// Noise's `CipherState`, for one direction.
struct Cipher {
    key: LessSafeKey,
    messages: u64,
}

impl Cipher {
    fn new(key: &[u8; 32]) -> Self {
        Self {
            key: LessSafeKey::new(UnboundKey::new(&AES_256_GCM, key).expect("it has the right length")),
            messages: 0,
        }
    }

    fn nonce(number: u64) -> Nonce {
        let mut nonce = [0; 12];
        nonce[4..].copy_from_slice(&number.to_be_bytes());
        Nonce::assume_unique_for_key(nonce)
    }

    /// The last bytes of `message` are room for the tag.
    fn seal(&mut self, message: &mut [u8]) {
        let (text, room) = message.split_at_mut(message.len() - TAG_BYTES);
        let tag = self.key.seal_in_place_separate_tag(Self::nonce(self.messages), Aad::empty(), text);
        room.copy_from_slice(tag.expect("it is short enough").as_ref());
        self.advance();
    }

    fn open<'a>(&mut self, message: &'a mut [u8]) -> Option<&'a mut [u8]> {
        let text = self.key.open_in_place(Self::nonce(self.messages), Aad::empty(), message).ok()?;
        self.advance();
        Some(text)
    }

    fn advance(&mut self) {
        self.messages += 1;
        if self.messages.is_multiple_of(MESSAGES_PER_KEY) {
            // Noise's `Rekey()`.
            let mut key = [0; 32];
            _ = self.key.seal_in_place_separate_tag(Self::nonce(u64::MAX), Aad::empty(), &mut key);
            self.key = Self::new(&key).key;
        }
    }
}

/// The sending half.
pub(super) struct Sealer {
    cipher: Cipher,
    records: Vec<u8>,
    unsent: Range<usize>,
    /// How many bytes are in those records, and have not been reported as taken.
    unreported: usize,
}

impl Sealer {
    pub fn new(key: &[u8; 32]) -> Self {
        Self { cipher: Cipher::new(key), records: Vec::new(), unsent: 0..0, unreported: 0 }
    }

    /// Takes some of `pieces`, as a socket does. It reports the last byte of a record only once `write` has all of it,
    /// so a caller who has no more to send has nothing to flush. In return, the next call must offer the rest again.
    pub fn send(&mut self, pieces: &[IoSlice], write: impl FnOnce(&[u8]) -> io::Result<usize>) -> io::Result<usize> {
        let offered: usize = pieces.iter().map(|piece| piece.len()).sum();
        if self.unreported == 0 {
            self.seal(pieces, offered.min(BURST_BYTES));
        }
        self.flush(write)?;
        let taken = self.unreported.saturating_sub(self.unsent.len()).min(offered);
        self.unreported -= taken;
        Ok(taken)
    }

    pub fn flush(&mut self, write: impl FnOnce(&[u8]) -> io::Result<usize>) -> io::Result<()> {
        if !self.unsent.is_empty() {
            self.unsent.start += write(&self.records[self.unsent.clone()])?;
        }
        Ok(())
    }

    fn seal(&mut self, pieces: &[IoSlice], bytes: usize) {
        let end = bytes + bytes.div_ceil(BODY_BYTES) * (HEADER_BYTES + TAG_BYTES);
        self.records.resize(end.max(self.records.len()), 0);
        let (mut pieces, mut piece) = (pieces.iter(), &[][..]);
        for record in self.records[..end].chunks_mut(HEADER_BYTES + BODY_BYTES + TAG_BYTES) {
            let (header, body) = record.split_at_mut(HEADER_BYTES);
            let (length, mut filled) = (body.len() - TAG_BYTES, 0);
            while filled < length {
                if piece.is_empty() {
                    piece = pieces.next().expect("they hold that many bytes");
                }
                let bytes = copy_some(piece, &mut body[filled..length]);
                (filled, piece) = (filled + bytes, &piece[bytes..]);
            }
            header[..size_of::<u16>()].copy_from_slice(&(length as u16).to_be_bytes());
            self.cipher.seal(header);
            self.cipher.seal(body);
        }
        (self.unsent, self.unreported) = (0..end, bytes);
    }
}

/// The receiving half. It gives out no byte before its whole record has proved to be unchanged.
pub(super) struct Opener {
    cipher: Cipher,
    records: Vec<u8>,
    /// What has been opened and not given out, and after it what has arrived and not been opened.
    text: Range<usize>,
    sealed: Range<usize>,
    /// That of the body that comes next, if its header has been opened.
    length: Option<usize>,
    /// Since when a part of a record has been all that there is.
    starved_since: Option<Instant>,
    is_damaged: bool,
}

impl Opener {
    pub fn new(key: &[u8; 32]) -> Self {
        let (cipher, records) = (Cipher::new(key), Vec::new());
        Self { cipher, records, text: 0..0, sealed: 0..0, length: None, starved_since: None, is_damaged: false }
    }

    /// Gives nothing only if `read` has nothing. An error comes after all that was before it, and then stays.
    pub fn recv(
        &mut self,
        mut pieces: &mut [IoSliceMut],
        mut read: impl FnMut(&mut [u8]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let (mut piece, mut given) = (&mut [][..], 0);
        loop {
            if piece.is_empty() {
                let Some(next) = pieces.split_off_first_mut() else { return Ok(given) };
                piece = next;
            } else if !self.text.is_empty() {
                let bytes = copy_some(&self.records[self.text.clone()], piece);
                (self.text.start, given, piece) = (self.text.start + bytes, given + bytes, &mut piece[bytes..]);
            } else if self.has_message() && !self.is_damaged {
                self.is_damaged = self.open().is_none();
            } else if given > 0 {
                return Ok(given);
            } else if self.is_damaged {
                return Err(damaged());
            } else if !self.fill(&mut read)? {
                return Ok(0);
            }
        }
    }

    /// Whether `recv` may have something with no more from `read`.
    pub fn has_unread(&self) -> bool {
        !self.text.is_empty() || self.has_message() || self.is_damaged
    }

    /// For how long the rest of a record has failed to come.
    pub fn starved_for(&self) -> Option<Duration> {
        self.starved_since.map(|since| since.elapsed())
    }

    fn message_bytes(&self) -> usize {
        self.length.map_or(HEADER_BYTES, |length| length + TAG_BYTES)
    }

    fn has_message(&self) -> bool {
        self.sealed.len() >= self.message_bytes()
    }

    fn open(&mut self) -> Option<()> {
        let message = self.sealed.start..self.sealed.start + self.message_bytes();
        let text = self.cipher.open(&mut self.records[message.clone()])?;
        match self.length.take() {
            Some(length) => self.text = message.start..message.start + length,
            None => self.length = Some(u16::from_be_bytes([text[0], text[1]]).into()),
        }
        self.sealed.start = message.end;
        Some(())
    }

    fn fill(&mut self, read: impl FnOnce(&mut [u8]) -> io::Result<usize>) -> io::Result<bool> {
        // The room grows only on links that use it all.
        let was_full = self.sealed.end == self.records.len();
        if self.sealed.is_empty() || self.sealed.start + self.message_bytes() > self.records.len() {
            self.records.copy_within(self.sealed.clone(), 0);
            (self.text, self.sealed) = (0..0, 0..self.sealed.len());
        }
        if was_full {
            self.records.resize((4 * self.records.len()).clamp(FIRST_ROOM, MOST_ROOM), 0);
        }
        let received = read(&mut self.records[self.sealed.end..])?;
        self.sealed.end += received;
        let is_starved = received == 0 && (self.length.is_some() || !self.sealed.is_empty());
        self.starved_since = is_starved.then(|| self.starved_since.unwrap_or_else(Instant::now));
        Ok(received > 0)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::io::Read;

    use rand::prelude::*;

    use super::*;

    const KEY: [u8; 32] = [7; 32];

    fn sealed(key: &[u8; 32], texts: &[Vec<u8>]) -> Vec<u8> {
        let (mut sealer, mut wire) = (Sealer::new(key), Vec::new());
        for text in texts {
            let taken = sealer.send(&[IoSlice::new(text)], |bytes| io::Write::write(&mut wire, bytes));
            assert_eq!(taken.unwrap(), text.len());
        }
        wire
    }

    #[test]
    fn all_that_was_taken_arrives_however_the_stream_is_cut() {
        for seed in 0..20 {
            let random = &mut StdRng::seed_from_u64(seed);
            let mut some = || random.random_range(0..1 << random.clone().random_range(0..21));
            let text: Vec<u8> = (0..1 << 20).map(|at: u32| (at ^ at >> 8 ^ at >> 16) as u8).collect();
            let (mut sealer, mut opener, mut wire) = (Sealer::new(&KEY), Opener::new(&KEY), VecDeque::new());
            let (mut sent, mut received) = (0, Vec::<u8>::new());
            while received.len() < text.len() {
                let offer = &text[sent..text.len().min(sent + some())];
                let (first, second) = offer.split_at(some().min(offer.len()));
                let write = |bytes: &[u8]| io::Write::write(&mut wire, &bytes[..some().min(bytes.len())]);
                sent += sealer.send(&[first, &[], second].map(IoSlice::new), write).unwrap();

                let (mut room, at) = (vec![0; 1 + some()], some());
                let (first, second) = room.split_at_mut(at % 2);
                let read = |bytes: &mut [u8]| wire.by_ref().take(1 + some() as u64).read(bytes);
                let given = opener.recv(&mut [first, second].map(IoSliceMut::new), read).unwrap();
                received.extend(&room[..given]);
                assert!(given > 0 || wire.is_empty() && !opener.has_unread() && sent < text.len());
            }
            assert!(received == text && opener.records.len() <= MOST_ROOM);
        }
    }

    #[test]
    fn a_damaged_stream_gives_what_came_before_and_then_an_error_or_a_wait_that_shows() {
        let texts: Vec<_> = (1..6).map(|number| vec![number; 7 * usize::from(number)]).collect();
        let (text, valid) = (texts.concat(), sealed(&KEY, &texts));
        for stream in crate::fuzz::bytes(&valid).take(3000) {
            let (mut opener, mut rest, mut received) = (Opener::new(&KEY), &stream[..], Vec::<u8>::new());
            let mut room = [0; 9];
            let mut recv = || {
                let given = opener.recv(&mut [IoSliceMut::new(&mut room)], |bytes| rest.read(bytes)).ok()?;
                received.extend(&room[..given]);
                Some(given)
            };
            let end = std::iter::repeat_with(&mut recv).find(|given| given.is_none_or(|it| it == 0)).unwrap();
            assert_eq!(recv(), end);
            assert!(text.starts_with(&received));
            assert!(end.is_none() || opener.starved_for().is_some() || valid.starts_with(&stream), "{stream:?}");
        }
    }

    #[test]
    fn another_implementation_of_noise_reads_the_messages_and_follows_the_changes_of_key() {
        let builder = || snow::Builder::new("Noise_NN_25519_AESGCM_SHA256".parse().unwrap());
        let [mut first, mut second] = [builder().build_initiator(), builder().build_responder()].map(Result::unwrap);
        let (mut message, mut text) = ([0; 100], [0; 100]);
        for _ in 0..2 {
            let bytes = first.write_message(&[], &mut message).unwrap();
            second.read_message(&message[..bytes], &mut text).unwrap();
            std::mem::swap(&mut first, &mut second);
        }
        let texts: Vec<_> = (0..2 * MESSAGES_PER_KEY as u8).map(|number| vec![number; 5]).collect();
        let wire = sealed(&first.dangerously_get_raw_split().0, &texts);
        let mut reader = second.into_transport_mode().unwrap();
        for (record, body) in wire.chunks(HEADER_BYTES + 5 + TAG_BYTES).zip(texts) {
            for (message, expected) in [(&record[..HEADER_BYTES], &[0, 5][..]), (&record[HEADER_BYTES..], &body)] {
                let bytes = reader.read_message(message, &mut text).unwrap();
                assert_eq!(&text[..bytes], expected);
            }
            if reader.receiving_nonce().is_multiple_of(MESSAGES_PER_KEY) {
                reader.rekey_incoming();
            }
        }
    }
}
