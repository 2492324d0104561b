//! Encrypted connections between processes that have proved to each other that they belong to one job, and the rules for
//! making, watching and ending them. Every control link is built from these.

mod address;
mod dial;
mod frame;
mod gate;
mod handshake;
mod linger;
mod liveness;
mod lobby;
mod pass;
mod peer;
mod records;
mod socket;

pub(crate) use address::{EVERYWHERE, host_of, is_loopback, listen, listen_as, port_of};
pub(crate) use dial::{Interrupt, Redial, dial, time_left};
pub(crate) use frame::{Framed, Inbox, MAX_FRAME_BYTES, Outbox};
pub(crate) use gate::Gate;
pub(crate) use linger::{LAST_WORDS, Linger};
pub(crate) use liveness::{Heartbeat, SLICE, Silence, beat_interval, time_awake};
pub(crate) use lobby::Lobby;
pub(crate) use pass::{KeyPair, Pass, PublicKey};
pub(crate) use peer::{Peer, timed_out};
pub(crate) use socket::{Socket, local_address};
