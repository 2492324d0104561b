//! The service where ranks meet: it waits for a hello from each, then sends all of them the roster.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::PollFd;
use serde::{Deserialize, Serialize};

use crate::config::{Config, Token};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::job::roster::Member;
use crate::net::{Framed, Lobby, Pass, Socket, listen};
use crate::os::{self, Wakeup, readable};
use crate::rank::{MAX_RANKS, Rank, RankSet};

/// A longer one could overflow an `Instant`.
pub(crate) const LONGEST_WAIT: Duration = Duration::from_secs(1 << 32);

#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    pub size: usize,
    /// The lowest number that this process has not yet used for a generation.
    pub generation: u64,
    pub settings: Vec<(String, String)>,
    /// How much longer this rank will wait.
    pub patience: Duration,
    pub member: Member,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Welcome {
    pub id: [u8; 32],
    pub generation: u64,
    pub members: Vec<Member>,
}

impl Welcome {
    /// Checks that this is a job in which there is a rank `rank`.
    pub fn check(&self, rank: Rank) -> Result<()> {
        let size = self.members.len();
        if !(rank.index() + 1..=MAX_RANKS).contains(&size) {
            return Err(Error::startup(format!("{rank} was sent the roster of a job of {size} ranks")));
        }
        Ok(())
    }
}

pub(super) fn check_size(size: usize) -> Result<()> {
    match size {
        1..=MAX_RANKS => Ok(()),
        _ => Err(Error::misuse(format!("a job has from 1 to {MAX_RANKS} ranks, not {size}"))),
    }
}

/// What rank 0 gives ranks that have no address and token from their launcher.
#[derive(Serialize, Deserialize)]
pub(super) struct Invitation {
    pub address: SocketAddr,
    pub token: String,
}

/// Where they get it.
pub(super) enum Inviter {
    /// A Unix socket, for processes of the same user.
    Local(Socket),
    /// For those whose public keys it knows.
    Remote(Lobby),
}

impl Inviter {
    fn wakers(&self) -> Vec<PollFd<'_>> {
        match self {
            Self::Local(socket) => vec![readable(socket)],
            Self::Remote(lobby) => lobby.wakers().collect(),
        }
    }

    fn invite(&mut self, invitation: &Invitation, now: Instant) {
        match self {
            Self::Local(socket) => std::iter::from_fn(|| socket.accept().ok())
                .filter(Socket::peer_is_same_user)
                .for_each(|caller| Framed::new(caller).send(invitation)),
            Self::Remote(lobby) => {
                lobby.advance(now).into_iter().for_each(|((), link)| lobby.dismiss(link, invitation))
            }
        }
    }

    fn is_starved(&self) -> bool {
        matches!(self, Self::Remote(lobby) if lobby.gate.is_starved())
    }
}

/// Where the ranks of a job find each other, for programs that start ranks themselves. It serves until it is dropped.
///
/// ```
/// use sirtaki::{Communicator, Config, Op, Rendezvous};
///
/// let rendezvous = Rendezvous::bind(([127, 0, 0, 1], 0).into(), 3)?;
/// std::thread::scope(|scope| {
///     for rank in 0..3 {
///         let config = rendezvous.configure(rank, Config::default());
///         scope.spawn(move || {
///             let mut values = [rank as i32];
///             Communicator::new(config).unwrap().allreduce(&mut values, Op::Sum).unwrap();
///             assert_eq!(values, [3]);
///         });
///     }
/// });
/// # Ok::<(), sirtaki::Error>(())
/// ```
#[derive(Debug)]
pub struct Rendezvous {
    address: SocketAddr,
    size: usize,
    token: Token,
    control: Arc<Control>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Debug)]
struct Control {
    exited: Mutex<RankSet>,
    stop: AtomicBool,
    changed: Wakeup,
}

impl Control {
    fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self { exited: Mutex::default(), stop: false.into(), changed: Wakeup::new()? }))
    }
}

impl Rendezvous {
    /// Listens at `address` for a job of `size` ranks, with a new token. Port 0 takes any free port, and
    /// `[::]` stands for all addresses of this machine, whether or not it has IPv6.
    pub fn bind(address: SocketAddr, size: usize) -> Result<Self> {
        check_size(size)?;
        Self::serve(listen(address)?, None, size, Token::generate()?)
    }

    pub(super) fn serve(
        (listener, address): (Socket, SocketAddr),
        inviter: Option<Inviter>,
        size: usize,
        token: Token,
    ) -> Result<Self> {
        let control = Control::new()?;
        let service = Service {
            lobby: Lobby::new(listener, Pass::for_rendezvous(&token)),
            inviter: inviter.map(|inviter| (inviter, Invitation { address, token: token.expose().to_owned() })),
            size,
            control: control.clone(),
            waiting: Vec::new(),
        };
        let thread = Some(os::spawn("sirtaki-rendezvous", move || service.run())?);
        Ok(Self { address, size, token, control, thread })
    }

    /// Stands for a service in another process.
    pub(super) fn elsewhere(Invitation { address, token }: Invitation, size: usize) -> Result<Self> {
        Ok(Self { address, size, token: Token::new(token), control: Control::new()?, thread: None })
    }

    #[cfg(feature = "mpi")]
    pub(super) fn invitation(&self) -> Invitation {
        Invitation { address: self.address, token: self.token.expose().to_owned() }
    }

    /// Where the service listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The environment variables that make a process rank `rank` of this job. One of them is the secret token.
    pub fn variables(&self, rank: usize) -> Vec<(&'static str, String)> {
        vec![
            ("SIRTAKI_RANK", rank.to_string()),
            ("SIRTAKI_SIZE", self.size.to_string()),
            ("SIRTAKI_RENDEZVOUS", self.address.to_string()),
            ("SIRTAKI_RENDEZVOUS_HOSTED", "1".to_owned()),
            ("SIRTAKI_TOKEN", self.token.expose().to_owned()),
        ]
    }

    /// What [`variables`](Self::variables) does, for a rank in this process.
    pub fn configure(&self, rank: usize, config: Config) -> Config {
        let (rendezvous, token) = (Some(self.address.to_string()), Some(self.token.clone()));
        Config {
            rank: Some(rank),
            size: Some(self.size),
            rendezvous,
            rendezvous_hosted: true,
            token,
            master: None,
            ..config
        }
    }

    /// Says that the process of `rank` has ended, so that no other waits for it to arrive.
    pub fn report_exit(&self, rank: usize) {
        self.control.exited.lock().add(&RankSet::one(Rank::new(rank.min(self.size))));
        self.control.changed.set();
    }
}

impl Drop for Rendezvous {
    fn drop(&mut self) {
        self.control.stop.store(true, SeqCst);
        self.control.changed.set();
        _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Guest {
    link: Framed,
    hello: Hello,
    deadline: Instant,
}

struct Service {
    lobby: Lobby,
    inviter: Option<(Inviter, Invitation)>,
    size: usize,
    control: Arc<Control>,
    /// Once these have their answer, the service starts on the next generation.
    waiting: Vec<Guest>,
}

impl Service {
    fn run(mut self) {
        while !self.control.stop.load(SeqCst) {
            let mut wakers: Vec<_> = self.lobby.wakers().chain(self.waiting.iter().map(|it| it.link.waker())).collect();
            wakers.extend(
                self.inviter.iter().flat_map(|(inviter, _)| inviter.wakers()).chain([readable(&self.control.changed)]),
            );
            os::poll_until(&mut wakers, self.waiting.iter().map(|guest| guest.deadline).min());
            self.control.changed.clear();
            if let Some(reply) = self.receive().and_then(|()| self.decide()).transpose() {
                self.waiting.drain(..).for_each(|guest| self.lobby.dismiss(guest.link, &reply));
            }
        }
        self.lobby.close().finish();
    }

    fn receive(&mut self) -> Result<()> {
        let now = Instant::now();
        if let Some((inviter, invitation)) = &mut self.inviter {
            inviter.invite(invitation, now);
        }
        let guest = |(hello, link): (Hello, _)| Guest { link, deadline: now + hello.patience.min(LONGEST_WAIT), hello };
        self.waiting.extend(self.lobby.advance(now).into_iter().map(guest));
        if self.lobby.gate.is_starved() || self.inviter.as_ref().is_some_and(|(inviter, _)| inviter.is_starved()) {
            self.control.changed.set();
            std::thread::sleep(Duration::from_millis(10));
            return Err(Error::startup(
                "the rendezvous has too many open files to accept all ranks; raise `ulimit -n`",
            ));
        }
        Ok(())
    }

    /// The roster if everyone is here, or the reason why there will be none.
    fn decide(&mut self) -> Result<Option<Welcome>> {
        self.waiting.sort_by_key(|guest| guest.hello.member.origin);
        for Guest { link, hello: Hello { size, member, .. }, .. } in &mut self.waiting {
            if *size != self.size || member.origin.index() >= self.size {
                let problem = format!("{} expects {size} ranks, but the job has {}", member.describe(), self.size);
                return Err(Error::config(problem));
            } else if link.recv::<()>().is_err() {
                let problem = format!("{} died while the job was starting", member.describe());
                return Err(Error::new(ErrorKind::PeerLost, problem).blaming(member.origin));
            }
        }
        let members = || self.waiting.iter().map(|guest| &guest.hello.member);
        if let Some((one, other)) = members().zip(members().skip(1)).find(|(one, other)| one.origin == other.origin) {
            return Err(Error::config(format!(
                "two processes have one rank: {} and {}",
                one.describe(),
                other.describe()
            )));
        }
        let missing = RankSet::all(self.size).without(&members().map(|member| member.origin).collect());
        if let Some(rank) = missing.intersection(&self.control.exited.lock()).first() {
            return Err(Error::new(ErrorKind::PeerLost, format!("{rank} exited without joining the job")).blaming(rank));
        } else if missing.is_empty() {
            return self.welcome().map(Some);
        } else if self.waiting.iter().any(|guest| guest.deadline <= Instant::now()) {
            let advice = "raise SIRTAKI_START_TIMEOUT if it only takes long to start";
            return Err(Error::startup(format!("{missing} did not join the job in time; {advice}")));
        }
        Ok(None)
    }

    fn welcome(&self) -> Result<Welcome> {
        let first = &self.waiting[0].hello;
        let describe = |hello: &Hello| hello.member.describe();
        for Guest { hello, .. } in &self.waiting {
            difference((&first.settings, &describe(first)), (&hello.settings, &describe(hello))).map_or(Ok(()), Err)?;
        }
        let mut members: Vec<_> = self.waiting.iter().map(|guest| guest.hello.member.clone()).collect();
        fill_in_addresses(&mut members, self.waiting.iter().map(|guest| &guest.link));
        let generation = self.waiting.iter().map(|guest| guest.hello.generation).max().unwrap_or(0);
        Ok(Welcome { id: os::random().or_could_not("make a job id")?, generation, members })
    }
}

/// The error if two ranks' settings differ. Each comes with a description of its rank.
pub(crate) fn difference(first: (&[(String, String)], &str), second: (&[(String, String)], &str)) -> Option<Error> {
    let ((name, one), (_, other)) = first.0.iter().zip(second.0).find(|(one, other)| one != other)?;
    Some(Error::config(format!("{name} differs: {one} on {}, {other} on {}", first.1, second.1)))
}

/// A rank that came over loopback does not know how others reach this machine, but the `links` of those others show it.
pub(crate) fn fill_in_addresses<'a>(members: &mut [Member], links: impl Iterator<Item = &'a Framed>) {
    let mut reached_at = links.filter_map(|link| Some(link.socket.address().ok()?.ip())).filter(|ip| !ip.is_loopback());
    let mut here = None;
    for member in members.iter_mut().filter(|member| member.address.ip().is_unspecified()) {
        member
            .address
            .set_ip(*here.get_or_insert_with(|| reached_at.next().unwrap_or(IpAddr::V4(Ipv4Addr::LOCALHOST))));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz;
    use crate::job::Roster;
    use crate::net::{Interrupt, dial};

    #[test]
    fn every_hello_gets_an_answer_however_damaged() {
        let service = Rendezvous::bind((Ipv4Addr::LOCALHOST, 0).into(), 1).unwrap();
        let (address, pass) = (service.address.to_string(), Pass::for_rendezvous(&service.token));
        let (settings, member) = (vec![("a".into(), "b".into())], Member::for_test(0, 0));
        let valid = Hello { size: 1, generation: 0, settings, patience: Duration::from_secs(5), member };
        let (deadline, never) = (Instant::now() + Duration::from_secs(60), &mut || false);
        let interrupt = &mut Interrupt::new(never);
        for hello in fuzz::messages(&[valid], 600) {
            let mut link = dial(&address, &pass, deadline, interrupt).unwrap();
            link.send(&hello);
            let reply: Result<Welcome> = interrupt.wait(&mut link, deadline, Framed::recv).unwrap();
            assert_eq!(reply.is_ok(), hello.size == 1 && hello.member.origin == Rank(0));
        }
    }

    #[test]
    fn a_damaged_welcome_is_refused_or_has_a_place_for_the_rank() {
        let members = vec![Member::for_test(0, 0), Member::for_test(1, 1)];
        let valid = [Ok(Welcome { id: [0; 32], generation: 1, members }), Err(Error::startup("no"))];
        let (usable, refused): (Vec<_>, Vec<_>) =
            fuzz::messages(&valid, 4000).into_iter().flatten().partition(|it| it.check(Rank(1)).is_ok());
        assert!(!usable.is_empty() && !refused.is_empty());
        for Welcome { id, generation, members } in usable {
            let roster = Roster::new(id, generation, members);
            assert_eq!(roster.topology(Rank(1)).rank, 1);
            assert!(!roster.describe(&RankSet::all(roster.size())).is_empty());
        }
    }
}
