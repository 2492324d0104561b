//! Puts a question to many ranks at once, each with a deadline of its own.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;

use super::door::Plate;
use super::{Answer, Question, WINDOW};
use crate::job::purpose::Purpose;
use crate::net::{Framed, Pass, Socket};
use crate::os;
use crate::rank::Rank;

/// How long a rank gets for each step. It is longer than TCP takes to repeat a call that was lost.
const PATIENCE: Duration = Duration::from_millis(1500);

/// How many calls are begun between two looks at the others.
const BURST: usize = 256;

#[derive(Clone, Copy)]
pub(super) enum Destination<'a> {
    Door(Plate),
    Gate(SocketAddr, Rank, &'a Pass),
}

/// Why a rank has given no answer.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum NoAnswer {
    Silent,
    /// It no longer listens, or has hung up.
    Gone,
    /// This completes a sentence that starts with the rank.
    Other(String),
}

impl std::fmt::Display for NoAnswer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Silent => "does not answer",
            Self::Gone => "is gone",
            Self::Other(what) => what,
        })
    }
}

impl From<io::Error> for NoAnswer {
    fn from(cause: io::Error) -> Self {
        use ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof};
        match cause.kind() {
            ConnectionRefused | ConnectionReset | BrokenPipe | UnexpectedEof => Self::Gone,
            _ => Self::Other(format!("cannot be asked: {cause}")),
        }
    }
}

struct Inquiry<'a> {
    index: usize,
    question: &'a Question,
    link: Framed,
    /// By when there must be news.
    deadline: Instant,
}

impl<'a> Inquiry<'a> {
    fn new(index: usize, question: &'a Question, link: Framed) -> Self {
        let is_sampling = link.is_open() && matches!(question, Question::Sample);
        let deadline = Instant::now() + if is_sampling { WINDOW + PATIENCE / 2 } else { PATIENCE };
        Self { index, question, link, deadline }
    }
}

fn ask(destination: Destination, question: &Question) -> io::Result<Framed> {
    let mut link = match destination {
        Destination::Gate(address, rank, pass) => Framed::dial(address, &pass.at(rank), Purpose::Inspection.encode())?,
        Destination::Door(plate) => match Socket::connect(&plate.address()?)? {
            socket if socket.peer_is_same_user() => Framed::new(socket),
            _ => return Err(io::Error::other("it is another user's")),
        },
    };
    link.send(question);
    Ok(link)
}

/// Gives what `keep` makes of each answer and its connection. Calls for which there is no descriptor wait their turn.
pub(super) fn ask_all<T: DeserializeOwned, U>(
    questions: &[(Destination, Question)],
    keep: impl Fn(T, Framed) -> U,
) -> Vec<Result<U, NoAnswer>> {
    let mut outcomes: Vec<_> = questions.iter().map(|_| Err(NoAnswer::Silent)).collect();
    let (mut queue, mut calls): (VecDeque<_>, _) = ((0..questions.len()).collect(), Vec::<Inquiry>::new());
    while !queue.is_empty() || !calls.is_empty() {
        let mut is_starved = false;
        for _ in 0..BURST {
            let Some(&index) = queue.front() else { break };
            let (destination, question) = &questions[index];
            match ask(*destination, question) {
                Ok(link) => calls.push(Inquiry::new(index, question, link)),
                Err(cause) if os::lacks_descriptors(&cause) && !calls.is_empty() => {
                    is_starved = true;
                    break;
                }
                Err(cause) => outcomes[index] = Err(cause.into()),
            }
            queue.pop_front();
        }

        let now = Instant::now();
        let next = calls.iter().map(|call| call.deadline).min().filter(|_| queue.is_empty() || is_starved);
        let mut wakers: Vec<_> = calls.iter().map(|call| call.link.waker()).collect();
        os::poll(&mut wakers, Some(next.unwrap_or(now).saturating_duration_since(now)));
        let have_news: Vec<_> = wakers.iter().map(|waker| !waker.revents().is_empty()).collect();
        for (mut call, has_news) in std::mem::take(&mut calls).into_iter().zip(have_news) {
            if !has_news {
                // `now` is from before the look, so that a delay of this process counts against no rank.
                calls.extend((now < call.deadline).then_some(call));
                continue;
            }
            match call.link.recv::<Answer<T>>() {
                Ok(Some(answer)) => {
                    outcomes[call.index] = answer.map(|it| keep(it, call.link)).map_err(NoAnswer::Other)
                }
                Ok(None) => calls.push(Inquiry::new(call.index, call.question, call.link)),
                Err(cause) => outcomes[call.index] = Err(cause.into()),
            }
        }
    }
    outcomes
}
