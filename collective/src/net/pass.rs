//! What the two ends of a connection prove themselves with, and must have in common.

use std::io::{self, ErrorKind};

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};
use snow::{Builder, HandshakeState};

use crate::config::{Config, Token};
use crate::rank::Rank;

const WITH_SECRET: &str = "Noise_NNpsk2_25519_AESGCM_SHA256";
const WITH_KEYS: &str = "Noise_KX_25519_AESGCM_SHA256";

pub(crate) type PublicKey = [u8; 32];

/// A process's own, for one meeting.
pub(crate) struct KeyPair {
    private: Vec<u8>,
    pub public: PublicKey,
}

impl KeyPair {
    pub fn generate() -> io::Result<Self> {
        let snow::Keypair { private, public } = builder(WITH_KEYS).generate_keypair().map_err(io::Error::other)?;
        Ok(Self { private, public: public.try_into().expect("it is one of X25519") })
    }
}

fn builder<'a>(protocol: &str) -> Builder<'a> {
    Builder::new(protocol.parse().expect("snow knows this protocol"))
}

#[derive(Clone, Serialize, Deserialize)]
enum Credential {
    /// Both ends have it.
    Secret([u8; 32]),
    /// This end's private key, and the public keys that the other end may have. A listener's is the first.
    Keys(Vec<u8>, Vec<PublicKey>),
}

/// What a listener says of itself.
#[derive(Clone, Copy, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub(super) struct Card {
    generation: [u8; 8],
    settings: [u8; 32],
    rank: [u8; 4],
    leaves_tensors_plain: u8,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Pass {
    credential: Credential,
    pub(super) card: Card,
    is_for_tensors: bool,
}

impl Pass {
    fn new(credential: Credential) -> Self {
        Self { credential, card: Card::zeroed(), is_for_tensors: false }
    }

    /// For the rendezvous service, which is where generation and settings are agreed.
    pub fn for_rendezvous(token: &Token) -> Self {
        Self::new(Credential::Secret(key_of(token)))
    }

    /// For the connections within one generation of the job `job_id`.
    pub fn for_job(token: &Token, job_id: &[u8; 32], generation: u64, settings: &[u8]) -> Self {
        let card =
            Card { generation: generation.to_le_bytes(), settings: blake3::hash(settings).into(), ..Card::zeroed() };
        Self { card, ..Self::new(Credential::Secret(blake3::keyed_hash(&key_of(token), job_id).into())) }
    }

    /// For processes that have no secret in common yet.
    pub fn for_keys(own: KeyPair, others: Vec<PublicKey>) -> Self {
        Self::new(Credential::Keys(own.private, others))
    }

    pub fn with_encryption_of(mut self, config: &Config) -> Self {
        self.card.leaves_tensors_plain = u8::from(!config.encryption);
        self
    }

    /// For the listener of `rank`, and calls to it. Otherwise a call that was led to another rank would be let in.
    pub fn at(&self, rank: Rank) -> Self {
        Self { card: Card { rank: rank.0.to_le_bytes(), ..self.card }, ..self.clone() }
    }

    /// For a call whose connection will carry tensors, and so follows `SIRTAKI_ENCRYPTION`.
    pub fn for_tensors(self) -> Self {
        Self { is_for_tensors: true, ..self }
    }

    pub(super) fn asks_for_plain(&self) -> bool {
        self.is_for_tensors && self.card.leaves_tensors_plain != 0
    }

    pub(super) fn has_keys(&self) -> bool {
        matches!(self.credential, Credential::Keys(..))
    }

    /// The listener is Noise's initiator.
    pub(super) fn begin(&self, prologue: &[u8], is_listener: bool) -> Result<HandshakeState, snow::Error> {
        let builder = match &self.credential {
            Credential::Secret(key) => builder(WITH_SECRET).psk(2, key)?,
            Credential::Keys(own, others) => match others.first().filter(|_| !is_listener) {
                Some(listener) => builder(WITH_KEYS).local_private_key(own)?.remote_public_key(listener)?,
                None => builder(WITH_KEYS).local_private_key(own)?,
            },
        };
        if is_listener {
            builder.prologue(prologue)?.build_initiator()
        } else {
            builder.prologue(prologue)?.build_responder()
        }
    }

    /// Whether a caller who has completed `handshake` is one of those expected.
    pub(super) fn knows(&self, handshake: &HandshakeState) -> bool {
        match &self.credential {
            Credential::Secret(_) => true,
            Credential::Keys(_, others) => others.iter().any(|key| handshake.get_remote_static() == Some(key)),
        }
    }

    /// Whether this caller has reached the listener that it wants.
    pub(super) fn check(&self, theirs: &Card) -> io::Result<()> {
        let own = &self.card;
        let difference = if theirs.generation != own.generation {
            "the other end belongs to another generation of the job"
        } else if theirs.settings != own.settings {
            "the other end has other settings"
        } else if theirs.rank != own.rank {
            "the call has reached another rank"
        } else if self.is_for_tensors && theirs.leaves_tensors_plain != own.leaves_tensors_plain {
            "SIRTAKI_ENCRYPTION is on at one end and off at the other"
        } else {
            return Ok(());
        };
        Err(io::Error::new(ErrorKind::InvalidData, difference))
    }
}

fn key_of(token: &Token) -> [u8; 32] {
    blake3::derive_key("sirtaki connection key", token.expose().as_bytes())
}
