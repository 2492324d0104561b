//! The timeline's thread on rank 0. It puts all ranks' events into the file.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::text::Source;
use super::{LINGER, Mailbox, Message, PERIOD, Station, clock, summary};
use crate::error::{Error, Result};
use crate::os::{self, readable};
use crate::transport::frame::Framed;

const END: &str = "\n]\n";

/// A JSON array that is whole after every write, so that it outlives a crash.
pub(super) struct TraceFile {
    path: PathBuf,
    /// `None` after a failure.
    file: Option<File>,
    /// Where its end is.
    end: u64,
}

impl TraceFile {
    pub fn create(path: &Path) -> Result<Self> {
        let file =
            File::create(path).and_then(|file| file.write_all_at(format!("[{END}").as_bytes(), 0).map(|()| file));
        let file =
            file.map_err(|cause| Error::config(format!("could not write the timeline {}: {cause}", path.display())))?;
        Ok(Self { path: path.to_owned(), file: Some(file), end: 1 })
    }

    /// Each of `events` starts with a comma.
    fn append(&mut self, mut events: String) {
        let Some(file) = self.file.as_ref().filter(|_| !events.is_empty()) else { return };
        events.push_str(END);
        let bytes = &events.as_bytes()[usize::from(self.end == 1)..];
        match file.write_all_at(bytes, self.end) {
            Ok(()) => self.end += (bytes.len() - END.len()) as u64,
            Err(cause) => {
                _ = (file.set_len(self.end), file.write_all_at(END.as_bytes(), self.end));
                os::warn(format_args!("the timeline {} ends here: {cause}", self.path.display()));
                self.file = None;
            }
        }
    }
}

pub(super) fn run(mut file: TraceFile, number: u32, mut source: Source, station: &Station, mailbox: &Mailbox) {
    let (mut links, mut ranks) = (Vec::<Framed>::new(), BTreeMap::new());
    // The ranks that have not ended their timelines, whether or not they have called yet.
    let (mut awaited, mut due, mut deadline) = (station.size - 1, Instant::now(), None);
    loop {
        mailbox.has_news.clear();
        let callers: Vec<_> = mailbox.callers.lock().extract_if(.., |(wanted, _)| *wanted <= number).collect();
        links
            .extend(callers.into_iter().filter(|(wanted, _)| *wanted == number).map(|(_, socket)| Framed::new(socket)));
        links.retain_mut(|link| {
            loop {
                match link.recv() {
                    Ok(Some(Message::Ping(sent))) => link.send(&(sent, clock())),
                    Ok(Some(Message::Events { rank, text, totals })) if rank.index() < station.size => {
                        file.append(text);
                        ranks.insert(rank, totals);
                    }
                    Ok(None) => return true,
                    Ok(Some(_)) | Err(_) => {
                        awaited = awaited.saturating_sub(1);
                        return false;
                    }
                }
            }
        });
        let (now, must_stop) = (Instant::now(), mailbox.must_stop.load(Relaxed));
        if deadline.is_none() && (must_stop || now >= due) {
            file.append(source.take(0, must_stop));
            ranks.insert(station.rank, source.totals);
            (due, deadline) = (now + PERIOD, must_stop.then(|| now + LINGER));
        }
        if deadline.is_some_and(|deadline| awaited == 0 && links.is_empty() || now >= deadline) {
            break;
        }
        let mut wakers: Vec<_> = links.iter().map(Framed::waker).chain([readable(&mailbox.has_news)]).collect();
        os::poll(&mut wakers, Some(deadline.unwrap_or(due).saturating_duration_since(now)));
    }
    let lines = summary::lines(&ranks, station.size).join("\n  ");
    os::warn(format_args!("the timeline is in {}, which ui.perfetto.dev opens\n  {lines}", file.path.display()));
}
