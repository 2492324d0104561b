//! The asking side: finds the jobs that have a rank on this host, and asks their ranks.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::fs::File;
use std::path::Path;
use std::time::Duration;

use super::calls::{Destination, NoAnswer, ask_all};
use super::door::Plate;
use super::report::{Heading, Report};
use super::table::printable;
use super::{Directory, Question};
use crate::config::Config;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::job::roster::Member;
use crate::rank::{Rank, RankSet};
use crate::timeline::{self, TapOrder, TraceFile};

/// One `World` or `Communicator`, and its doors on this host.
struct Listing {
    directory: Directory,
    plates: Vec<Plate>,
    pids: Vec<u32>,
}

impl Listing {
    fn destinations(&self) -> impl Iterator<Item = (&Member, Destination<'_>)> {
        let Directory { members, pass, .. } = &self.directory;
        members.iter().enumerate().map(move |(rank, member)| match members.len() {
            1 => (member, Destination::Door(self.plates[0])),
            _ => (member, Destination::Gate(member.address, Rank::new(rank), pass)),
        })
    }
}

/// What this host has of running jobs.
#[derive(Debug, Default)]
pub struct Search {
    /// Those of this process's user, by their first process id.
    pub jobs: Vec<RunningJob>,
    /// The other users who have some.
    pub other_users: BTreeSet<u32>,
    /// Why a process of this user is in none of `jobs`.
    pub problems: Vec<String>,
}

impl Search {
    /// Looks only at the ranks whose process ids are wanted.
    pub fn among(is_wanted: impl Fn(u32) -> bool) -> Result<Self> {
        let (mut search, mut handles) = (Self::default(), BTreeMap::<u64, (Vec<Plate>, Vec<u32>)>::new());
        for plate in Plate::all().or_could_not("list this host's sockets")? {
            let owner = plate.pid().is_none_or(&is_wanted).then(|| plate.owner()).flatten();
            match owner.filter(|&owner| is_wanted(plate.pid_of(owner))) {
                Some(owner) if owner.uid == rustix::process::geteuid().as_raw() => {
                    handles.entry(plate.job).or_default().extend([(plate, plate.pid_of(owner))]);
                }
                other => search.other_users.extend(other.map(|owner| owner.uid)),
            }
        }
        for (plates, pids) in handles.into_values() {
            let read = plates.iter().zip(&pids).find_map(|(plate, &pid)| plate.read_directory(pid));
            let sealed = read.map_or_else(|| ask_for_directory(&plates), Ok);
            match sealed.and_then(|sealed| Directory::unseal(&sealed).map_err(NoAnswer::Other)) {
                Ok(directory) => search.add(Listing { directory, plates, pids }),
                Err(NoAnswer::Gone) => {}
                Err(problem) => search.problems.push(printable(&format!("the process {} {problem}", pids[0]))),
            }
        }
        search.jobs.sort_by_key(|job| job.pids().first().copied());
        Ok(search)
    }

    /// Handles that share a process are one job.
    fn add(&mut self, listing: Listing) {
        let mut job = RunningJob { listings: vec![listing] };
        let related: Vec<_> = self.jobs.extract_if(.., |other| other.shares_a_process_with(&job)).collect();
        job.listings.extend(related.into_iter().flat_map(|other| other.listings));
        job.listings.sort_by_key(|Listing { directory: it, .. }| {
            std::cmp::Reverse((it.is_whole, it.master.as_ref().map(|_| it.generation), it.members.len(), it.generation))
        });
        self.jobs.push(job);
    }
}

/// For a process whose files this one cannot see, as from another container of its pod.
pub(super) fn ask_for_directory(plates: &[Plate]) -> Result<super::SealedDirectory, NoAnswer> {
    let questions: Vec<_> = plates.iter().map(|&plate| (Destination::Door(plate), Question::Directory)).collect();
    ask_all(&questions, |sealed, _| sealed).into_iter().reduce(Result::or).unwrap_or(Err(NoAnswer::Gone))
}

/// A job that has a rank on this host.
pub struct RunningJob {
    /// The one that stands for the job comes first: the newest of those with the most ranks.
    listings: Vec<Listing>,
}

impl RunningJob {
    fn plates(&self) -> impl Iterator<Item = &Plate> {
        self.listings.iter().flat_map(|listing| &listing.plates)
    }

    fn shares_a_process_with(&self, other: &Self) -> bool {
        self.plates().any(|own| other.plates().any(|plate| plate.process == own.process))
    }

    fn directory(&self) -> &Directory {
        &self.listings[0].directory
    }

    /// The processes in which it was found.
    pub fn pids(&self) -> BTreeSet<u32> {
        self.listings.iter().flat_map(|listing| listing.pids.iter().copied()).collect()
    }

    /// Whether its ranks may change.
    pub fn is_elastic(&self) -> bool {
        self.directory().master.is_some()
    }

    /// Whether this is `earlier`, or a later generation of it.
    pub fn continues(&self, earlier: &Self) -> bool {
        self.shares_a_process_with(earlier)
            || self.is_elastic() && self.directory().master == earlier.directory().master
    }

    /// Watches all ranks for a second. `None` if they have all gone.
    pub fn report(&self) -> Option<Report> {
        let questions: Vec<_> = self.listings[0].destinations().map(|(_, to)| (to, Question::Sample)).collect();
        let samples = ask_all(&questions, |sample, _| sample);
        let is_over = samples.iter().all(|sample| matches!(sample, Err(NoAnswer::Gone)));
        (!is_over).then(|| Report::new(Heading::of(self.directory()), &self.directory().members, samples))
    }

    /// Records all ranks for `duration`, and returns the lines of a summary. `create` is called once a rank has agreed,
    /// and gives the file that `path` names.
    pub fn record_timeline(
        &self,
        duration: Duration,
        path: &Path,
        create: impl FnOnce() -> std::io::Result<File>,
    ) -> Result<Vec<String>> {
        let machine = Member::this_process(Rank(0), &Config::default())?.machine;
        let main = self.directory();
        let is_shown = |it: &&Listing| it.directory.master.is_none() || it.directory.generation == main.generation;
        let (mut questions, mut places) = (Vec::new(), Vec::new());
        for (index, listing) in self.listings.iter().filter(is_shown).enumerate() {
            for (member, destination) in listing.destinations() {
                let order =
                    TapOrder { duration, process: questions.len() as u32, shares_clock: member.machine == machine };
                questions.push((destination, Question::Timeline(order)));
                places.push((index, member.origin));
            }
        }

        let (mut links, mut absent) = (BTreeMap::<usize, Vec<_>>::new(), BTreeMap::<String, RankSet>::new());
        for ((index, rank), outcome) in places.into_iter().zip(ask_all(&questions, |(), link| link)) {
            match outcome {
                Ok(link) => links.entry(index).or_default().push(link),
                Err(cause) => absent.entry(printable(&cause.to_string())).or_default().add(&RankSet::one(rank)),
            }
        }
        let absent: Vec<_> = absent.iter().map(|(what, ranks)| format!("{ranks}: {what}")).collect();
        if links.is_empty() {
            return Err(Error::new(ErrorKind::Misuse, format!("no rank can record a timeline; {}", absent.join("; "))));
        }
        let mut lines = timeline::gather(TraceFile::begin(create(), path)?, links.into_values().collect(), duration)?;
        lines.extend(absent.iter().map(|what| format!("it lacks {what}")));
        Ok(lines)
    }
}

impl fmt::Display for RunningJob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Heading::of(self.directory()).fmt(f)
    }
}

impl fmt::Debug for RunningJob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RunningJob({self})")
    }
}
