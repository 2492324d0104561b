//! One rank's way to the rendezvous service, which rank 0 hosts unless the launcher does.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::launch::Launch;
use super::rendezvous::{Hello, Invitation, Inviter, Rendezvous, Welcome};
use crate::config::{Config, Token};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::job::roster::{Member, Roster};
use crate::net::{
    EVERYWHERE, Framed, Interrupt, Pass, Redial, Socket, dial, is_loopback, listen, listen_as, local_address,
};

/// Each call asks DNS, for thousands of ranks that may wait for half an hour.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// How long past its deadline a rank waits for the service to say who is missing.
const GRACE: Duration = Duration::from_secs(1);

/// How to get to the service.
pub(crate) enum Directions {
    /// `may_be_remote` is false if the address shows that every rank is on this machine.
    Address { address: String, token: Token, may_be_remote: bool, is_hosted: bool },
    /// Ask rank 0 at the Unix socket with this name.
    Invitation(String),
}

impl Directions {
    /// Finds them from what the launcher and the settings say. Rank 0 also starts the service, if it must.
    pub fn plan(launch: &Launch, config: &Config) -> Result<(Self, Option<Rendezvous>)> {
        let Launch { is_given, is_hosted, .. } = *launch;
        let hosts = launch.rank().index() == 0 && !is_hosted;
        if let Some(key) = launch.local_key.as_ref().filter(|_| !is_given && !is_hosted) {
            let name = format!("invitation {} {key}", rustix::process::geteuid().as_raw());
            let serve = || {
                let inviter = Socket::listen(&local_address(name.as_bytes()));
                let inviter = inviter.or_could_not(format_args!("claim the rendezvous of the job {key}"))?;
                Rendezvous::serve(
                    listen((Ipv4Addr::LOCALHOST, 0))?,
                    Some(Inviter::Local(inviter)),
                    launch.size,
                    Token::generate()?,
                )
            };
            let service = hosts.then(serve).transpose()?;
            return Ok((Self::Invitation(name), service));
        }

        let lacks = |what: &str| {
            let Launch { launcher, size, .. } = launch;
            let or_mpi = if launch.has_mpi { ", or build with the `mpi` feature" } else { "" };
            Error::config(format!("{launcher} started {size} ranks that may be on several hosts; set {what}{or_mpi}"))
        };
        const ADDRESS: &str = "SIRTAKI_RENDEZVOUS to the HOST:PORT where rank 0 is to listen";
        const TOKEN: &str = "SIRTAKI_TOKEN to one long secret on all ranks";
        let (address, token) = match (launch.address.clone(), config.token.clone()) {
            (Some(address), Some(token)) => (address, token),
            (None, Some(_)) => return Err(lacks(ADDRESS)),
            (Some(_), None) => return Err(lacks(TOKEN)),
            (None, None) => return Err(lacks(&format!("{ADDRESS} and {TOKEN}"))),
        };
        let may_be_remote = !is_loopback(&address);
        if !hosts {
            return Ok((Self::Address { address, token, may_be_remote, is_hosted }, None));
        }
        let service = Rendezvous::serve(listen_as(&address, None)?, None, launch.size, token.clone())?;
        let address = if may_be_remote { format!("127.0.0.1:{}", service.address().port()) } else { address };
        Ok((Self::Address { address, token, may_be_remote, is_hosted }, Some(service)))
    }
}

/// What a rank takes away from the rendezvous.
pub(crate) struct Admission {
    pub roster: Roster,
    pub token: Token,
    /// `None` in a job of one rank.
    pub listener: Option<Socket>,
}

static NEXT_GENERATION: AtomicU64 = AtomicU64::new(0);

/// The lowest number that this process has not yet used for a generation.
pub(crate) fn next_generation() -> u64 {
    NEXT_GENERATION.load(Relaxed)
}

impl Admission {
    /// `welcome` must have been [checked](Welcome::check).
    pub fn new(Welcome { id, generation, members }: Welcome, token: Token, listener: Socket) -> Self {
        NEXT_GENERATION.fetch_max(generation.saturating_add(1), Relaxed);
        Self { listener: (members.len() > 1).then_some(listener), roster: Roster::new(id, generation, members), token }
    }

    pub fn alone(member: Member) -> Self {
        let roster = Roster::new([0; 32], NEXT_GENERATION.fetch_add(1, Relaxed), vec![member]);
        Self { roster, token: Token::new(""), listener: None }
    }
}

/// Keeps trying until `deadline`, since rank 0 may not have started and its name may not resolve yet.
pub(crate) fn meet(
    directions: &Directions,
    member: &Member,
    size: usize,
    config: &Config,
    deadline: Instant,
    interrupt: &mut Interrupt,
) -> Result<Admission> {
    let (place, is_for_good) = match directions {
        Directions::Address { address, is_hosted, .. } => {
            (format!("the rendezvous at {address}"), *is_hosted && is_loopback(address))
        }
        Directions::Invitation(_) => ("rank 0 on this host".to_owned(), false),
    };
    let attempt = |interrupt: &mut Interrupt| attempt(directions, member, size, config, deadline, interrupt);
    keep_trying(&member.describe(), &place, is_for_good, config, deadline, interrupt, attempt)?
}

/// Repeats the `attempt` of `who` to reach `place`. See [`Redial`].
pub(crate) fn keep_trying<T>(
    who: &str,
    place: &str,
    is_for_good: bool,
    &Config { start_timeout, .. }: &Config,
    deadline: Instant,
    interrupt: &mut Interrupt,
    attempt: impl Fn(&mut Interrupt) -> io::Result<T>,
) -> Result<T> {
    let since = deadline - start_timeout;
    let redial = Redial { since, start_timeout, longest_pause: LONGEST_PAUSE, kind: ErrorKind::Startup, is_for_good };
    loop {
        let cause = match attempt(interrupt) {
            Ok(outcome) => return Ok(outcome),
            Err(cause) => cause,
        };
        if interrupt.is_raised() {
            return Err(Error::interrupted(format!("{who} gave up waiting for the other ranks")));
        }
        interrupt.sleep_until(redial.after(&cause, place).map_err(|error| Error::startup(format!("{who} {error}")))?);
    }
}

/// The outer error is one of the connection, and the inner one is the service's answer.
fn attempt(
    directions: &Directions,
    member: &Member,
    size: usize,
    config: &Config,
    deadline: Instant,
    interrupt: &mut Interrupt,
) -> io::Result<Result<Admission>> {
    let (address, token, may_be_remote) = match directions {
        Directions::Address { address, token, may_be_remote, .. } => (address.clone(), token.clone(), *may_be_remote),
        Directions::Invitation(name) => {
            let socket = Socket::connect(&local_address(name.as_bytes()))?;
            if !socket.peer_is_same_user() {
                return Err(io::Error::other("another user holds the job's rendezvous"));
            }
            let Invitation { address, token } = interrupt.wait(&mut Framed::new(socket), deadline, Framed::recv)?;
            (address.to_string(), Token::new(token), false)
        }
    };
    let mut link = dial(&address, &Pass::for_rendezvous(&token), deadline, interrupt)?;
    let (listener, address) = match listen_beside(link.socket.address()?.ip(), may_be_remote, config) {
        Ok(listener) => listener,
        Err(error) => return Ok(Err(error)),
    };
    link.send(&Hello {
        size,
        generation: next_generation(),
        settings: config.shared(),
        patience: deadline.saturating_duration_since(Instant::now()),
        member: Member { address, ..member.clone() },
    });
    let reply: Result<Welcome> = interrupt.wait(&mut link, deadline + GRACE, Framed::recv)?;
    Ok(reply.and_then(|welcome| welcome.check(member.origin).map(|()| Admission::new(welcome, token, listener))))
}

/// Listens for the other ranks, given this one's end of its connection to the service.
pub(crate) fn listen_beside(own_end: IpAddr, may_be_remote: bool, config: &Config) -> Result<(Socket, SocketAddr)> {
    match config.interface_address()? {
        Some(ip) if may_be_remote => listen((ip, 0)),
        _ if may_be_remote && own_end.is_loopback() => listen((EVERYWHERE, 0)),
        _ => listen((own_end, 0)),
    }
}
