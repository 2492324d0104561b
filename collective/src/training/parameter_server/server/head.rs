//! The leader's links to the other servers, to observers and to the workers' heartbeats.

use std::collections::BTreeMap;
use std::io;
use std::time::Instant;

use super::peer::Peer;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::training::parameter_server::Event;
use crate::training::parameter_server::cluster::{Cluster, KEEP_STATE, random_id};
use crate::training::parameter_server::leader::Leader;
use crate::training::parameter_server::message::{Holdings, Identity, News, Order, Report, Session};

pub(super) struct Head {
    pub leader: Leader,
    cluster: Cluster,
    followers: BTreeMap<usize, (Peer, Holdings)>,
    /// Observers, and with its identity the heartbeat of each worker.
    watchers: Vec<(Peer, Option<Identity>)>,
    /// Workers that have joined before their heartbeat has called, and when.
    unheard: Vec<(Identity, Instant)>,
    linkage: Linkage,
    /// For observers that come later.
    resumptions: Vec<Event>,
    on_event: Box<dyn FnMut(Event) + Send>,
}

enum Linkage {
    Gathering,
    Serving,
    /// The term must end.
    Broken,
    /// All servers are here, but they do not have one model between them.
    Unfit(Error),
}

impl Head {
    pub fn new(leader: Leader, cluster: Cluster, on_event: Box<dyn FnMut(Event) + Send>) -> Self {
        let (followers, watchers, unheard, resumptions) = Default::default();
        Self { leader, cluster, followers, watchers, unheard, linkage: Linkage::Gathering, resumptions, on_event }
    }

    pub fn peers(&mut self) -> impl Iterator<Item = &mut Peer> {
        self.followers.values_mut().map(|(peer, _)| peer).chain(self.watchers.iter_mut().map(|(peer, _)| peer))
    }

    pub fn add_follower(&mut self, peer: Peer, holdings: Holdings) {
        let server = holdings.server;
        if !matches!(self.linkage, Linkage::Gathering) {
            // It calls again once the term has ended.
            self.lose_follower(server, "it has called anew");
        } else if (1..self.cluster.servers.len()).contains(&server) {
            self.followers.insert(server, (peer, holdings));
        }
    }

    pub fn add_worker(&mut self, session: Session, worker: Identity, now: Instant) {
        self.unheard.push((worker.clone(), now));
        self.leader.join(session, worker, now);
    }

    pub fn add_watcher(&mut self, mut peer: Peer, worker: Option<Identity>) {
        if worker.is_none() {
            let history = self.resumptions.iter().cloned().chain(self.leader.history());
            history.for_each(|event| peer.link.send(&News::Event(event)));
        }
        self.watchers.push((peer, worker));
    }

    /// Whether any worker's heartbeat is still heard.
    pub fn has_pulse(&self) -> bool {
        self.watchers.iter().any(|(_, worker)| worker.is_some())
    }

    /// Why workers cannot be served.
    pub fn failure(&self) -> Option<&Error> {
        if let Linkage::Unfit(error) = &self.linkage { Some(error) } else { None }
    }

    pub fn hear_followers(&mut self, now: Instant) {
        let mut lost = Vec::new();
        for (&server, (peer, _)) in &mut self.followers {
            peer.beat(&Order::Beat, self.cluster.beat(), now);
            let cause = loop {
                match peer.recv(now) {
                    Ok(Some(Report::Held(session, verdict))) => self.leader.held(session, None, verdict, now),
                    Ok(Some(Report::Beat)) => {}
                    Ok(None) => {
                        break peer.is_silent(self.cluster.peer_timeout, now).then(|| io::ErrorKind::TimedOut.into());
                    }
                    Err(cause) => break Some(cause),
                }
            };
            lost.extend(cause.map(|cause| (server, cause)));
        }
        for (server, cause) in lost {
            self.followers.remove(&server);
            self.lose_follower(server, cause);
        }
    }

    fn lose_follower(&mut self, server: usize, cause: impl std::fmt::Display) {
        if matches!(self.linkage, Linkage::Serving | Linkage::Unfit(_)) {
            self.linkage = Linkage::Broken;
            self.tell(Event::Notice(format!("{} is lost: {cause}; waiting for it", self.cluster.describe(server))));
        }
    }

    /// Answers their beats, and gives the ids of the workers whose beats have stopped.
    pub fn hear_watchers(&mut self, is_connected: impl Fn(u64) -> bool, now: Instant) -> Vec<u64> {
        let (timeout, mut lost) = (self.cluster.peer_timeout, Vec::new());
        // A worker may freeze before its first beat.
        let is_heard = |id| self.watchers.iter().any(|(_, worker)| worker.as_ref().is_some_and(|it| it.id == id));
        self.unheard.retain(|(worker, _)| is_connected(worker.id) && !is_heard(worker.id));
        lost.extend(self.unheard.extract_if(.., |(_, since)| now >= *since + timeout).map(|(worker, _)| worker));
        self.watchers.retain_mut(|(peer, worker)| {
            loop {
                match peer.recv(now) {
                    Ok(Some(())) => peer.link.send(&News::Beat(self.leader.progress())),
                    Ok(None) if !peer.is_silent(timeout, now) => return true,
                    Ok(None) => break lost.extend(worker.take()),
                    Err(_) => break,
                }
            }
            false
        });
        let tell = |Identity { id, name, .. }| {
            let cause = format!("it has not answered for {timeout:?}; raise SIRTAKI_PEER_TIMEOUT if it is only paused");
            self.tell(Event::Lost { worker: name, cause });
            id
        };
        lost.into_iter().map(tell).collect()
    }

    /// Ends a broken term, and says whether there was one. The followers then call again.
    pub fn end_broken_term(&mut self) -> bool {
        let is_broken = matches!(self.linkage, Linkage::Broken);
        if is_broken {
            self.followers.clear();
            self.linkage = Linkage::Gathering;
        }
        is_broken
    }

    /// The order that begins a term, if all servers have just come together.
    pub fn begin_term(&mut self, own: Holdings) -> Result<Option<Order>> {
        if !matches!(self.linkage, Linkage::Gathering) || self.followers.len() + 1 < self.cluster.servers.len() {
            return Ok(None);
        }
        let all: Vec<_> = [own.clone()].into_iter().chain(self.followers.values().map(|(_, it)| it.clone())).collect();
        let furthest = all.iter().max_by_key(|it| it.step).unwrap_or(&own);
        let odd = all.iter().find(|it| it.model != furthest.model);
        if let Some(odd) = odd.filter(|_| furthest.step > 0) {
            let (server, other) = (self.cluster.describe(odd.server), furthest.server);
            let problem = match odd.model {
                Some(_) => format!("{server} has the checkpoints of another job than server {other}"),
                None => format!("{server} has started again without its state; {KEEP_STATE}"),
            };
            self.tell(Event::Notice(problem.clone()));
            self.linkage = Linkage::Unfit(Error::new(ErrorKind::Storage, problem));
            return Ok(None);
        }
        for &Holdings { server, step, lost, .. } in &all {
            let behind = own.step.saturating_sub(step);
            if let Some(lost) = lost {
                let event = Event::Resumed { server, step, lost: lost.max(behind) };
                self.resumptions.push(event.clone());
                // The leader has logged its own when it started.
                if server == 0 { self.tell_observers(&event) } else { self.tell(event) }
            } else if behind > 0 {
                self.tell(Event::Notice(format!("server {server} has missed {behind} updates")));
            }
        }
        self.linkage = Linkage::Serving;
        let model = own.model.filter(|_| odd.is_none());
        Ok(Some(Order::Begin(self.leader.begin(random_id().or_could_not("draw an id")?, model.is_some()), model)))
    }

    pub fn broadcast(&mut self, order: &Order) {
        self.followers.values_mut().for_each(|(peer, _)| peer.link.send(order));
    }

    pub fn tell(&mut self, event: Event) {
        self.tell_observers(&event);
        (self.on_event)(event);
    }

    fn tell_observers(&mut self, event: &Event) {
        let observers = self.watchers.iter_mut().filter(|(_, worker)| worker.is_none());
        observers.for_each(|(peer, _)| peer.link.send(&News::Event(event.clone())));
    }
}
