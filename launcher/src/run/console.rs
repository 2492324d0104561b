//! Copies the ranks' output to the launcher's, in whole lines that start with the rank.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use serde::{Deserialize, Serialize};

use super::Plan;

/// A longer line is broken, so that output without line ends cannot fill the memory.
const MAX_LINE_BYTES: usize = 1 << 20;
pub const CHUNK_BYTES: usize = 64 << 10;
/// Enough to empty the largest pipe.
const LAST_CHUNKS: usize = 16;

/// The launcher's own messages.
pub fn say(message: impl Display) {
    _ = io::stderr().write_all(format!("sirtaki: {message}\n").as_bytes());
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Stream {
    Out,
    Err,
}

/// Cuts a stream into lines. A carriage return ends one too, so that progress bars keep moving.
#[derive(Default)]
pub struct Lines {
    unfinished: Vec<u8>,
    is_after_return: bool,
}

impl Lines {
    /// The prefixed lines that `bytes` completes. No bytes are the end of the stream.
    pub fn push(&mut self, prefix: &str, bytes: &[u8]) -> Vec<u8> {
        let mut lines = Vec::new();
        let bytes = if bytes.is_empty() && !self.unfinished.is_empty() { b"\n" } else { bytes };
        for piece in bytes.split_inclusive(|byte| b"\r\n".contains(byte)) {
            if std::mem::replace(&mut self.is_after_return, piece.ends_with(b"\r")) && piece == b"\n" {
                lines.push(b'\n');
                continue;
            }
            self.unfinished.extend(piece);
            if self.is_after_return || piece.ends_with(b"\n") {
                lines.extend(prefix.bytes().chain(self.unfinished.drain(..)));
            } else if self.unfinished.len() >= MAX_LINE_BYTES {
                lines.extend(self.push(prefix, b""));
            }
        }
        lines
    }
}

/// Where the output of all ranks goes.
pub struct Console {
    first_rank: usize,
    has_timestamps: bool,
    is_like_horovod: bool,
    streams: Vec<[Mutex<Outlet>; 2]>,
}

struct Outlet {
    lines: Lines,
    copy: Option<(PathBuf, File)>,
}

impl Console {
    /// The plan's folder also gets each stream as it is, in `rank.N/stdout` and `rank.N/stderr`.
    pub fn new(plan: &Plan) -> Result<Self> {
        let Plan { has_timestamps, is_like_horovod, .. } = *plan;
        let width = (plan.size - 1).to_string().len();
        let outlet = |rank: usize, name| -> Result<_> {
            let copy = plan.output_folder.as_ref().map(|folder| {
                let folder = folder.join(format!("rank.{rank:0width$}"));
                let (made, path) = (fs::create_dir_all(&folder), folder.join(name));
                let file = made.and_then(|()| File::create(&path));
                file.with_context(|| format!("could not make {}", path.display())).map(|file| (path, file))
            });
            Ok(Mutex::new(Outlet { lines: Lines::default(), copy: copy.transpose()? }))
        };
        let streams = plan
            .shares()
            .flat_map(|(_, ranks)| ranks)
            .map(|rank| Ok([outlet(rank, "stdout")?, outlet(rank, "stderr")?]));
        let (first_rank, streams) = (plan.part_from.unwrap_or(0), streams.collect::<Result<_>>()?);
        Ok(Self { first_rank, has_timestamps, is_like_horovod, streams })
    }

    /// No bytes are the end of the stream.
    pub fn write(&self, rank: usize, stream: Stream, bytes: &[u8]) -> Result<()> {
        let outlets = self.streams.get(rank.wrapping_sub(self.first_rank)).context("output of an unknown rank")?;
        let mut outlet = outlets[stream as usize].lock();
        let time = self.has_timestamps.then(|| format!("{} ", humantime::format_rfc3339_millis(SystemTime::now())));
        let tag = if self.is_like_horovod { ["<stdout>:", "<stderr>:"][stream as usize] } else { " " };
        let lines = outlet.lines.push(&format!("{}[{rank}]{tag}", time.unwrap_or_default()), bytes);
        if let Some((path, file)) = &mut outlet.copy {
            file.write_all(bytes).with_context(|| format!("could not write {}", path.display()))?;
        }
        let shown = match stream {
            Stream::Out => io::stdout().write_all(&lines).and_then(|()| io::stdout().flush()),
            Stream::Err => io::stderr().write_all(&lines),
        };
        shown.context("could not write the output")
    }
}

/// Hands `sink` all of `source` and then no bytes. It also ends when `over` has closed and what was waiting has been
/// read, since a daemon may hold `source` open for ever.
pub fn relay(mut source: impl Read + AsFd, over: &PipeReader, mut sink: impl FnMut(&[u8])) {
    let (mut buffer, mut chunks_left) = (vec![0; CHUNK_BYTES], LAST_CHUNKS);
    loop {
        let mut fds = [PollFd::new(&source, PollFlags::IN), PollFd::new(over, PollFlags::IN)];
        _ = rustix::io::retry_on_intr(|| poll(&mut fds, None));
        let [is_waiting, is_over] = fds.map(|fd| !fd.revents().is_empty());
        let count = if is_waiting && chunks_left > 0 { source.read(&mut buffer).unwrap_or(0) } else { 0 };
        sink(&buffer[..count]);
        if count == 0 {
            return;
        }
        chunks_left -= usize::from(is_over);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_the_same_wherever_the_stream_is_cut() {
        let stream = b"one\r\n\n\xff 10%\r20%\rlast";
        for size in 1..=stream.len() {
            let mut lines = Lines::default();
            let output: Vec<u8> = stream.chunks(size).chain([&[][..]]).flat_map(|it| lines.push("> ", it)).collect();
            assert_eq!(output, b"> one\r\n> \n> \xff 10%\r> 20%\r> last\n");
        }
    }
}
