//! Whole jobs, through the public API. Logic runs on threads, and failures on real processes.

mod buffers;
mod callbacks;
mod coordinator;
mod disagreement;
mod elastic;
mod failure;
mod faults;
#[cfg(feature = "cuda")]
mod gpu;
mod messages;
#[cfg(feature = "mpi")]
mod mpi;
mod parameter_server;
mod processes;
mod shared;
mod startup;
mod threads;
mod timeline;
mod unnamed;
mod waiting;

use std::fmt::Debug;

use sirtaki::{Communicator, Config, ErrorKind, Result, World};

/// The default settings with some changed.
fn config(change: impl FnOnce(&mut Config)) -> Config {
    let mut config = Config::default();
    change(&mut config);
    config
}

/// Runs `rank` on one host, and again with two ranks to a host.
fn on_both_layouts(size: usize, base: Config, rank: impl Fn(Config) + Copy + Send + Sync + 'static) {
    for per_host in [size, 2] {
        threads::run(size, base.clone(), move |index, mut config| {
            config.host_id = Some((index / per_host).to_string());
            rank(config);
        });
    }
}

fn with_worlds(size: usize, rank: impl Fn(World) + Copy + Send + Sync + 'static) {
    on_both_layouts(size, Config::default(), move |config| rank(World::new(config).unwrap()));
}

fn with_communicators(size: usize, rank: impl Fn(Communicator) + Copy + Send + Sync + 'static) {
    on_both_layouts(size, Config::default(), move |config| rank(Communicator::new(config).unwrap()));
}

/// Each `*` in `pattern` stands for any text.
#[track_caller]
fn assert_fails<T: Debug>(result: Result<T>, kind: ErrorKind, pattern: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && matches(&error.to_string(), pattern), "{error:?} is not {kind:?} {pattern:?}");
}

fn matches(text: &str, pattern: &str) -> bool {
    pattern.split('*').try_fold(text, |rest, part| Some(rest.split_once(part)?.1)).is_some()
}
