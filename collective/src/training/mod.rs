//! What a training loop needs beyond collectives: state that outlives workers, shards of the data, and checkpoints.

mod checkpoint;
mod permutation;
mod shards;
mod snapshot;

pub use checkpoint::Checkpoints;
pub use shards::{Batch, Shards};
pub use snapshot::{Snapshot, State};
