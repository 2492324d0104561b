//! Copies the ranks' output to the launcher's, in whole lines that start with the rank.

use std::fmt::Display;
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::AsFd;

use rustix::event::{PollFd, PollFlags, poll};

/// A longer line is broken, so that output without line ends cannot fill the memory.
const MAX_LINE_BYTES: usize = 1 << 20;

/// The launcher's own messages.
pub fn say(message: impl Display) {
    _ = io::stderr().write_all(format!("sirtaki: {message}\n").as_bytes());
}

/// Cuts a stream into lines. A carriage return ends one too, so that progress bars keep moving.
struct Lines {
    prefix: String,
    unfinished: Vec<u8>,
    is_after_return: bool,
}

impl Lines {
    /// The prefixed lines that `bytes` completes.
    fn push(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut lines = Vec::new();
        for piece in bytes.split_inclusive(|byte| b"\r\n".contains(byte)) {
            if std::mem::replace(&mut self.is_after_return, piece.ends_with(b"\r")) && piece == b"\n" {
                lines.push(b'\n');
                continue;
            }
            self.unfinished.extend(piece);
            if self.is_after_return || piece.ends_with(b"\n") {
                lines.extend(self.prefix.bytes().chain(self.unfinished.drain(..)));
            } else if self.unfinished.len() >= MAX_LINE_BYTES {
                lines.extend(self.finish());
            }
        }
        lines
    }

    fn finish(&mut self) -> Vec<u8> {
        if self.unfinished.is_empty() { Vec::new() } else { self.push(b"\n") }
    }
}

/// Runs until `source` ends, or has nothing more once `job_over` has closed: a daemon may hold it open for ever.
pub fn relay(rank: usize, mut source: impl Read + AsFd, mut sink: impl Write, job_over: &PipeReader) -> io::Result<()> {
    let mut lines = Lines { prefix: format!("[{rank}] "), unfinished: Vec::new(), is_after_return: false };
    let mut buffer = vec![0; 64 << 10];
    loop {
        let mut fds = [PollFd::new(&source, PollFlags::IN), PollFd::new(job_over, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
        let count = if fds[0].revents().is_empty() { 0 } else { source.read(&mut buffer)? };
        sink.write_all(&if count == 0 { lines.finish() } else { lines.push(&buffer[..count]) })?;
        sink.flush()?;
        if count == 0 {
            return Ok(());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_the_same_wherever_the_stream_is_cut() {
        let stream = b"one\r\n\n\xff 10%\r20%\rlast";
        for size in 1..=stream.len() {
            let mut lines = Lines { prefix: "> ".into(), unfinished: Vec::new(), is_after_return: false };
            let mut output: Vec<u8> = stream.chunks(size).flat_map(|chunk| lines.push(chunk)).collect();
            output.extend(lines.finish());
            assert_eq!(output, b"> one\r\n> \n> \xff 10%\r> 20%\r> last\n");
        }
    }
}
