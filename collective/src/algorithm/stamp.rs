//! The fixed-size form in which ranks compare the signatures of a call.

use serde::Serialize;

/// A signature itself if it is short, as nearly all are, and otherwise its hash.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stamp(pub(super) [u8; Self::BYTES]);

impl Stamp {
    pub(super) const BYTES: usize = 56;

    /// For ranks that are known to agree.
    pub const BLANK: Self = Self([0; Self::BYTES]);

    pub fn of(signature: &impl Serialize) -> Self {
        // The encoding has no value that is a prefix of another, so zeros can pad it. The first byte tells the forms apart.
        let mut bytes = [0; Self::BYTES];
        if postcard::to_slice(signature, &mut bytes[1..]).is_err() {
            let mut hasher = blake3::Hasher::new();
            postcard::to_io(signature, &mut hasher).expect("a signature serializes");
            hasher.finalize_xof().fill(&mut bytes);
            bytes[0] = 1;
        }
        Self(bytes)
    }
}
