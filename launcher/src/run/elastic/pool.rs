//! Decides which hosts to reach and which workers to start, dismiss and kill. It does no I/O.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::backoff::Backoff;
use crate::hostfile;

/// How long a worker that has left the job may run on.
const TIME_TO_GO: Duration = Duration::from_secs(60);

#[derive(Debug, PartialEq)]
pub enum Action {
    /// Answered by [`Pool::connected`] or [`Pool::disconnected`].
    Connect(String),
    /// Answered by [`Pool::disconnected`].
    Disconnect(String),
    Start {
        worker: usize,
        host: String,
        slot: usize,
        local_size: usize,
    },
    Dismiss(usize),
    /// With all that it has started.
    Kill(usize),
}

#[derive(Clone, Copy, PartialEq)]
enum LinkState {
    Down,
    Connecting,
    Up,
    Closing,
}

struct Host {
    name: String,
    /// None once it is no longer on offer.
    slots: usize,
    link: LinkState,
    backoff: Backoff,
    /// Whether it has been lost or unreachable, after which nothing waits for it.
    has_failed: bool,
    /// Of the slots that have been used.
    records: BTreeMap<usize, Backoff>,
}

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Member,
    Dismissed,
    /// The master has counted it out. If it still runs at this time, it is killed.
    Out(Option<Instant>),
}

/// It holds its slot until it has exited, which frees its GPU, and the master has said what the exit means.
struct Occupant {
    host: String,
    slot: usize,
    standing: Standing,
    is_running: bool,
}

pub struct Pool {
    /// The slots that the first workers wait for. None once they have started.
    awaited: usize,
    max: usize,
    /// The record that each slot begins with.
    cooldown: Backoff,
    /// In the order in which they were first offered.
    hosts: Vec<Host>,
    workers: BTreeMap<usize, Occupant>,
    workers_started: usize,
    is_closed: bool,
}

impl Pool {
    pub fn new(awaited: usize, max: usize, cooldown: Backoff) -> Self {
        Self { awaited, max, cooldown, hosts: vec![], workers: BTreeMap::new(), workers_started: 0, is_closed: false }
    }

    /// These are now all the hosts that may be used.
    pub fn offer(&mut self, hosts: &[hostfile::Host]) {
        let mut offered: BTreeMap<_, _> = hosts.iter().map(|host| (&host.name, host.slots)).collect();
        self.hosts.iter_mut().for_each(|host| host.slots = offered.remove(&host.name).unwrap_or(0));
        self.hosts.extend(hosts.iter().filter(|host| offered.contains_key(&host.name)).map(|host| Host {
            name: host.name.clone(),
            slots: host.slots,
            link: LinkState::Down,
            backoff: Backoff::default(),
            has_failed: false,
            records: BTreeMap::new(),
        }));
    }

    /// From now on no worker is started or dismissed.
    pub fn close(&mut self) {
        self.is_closed = true;
    }

    /// The slots on offer and those that are awaited, until the first worker starts.
    pub fn shortfall(&self) -> Option<(usize, usize)> {
        Some((self.slots(|_| true), self.awaited)).filter(|(offered, awaited)| offered < awaited)
    }

    /// The workers whose processes run, each with its host.
    pub fn running(&self) -> impl Iterator<Item = (usize, &str)> {
        self.workers.iter().filter(|(_, it)| it.is_running).map(|(&number, it)| (number, it.host.as_str()))
    }

    /// The workers that hold a slot and have not been dismissed or counted out.
    pub fn members(&self) -> usize {
        self.workers.values().filter(|worker| worker.standing == Standing::Member).count()
    }

    /// Where a member stands among the present ones, by Horovod's names for that.
    pub fn place_of(&self, worker: usize) -> [(&'static str, usize); 6] {
        let own = &self.workers[&worker];
        let place = |is_counted: &dyn Fn(&Occupant) -> bool| {
            let counted = || self.workers.iter().filter(|(_, it)| it.standing == Standing::Member && is_counted(it));
            (counted().filter(|(number, _)| **number < worker).count(), counted().count())
        };
        let ((rank, size), (cross_rank, cross_size)) = (place(&|_| true), place(&|it| it.slot == own.slot));
        let local_size = place(&|it| it.host == own.host).1;
        [
            ("HOROVOD_RANK", rank),
            ("HOROVOD_SIZE", size),
            ("HOROVOD_LOCAL_RANK", own.slot),
            ("HOROVOD_LOCAL_SIZE", local_size),
            ("HOROVOD_CROSS_RANK", cross_rank),
            ("HOROVOD_CROSS_SIZE", cross_size),
        ]
    }

    pub fn host_of(&self, worker: usize) -> Option<&str> {
        self.workers.get(&worker).map(|worker| worker.host.as_str())
    }

    pub fn connected(&mut self, host: &str, now: Instant) {
        if let Some(host) = self.host(host).filter(|host| host.link == LinkState::Connecting) {
            host.link = LinkState::Up;
            host.backoff.started(now);
        }
    }

    /// Returns how long it is until the next try, unless the link was meant to end.
    pub fn disconnected(&mut self, host: &str, now: Instant) -> Option<Duration> {
        let host = self.host(host)?;
        let is_failure = std::mem::replace(&mut host.link, LinkState::Down) != LinkState::Closing;
        host.has_failed |= is_failure;
        is_failure.then(|| host.backoff.failed(now))
    }

    /// Its process has ended, or its host is lost.
    pub fn exited(&mut self, worker: usize) {
        self.workers.entry(worker).and_modify(|worker| worker.is_running = false);
    }

    /// Returns how long its slot stays empty, if it is to be refilled.
    pub fn lost(&mut self, worker: usize, now: Instant) -> Option<Duration> {
        self.count_out(worker, now, now)
    }

    /// As for a loss, but the worker gets time to exit.
    pub fn left(&mut self, worker: usize, now: Instant) -> Option<Duration> {
        self.count_out(worker, now, now + TIME_TO_GO)
    }

    fn count_out(&mut self, worker: usize, now: Instant, kill_at: Instant) -> Option<Duration> {
        let worker = self.workers.get_mut(&worker)?;
        let was = std::mem::replace(&mut worker.standing, Standing::Out(Some(kill_at)));
        let host = self.hosts.iter_mut().find(|host| host.name == worker.host)?;
        let record = host.records.get_mut(&worker.slot).filter(|_| was == Standing::Member && !self.is_closed)?;
        Some(record.failed(now))
    }

    /// What to do now. Call it after every change, and at [`Self::next_deadline`].
    pub fn decide(&mut self, now: Instant) -> Vec<Action> {
        let mut actions = Vec::new();
        self.workers.retain(|_, worker| worker.is_running || !matches!(worker.standing, Standing::Out(_)));
        for (&number, worker) in &mut self.workers {
            if matches!(worker.standing, Standing::Out(Some(due)) if due <= now) {
                worker.standing = Standing::Out(None);
                actions.push(Action::Kill(number));
            }
        }
        if !self.is_closed {
            self.shrink(&mut actions);
            self.grow(now, &mut actions);
        }
        actions
    }

    pub fn next_deadline(&self, now: Instant) -> Option<Instant> {
        let records = self.hosts.iter().flat_map(|host| host.records.values().chain([&host.backoff]));
        let kills =
            self.workers.values().filter_map(|it| if let Standing::Out(due) = it.standing { due } else { None });
        records.filter_map(Backoff::ready_at).chain(kills).filter(|&due| due > now).min()
    }

    fn shrink(&mut self, actions: &mut Vec<Action>) {
        for host in &mut self.hosts {
            let mut is_in_use = false;
            for (&number, worker) in self.workers.iter_mut().filter(|(_, worker)| worker.host == host.name) {
                is_in_use = true;
                if worker.slot >= host.slots && worker.standing == Standing::Member {
                    worker.standing = Standing::Dismissed;
                    actions.push(Action::Dismiss(number));
                }
            }
            if host.slots == 0 && !is_in_use && matches!(host.link, LinkState::Connecting | LinkState::Up) {
                host.link = LinkState::Closing;
                actions.push(Action::Disconnect(host.name.clone()));
            }
        }
        self.hosts.retain(|host| host.slots > 0 || host.link != LinkState::Down);
    }

    fn grow(&mut self, now: Instant, actions: &mut Vec<Action>) {
        let mut room = self.max - self.members();
        // The first workers start together, unless a host that they wait for has failed.
        if self.slots(|host| host.link == LinkState::Up || host.has_failed) >= self.awaited {
            self.awaited = 0;
        }
        for host in self.hosts.iter_mut().filter(|host| host.link == LinkState::Up) {
            let taken: Vec<_> = self.workers.values().filter(|it| it.host == host.name).map(|it| it.slot).collect();
            let is_free = |slot: &_| !taken.contains(slot) && host.records.get(slot).is_none_or(|it| it.is_ready(now));
            let free: Vec<_> = (0..host.slots).filter(is_free).take(room).collect();
            room -= free.len();
            for slot in free.into_iter().filter(|_| self.awaited == 0) {
                host.records.entry(slot).or_insert_with(|| self.cooldown.clone()).started(now);
                let (worker, local_size, host) = (self.workers_started, host.slots.min(self.max), host.name.clone());
                self.workers_started += 1;
                let standing = Standing::Member;
                self.workers.insert(worker, Occupant { host: host.clone(), slot, standing, is_running: true });
                actions.push(Action::Start { worker, host, slot, local_size });
            }
        }
        // Only as many hosts are reached as are needed, but none is counted on that has failed before.
        room = room.saturating_sub(self.slots(|host| host.link == LinkState::Connecting && !host.has_failed));
        for host in self.hosts.iter_mut().filter(|host| host.link == LinkState::Down && host.backoff.is_ready(now)) {
            if room > 0 {
                room = room.saturating_sub(if host.has_failed { 0 } else { host.slots });
                host.link = LinkState::Connecting;
                actions.push(Action::Connect(host.name.clone()));
            }
        }
    }

    fn slots(&self, counts: impl Fn(&Host) -> bool) -> usize {
        self.hosts.iter().filter(|host| counts(host)).map(|host| host.slots).sum()
    }

    fn host(&mut self, name: &str) -> Option<&mut Host> {
        self.hosts.iter_mut().find(|host| host.name == name)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn offer(pool: &mut Pool, hosts: &str) {
        pool.offer(&hostfile::parse_discovered(hosts, 1).unwrap());
    }

    fn decided(pool: &mut Pool, now: Instant) -> String {
        let words = pool.decide(now).into_iter().map(|action| match action {
            Action::Connect(host) => format!("connect {host}"),
            Action::Disconnect(host) => format!("disconnect {host}"),
            Action::Start { worker, host, slot, .. } => format!("start {worker} at {host}{slot}"),
            Action::Dismiss(worker) => format!("dismiss {worker}"),
            Action::Kill(worker) => format!("kill {worker}"),
        });
        words.collect::<Vec<_>>().join(", ")
    }

    /// With workers 0 and 1 on the host a.
    fn started(max: usize) -> (Pool, Instant) {
        let (mut pool, now) = (Pool::new(2, max, Backoff::default()), Instant::now());
        offer(&mut pool, "a:2");
        assert_eq!(decided(&mut pool, now), "connect a");
        pool.connected("a", now);
        assert_eq!(decided(&mut pool, now), "start 0 at a0, start 1 at a1");
        (pool, now)
    }

    #[test]
    fn the_first_workers_wait_for_their_slots_and_spare_hosts_are_left_alone() {
        let (mut pool, now) = (Pool::new(3, 3, Backoff::default()), Instant::now());
        offer(&mut pool, "a:2");
        assert_eq!(decided(&mut pool, now), "connect a");
        pool.connected("a", now);
        assert_eq!((decided(&mut pool, now).as_str(), pool.shortfall()), ("", Some((2, 3))));
        offer(&mut pool, "b:2,c:2,a:2");
        assert_eq!((decided(&mut pool, now).as_str(), pool.shortfall()), ("connect b", None));
        pool.connected("b", now);
        assert_eq!(decided(&mut pool, now), "start 0 at a0, start 1 at a1, start 2 at b0");
    }

    #[test]
    fn an_unreachable_host_holds_up_nothing_and_is_tried_ever_less_often() {
        let (mut pool, now) = (Pool::new(2, 2, Backoff::default()), Instant::now());
        offer(&mut pool, "a,b,c");
        assert_eq!(decided(&mut pool, now), "connect a, connect b");
        pool.connected("b", now);
        assert_eq!(pool.disconnected("a", now), Some(Duration::ZERO));
        assert_eq!(decided(&mut pool, now), "start 0 at b0, connect a, connect c");
        assert_eq!(pool.disconnected("a", now), Some(SECOND));
        offer(&mut pool, "a,b");
        assert_eq!((decided(&mut pool, now).as_str(), pool.next_deadline(now)), ("disconnect c", Some(now + SECOND)));
        assert_eq!(decided(&mut pool, now + SECOND), "connect a");
    }

    #[test]
    fn a_slot_is_refilled_only_after_both_the_exit_and_the_verdict() {
        let (mut pool, now) = started(2);
        pool.exited(0);
        assert_eq!(decided(&mut pool, now), "");
        assert_eq!(pool.lost(0, now), Some(Duration::ZERO));
        assert_eq!(decided(&mut pool, now), "start 2 at a0");

        assert_eq!(pool.lost(2, now), Some(SECOND));
        assert_eq!(decided(&mut pool, now), "kill 2");
        assert_eq!(decided(&mut pool, now + SECOND), "");
        pool.exited(2);
        assert_eq!(decided(&mut pool, now + SECOND), "start 3 at a0");
    }

    #[test]
    fn workers_whose_slots_vanish_are_dismissed_and_not_held_against_them() {
        let (mut pool, now) = started(2);
        offer(&mut pool, "a:1");
        assert_eq!(decided(&mut pool, now), "dismiss 1");
        offer(&mut pool, "b");
        assert_eq!(decided(&mut pool, now), "dismiss 0, connect b");
        assert_eq!([pool.left(0, now), pool.left(1, now)], [None, None]);
        pool.exited(0);
        assert_eq!((decided(&mut pool, now).as_str(), pool.next_deadline(now)), ("", Some(now + TIME_TO_GO)));
        assert_eq!(decided(&mut pool, now + TIME_TO_GO), "kill 1");
        pool.exited(1);
        assert_eq!(decided(&mut pool, now + TIME_TO_GO), "disconnect a");
        assert_eq!(pool.disconnected("a", now + TIME_TO_GO), None);
    }

    #[test]
    fn a_closed_pool_only_kills() {
        let (mut pool, now) = started(9);
        pool.close();
        offer(&mut pool, "b");
        assert_eq!((pool.lost(0, now), decided(&mut pool, now).as_str()), (None, "kill 0"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..<_>::default() })]

        #[test]
        fn no_slot_is_shared_and_the_pool_fills_up_once_the_faults_stop(
            max in 1..6_usize, faults in prop::collection::vec((0..6, 0..27_usize), 0..60)
        ) {
            let (mut pool, mut now) = (Pool::new(1, max, Backoff::default()), Instant::now());
            let (mut places, mut links, mut slots) = (BTreeMap::new(), HashMap::<String, _>::new(), [0; 3]);
            for (kind, it) in faults.into_iter().chain([(6, 0); 5]) {
                let (host, worker) = (["a", "b", "c"][it % 3], places.keys().copied().nth(it % 4));
                match (kind, worker) {
                    (0, _) => {
                        slots = [it % 3, it / 3 % 3, it / 9];
                        offer(&mut pool, &format!("a:{},b:{},c:{}", slots[0], slots[1], slots[2]));
                    }
                    (1, _) if links.remove(host).is_some() => {
                        pool.disconnected(host, now);
                        places.iter().filter(|(_, (own, _))| own == host).for_each(|(&it, _)| pool.exited(it));
                        places.retain(|_, (own, _)| own != host);
                    }
                    (2, Some(worker)) => _ = pool.lost(worker, now),
                    (3, Some(worker)) => _ = (places.remove(&worker), pool.exited(worker)),
                    (4, _) if links.contains_key(host) => pool.connected(host, now),
                    // All that is outstanding is answered, and all waits pass.
                    (6, _) => {
                        for (host, _) in links.extract_if(|_, is_wanted: &mut bool| !*is_wanted) {
                            pool.disconnected(&host, now);
                        }
                        links.keys().for_each(|host: &String| pool.connected(host, now));
                        let is_over = |it: &Occupant| !it.is_running || it.standing != Standing::Member;
                        let over: Vec<_> = pool.workers.iter().filter(|it| is_over(it.1)).map(|it| *it.0).collect();
                        for worker in over {
                            _ = (places.remove(&worker), pool.exited(worker), pool.lost(worker, now));
                        }
                        now += 99 * SECOND;
                    }
                    _ => now += SECOND,
                }
                for action in pool.decide(now) {
                    match action {
                        Action::Connect(host) => prop_assert_eq!(links.insert(host, true), None),
                        Action::Disconnect(host) => prop_assert_eq!(links.insert(host, false), Some(true)),
                        Action::Start { worker, host, slot, .. } => {
                            prop_assert_eq!(links.get(&host), Some(&true));
                            prop_assert!(!places.values().any(|place| *place == (host.clone(), slot)));
                            prop_assert_eq!(places.insert(worker, (host, slot)), None);
                        }
                        Action::Dismiss(_) | Action::Kill(_) => {}
                    }
                }
            }
            prop_assert_eq!(places.len(), max.min(slots.iter().sum()));
        }
    }
}
