//! A job whose workers come and go. A master decides who is in each generation, and every worker keeps a link to it.

mod event;
mod link;
mod master;
mod protocol;
mod quorum;

pub use event::{Event, Exit, Limits, Status};
pub(crate) use link::Link;
pub use master::Master;
