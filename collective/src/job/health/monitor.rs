//! The thread that owns a rank's listener and health links. It touches no tensor, so it never waits behind data.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crossbeam::channel::Sender;

use super::connector::{Connector, starved};
use super::postmortem::Postmortem;
use super::{Action, Health, Message, unreachable};
use crate::job::Position;
use crate::job::activity::Site;
use crate::job::inspection::Reception;
use crate::job::purpose::Purpose;
use crate::job::state::JobState;
use crate::job::traffic::Motion;
use crate::net::{Framed, Gate, Linger, Socket};
use crate::os::{self, readable};
use crate::rank::Rank;

/// How long a failed job spends on telling its neighbours why.
const LAST_WORDS: Duration = Duration::from_millis(200);

struct HealthLink {
    peer: Rank,
    /// A parent dials its children, since a child cannot leave before it has heard from its parent. `None` until then.
    connection: Option<Framed>,
    unsent: VecDeque<Message>,
    /// How many operations the history had when the peer last got it.
    told: u64,
}

impl HealthLink {
    /// Sends as far as possible.
    fn flush(&mut self) -> Option<&mut Framed> {
        let link = self.connection.as_mut()?;
        self.unsent.drain(..).for_each(|message| link.send(&message));
        Some(link)
    }
}

pub(crate) struct Monitor {
    state: Arc<JobState>,
    gate: Gate,
    connector: Connector,
    health: Health,
    view: u32,
    links: Vec<HealthLink>,
    /// Calls from this rank's parents in views that it has not reached.
    early: Vec<(u32, Socket)>,
    /// Links of past views.
    closing: Linger,
    /// Dropped once the first view's links are open.
    starting: Option<Sender<()>>,
    postmortem: Postmortem,
    reception: Reception,
    /// Before this, a stall is the one that has been shown already.
    next_stall: Instant,
    has_ended: bool,
}

impl Monitor {
    pub fn new(state: Arc<JobState>, listener: Socket, reception: Reception, starting: Sender<()>) -> Self {
        let health = Health::new(state.roster.clone(), state.rank, state.config.peer_timeout, Instant::now());
        let gate = Gate::new(listener, state.pass.at(state.rank));
        let (links, early, closing) = Default::default();
        Self {
            connector: Connector::new(state.clone()),
            state,
            gate,
            health,
            view: 0,
            links,
            early,
            closing,
            starting: Some(starting),
            postmortem: Postmortem::default(),
            reception,
            next_stall: Instant::now(),
            has_ended: false,
        }
    }

    pub fn run(mut self) {
        loop {
            self.state.wake_monitor.clear();
            self.admit();
            if let Err(error) = self.state.check().and_then(|()| self.connector.advance(Instant::now())) {
                self.health.fail(error);
            }
            if let Some(&calls) = self.state.goodbye.get() {
                self.health.leave(calls, Instant::now());
            }
            self.exchange();
            let patience = 2 * self.state.config.stall_timeout;
            // A subset cannot tell whether a wait in another job is for outsiders.
            let is_telling = |site: &Site| self.state.is_whole || site.job == self.state.roster.tag();
            let stuck_in = self.state.activity.stuck_for(patience).filter(is_telling);
            self.health.tick(Instant::now(), stuck_in, self.motion());
            self.exchange();

            let now = Instant::now();
            self.closing.advance(now);
            if self.state.has_stalled.swap(false, Relaxed) && now >= self.next_stall {
                self.open_postmortem(None);
            }
            self.postmortem.advance(&self.state);
            self.reception.advance(now);
            if self.has_ended && self.closing.deadline().or(self.postmortem.deadline()).is_none() {
                return;
            }
            self.starting
                .take_if(|_| self.links.iter().all(|link| link.connection.as_ref().is_some_and(Framed::is_open)));

            let links = self.links.iter().flat_map(|link| &link.connection).map(Framed::waker);
            let mut wakers: Vec<_> = self.gate.wakers().chain(links).chain(self.closing.wakers()).collect();
            wakers.extend(
                self.postmortem.wakers().chain(self.reception.wakers()).chain([readable(&self.state.wake_monitor)]),
            );
            wakers.extend(self.connector.wakers().filter(|_| !self.has_ended));
            let tick = (!self.has_ended).then(|| self.health.next_tick().min(self.connector.next_look()));
            let deadlines = [tick, self.closing.deadline(), self.postmortem.deadline(), self.reception.deadline()];
            os::poll_until(&mut wakers, deadlines.into_iter().flatten().min());
        }
    }

    fn motion(&self) -> Motion {
        let JobState { traffic, device, config, .. } = &*self.state;
        match traffic.motion() {
            // The connector's verdict will name the link.
            _ if self.connector.has_doubts() => Motion::Working,
            // NCCL shows no progress before a whole batch is done, however slow its links are.
            Motion::Waiting { since } if device.get().is_some() && since.elapsed() < config.start_timeout => {
                Motion::Working
            }
            motion => motion,
        }
    }

    fn open_postmortem(&mut self, blamed: Option<Rank>) {
        self.next_stall = Instant::now() + self.state.config.stall_timeout / 2;
        self.postmortem.open(&self.state, blamed);
    }

    fn admit(&mut self) {
        for (purpose, socket) in self.gate.admit() {
            match Purpose::decode(purpose) {
                Purpose::Health { view } => self.early.push((view, socket)),
                Purpose::Channel { id, from } => self.connector.deliver(id, from, Ok(socket)),
                Purpose::Timeline { number } => self.state.timeline.deliver(number, socket),
                Purpose::Inspection => self.reception.admit(socket),
                // One that comes too late for the last postmortem must not start another.
                Purpose::Postmortem if self.postmortem.deadline().is_none() && Instant::now() < self.next_stall => {}
                Purpose::Postmortem => {
                    // A rank that has joined is not told of a stall in any other way.
                    self.open_postmortem(None);
                    self.postmortem.admit(socket);
                }
            }
        }
        self.gate.warn_if_starved(|| self.state.roster.member(self.state.rank).describe());
    }

    /// Runs the state machine on all that has arrived. One message at a time, since each may replace the links.
    fn exchange(&mut self) {
        loop {
            while !self.health.actions.is_empty() {
                std::mem::take(&mut self.health.actions).into_iter().for_each(|action| self.perform(action));
            }
            if let Some(link) = self.links.iter_mut().find(|link| link.connection.is_none())
                && let Some(call) = self.early.iter().position(|(view, _)| *view == self.view)
            {
                link.connection = Some(Framed::new(self.early.swap_remove(call).1));
            }
            match self.links.iter_mut().find_map(|link| Some((link.peer, link.flush()?.recv().transpose()?))) {
                Some((peer, Ok(Message::History(column)))) => self.postmortem.hear(peer, column),
                Some((peer, Ok(message))) => self.health.receive(peer, message, Instant::now()),
                Some((peer, Err(cause))) => {
                    let me = self.state.roster.member(self.state.rank).describe();
                    self.health.lose(peer, &format!("was lost: {cause}, on its link to {me}"));
                }
                None => return,
            }
        }
    }

    fn perform(&mut self, action: Action) {
        match action {
            Action::Send(to, message) => {
                let Some(link) = self.links.iter_mut().find(|link| link.peer == to) else { return };
                let count = self.state.history.count();
                if matches!(message, Message::Heartbeat(_)) && std::mem::replace(&mut link.told, count) != count {
                    link.unsent.push_back(Message::History(self.state.history.column(false)));
                }
                link.unsent.push_back(message);
            }
            Action::Departed(goodbyes) => self.state.departed.lock().extend(goodbyes),
            Action::Link(view, position) => self.link(view, position),
            Action::End(error) => {
                self.has_ended = true;
                self.retire_links();
                if let Some(error) = error {
                    // A parent in a view that this rank never reached would otherwise blame it.
                    for (_, socket) in self.early.drain(..) {
                        Framed::new(socket).send(&Message::Failed(error.clone()));
                    }
                    self.open_postmortem(error.rank().map(Rank::new));
                    self.state.fail(error);
                    self.closing.hurry(LAST_WORDS);
                }
            }
        }
    }

    fn link(&mut self, view: u32, position: Position) {
        self.retire_links();
        self.view = view;
        let link = |peer, connection| HealthLink { peer, connection, unsent: VecDeque::new(), told: 0 };
        self.links.extend(position.parent.map(|parent| link(parent, None)));
        for (child, _) in position.children {
            let address = self.state.roster.member(child).address;
            match Framed::dial(address, &self.state.pass.at(child), Purpose::Health { view }.encode()) {
                Ok(dialing) => self.links.push(link(child, Some(dialing))),
                Err(cause) if os::lacks_descriptors(&cause) => self.health.fail(starved(&self.state, child, &cause)),
                Err(cause) => {
                    let cause = format!("{address}: {cause}");
                    self.health.fail(unreachable(&self.state.roster, self.state.rank, child, cause));
                }
            }
        }
    }

    fn retire_links(&mut self) {
        for mut link in self.links.drain(..) {
            link.flush();
            link.connection.into_iter().for_each(|it| self.closing.add(it, self.state.config.peer_timeout));
        }
    }
}
