//! Spells a request out once on each link, after which only its id travels.
//!
//! Each direction of a link has its own table, which the sender fills and clears in the stream itself, so the two ends
//! never disagree and nothing has to be coordinated across the job. An unnamed operation never comes back, so it is spelled
//! out for each message and stays out of the table.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::message::{Label, Message, Request};
use crate::transport::frame::{Inbox, Outbox};

/// A table is cleared when its requests take up about this much memory.
const TABLE_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Serialize, Deserialize)]
enum TensorId {
    Known(u32),
    /// Counts the requests that came just before this message.
    Passing(u32),
}

#[derive(Serialize, Deserialize)]
enum Frame {
    /// Gives this request the next id.
    Define(Arc<Request>),
    Clear,
    /// A request for the next message only.
    Pass(Arc<Request>),
    Message(Message<TensorId>),
}

#[derive(Default)]
pub(super) struct Encoder {
    ids: FxHashMap<Arc<Request>, TensorId>,
    bytes: usize,
    pub outbox: Outbox,
}

impl Encoder {
    pub fn push(&mut self, message: &Message) {
        if self.bytes > TABLE_BYTES {
            self.outbox.push(&Frame::Clear);
            self.ids.clear();
            self.bytes = 0;
        }
        let mut passing = 0;
        let Ok(message) = message.map(|request| {
            let Label::Numbered(_) = request.key.label else { return Ok::<_, Infallible>(self.id(request)) };
            self.outbox.push(&Frame::Pass(request.clone()));
            passing += 1;
            Ok(TensorId::Passing(passing - 1))
        });
        self.outbox.push(&Frame::Message(message));
    }

    fn id(&mut self, request: &Arc<Request>) -> TensorId {
        if let Some(&id) = self.ids.get(request) {
            return id;
        }
        let id = TensorId::Known(self.ids.len() as u32);
        let name_bytes = if let Label::Named(name) = &request.key.label { name.len() } else { 0 };
        self.bytes += size_of::<Request>() + name_bytes + size_of_val(request.signature.tensors.as_slice());
        self.ids.insert(request.clone(), id);
        self.outbox.push(&Frame::Define(request.clone()));
        id
    }
}

#[derive(Default)]
pub(super) struct Decoder {
    requests: Vec<Arc<Request>>,
    passing: Vec<Arc<Request>>,
    pub inbox: Inbox,
}

impl Decoder {
    /// The next message, if all of it has arrived.
    pub fn take(&mut self) -> io::Result<Option<Message>> {
        while let Some(frame) = self.inbox.take()? {
            match frame {
                Frame::Define(request) => self.requests.push(request),
                Frame::Clear => self.requests.clear(),
                Frame::Pass(request) => self.passing.push(request),
                Frame::Message(message) => {
                    let request = |id: &TensorId| match *id {
                        TensorId::Known(index) => self.requests.get(index as usize),
                        TensorId::Passing(index) => self.passing.get(index as usize),
                    };
                    let message = message.map(|id| request(id).cloned().ok_or(io::ErrorKind::InvalidData))?;
                    self.passing.clear();
                    return Ok(Some(message));
                }
            }
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;
    use crate::coordinator::negotiation::tests::allreduce;
    use crate::rank::RankSet;

    /// Sends one request across, and returns how many bytes that took.
    fn send(encoder: &mut Encoder, decoder: &mut Decoder, request: Arc<Request>) -> usize {
        encoder.push(&Message::Have(request.clone(), RankSet::all(2)));
        let mut bytes = 0;
        let copy = |from: &[io::IoSlice]| {
            decoder.inbox.fill(|into| (&*from[0]).read_vectored(into).inspect(|&count| bytes = count))?;
            io::Result::Ok(bytes)
        };
        encoder.outbox.flush(copy).unwrap();
        assert!(matches!(decoder.take().unwrap(), Some(Message::Have(received, _)) if received == request));
        bytes
    }

    #[test]
    fn a_known_request_travels_as_an_id_and_a_name_may_change_its_shape() {
        let (mut encoder, mut decoder, name) = (Encoder::default(), Decoder::default(), "x".repeat(100));
        let sizes = [5, 5, 6, 5].map(|len| send(&mut encoder, &mut decoder, allreduce(&name, RankSet::all(2), len)));
        assert!(matches!(sizes, [(100..), ..=12, (100..), ..=12]), "{sizes:?}");
    }

    #[test]
    fn unnamed_operations_leave_the_table_alone() {
        let (mut encoder, mut decoder) = (Encoder::default(), Decoder::default());
        let named = allreduce("fc1.weight", RankSet::all(2), 1);
        send(&mut encoder, &mut decoder, named.clone());
        for number in 1..30_000 {
            assert!(send(&mut encoder, &mut decoder, named.labelled(Label::Numbered(number)).into()) < 64);
        }
        assert_eq!((encoder.ids.len(), decoder.requests.len(), decoder.passing.len()), (1, 1, 0));
        assert!(send(&mut encoder, &mut decoder, named) <= 12);
    }

    #[test]
    fn ever_new_names_do_not_grow_the_table() {
        let (mut encoder, mut decoder) = (Encoder::default(), Decoder::default());
        for step in 0..30_000 {
            send(&mut encoder, &mut decoder, allreduce(&format!("loss.{step}"), RankSet::all(2), 1));
            assert!(decoder.requests.len() * size_of::<Request>() <= TABLE_BYTES);
        }
    }
}
