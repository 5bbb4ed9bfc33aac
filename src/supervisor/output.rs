//! Reads and logs a worker's output. Reading never stops and memory use is bounded, whatever the worker prints.

use std::io::{self, ErrorKind, Read};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use tokio::sync::oneshot;

use crate::telemetry::{OutputBuffer, WORKER_OUTPUT, printable, without_secrets};

/// A longer line is logged in pieces.
const MAX_LINE_BYTES: usize = 8 << 10;
const LAST_LINES: usize = 20;
/// How long to wait for output after an exit.
/// A child that outlives the worker keeps the pipe open, so EOF may never come.
const LAST_OUTPUT_TIMEOUT: Duration = Duration::from_millis(100);

pub(super) struct Output {
    output_buffer: Arc<OutputBuffer>,
    /// Lines up to this number are from the worker's earlier runs.
    began_after: u64,
    closed: oneshot::Receiver<()>,
}

/// Where a worker's lines go.
pub(super) struct OutputSink {
    pub buffer: Arc<OutputBuffer>,
    /// Its other end is closed when another gpulb process has taken the workers over.
    pub until: Arc<io::PipeReader>,
}

/// A pipe that seems to end when `until` does.
struct Interruptible {
    pipe: io::PipeReader,
    until: Arc<io::PipeReader>,
}

impl Read for Interruptible {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut both = [PollFd::new(&*self.until, PollFlags::IN), PollFd::new(&self.pipe, PollFlags::IN)];
        poll(&mut both, None)?;
        if both[0].revents().is_empty() { self.pipe.read(buffer) } else { Ok(0) }
    }
}

impl Output {
    /// Reads `pipe` on a separate thread, so that heavy output does not delay probes or the admin port.
    pub fn follow(pipe: io::PipeReader, OutputSink { buffer: output_buffer, until }: OutputSink) -> io::Result<Self> {
        // During an upgrade two processes read the pipe, so it may be empty again after the poll.
        rustix::io::ioctl_fionbio(&pipe, true)?;
        let pipe = Interruptible { pipe, until };
        let ((open, closed), began_after) = (oneshot::channel(), OutputBuffer::latest_number());
        let (kept, worker) = (output_buffer.clone(), tracing::Span::current());
        std::thread::Builder::new().name("worker-output".to_owned()).spawn(move || {
            let (_open, _tagged) = (open, worker.enter());
            for_each_line(pipe, |line| {
                tracing::info!(target: WORKER_OUTPUT, "{line}");
                kept.push(without_secrets(&line));
            });
        })?;
        Ok(Self { output_buffer, began_after, closed })
    }

    pub async fn catch_up(&mut self) {
        if !self.closed.is_terminated() {
            let _ = tokio::time::timeout(LAST_OUTPUT_TIMEOUT, &mut self.closed).await;
        }
    }

    pub fn last_lines(&self) -> Vec<String> {
        self.output_buffer.between(self.began_after, u64::MAX, LAST_LINES).0.into_iter().map(|line| line.text).collect()
    }
}

/// A carriage return ends a line too: progress bars may never print a newline.
fn for_each_line(mut source: impl Read, mut emit: impl FnMut(String)) {
    let (mut chunk, mut line) = (vec![0; 16 << 10], Vec::new());
    let mut finish = |line: &mut Vec<u8>| {
        let text = as_text(line);
        line.clear();
        if !text.trim().is_empty() {
            emit(text);
        }
    };
    loop {
        let read = match source.read(&mut chunk) {
            Err(error) if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) => continue,
            Ok(0) | Err(_) => return finish(&mut line),
            Ok(read) => read,
        };
        for &byte in &chunk[..read] {
            let ends_line = byte == b'\n' || byte == b'\r';
            // Split a long line between UTF-8 characters where possible.
            let slack = if byte & 0xc0 == 0x80 { 3 } else { 0 };
            if ends_line || line.len() >= MAX_LINE_BYTES + slack {
                finish(&mut line);
            }
            if !ends_line {
                line.push(byte);
            }
        }
    }
}

/// Removes colour and cursor sequences, and escapes other control characters, so that the line is safe to print.
fn as_text(line: &[u8]) -> String {
    let line = String::from_utf8_lossy(line);
    let (mut text, mut chars) = (String::with_capacity(line.len()), line.chars().peekable());
    while let Some(c) = chars.next() {
        if c == '\x1b' && chars.next_if_eq(&'[').is_some() {
            while chars.next_if(|c| (' '..='?').contains(c)).is_some() {}
            chars.next_if(|c| ('@'..='~').contains(c));
        } else {
            text.push(c);
        }
    }
    printable(&text)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(bytes: &[u8]) -> Vec<String> {
        let mut lines = Vec::new();
        for_each_line(bytes, |line| lines.push(line));
        lines
    }

    #[test]
    fn terminal_tricks_and_broken_bytes_become_plain_lines() {
        let printed = b"\x1b[1;32mINFO\x1b[0m up\r\n10%\r20%\r\x1b]0;title\x07\xff\nno newline";
        assert_eq!(lines(printed), ["INFO up", "10%", "20%", "\\u{1b}]0;title\\u{7}\u{fffd}", "no newline"]);
    }

    #[test]
    fn an_endless_line_is_cut_between_characters_and_loses_nothing() {
        let long = "€".repeat(10_000);
        let pieces = lines(long.as_bytes());
        assert!(pieces.iter().all(|piece| piece.len() <= MAX_LINE_BYTES + 3));
        assert_eq!(pieces.concat(), long);
    }
}
