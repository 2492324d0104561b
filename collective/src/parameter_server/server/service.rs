//! A server's loop, which carries messages between its connections, its applier and the leader.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::applier::Applier;
use super::connection::Connection;
use super::control::Control;
use super::downlinks::{Downlinks, Ending};
use super::uplink::Uplink;
use crate::error::{Error, Result};
use crate::net::{LAST_WORDS, Lobby, Peer, SLICE};
use crate::os::{self, readable};
use crate::parameter_server::cluster::Cluster;
use crate::parameter_server::leader::{Offer, Output};
use crate::parameter_server::message::{Caller, Hello, Order, PAGE_LEN, Reply, Report, Request, Run, Session};
use crate::parameter_server::store::Payload;

pub(super) enum Role {
    Leader(Box<Downlinks>),
    Follower(Box<Uplink>),
}

pub(super) struct Service {
    lobby: Lobby,
    cluster: Cluster,
    applier: Applier,
    role: Role,
    control: Arc<Control>,
    workers: BTreeMap<Session, Connection>,
    /// When a worker was last connected.
    last_served: Instant,
    /// Whether it has been asked to stop, or the job is over.
    is_stopping: bool,
}

impl Service {
    pub fn new(lobby: Lobby, cluster: Cluster, applier: Applier, role: Role, control: Arc<Control>) -> Self {
        let (workers, is_stopping) = Default::default();
        Self { lobby, cluster, applier, role, control, workers, last_served: Instant::now(), is_stopping }
    }

    pub fn run(mut self) -> Result<()> {
        let mut outcome = Ok(());
        while outcome.is_ok() && !self.may_stop() && !self.control.is_dropped.load(SeqCst) {
            outcome = self.turn();
        }
        let Self { mut applier, role, control, lobby, workers, .. } = self;
        let (mut linger, ()) = (lobby.close(), drop(workers));
        let (record, peers) = match role {
            Role::Leader(mut downlinks) => {
                downlinks.resume(applier.take_resumed());
                (Some(Box::new(downlinks.leader.record())), downlinks.into_peers())
            }
            Role::Follower(uplink) => (None, Vec::from_iter(uplink.peer)),
        };
        outcome?;
        if control.is_dropped.load(SeqCst) {
            drop((peers, linger));
            return applier.wait_for_writer();
        }
        peers.into_iter().for_each(|peer| linger.add(peer.link, LAST_WORDS));
        let outcome = applier.close(record);
        linger.finish();
        outcome
    }

    /// A term ends first, so that all servers stop at one step. The leader stays until the others have heard of that.
    fn may_stop(&self) -> bool {
        let is_heard = if let Role::Leader(downlinks) = &self.role { downlinks.are_followers_idle() } else { true };
        self.is_stopping && !self.applier.is_in_term() && is_heard
    }

    fn turn(&mut self) -> Result<()> {
        let (has_callers, now) = (self.wait(), Instant::now());
        if has_callers {
            self.greet(now);
        }
        if self.control.is_dropped.load(SeqCst) {
            return Ok(());
        }
        self.is_stopping |= self.control.is_stopping.load(SeqCst);
        self.hear_servers(now)?;
        self.hear_workers(now);
        self.lead(now)?;

        self.answer();
        self.applier.work()?;
        self.answer();
        let broken = self
            .workers
            .iter_mut()
            .filter_map(|(&session, connection)| connection.send(&self.applier, now).is_err().then_some(session));
        broken.collect::<Vec<_>>().into_iter().for_each(|session| self.close(session));
        Ok(())
    }

    /// Marks the links that are idle, and says whether the lobby needs a look.
    fn wait(&mut self) -> bool {
        let peers: Vec<_> = match &mut self.role {
            Role::Leader(downlinks) => downlinks.peers().collect(),
            Role::Follower(uplink) => uplink.peer.iter_mut().collect(),
        };
        let mut wakers: Vec<_> = self.lobby.wakers().collect();
        let lobby_len = wakers.len();
        wakers.extend([readable(&self.control.wake)].into_iter().chain(self.workers.values().map(Connection::waker)));
        wakers.extend(peers.iter().map(|peer| peer.link.waker()));
        let has_work = self.applier.is_busy() || self.workers.values().any(|it| it.peer.link.socket.has_unread());
        os::poll(&mut wakers, Some(if has_work { Duration::ZERO } else { SLICE.min(self.cluster.beat()) }));

        let idle: Vec<_> = wakers.iter().map(|waker| waker.revents().is_empty()).collect();
        let peers = self.workers.values_mut().map(|it| &mut it.peer).chain(peers);
        peers
            .zip(&idle[lobby_len + 1..])
            .for_each(|(peer, &is_idle)| peer.link.is_idle = is_idle && !peer.link.socket.has_unread());
        if !idle[lobby_len] {
            self.control.wake.clear();
        }
        idle[..lobby_len].contains(&false) || self.lobby.is_busy()
    }

    fn greet(&mut self, now: Instant) {
        for (Hello { callee, caller }, link) in self.lobby.advance(now) {
            if callee != self.applier.place {
                let ((index, servers), (theirs, their_servers)) = (self.applier.place, callee);
                let error = Error::config(format!(
                    "server {index} of {servers} was called as server {theirs} of {their_servers}; \
                     SIRTAKI_SERVERS must list the same servers everywhere"
                ));
                match caller {
                    Caller::Worker(..) => self.lobby.dismiss(link, &Reply::Failed(error)),
                    Caller::Follower(_) => self.lobby.dismiss(link, &Order::Refused(error)),
                    Caller::Observer | Caller::Pulse(_) => {}
                }
            } else if link.socket.keep_alive(self.cluster.peer_timeout).is_ok() {
                let peer = Peer::new(link, self.cluster.peer_timeout, now);
                match (caller, &mut self.role) {
                    (Caller::Worker(session, who), _) => _ = self.workers.insert(session, Connection::new(peer, who)),
                    (Caller::Follower(server), Role::Leader(downlinks)) => downlinks.add_follower(peer, server),
                    (Caller::Observer, Role::Leader(downlinks)) => downlinks.add_watcher(peer, None),
                    (Caller::Pulse(who), Role::Leader(downlinks)) => downlinks.add_watcher(peer, Some(who)),
                    (_, Role::Follower(_)) => {}
                }
            }
        }
        self.lobby.gate.warn_if_starved(|| "this server");
    }

    fn hear_servers(&mut self, now: Instant) -> Result<()> {
        let saved = self.applier.take_saved();
        let resumed = self.applier.take_resumed();
        match &mut self.role {
            Role::Leader(downlinks) => {
                downlinks.resume(resumed);
                saved.into_iter().for_each(|(id, outcome)| downlinks.saved(id, outcome));
                downlinks.hear_followers(now);
                let lost = downlinks.hear_watchers(|id| self.workers.values().any(|it| it.identity.id == id), now);
                let sessions = self.workers.iter().filter(|(_, it)| lost.contains(&it.identity.id)).map(|(&it, _)| it);
                sessions.collect::<Vec<_>>().into_iter().for_each(|session| self.close(session));
                self.change_term()?;
            }
            Role::Follower(uplink) => {
                if !self.is_stopping {
                    uplink.connect(now)?;
                }
                saved.into_iter().for_each(|(id, outcome)| uplink.send(&Report::Saved(id, outcome)));
                while let Some(order) = uplink.next_order(now).transpose() {
                    match order.unwrap_or(Order::Suspend) {
                        Order::Refused(error) => return Err(error),
                        Order::End => self.is_stopping = true,
                        order => obey(order, &mut self.applier, &mut self.workers)?,
                    }
                }
                match self.is_stopping {
                    true => uplink.ask_to_stop(),
                    false => uplink.report_holdings(|| self.applier.holdings()),
                }
            }
        }
        Ok(())
    }

    /// Has the leader end a term that must end, or bring the servers nearer to the next.
    fn change_term(&mut self) -> Result<()> {
        let Role::Leader(downlinks) = &mut self.role else { return Ok(()) };
        if let Some(ending) = downlinks.ending(self.is_stopping) {
            if ending == Ending::InGoodOrder {
                downlinks.leader.write_checkpoint();
            }
            pass_on(downlinks, &mut self.applier, &mut self.workers)?;
            downlinks.end_term();
            self.applier.suspend();
            std::mem::take(&mut self.workers).into_keys().for_each(|session| downlinks.leader.leave(session));
            // The workers have not gone, and nobody is left to take an order.
            downlinks.leader.take_outputs();
        } else if !self.is_stopping
            && let Some(order) = downlinks.gather(|| self.applier.holdings())?
        {
            self.applier.obey(order)?;
        }
        Ok(())
    }

    fn hear_workers(&mut self, now: Instant) {
        let mut broken = Vec::new();
        for (&session, connection) in &mut self.workers {
            if !connection.is_welcome {
                let run =
                    if let Role::Leader(downlinks) = &self.role { downlinks.leader.run() } else { Run::default() };
                if let Some(welcome) = self.applier.welcome(run) {
                    connection.peer.link.send(&welcome);
                    connection.is_welcome = true;
                    if let Role::Leader(downlinks) = &mut self.role {
                        downlinks.add_worker(session, connection.identity.clone(), now);
                    }
                } else if let Role::Leader(downlinks) = &self.role
                    && let Some(error) = downlinks.failure()
                {
                    connection.peer.link.send(&Reply::Failed(error.clone()));
                    broken.push(session);
                }
            }
            let outcome = connection.receive(&mut self.applier).and_then(|request| {
                let Some((request, payload)) = request else { return Ok(()) };
                serve(session, connection, request, payload, &mut self.applier, &mut self.role, now)
            });
            if let Err(error) = outcome {
                if error.kind() == io::ErrorKind::Other {
                    os::warn(format_args!("a request of {} is refused: {error}", connection.identity.name));
                }
                broken.push(session);
            }
        }
        broken.into_iter().for_each(|session| self.close(session));
    }

    /// Has the leader decide, and passes on its decisions.
    fn lead(&mut self, now: Instant) -> Result<()> {
        let Role::Leader(downlinks) = &mut self.role else { return Ok(()) };
        downlinks.leader.advance(now);
        pass_on(downlinks, &mut self.applier, &mut self.workers)?;
        // A worker that has finished may be between two sessions, with the result still to fetch.
        if !self.workers.is_empty() || downlinks.has_pulse() {
            self.last_served = now;
        }
        let idle = now.saturating_duration_since(self.last_served);
        if !self.is_stopping
            && idle >= self.cluster.beat()
            && downlinks.leader.is_over(idle >= self.cluster.start_timeout)
        {
            downlinks.end_job();
            self.is_stopping = true;
        }
        Ok(())
    }

    fn answer(&mut self) {
        while let Some((session, reply)) = self.applier.next_reply() {
            self.workers.entry(session).and_modify(|connection| connection.reply(&reply, &self.applier));
        }
    }

    fn close(&mut self, session: Session) {
        self.workers.remove(&session);
        if let Role::Leader(downlinks) = &mut self.role {
            downlinks.leader.leave(session);
        }
    }
}

/// Carries out what the leader has decided.
fn pass_on(
    downlinks: &mut Downlinks,
    applier: &mut Applier,
    workers: &mut BTreeMap<Session, Connection>,
) -> Result<()> {
    let mut outputs = downlinks.take_outputs();
    while let Some(output) = outputs.pop_front() {
        match output {
            Output::Order(order) => {
                downlinks.broadcast(&order);
                obey(order, applier, workers)?;
            }
            Output::Checkpoint(record) => {
                let save = downlinks.saves.order(applier.label());
                downlinks.broadcast(&Order::Checkpoint(save.clone()));
                applier.checkpoint(save, Some(record));
            }
            Output::Reply(session, reply) => _ = workers.entry(session).and_modify(|it| it.reply(&reply, applier)),
            Output::Event(event) => downlinks.tell(event),
            Output::OnceSaved(output) => {
                downlinks.saves.defer(*output).into_iter().for_each(|it| outputs.push_front(it))
            }
        }
    }
    Ok(())
}

fn obey(order: Order, applier: &mut Applier, workers: &mut BTreeMap<Session, Connection>) -> Result<()> {
    match &order {
        Order::Forget(session) => _ = workers.remove(session),
        Order::Suspend => workers.retain(|_, connection| !connection.is_welcome),
        _ => {}
    }
    applier.obey(order)
}

fn serve(
    session: Session,
    connection: &mut Connection,
    request: Request,
    payload: Payload,
    applier: &mut Applier,
    role: &mut Role,
    now: Instant,
) -> io::Result<()> {
    let held = |role: &mut Role, offer, verdict| match role {
        Role::Leader(downlinks) => downlinks.leader.held(session, Some(offer), verdict, now),
        Role::Follower(uplink) => uplink.send(&Report::Held(session, verdict)),
    };
    match (request, role) {
        (Request::Declare(model), role) => {
            applier.hold_model(session, model.clone(), payload);
            held(role, Offer::Model(model), Ok(()));
        }
        (Request::Push(header, contents), role) => {
            held(role, Offer::Push(header), applier.hold_push(session, contents, payload));
        }
        (Request::Load(taking, contents), role) => {
            held(role, Offer::Rows(taking), applier.hold_push(session, contents, payload));
        }
        (Request::NotFinite(name), role) => held(role, Offer::NotFinite(name), Ok(())),
        (Request::Pull(least), _) => applier.pull(session, least),
        (Request::Ids { table, from }, _) => {
            let (ids, _) = applier.table(table).map_err(io::Error::other)?.contents();
            connection.reply(&Reply::Ids(ids.iter().skip(from).take(PAGE_LEN).copied().collect()), applier);
        }
        (Request::Lookup { table, .. }, _) => {
            connection.reply_with_rows(applier.table(table).map_err(io::Error::other)?, &payload.ids);
        }
        (Request::NextTask { batch_len, basis }, Role::Leader(downlinks)) => {
            downlinks.leader.ask(session, batch_len, basis, now)
        }
        (Request::Report(metrics), Role::Leader(downlinks)) => downlinks.leader.report(session, metrics, now),
        (Request::Finish, Role::Leader(downlinks)) => downlinks.leader.finish(session, now),
        (Request::Save, Role::Leader(downlinks)) => downlinks.leader.save(session),
        (_, Role::Follower(_)) => return Err(io::Error::other("only server 0 has tasks")),
    }
    Ok(())
}
