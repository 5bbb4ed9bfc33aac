//! Finds the prompt in a JSON request. Each route has its own shape: `text` is SGLang's prompt, but a format option in
//! the Responses API.

use std::ops::Range;

use memchr::memmem;

use super::json::{Cursor, Stop};

/// Claude Code begins `system` with this line, whose value changes with each request.
const BILLING_HEADER: &[u8] = b"x-anthropic-billing-header:";
/// Enough for the JSON that comes before the text of a first message.
const BILLING_HEADER_WITHIN: usize = 128;
/// Later parts are ignored. So many make a prefix that is long enough.
const MOST_PARTS: usize = 4096;

#[derive(Clone, Copy)]
struct Shape {
    system: &'static str,
    /// If several are present, the first in this list is the prompt.
    prompt: &'static [&'static str],
    /// Whether to keep only the content of Anthropic's blocks. Clients move `cache_control` to the last message
    /// at each turn, and change a string into a block for that.
    has_blocks: bool,
}

impl Shape {
    fn of(path: &str) -> Self {
        let (rest, last) = path.trim_end_matches('/').rsplit_once('/').unwrap_or_default();
        let (system, prompt): (_, &[_]) = match last {
            "completions" if rest.ends_with("/chat") => ("", &["messages"]),
            "chat" => ("", &["messages"]),
            "completions" | "completion" => ("", &["prompt"]),
            "responses" => ("instructions", &["input"]),
            "messages" => ("system", &["messages"]),
            "generate" | "generate_stream" => ("system", &["prompt", "text", "inputs", "input_ids"]),
            // These use no prompt cache.
            "embed" | "embeddings" | "embedding" | "rerank" | "score" | "classify" | "speech" | "generations"
            | "tokenize" | "count_tokens" | "input_tokens" => ("", &[]),
            _ => ("system", &["messages", "prompt", "text"]),
        };
        Self { system, prompt, has_blocks: last == "messages" }
    }
}

/// Collects the byte ranges of a prompt while the caller walks the members of a request.
pub(super) struct PromptReader<'a> {
    body: &'a [u8],
    shape: Shape,
    system: Vec<Range<usize>>,
    prompt: Vec<Range<usize>>,
    /// The position of the prompt's key in [`Shape::prompt`].
    rank: usize,
}

impl<'a> PromptReader<'a> {
    pub fn new(path: &str, body: &'a [u8]) -> Self {
        Self { body, shape: Shape::of(path), system: Vec::new(), prompt: Vec::new(), rank: usize::MAX }
    }

    pub fn read_member(&mut self, key: &str, cursor: &mut Cursor) -> Result<(), Stop> {
        let (end, has_blocks) = (self.body.len(), self.shape.has_blocks);
        let rank = self.shape.prompt.iter().position(|name| *name == key).filter(|rank| *rank <= self.rank);
        match (rank, cursor.next_byte()?) {
            (_, first) if !matches!(first, b'"' | b'[') => Ok(()),
            (None, _) if key != self.shape.system || key.is_empty() => Ok(()),
            (None, _) if has_blocks => read_content(cursor, &mut self.system, end),
            (None, _) => read_part(cursor, &mut self.system, end),
            (Some(rank), _) => {
                self.rank = rank;
                self.prompt.clear();
                if !has_blocks {
                    return read_part(cursor, &mut self.prompt, end);
                }
                cursor.items(|message| {
                    message.members(|key, value| match key {
                        "content" => read_content(value, &mut self.prompt, end),
                        _ => Ok(()),
                    })
                })
            }
        }
    }

    /// Whether the prompt is absent, `""` or `[]`.
    pub fn is_empty(&self) -> bool {
        let is_empty = |part: &Range<usize>| match &self.body[part.clone()] {
            [b'[', inside @ .., b']'] => inside.trim_ascii_start().is_empty(),
            text => text == b"\"\"",
        };
        self.prompt.iter().all(is_empty)
    }

    /// The parts, in the order that a model reads them.
    pub fn finish(self) -> Vec<Range<usize>> {
        let mut parts = if self.system.is_empty() { self.prompt } else { [self.system, self.prompt].concat() };
        if let Some(first) = parts.first_mut() {
            first.start += length_through_billing_header(&self.body[first.clone()]);
        }
        parts
    }
}

/// A truncated part is still useful as a prefix.
fn read_part(cursor: &mut Cursor, parts: &mut Vec<Range<usize>>, body_length: usize) -> Result<(), Stop> {
    let (start, read) = (cursor.position(), cursor.value());
    if parts.len() < MOST_PARTS {
        parts.push(start..if read.is_ok() { cursor.position() } else { body_length });
    }
    read.map(drop)
}

/// Reads a string, or a list of blocks.
fn read_content(cursor: &mut Cursor, parts: &mut Vec<Range<usize>>, body_length: usize) -> Result<(), Stop> {
    if cursor.next_byte()? != b'[' {
        return read_part(cursor, parts, body_length);
    }
    cursor.items(|block| {
        block.members(|key, value| match key {
            "type" | "cache_control" => Ok(()),
            _ => read_part(value, parts, body_length),
        })
    })
}

/// The header ends with its string, or at an escape such as `\n`. Returns 0 if the part does not begin with one.
fn length_through_billing_header(part: &[u8]) -> usize {
    let start = &part[..part.len().min(BILLING_HEADER_WITHIN)];
    // Most prompts have no hyphen this early, and one byte is the cheaper search.
    let found = memchr::memchr(b'-', start).and_then(|_| memmem::find(start, BILLING_HEADER));
    found.map_or(0, |at| memchr::memchr2(b'"', b'\\', &part[at..]).map_or(part.len(), |end| at + end))
}
