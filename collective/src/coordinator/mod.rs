//! Named operations, submitted in any order, become fused batches in one order that all ranks agree on.

pub mod claims;
mod codec;
mod driver;
mod engine;
pub(crate) mod fusion;
mod mail;
pub(crate) mod message;
mod negotiation;
mod operation;
mod pending;
mod polling;
mod process_set;
mod queued;
mod scope;
mod stepper;
mod world;

pub use mail::Post;
pub use pending::Pending;
pub use process_set::ProcessSet;
pub use scope::Scope;
pub use world::World;
