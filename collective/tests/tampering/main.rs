//! Whole jobs behind a proxy that reads and changes their traffic. `SIRTAKI_TEST_SEED` chooses the places.

mod jobs;
mod proxy;

use std::sync::mpsc::channel;
use std::sync::{Barrier, Mutex};
use std::time::Duration;

use jobs::{Job, NAME, Report, values};
use proxy::{Harm, Proxy, Strike};
use rand::prelude::*;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sirtaki::{Communicator, Config, ErrorKind, Rendezvous};

const JOBS: [(&str, Job); 4] =
    [("world", jobs::world), ("in order", jobs::in_order), ("elastic", jobs::elastic), ("servers", jobs::servers)];
const PLACES: usize = 1000;
/// Most of a job's time goes into waiting for a timeout.
const AT_ONCE: usize = 64;
const DEADLINE: Duration = Duration::from_secs(180);

fn contains(streams: &[Vec<u8>], text: &[u8]) -> bool {
    streams.iter().any(|stream| stream.windows(text.len()).any(|window| window == text))
}

/// Any stretch of any tensor of these jobs has two such neighbours.
fn has_tensor(streams: &[Vec<u8>]) -> bool {
    (1..=9).any(|factor| contains(streams, bytemuck::cast_slice(&values(factor, 4))))
}

#[test]
fn a_capture_holds_no_tensor_name_or_token_and_without_encryption_only_tensors() {
    for ((name, job), encryption) in JOBS.into_iter().flat_map(|job| [(job, true), (job, false)]) {
        let (proxy, mut config) = (Proxy::start(None), Config::default());
        config.encryption = encryption;
        let Report { errors, token } = job(proxy.place(), config);
        let streams = proxy.streams();
        assert!(errors.is_empty() && !contains(&streams, token.as_bytes()), "{name}: {errors:?}");
        assert_eq!(has_tensor(&streams), !encryption, "{name}");
        // A worker declares its variables on the link of its gradients.
        assert_eq!(contains(&streams, NAME.as_bytes()), !encryption && name == "servers", "{name}");
    }
}

#[test]
fn an_exchange_of_the_programs_own_carries_no_token() {
    let (store, all_there) = (Mutex::new(vec![Vec::new(); 6]), Barrier::new(3));
    let join = |rank: usize| {
        let mut round = 0;
        let rendezvous = Rendezvous::through(rank, 3, &Config::default(), |own| {
            store.lock().unwrap()[3 * round + rank] = own.to_vec();
            all_there.wait();
            round += 1;
            Ok::<_, String>(store.lock().unwrap()[3 * round - 3..][..3].to_vec())
        });
        let config = rendezvous.as_ref().unwrap().configure(rank, Config::default());
        Communicator::new(config.clone()).unwrap().barrier().unwrap();
        config.token.unwrap()
    };
    let tokens = std::thread::scope(|scope| [0, 1, 2].map(|rank| scope.spawn(move || join(rank))).map(|it| it.join()));
    let store = store.into_inner().unwrap();
    assert!(tokens.into_iter().all(|token| !contains(&store, &token.unwrap().expose().as_bytes()[..16])));
}

fn hasty() -> Config {
    let mut config = Config::default();
    config.peer_timeout = Duration::from_secs(3);
    config.stall_timeout = Duration::from_secs(2);
    config.start_timeout = Duration::from_secs(15);
    config
}

/// Every stream is as likely as any other, and so is every order of magnitude within it.
fn choose(lengths: &[usize], random: &mut StdRng) -> Strike {
    let stream = random.random_range(0..lengths.len());
    let at = if random.random() { lengths[stream] } else { lengths[stream].min(1 << random.random_range(5..16)) };
    let bytes = 1 << random.random_range(0..12);
    let harms = [
        Harm::Flip { bit: random.random_range(0..8) },
        Harm::Drop { bytes },
        Harm::Repeat { bytes },
        Harm::Reorder { bytes },
    ];
    Strike { stream, at: random.random_range(0..at.max(1)), harm: *harms.choose(random).unwrap() }
}

/// Gives the job's errors, unless the strike has missed.
fn suffer(name: &str, job: Job, strike: Strike) -> Option<Vec<String>> {
    let (proxy, (sender, outcome)) = (Proxy::start(Some(strike)), channel());
    let place = proxy.place();
    std::thread::spawn(move || sender.send(job(place, hasty())));
    let errors = outcome.recv_timeout(DEADLINE).unwrap_or_else(|cause| panic!("{name}, {strike:?}: {cause}")).errors;
    let blames_the_program = |kind| matches!(kind, ErrorKind::Mismatch | ErrorKind::Misuse | ErrorKind::Stalled);
    assert!(!errors.iter().any(|error| blames_the_program(error.kind())), "{name}, {strike:?}: {errors:#?}");
    proxy.has_struck().then(|| errors.iter().map(ToString::to_string).collect())
}

#[test]
fn no_change_to_the_traffic_gives_a_wrong_result_or_a_hang() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    let lengths = JOBS.map(|(_, job)| {
        let proxy = Proxy::start(None);
        job(proxy.place(), Config::default());
        Vec::from_iter(proxy.streams().iter().map(Vec::len))
    });
    let seed = std::env::var("SIRTAKI_TEST_SEED").map_or(0, |seed| seed.parse().unwrap());
    let (random, outcomes) = (Mutex::new(StdRng::seed_from_u64(seed)), Mutex::new(Vec::new()));
    let strike_until_enough = || {
        while outcomes.lock().unwrap().len() < PLACES {
            let (kind, strike) = {
                let random = &mut *random.lock().unwrap();
                let kind = random.random_range(0..JOBS.len());
                (kind, choose(&lengths[kind], random))
            };
            let errors = suffer(JOBS[kind].0, JOBS[kind].1, strike);
            outcomes.lock().unwrap().extend(errors);
        }
    };
    std::thread::scope(|scope| (0..AT_ONCE).for_each(|_| _ = scope.spawn(strike_until_enough)));

    let errors = outcomes.into_inner().unwrap().concat();
    for parts in [
        ["cannot be reached from rank", "data was changed"],
        ["was lost", "on its link to rank"],
        ["cannot be reached from rank", "link has carried nothing"],
    ] {
        assert!(errors.iter().any(|error| parts.iter().all(|part| error.contains(part))), "{parts:?}");
    }
}
