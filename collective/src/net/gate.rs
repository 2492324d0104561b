//! A listener that lets in only callers who complete the handshake, and that no stranger can hold up.

use std::collections::VecDeque;
use std::fmt::Display;
use std::time::Duration;

use rustix::event::PollFd;

use super::handshake::Challenge;
use super::pass::Pass;
use super::socket::Socket;
use crate::os::{self, readable};

/// How many unproven callers may wait. The oldest makes room for a new one, and a real rank then dials again.
const MAX_UNPROVEN: usize = 128;

pub(crate) struct Gate {
    listener: Socket,
    pass: Pass,
    unproven: VecDeque<Challenge>,
    is_starved: bool,
    has_warned: bool,
}

impl Gate {
    pub fn new(listener: Socket, pass: Pass) -> Self {
        Self { listener, pass, unproven: VecDeque::new(), is_starved: false, has_warned: false }
    }

    pub fn wakers(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.unproven
            .iter()
            .map(|challenge| &challenge.socket)
            .chain((!self.is_starved).then_some(&self.listener))
            .map(readable)
    }

    /// Whether a caller waits for whom this process has no descriptor. No waker tells when it has one again.
    pub fn is_starved(&self) -> bool {
        self.is_starved
    }

    /// Warns the first time that it [is starved](Self::is_starved). `owner` names its process.
    pub fn warn_if_starved<T: Display>(&mut self, owner: impl FnOnce() -> T) {
        if self.is_starved && !std::mem::replace(&mut self.has_warned, true) {
            os::warn(format_args!("{} has too many open files to accept a connection; raise `ulimit -n`", owner()));
        }
    }

    /// The callers who have proved themselves since the last call, each with its purpose.
    pub fn admit(&mut self) -> Vec<(u64, Socket)> {
        self.is_starved = false;
        let mut admitted = Vec::new();
        for mut challenge in std::mem::take(&mut self.unproven) {
            match challenge.advance(&self.pass) {
                Ok(Some(purpose)) => admitted.push((purpose, challenge.socket)),
                Ok(None) => self.unproven.push_back(challenge),
                Err(error) => tracing::debug!(%error, "refused a connection"),
            }
        }
        // Taking few at a time gives each caller some rounds to answer in, however fast others arrive.
        for _ in 0..MAX_UNPROVEN / 8 {
            match self.listener.accept() {
                Ok(socket) => self.unproven.extend(Challenge::start(socket, &self.pass).ok()),
                Err(error) if os::lacks_descriptors(&error) => {
                    // Linux says this whether or not anyone is calling.
                    let mut listener = [readable(&self.listener)];
                    os::poll(&mut listener, Some(Duration::ZERO));
                    self.is_starved = !listener[0].revents().is_empty() && self.unproven.pop_front().is_none();
                    break;
                }
                Err(_) => break,
            }
            if self.unproven.len() > MAX_UNPROVEN {
                self.unproven.pop_front();
            }
        }
        admitted
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::{SocketAddr, TcpStream};
    use std::time::Instant;

    use super::*;
    use crate::config::{Config, Token};
    use crate::net::frame::Framed;
    use crate::rank::Rank;

    fn pass(token: &str, generation: u64, settings: &str) -> Pass {
        Pass::for_job(&Token::new(token), &[7; 32], generation, settings.as_bytes())
    }

    fn gate() -> (Gate, SocketAddr) {
        let listener = Socket::listen(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
        let address = listener.address().unwrap();
        (Gate::new(listener, pass("right", 1, "a")), address)
    }

    /// The caller's outcome, and the purposes that the gate admitted.
    fn call(gate: &mut Gate, address: SocketAddr, pass: &Pass) -> (Result<(), String>, Vec<u64>) {
        let (mut dial, mut admitted) = (Framed::dial(address, pass, 42).unwrap(), Vec::new());
        let deadline = Instant::now() + Duration::from_secs(20);
        loop {
            assert!(Instant::now() < deadline);
            admitted.extend(gate.admit().iter().map(|(purpose, _)| *purpose));
            match dial.connect() {
                Ok(false) => {}
                result => return (result.map(drop).map_err(|error| error.to_string()), admitted),
            }
        }
    }

    #[test]
    fn each_difference_is_refused_and_named() {
        let ((mut gate, address), plain) = (gate(), Config { encryption: false, ..Config::default() });
        for (pass, cause) in [
            (pass("wrong", 1, "a"), "tokens"),
            (pass("right", 2, "a"), "generation"),
            (pass("right", 1, "b"), "settings"),
            (pass("right", 1, "a").at(Rank(1)), "another rank"),
            (pass("right", 1, "a").with_encryption_of(&plain).for_tensors(), "SIRTAKI_ENCRYPTION"),
        ] {
            let (outcome, admitted) = call(&mut gate, address, &pass);
            assert!(outcome.unwrap_err().contains(cause) && admitted.is_empty());
        }
        assert_eq!(call(&mut gate, address, &pass("right", 1, "a")), (Ok(()), vec![42]));
    }

    #[test]
    fn silent_and_babbling_strangers_keep_nobody_out() {
        let (mut gate, address) = gate();
        let strangers: Vec<_> = (0..MAX_UNPROVEN + 20).map(|_| TcpStream::connect(address).unwrap()).collect();
        strangers.iter().step_by(10).for_each(|mut stranger| stranger.write_all(&[0xff; 1000]).unwrap());
        assert_eq!(call(&mut gate, address, &pass("right", 1, "a")), (Ok(()), vec![42]));
        assert!(gate.unproven.len() <= MAX_UNPROVEN);
    }
}
