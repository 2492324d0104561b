//! Every way to wait, crossed with every fault of every kind of link. A fault ends in an error that names its culprit,
//! and an elastic job then goes on; mere slowness fails nothing.
//!
//! Each cell is a job of processes, one of which does the harm to itself. `SIRTAKI_TEST_SEED` chooses that victim, its
//! link, the moment, and the tensor's length. No cell depends on how long anything takes.

mod rank;
pub mod sockets;

use std::time::Duration;

use rand::prelude::*;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};
use sirtaki::internals::{Limits, Master};
use sirtaki::{Config, Rendezvous};

use crate::matches;
use crate::processes::{Process, command, role};

/// As by default, a deadlock would be found well before a lost peer, so no fault may pass for one.
const PEER_TIMEOUT: Duration = Duration::from_secs(6);
const STALL_TIMEOUT: Duration = Duration::from_secs(2);

/// One goes by recursive doubling, which a caller with a deadline pauses. The other it leaves to the background thread.
const SHORT: usize = 256;
const LONG: usize = 300_000;

/// Among five ranks, these two have no link until they need one for a collective of their own.
const STRANGERS: [usize; 2] = [1, 4];

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Way {
    Blocking,
    Timed,
    Polled,
    /// Only the background thread ever steps the engine.
    Unattended,
    InOrder,
    Elastic,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Link {
    Data,
    Negotiation,
    Health,
    Master,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Fault {
    Killed {
        shares_memory: bool,
    },
    Frozen {
        shares_memory: bool,
    },
    BlackHoled(Link),
    Reset(Link),
    /// What is sent is acknowledged, and never arrives.
    Swallowed(Link),
    DialBlackHoled,
    NoDescriptorToDial,
    NoDescriptorToAccept,
    // The rest must fail nothing.
    /// A black hole that lasts longer than a deadlock may, and less than the peer timeout.
    Outage(Link),
    /// One transfer takes longer than the peer timeout.
    SlowLink,
    /// It reads nothing for longer than the peer timeout, in the middle of a transfer.
    SlowRank,
}

impl Fault {
    fn is_harmless(self) -> bool {
        matches!(self, Self::Outage(_) | Self::SlowLink | Self::SlowRank)
    }

    fn stops_a_dial(self) -> bool {
        matches!(self, Self::DialBlackHoled | Self::NoDescriptorToDial | Self::NoDescriptorToAccept)
    }

    fn stops_the_victim(self) -> bool {
        matches!(self, Self::Killed { .. } | Self::Frozen { .. })
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Cell {
    way: Way,
    fault: Fault,
    size: usize,
    victim: usize,
    len: usize,
    /// For the victim's own choices.
    seed: u64,
}

fn cells(way: Way) -> Vec<Cell> {
    let seed: u64 = std::env::var("SIRTAKI_TEST_SEED").map_or(0, |seed| seed.parse().unwrap());
    let mut random = StdRng::seed_from_u64(seed << 8 | way as u64);
    let links = match way {
        Way::InOrder => &[Link::Data, Link::Health][..],
        Way::Elastic => &[Link::Data, Link::Negotiation, Link::Health, Link::Master],
        _ => &[Link::Data, Link::Negotiation, Link::Health],
    };
    let mut faults = vec![Fault::DialBlackHoled, Fault::NoDescriptorToDial, Fault::NoDescriptorToAccept];
    faults.extend([Fault::Swallowed(Link::Data), Fault::SlowLink, Fault::SlowRank]);
    faults.push(Fault::Outage(if way == Way::InOrder { Link::Data } else { Link::Negotiation }));
    // A rank that never waits is like a slow one, whose lost report nobody can miss.
    faults.extend((!matches!(way, Way::InOrder | Way::Unattended)).then_some(Fault::Swallowed(Link::Negotiation)));
    faults.extend(links.iter().flat_map(|&link| [Fault::BlackHoled(link), Fault::Reset(link)]));
    for shares_memory in [false, true] {
        faults.extend([Fault::Killed { shares_memory }, Fault::Frozen { shares_memory }]);
    }

    let mut cells = Vec::new();
    for fault in faults {
        let (size, victim) = match fault {
            Fault::NoDescriptorToDial => (5, STRANGERS[0]),
            _ if fault.stops_a_dial() => (5, STRANGERS[1]),
            _ => (3, random.random_range(0..3)),
        };
        let lens = match fault {
            Fault::BlackHoled(Link::Data) | Fault::Swallowed(Link::Data) => vec![SHORT, LONG],
            Fault::SlowLink | Fault::SlowRank => vec![LONG],
            _ => vec![if random.random() { SHORT } else { LONG }],
        };
        cells.extend(lens.into_iter().map(|len| Cell { way, fault, size, victim, len, seed: random.random() }));
    }
    cells
}

impl Cell {
    /// What the error may say. The victim is either end of a link that it has broken.
    fn errors(self) -> Vec<String> {
        let victim = format!("rank {} (*)", self.victim);
        let on_a_link = |what: &str, cause: &str| {
            vec![format!("{victim} {what} rank * (*){cause}"), format!("rank * (*) {what} {victim}{cause}")]
        };
        let (unreachable, blamed) = ("cannot be reached from", format!("Some({}): *{victim}", self.victim));
        match self.fault {
            Fault::Killed { .. } => vec![blamed],
            Fault::Frozen { .. } => vec![format!("{blamed} has not answered for 6s")],
            Fault::BlackHoled(Link::Data) => on_a_link(unreachable, ": their data link has carried nothing for 6s"),
            Fault::BlackHoled(Link::Negotiation) => on_a_link(unreachable, ": their negotiation link has carried"),
            Fault::BlackHoled(Link::Health) => {
                // The end that gives up first may get its hang-up through.
                ["has not answered for 6s", "was lost: *,"]
                    .map(|it| on_a_link(&format!("{it} on its link to"), ""))
                    .concat()
            }
            Fault::BlackHoled(Link::Master) | Fault::Reset(Link::Master) => {
                vec![blamed, format!("worker w{} has lost the master", self.victim)]
            }
            Fault::Reset(Link::Health) => on_a_link("was lost: *, on its link to", ""),
            Fault::Reset(_) => on_a_link(unreachable, ": "),
            Fault::Swallowed(_) => {
                // Only a record that is cut in two shows which link it is.
                let unnamed = "a link has lost data that rank* waited for: nothing has moved for 6s".into();
                [on_a_link(unreachable, ": their * link has carried nothing for 6s"), vec![unnamed]].concat()
            }
            Fault::DialBlackHoled => {
                vec![format!("{blamed} {unreachable} rank * (*): calls to * have gone unanswered")]
            }
            Fault::NoDescriptorToDial => vec![format!("{blamed} cannot connect to rank * (*): Too many open files")],
            Fault::NoDescriptorToAccept => vec![format!("{blamed} {unreachable} rank * (*): *too many open files")],
            Fault::Outage(_) | Fault::SlowLink | Fault::SlowRank => Vec::new(),
        }
    }

    fn start(self, index: usize, launcher: Vec<(&'static str, String)>) -> Process {
        let shares_memory =
            matches!(self.fault, Fault::Killed { shares_memory } | Fault::Frozen { shares_memory } if shares_memory);
        let peer_timeout = if matches!(self.fault, Fault::Outage(_)) { 10 * PEER_TIMEOUT } else { PEER_TIMEOUT };
        Process::start(
            command(&[], &serde_json::to_string(&(self, index)).unwrap())
                .envs(launcher)
                .env("SIRTAKI_HOST_ID", if shares_memory { 0 } else { index }.to_string())
                .env("SIRTAKI_PEER_TIMEOUT", peer_timeout.as_secs().to_string())
                .env("SIRTAKI_STALL_TIMEOUT", STALL_TIMEOUT.as_secs().to_string())
                // A ring has each rank send all its data on one link.
                .env("SIRTAKI_ALGORITHM", if self.fault == Fault::SlowLink { "ring" } else { "auto" }),
        )
    }

    fn run(self) {
        let address = ([127, 0, 0, 1], 0).into();
        let (_host, ranks): (Box<dyn Send>, Vec<_>) = if self.way == Way::Elastic {
            let master = Master::bind(address, Limits::new(self.size, self.size), &Config::default(), drop).unwrap();
            let start = |index| {
                master.expect(&format!("w{index}"));
                self.start(index, master.variables(&format!("w{index}"), index).into_iter().collect())
            };
            let mut workers: Vec<_> = (0..self.size).map(start).collect();
            assert_eq!(workers[0].line(), "training");
            // A spare, for the place of a victim that is lost.
            workers.push(start(self.size));
            (Box::new(master), workers)
        } else {
            let rendezvous = Rendezvous::bind(address, self.size).unwrap();
            let ranks = (0..self.size).map(|rank| self.start(rank, rendezvous.variables(rank).into_iter().collect()));
            let ranks = ranks.collect();
            (Box::new(rendezvous), ranks)
        };

        let speakers = (0..self.size).filter(|&rank| rank != self.victim || !self.fault.stops_the_victim());
        let lines: Vec<_> = speakers.map(|rank| ranks[rank].line()).collect();
        let names_the_culprit = |line: &String| self.errors().iter().any(|pattern| matches(line, pattern));
        let is_right = if self.fault.is_harmless() {
            lines.iter().all(|line| line == "nothing failed")
        } else {
            // An elastic worker closes its links at once, and another may notice that before it hears why.
            let needed = if self.way == Way::Elastic { 1 } else { lines.len() };
            lines.iter().all(|line| line.starts_with("PeerLost "))
                && lines.iter().filter(|line| names_the_culprit(line)).count() >= needed
        };
        assert!(is_right, "the ranks say {lines:#?}, and not {:#?}", self.errors());
        for rank in (0..self.size).filter(|&rank| self.way == Way::Elastic && rank != self.victim) {
            assert_eq!(ranks[rank].line(), "Ok(Some(()))", "worker {rank}");
        }
    }
}

/// The cells mostly wait, so they run at the same time.
fn cross(way: Way) {
    if let Some(role) = role() {
        let (cell, index) = serde_json::from_str(&role).unwrap();
        return rank::run(cell, index);
    }
    // All cells together take more pipes and sockets than some shells allow.
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    // A job's processes run the test that its thread is named for.
    let name = std::thread::current().name().unwrap().to_owned();
    let start = |cell: Cell| (cell, std::thread::Builder::new().name(name.clone()).spawn(move || cell.run()).unwrap());
    let jobs: Vec<_> = cells(way).into_iter().map(start).collect();
    let failed: Vec<_> = jobs.into_iter().filter_map(|(cell, job)| job.join().is_err().then_some(cell)).collect();
    assert!(failed.is_empty(), "{failed:?}");
}

#[test]
fn callers_that_block() {
    cross(Way::Blocking);
}

#[test]
fn callers_with_a_deadline() {
    cross(Way::Timed);
}

#[test]
fn callers_that_poll() {
    cross(Way::Polled);
}

#[test]
fn callers_that_never_wait() {
    cross(Way::Unattended);
}

#[test]
fn in_order_calls() {
    cross(Way::InOrder);
}

#[test]
fn elastic_workers() {
    cross(Way::Elastic);
}
