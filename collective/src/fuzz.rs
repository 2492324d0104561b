//! Damaged bytes and messages, the same in every run, for the tests of all that reads from a socket.

use rand::prelude::*;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Numbers at which a check of a rank, an index or a length is likely to be missing.
const EDGES: [u64; 9] = [0, 9, 1 << 16, (1 << 16) + 1, u32::MAX as u64, 1 << 40, 1 << 63, u64::MAX - 1, u64::MAX];

/// Endless copies of `valid`, each with a few changes, and now and then bytes that have nothing to do with it.
pub(crate) fn bytes(valid: &[u8]) -> impl Iterator<Item = Vec<u8>> + use<> {
    let (valid, mut random) = (valid.to_vec(), StdRng::seed_from_u64(0));
    std::iter::repeat_with(move || damage(valid.clone(), &mut random))
}

/// `count` messages drawn from `valid`. Half are intact, so that a state machine gets somewhere, and the rest are damaged
/// ones that still decode.
pub(crate) fn messages<T: Serialize + DeserializeOwned>(valid: &[T], count: usize) -> Vec<T> {
    let valid: Vec<_> = valid.iter().map(|message| postcard::to_stdvec(message).unwrap()).collect();
    let (random, mut messages, mut refused) = (&mut StdRng::seed_from_u64(0), Vec::new(), 0);
    while messages.len() < count {
        let bytes = valid.choose(random).unwrap().clone();
        match postcard::from_bytes(&if messages.len() % 2 == 0 { bytes } else { damage(bytes, random) }) {
            Ok(message) => messages.push(message),
            Err(_) => refused += 1,
        }
    }
    assert!(refused > 0, "no damage was noticed");
    messages
}

fn damage(mut bytes: Vec<u8>, random: &mut StdRng) -> Vec<u8> {
    for _ in 0..random.random_range(1..3) {
        let at = random.random_range(0..bytes.len().max(1));
        let (removed, added) = match random.random_range(0..12) {
            0 => (0..bytes.len(), (0..random.random_range(0..2 * bytes.len() + 2)).map(|_| random.random()).collect()),
            1 => (at..bytes.len(), Vec::new()),
            2 => (at..at, vec![random.random()]),
            3 => (at..at + 1, Vec::new()),
            4..6 => (at..at + 1, vec![random.random()]),
            _ => (at..at + 1, postcard::to_stdvec(EDGES.choose(random).unwrap()).unwrap()),
        };
        bytes.splice(removed.start..removed.end.min(bytes.len()), added);
    }
    bytes
}
