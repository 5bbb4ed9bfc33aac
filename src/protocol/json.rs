//! Finds a few values in a JSON text, in one pass that decodes nothing else.
//!
//! A normal parser does not work here: servers accept `NaN` and broken surrogates, which parsers reject, and gpulb may
//! have only part of the text. This code checks only enough to find where each value ends.

use std::borrow::Cow;

const BLOCK_BYTES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// The text ends inside a value.
    Incomplete,
    Malformed,
}

pub struct Cursor<'a> {
    text: &'a [u8],
    at: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(text: &'a [u8]) -> Self {
        Self { text, at: if text.starts_with("\u{feff}".as_bytes()) { 3 } else { 0 } }
    }

    pub fn position(&self) -> usize {
        self.at
    }

    /// Calls `each` at every member's value, and skips values that `each` does not read. Skips a non-object whole.
    pub fn members(&mut self, mut each: impl FnMut(&str, &mut Self) -> Result<(), Stop>) -> Result<(), Stop> {
        self.sequence(b'{', b'}', |cursor| {
            if cursor.next_byte()? != b'"' {
                return Err(Stop::Malformed);
            }
            let key = string(cursor.value()?).unwrap_or_default();
            if cursor.take()? != b':' {
                return Err(Stop::Malformed);
            }
            cursor.visit(|cursor| each(&key, cursor))
        })
    }

    /// As [`Self::members`], for an array.
    pub fn items(&mut self, mut each: impl FnMut(&mut Self) -> Result<(), Stop>) -> Result<(), Stop> {
        self.sequence(b'[', b']', |cursor| cursor.visit(&mut each))
    }

    /// Moves past the next value, and returns its raw text.
    pub fn value(&mut self) -> Result<&'a [u8], Stop> {
        let (first, start) = (self.next_byte()?, self.at);
        match first {
            b'"' => self.pass_string()?,
            b'{' | b'[' => self.pass_nested()?,
            b',' | b':' | b'}' | b']' => return Err(Stop::Malformed),
            _ => self.pass_until(|byte| matches!(byte, b',' | b'}' | b']') || byte.is_ascii_whitespace())?,
        }
        Ok(&self.text[start..self.at])
    }

    fn sequence(
        &mut self,
        open: u8,
        close: u8,
        mut each: impl FnMut(&mut Self) -> Result<(), Stop>,
    ) -> Result<(), Stop> {
        if self.next_byte()? != open {
            return self.value().map(drop);
        }
        self.at += 1;
        if self.next_byte()? == close {
            return self.take().map(drop);
        }
        loop {
            each(self)?;
            match self.take()? {
                b',' => {}
                byte if byte == close => return Ok(()),
                _ => return Err(Stop::Malformed),
            }
        }
    }

    fn visit(&mut self, visitor: impl FnOnce(&mut Self) -> Result<(), Stop>) -> Result<(), Stop> {
        self.next_byte()?;
        let start = self.at;
        visitor(self)?;
        if self.at == start { self.value().map(drop) } else { Ok(()) }
    }

    /// The first byte of the next value.
    pub fn next_byte(&mut self) -> Result<u8, Stop> {
        self.pass_until(|byte| !byte.is_ascii_whitespace())?;
        Ok(self.text[self.at])
    }

    fn take(&mut self) -> Result<u8, Stop> {
        self.next_byte().inspect(|_| self.at += 1)
    }

    fn pass_until(&mut self, stops: impl Fn(u8) -> bool) -> Result<(), Stop> {
        self.at += self.text[self.at..].iter().position(|byte| stops(*byte)).ok_or(Stop::Incomplete)?;
        Ok(())
    }

    fn pass_string(&mut self) -> Result<(), Stop> {
        let inside = &self.text[self.at + 1..];
        let is_escaped =
            |quote: usize| inside[..quote].iter().rev().take_while(|byte| **byte == b'\\').count() % 2 == 1;
        let mut from = 0;
        loop {
            let quote = from + memchr::memchr(b'"', &inside[from..]).ok_or(Stop::Incomplete)?;
            if !is_escaped(quote) {
                self.at += 2 + quote;
                return Ok(());
            }
            // Code and dialogue have an escaped quote every few words, and a new search for each would be slow.
            from = quote + 1;
            while inside[from - 2..].first_chunk().is_some_and(has_quotes_and_all_are_escaped) {
                from += BLOCK_BYTES;
            }
        }
    }

    /// Counts the depth instead of recursing, so that deep nesting cannot overflow the stack.
    fn pass_nested(&mut self) -> Result<(), Stop> {
        let mut depth = 0_usize;
        loop {
            self.pass_until(|byte| matches!(byte, b'"' | b'{' | b'[' | b'}' | b']'))?;
            match self.text[self.at] {
                b'"' => self.pass_string()?,
                b'{' | b'[' => (depth, self.at) = (depth + 1, self.at + 1),
                _ => (depth, self.at) = (depth - 1, self.at + 1),
            }
            if depth == 0 {
                return Ok(());
            }
        }
    }
}

/// The block comes with the two bytes before it. A quote after two backslashes is not taken for escaped.
/// The loop has no branch, so that the compiler compares many bytes at once.
fn has_quotes_and_all_are_escaped(bytes: &[u8; BLOCK_BYTES + 2]) -> bool {
    let (mut has_a_quote, mut may_end) = (0_u8, 0_u8);
    for at in 0..BLOCK_BYTES {
        let is_quote = u8::from(bytes[at + 2] == b'"');
        has_a_quote |= is_quote;
        may_end |= is_quote & (u8::from(bytes[at + 1] != b'\\') | u8::from(bytes[at] == b'\\'));
    }
    has_a_quote > may_end
}

/// The text of a value that is a string.
pub fn string(value: &[u8]) -> Option<Cow<'_, str>> {
    let inside = value.strip_prefix(b"\"")?.strip_suffix(b"\"")?;
    if inside.contains(&b'\\') {
        serde_json::from_slice(value).ok().map(Cow::Owned)
    } else {
        // The strict check is the faster one, and this runs for every key.
        Some(str::from_utf8(inside).map_or_else(|_| String::from_utf8_lossy(inside), Cow::Borrowed))
    }
}

pub fn integer(value: &[u8]) -> Option<i128> {
    std::str::from_utf8(value).ok()?.parse().ok()
}
