//! What can go wrong on the way from pods to a hostfile.

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The step that failed, with a message that names the cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A hostfile, pod list or selector cannot be read, or lacks what was asked of it.
    #[error("{0}")]
    #[non_exhaustive]
    Input(String),
    /// The pods are not those of one job, or none of them is a ready worker.
    #[error("{0}")]
    #[non_exhaustive]
    Selection(String),
    /// Too few workers became ready in time.
    #[error("{0}")]
    #[non_exhaustive]
    Timeout(String),
    /// The cluster cannot be reached, or has refused.
    #[error("{0}")]
    #[non_exhaustive]
    Cluster(String),
}

impl Error {
    pub(crate) fn at_line(number: usize, problem: impl std::fmt::Display) -> Self {
        Self::Input(format!("line {number}: {problem}"))
    }
}

/// The first few of `items`, for a message.
pub(crate) fn some_of<T: ToString>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    let mut items = items.into_iter();
    let mut shown: Vec<_> = items.by_ref().take(20).map(|item| item.to_string()).collect();
    match items.count() {
        0 => {}
        more => shown.push(format!("and {more} more")),
    }
    shown.join(separator)
}
