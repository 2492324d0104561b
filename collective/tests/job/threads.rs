//! Runs a job whose ranks are threads.

use std::sync::Arc;
use std::sync::mpsc::channel;
use std::time::Duration;

use sirtaki::{Config, Rendezvous};

pub const DEADLINE: Duration = Duration::from_secs(120);

/// Calls `rank` on `size` threads, each with the settings that make it one rank, and returns the results by rank.
pub fn run<T: Send + 'static>(
    size: usize,
    base: Config,
    rank: impl Fn(usize, Config) -> T + Send + Sync + 'static,
) -> Vec<T> {
    let (rendezvous, rank) = (Rendezvous::bind(([127, 0, 0, 1], 0).into(), size).unwrap(), Arc::new(rank));
    let start = |index| {
        let (config, rank, (result, receiver)) = (rendezvous.configure(index, base.clone()), rank.clone(), channel());
        std::thread::spawn(move || result.send(rank(index, config)));
        receiver
    };
    let results: Vec<_> = (0..size).map(start).collect();
    results.into_iter().map(|result| result.recv_timeout(DEADLINE).expect("a rank panicked or hangs")).collect()
}
