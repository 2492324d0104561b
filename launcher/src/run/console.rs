//! Copies the ranks' output to the launcher's, in whole lines that start with the rank.

use std::collections::HashMap;
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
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
    folder: Option<PathBuf>,
    has_timestamps: bool,
    is_like_horovod: bool,
    /// Those that have not ended.
    outlets: Mutex<HashMap<(usize, Stream), Arc<Outlet>>>,
}

struct Outlet {
    prefix: String,
    lines: Mutex<Lines>,
    copy: Option<(PathBuf, File)>,
}

impl Console {
    pub fn new(plan: &Plan) -> Self {
        let Plan { has_timestamps, is_like_horovod, .. } = *plan;
        Self { folder: plan.output_folder.clone(), has_timestamps, is_like_horovod, outlets: Mutex::default() }
    }

    /// From now on the lines of `rank` start with `label`. The plan's folder also gets each stream as it is, in
    /// `subfolder/stdout` and `subfolder/stderr`.
    pub fn open(&self, rank: usize, label: impl Display, subfolder: &str) -> Result<()> {
        for (stream, name) in [(Stream::Out, "stdout"), (Stream::Err, "stderr")] {
            let copy = self.folder.as_ref().map(|folder| {
                let folder = folder.join(subfolder);
                let (made, path) = (fs::create_dir_all(&folder), folder.join(name));
                let file = made.and_then(|()| File::create(&path));
                file.with_context(|| format!("could not make {}", path.display())).map(|file| (path, file))
            });
            let prefix = if self.is_like_horovod { format!("[{label}]<{name}>:") } else { format!("[{label}] ") };
            let outlet = Outlet { prefix, lines: Mutex::default(), copy: copy.transpose()? };
            self.outlets.lock().insert((rank, stream), Arc::new(outlet));
        }
        Ok(())
    }

    /// No bytes are the end of the stream.
    pub fn write(&self, rank: usize, stream: Stream, bytes: &[u8]) -> Result<()> {
        let outlet = match bytes {
            [] => self.outlets.lock().remove(&(rank, stream)),
            _ => self.outlets.lock().get(&(rank, stream)).cloned(),
        };
        let outlet = outlet.context("output of an unknown rank")?;
        let time = self.has_timestamps.then(|| format!("{} ", humantime::format_rfc3339_millis(SystemTime::now())));
        let lines = outlet.lines.lock().push(&(time.unwrap_or_default() + &outlet.prefix), bytes);
        if let Some((path, file)) = &outlet.copy {
            (&*file).write_all(bytes).with_context(|| format!("could not write {}", path.display()))?;
        }
        show(stream, &lines)
    }

    /// Ends the streams of a rank that can no longer do so.
    pub fn close(&self, rank: usize) {
        _ = [Stream::Out, Stream::Err].map(|stream| self.write(rank, stream, b""));
    }
}

pub fn show(stream: Stream, lines: &[u8]) -> Result<()> {
    let shown = match stream {
        Stream::Out => io::stdout().write_all(lines).and_then(|()| io::stdout().flush()),
        Stream::Err => io::stderr().write_all(lines),
    };
    shown.context("could not write the output")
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
