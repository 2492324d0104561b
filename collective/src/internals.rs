//! What Sirtaki's own launcher and bindings need beyond the API. It may change in any release, so they
//! depend on one exact version of this crate.

pub use crate::config::with_variables;
pub use crate::coordinator::{Post, claims};
pub use crate::elastic::commits::{Commits, Start};
pub use crate::elastic::worker::Worker;
pub use crate::job::inspection::{Report, RunningJob, Search};
pub use crate::job::{Blame, Oversight};
pub use crate::master::{Exit, Limits, Master, MasterEvent, Status};
pub use crate::parameter_server::observer::Observer;
