//! One suite of collectives, run through both APIs on every transport, algorithm and rank count.

mod api;
#[cfg(feature = "gpu")]
mod gpu;
mod messages;
#[cfg(feature = "gpu")]
#[expect(dead_code)]
#[path = "../../tests/job/processes.rs"]
mod processes;
mod reference;
mod suite;
#[path = "../../tests/job/threads.rs"]
mod threads;

use crate::transport::in_process::Network;
use crate::{Algorithm, Config, TransportKind};

const SIZES: [usize; 5] = [1, 2, 3, 4, 7];
const ALGORITHMS: [Algorithm; 4] =
    [Algorithm::Auto, Algorithm::Ring, Algorithm::HalvingDoubling, Algorithm::Hierarchical];

/// The smallest segment, so that every length in the suite but the shortest is cut into several.
fn chunked(transport: TransportKind, algorithm: Algorithm) -> Config {
    Config { transport, algorithm, segment_bytes: 1 << 10, ..Config::default() }
}

/// Hosts of unequal size whose ranks are not consecutive: 7 ranks make hosts of 3, 2 and 2.
fn unequal_hosts(rank: usize) -> Option<String> {
    Some([0, 1, 0, 1, 2, 0, 2][rank].to_string())
}

fn on_threads(transport: TransportKind, in_process: Option<Network>, host_id: fn(usize) -> Option<String>) {
    for (size, algorithm) in SIZES.into_iter().flat_map(|size| ALGORITHMS.map(|algorithm| (size, algorithm))) {
        println!("{size} ranks, {algorithm}");
        threads::run(
            size,
            Config { in_process: in_process.clone(), ..chunked(transport, algorithm) },
            move |rank, config| suite::run(Config { host_id: host_id(rank), ..config }, false),
        );
    }
}

#[test]
fn over_shared_memory() {
    on_threads(TransportKind::Auto, None, |_| None);
}

#[test]
fn over_tcp() {
    on_threads(TransportKind::Tcp, None, |_| None);
}

#[test]
fn over_shared_memory_and_tcp_on_unequal_hosts() {
    on_threads(TransportKind::Auto, None, unequal_hosts);
}

#[test]
fn over_the_in_process_transport() {
    on_threads(TransportKind::Tcp, Some(Network::default()), |_| None);
}

#[test]
fn shared_tensors_and_mixtures_give_the_bits_of_ordinary_ones() {
    for (size, host_id) in [(2, (|_| None) as fn(_) -> _), (3, |_| None), (4, unequal_hosts), (7, unequal_hosts)] {
        let [none, all, some] =
            [|_| false, |_| true, |rank| rank != 2 && rank != 0].map(|shares: fn(usize) -> bool| {
                let config = Config { deterministic: true, ..chunked(TransportKind::Auto, Algorithm::Auto) };
                threads::run(size, config, move |rank, config| {
                    suite::run_shared(Config { host_id: host_id(rank), ..config }, shares)
                })
            });
        assert!(all == none && some == none, "{size} ranks");
    }
}

#[test]
fn large_tensors_with_the_default_settings() {
    for host_id in [|_| None, unequal_hosts] {
        threads::run(4, Config::default(), move |rank, config| {
            suite::run_large(Config { host_id: host_id(rank), ..config }, false)
        });
    }
}

#[cfg(feature = "mpi")]
mod mpi {
    use super::*;

    /// Starts itself under `$MPIRUN`, which must belong to the MPI that it was built with.
    #[test]
    fn over_every_route() {
        use crate::config::Vars;

        let vars = Vars::of_process();
        if let Some(rank) = vars.count("OMPI_COMM_WORLD_RANK").unwrap().or(vars.count("PMI_RANK").unwrap()) {
            for algorithm in ALGORITHMS {
                suite::run(chunked(TransportKind::Mpi, algorithm), false);
                suite::run(Config { host_id: unequal_hosts(rank), ..chunked(TransportKind::Auto, algorithm) }, false);
            }
            suite::run(chunked(TransportKind::Auto, Algorithm::Mpi), false);
            for algorithm in [Algorithm::Auto, Algorithm::Mpi] {
                suite::run_large(Config { host_id: unequal_hosts(rank), algorithm, ..Config::default() }, false);
            }
            suite::run_large_on_parts_of_hosts(Config { host_id: Some((rank / 3).to_string()), ..Config::default() });
            return println!("conforms");
        }
        // One run is a dozen suites, each of which has the deadline elsewhere.
        for size in SIZES {
            let output = std::process::Command::new("timeout")
                .args([
                    &(5 * threads::DEADLINE).as_secs().to_string(),
                    vars.text("MPIRUN").unwrap_or("mpirun"),
                    "-np",
                    &size.to_string(),
                ])
                .arg(std::env::current_exe().unwrap())
                .args(["--exact", "conformance::mpi::over_every_route", "--nocapture"])
                .output()
                .unwrap();
            let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
            assert!(
                output.status.success() && stdout.matches("conforms").count() == size,
                "{size} ranks:\n{stdout}\n{stderr}"
            );
        }
    }
}
