//! Watches a stream of server-sent events, or of JSON lines, for the event that reports an error or the end.
//!
//! Such a stream has status 200 before the work begins, so only an event can show that the work failed.

use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue};
use memchr::memmem;

/// Only the start of a line is read. An error's `code` comes after its message, so this is not very short.
const LONGEST_LINE_START: usize = 2 << 10;
const SERVER_SENT: &[u8] = b"text/event-stream";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// With the HTTP status that the error names, if any.
    Error(Option<u16>),
    Done,
}

#[derive(Default)]
pub struct EventWatcher {
    /// The start of a line that an earlier chunk did not finish.
    unfinished: Vec<u8>,
    /// The event is named `error`, and its data is still to come.
    is_in_an_error: bool,
}

impl EventWatcher {
    /// Returns `None` for a response that is no such stream, or is compressed.
    pub fn for_response(headers: &HeaderMap) -> Option<Self> {
        is_readable(headers, &[SERVER_SENT, b"application/x-ndjson"]).then(Self::default)
    }

    /// Reads the next chunk. After an ending, do not call this again.
    pub fn feed(&mut self, mut chunk: &[u8]) -> Option<Ending> {
        while let Some(end) = memchr::memchr(b'\n', chunk) {
            let ending = if self.unfinished.is_empty() {
                self.read_line(&chunk[..end.min(LONGEST_LINE_START)])
            } else {
                self.keep(&chunk[..end]);
                let line = std::mem::take(&mut self.unfinished);
                self.read_line(&line)
            };
            if ending.is_some() {
                return ending;
            }
            chunk = &chunk[end + 1..];
        }
        self.keep(chunk);
        None
    }

    /// Reads a last line that has no line break.
    pub fn finish(&mut self) -> Option<Ending> {
        let line = std::mem::take(&mut self.unfinished);
        self.read_line(&line).or(self.is_in_an_error.then_some(Ending::Error(None)))
    }

    fn keep(&mut self, piece: &[u8]) {
        self.unfinished.extend_from_slice(&piece[..piece.len().min(LONGEST_LINE_START - self.unfinished.len())]);
    }

    fn read_line(&mut self, line: &[u8]) -> Option<Ending> {
        match line.strip_prefix(b"event:") {
            _ if self.is_in_an_error => return Some(Ending::Error(status_in(line))),
            Some(name) => self.is_in_an_error = name.trim_ascii() == b"error",
            None => return read_data(line),
        }
        None
    }
}

pub fn are_server_sent(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|kind| begins(kind, SERVER_SENT))
}

/// Whether the body has one of these types, and is not compressed.
pub(super) fn is_readable(headers: &HeaderMap, types: &[&[u8]]) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|kind| types.iter().any(|name| begins(kind, name)))
        && headers.get(CONTENT_ENCODING).is_none_or(|encoding| encoding == "identity")
}

fn begins(kind: &HeaderValue, name: &[u8]) -> bool {
    kind.as_bytes().get(..name.len()).is_some_and(|start| start.eq_ignore_ascii_case(name))
}

fn read_data(line: &[u8]) -> Option<Ending> {
    let data = line.strip_prefix(b"data:").unwrap_or(line).trim_ascii();
    if data == b"[DONE]" {
        return Some(Ending::Done);
    }
    let error = value_after(data.strip_prefix(b"{")?.trim_ascii_start().strip_prefix(b"\"error\"")?)?;
    // `null`, `false` and an empty text mean that there is no error.
    let is_set =
        matches!(error, [b'{', next, ..] if *next != b'}') || matches!(error, [b'"', next, ..] if *next != b'"');
    is_set.then(|| Ending::Error(status_in(error)))
}

/// OpenAI's and Anthropic's APIs give a word where other servers give a number.
fn status_in(error: &[u8]) -> Option<u16> {
    let words = [("\"overloaded", 503), ("\"rate_limit", 429), ("\"invalid_request", 400)];
    let by_word = || words.iter().find(|(word, _)| memmem::find(error, word.as_bytes()).is_some());
    code_in(error).or_else(|| by_word().map(|(_, status)| *status))
}

fn code_in(error: &[u8]) -> Option<u16> {
    const KEY: &[u8] = b"\"code\"";
    let value = value_after(&error[memmem::find(error, KEY)? + KEY.len()..])?;
    let digits = value.iter().take_while(|byte| byte.is_ascii_digit()).count();
    std::str::from_utf8(&value[..digits]).ok()?.parse().ok()
}

/// Skips the colon after a JSON key.
fn value_after(key_end: &[u8]) -> Option<&[u8]> {
    Some(key_end.trim_ascii_start().strip_prefix(b":")?.trim_ascii_start())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endings_are_found_at_any_chunk_size_and_a_models_own_words_are_not_endings() {
        let token = "data: {\"choices\": [{\"text\": \"\\ndata: {\\\"error\\\": \\\"x\\\"}\"}]}\n\n";
        for (last, expected) in [
            ("data: {\"error\": {\"message\": \"dead\", \"code\": 503}}\r\n\r\n", Some(Ending::Error(Some(503)))),
            ("data:{\"error\":{\"code\":\"overloaded\"}}\n\ndata: [DONE]\n\n", Some(Ending::Error(Some(503)))),
            (
                "event: error\ndata: {\"error\": {\"type\": \"invalid_request_error\"}}\n\n",
                Some(Ending::Error(Some(400))),
            ),
            ("event: error\ndata: {}\n\n", Some(Ending::Error(None))),
            ("{\"error\":\"the runner has stopped\"}", Some(Ending::Error(None))),
            ("data: {\"error\": null}\n\ndata: {\"error\": \"\"}\n\ndata: [DONE]\n\n", Some(Ending::Done)),
            ("event: errors_counted\ndata: {\"errors\": \"3\"}\n\n", None),
        ] {
            let body = format!("{token}data: {}\n\n{last}", "x".repeat(3 * LONGEST_LINE_START));
            for size in [1, 2, 7, 64, body.len()] {
                let mut watcher = EventWatcher::default();
                let found = body.as_bytes().chunks(size).find_map(|chunk| watcher.feed(chunk));
                assert_eq!(found.or_else(|| watcher.finish()), expected, "{last} in chunks of {size}");
            }
        }
    }
}
