//! Finds the token counts of a reply while it streams by, in a few bytes of memory.
//!
//! The reader follows the JSON's nesting, so a model's words and a tool's arguments are never taken for a count.

use http::HeaderMap;
use memchr::{memchr, memchr2, memchr3};

/// Longer than every name that matters.
const LONGEST_NAME: usize = 32;
const READABLE_TYPES: [&[u8]; 3] = [b"application/json", b"text/event-stream", b"application/x-ndjson"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tokens {
    pub input: u64,
    pub output: u64,
}

/// An object that holds counts, or holds such an object.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Object {
    Reply,
    /// In an event, Responses has its reply under `response`, and Anthropic under `message`.
    Inner,
    Usage,
    Timings,
}

#[derive(Clone, Copy)]
enum Count {
    Prompt,
    Input,
    Output,
    Total,
    /// Anthropic leaves these two out of its input.
    CacheRead,
    CacheWritten,
    /// llama-server ends a stream with these three, even if the client did not ask for usage.
    Evaluated,
    Reused,
    Predicted,
}

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    BetweenStrings,
    InAString,
    AfterABackslash,
    /// After the name of a count. Holds the digits so far.
    InACount(Count, Option<u64>),
}

#[derive(Default)]
pub struct TokenCounter {
    state: State,
    depth: usize,
    /// The open objects from the outside in, up to the first that holds no counts.
    objects: Vec<Object>,
    /// The start of the current or last string, in such an object.
    name: Vec<u8>,
    /// A later value replaces an earlier one, because the counts in a stream are running totals.
    counts: [Option<u64>; 9],
}

impl TokenCounter {
    /// Returns `None` for a response that is not JSON, or is compressed.
    pub fn for_response(headers: &HeaderMap) -> Option<Self> {
        super::events::is_readable(headers, &READABLE_TYPES).then(Self::default)
    }

    pub fn feed(&mut self, mut chunk: &[u8]) {
        while !chunk.is_empty() {
            chunk = &chunk[self.step(chunk)..];
        }
    }

    /// `None` if the reply has had no count so far.
    pub fn tokens(&self) -> Option<Tokens> {
        let get = |count: Count| self.counts[count as usize];
        let sum = |counts: &[Count]| counts.iter().filter_map(|count| get(*count)).reduce(u64::saturating_add);
        let output = get(Count::Output).or(get(Count::Predicted));
        let input = get(Count::Prompt)
            .or_else(|| sum(&[Count::Input, Count::CacheRead, Count::CacheWritten]))
            .or_else(|| sum(&[Count::Evaluated, Count::Reused]))
            .or_else(|| Some(get(Count::Total)?.saturating_sub(output.unwrap_or(0))));
        input.or(output).map(|_| Tokens { input: input.unwrap_or(0), output: output.unwrap_or(0) })
    }

    /// Returns how many bytes it has read, which is 0 only if the state has changed.
    fn step(&mut self, chunk: &[u8]) -> usize {
        match self.state {
            State::BetweenStrings => {
                // Between events there are only field names and comments, whose quotes open no string.
                let next = if self.depth == 0 { memchr(b'{', chunk) } else { memchr3(b'"', b'{', b'}', chunk) };
                next.map_or(chunk.len(), |at| {
                    self.read_punctuation(chunk[at]);
                    at + 1
                })
            }
            State::InAString => {
                let (end, object) = (memchr2(b'"', b'\\', chunk), self.object());
                if object.is_some() {
                    let text = &chunk[..end.unwrap_or(chunk.len())];
                    self.name.extend_from_slice(&text[..text.len().min(LONGEST_NAME - self.name.len())]);
                }
                let Some(end) = end else { return chunk.len() };
                self.state = match object.and_then(|object| count_named(object, &self.name)) {
                    _ if chunk[end] == b'\\' => State::AfterABackslash,
                    Some(count) => State::InACount(count, None),
                    None => State::BetweenStrings,
                };
                end + 1
            }
            State::AfterABackslash => {
                self.state = State::InAString;
                1
            }
            State::InACount(count, digits) => {
                match (chunk[0], digits) {
                    (digit @ b'0'..=b'9', _) => {
                        let value = digits.unwrap_or(0).saturating_mul(10).saturating_add(u64::from(digit - b'0'));
                        self.state = State::InACount(count, Some(value));
                    }
                    (b':' | b' ' | b'\t' | b'\r' | b'\n', None) => {}
                    _ => {
                        self.counts[count as usize] = digits.or(self.counts[count as usize]);
                        self.state = State::BetweenStrings;
                        return 0;
                    }
                }
                1
            }
        }
    }

    fn read_punctuation(&mut self, byte: u8) {
        match byte {
            b'"' => self.state = State::InAString,
            b'{' => {
                let inner = match (self.object(), self.name.as_slice()) {
                    _ if self.depth == 0 => Some(Object::Reply),
                    (Some(Object::Reply | Object::Inner), b"usage") => Some(Object::Usage),
                    (Some(Object::Reply), b"response" | b"message") => Some(Object::Inner),
                    (Some(Object::Reply), b"timings") => Some(Object::Timings),
                    _ => None,
                };
                self.objects.extend(inner);
                self.depth += 1;
            }
            _ => {
                self.depth -= 1;
                self.objects.truncate(self.depth);
            }
        }
        self.name.clear();
    }

    /// The innermost open object, if it is one that matters.
    fn object(&self) -> Option<Object> {
        self.objects.last().copied().filter(|_| self.objects.len() == self.depth)
    }
}

fn count_named(object: Object, name: &[u8]) -> Option<Count> {
    Some(match (object, name) {
        (Object::Usage, b"prompt_tokens") | (Object::Reply, b"prompt_eval_count") => Count::Prompt,
        (Object::Usage, b"input_tokens") => Count::Input,
        (Object::Usage, b"completion_tokens" | b"output_tokens") | (Object::Reply, b"eval_count") => Count::Output,
        (Object::Usage, b"total_tokens") => Count::Total,
        (Object::Usage, b"cache_read_input_tokens") => Count::CacheRead,
        (Object::Usage, b"cache_creation_input_tokens") => Count::CacheWritten,
        (Object::Timings, b"prompt_n") => Count::Evaluated,
        (Object::Timings, b"cache_n") => Count::Reused,
        (Object::Timings, b"predicted_n") => Count::Predicted,
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_apis_counts_are_found_however_the_reply_is_cut() {
        let decoys = r#""text": "\\\"usage\": {\"prompt_tokens\": 9}\\", "input": {"usage": {"input_tokens": 9}, "eval_count": 9}"#;
        for (body, expected) in [
            (
                r#"{"usage": {"prompt_tokens": 12, "completion_tokens" : 345, "details": {"input_tokens": 9}}, @}"#,
                Some((12, 345)),
            ),
            (
                r#"{"data": [{"embedding": [0.1]}], "usage": {"prompt_tokens": 7, "cache_read_input_tokens": 4, "total_tokens": 7}}"#,
                Some((7, 0)),
            ),
            (r#"{"results": [], "usage": {"total_tokens": 5}}"#, Some((5, 0))),
            (
                ": it's \"open\n\ndata: {\"usage\":null,@}\n\ndata: {\"usage\":{\"prompt_tokens\":3,\"completion_tokens\":1}}\n\n\
                 data: {\"usage\":{\"prompt_tokens\":3,\"completion_tokens\":2}}\n\ndata: [DONE]\n\n",
                Some((3, 2)),
            ),
            (
                r#"data: {"response": {"usage": {"input_tokens": 4, "output_tokens": 6}, "metadata": {@}}}"#,
                Some((4, 6)),
            ),
            (
                "event: message_start\ndata: {\"message\":{\"usage\":{\"input_tokens\":2,\"cache_read_input_tokens\":30,\
                 \"output_tokens\":1}}}\n\ndata: {\"usage\":{\"input_tokens\":null,\"output_tokens\":8}}\n\n",
                Some((32, 8)),
            ),
            ("{\"message\":{@}}\n{\"done\":true,\"prompt_eval_count\":26,\"eval_count\":290}\n", Some((26, 290))),
            (r#"data: {"timings": {"cache_n": 10, "prompt_n": 1, "predicted_n": 4}}"#, Some((11, 4))),
            (r#"{"usage": {"prompt_tokens": 99999999999999999999999, "completion_tokens": -1}}"#, Some((u64::MAX, 0))),
            (r#"}} {"role": "eval_count", "n": 3, @}"#, None),
        ] {
            for size in [1, 2, 7, 1000] {
                let mut counter = TokenCounter::default();
                body.replace('@', decoys).as_bytes().chunks(size).for_each(|chunk| counter.feed(chunk));
                assert_eq!(counter.tokens().map(|it| (it.input, it.output)), expected, "{body} in chunks of {size}");
            }
        }
    }
}
