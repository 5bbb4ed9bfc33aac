//! Parses protobuf's wire format chunk by chunk, and keeps only the requested fields.

const VARINT: u64 = 0;
const FIXED_64: u64 = 1;
const DELIMITED: u64 = 2;
const FIXED_32: u64 = 5;

/// What to do with a length-delimited field.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Want {
    Skip,
    Keep,
    Enter,
}

pub trait Visitor {
    /// `path` holds the numbers of the enclosing fields, and then this field's number.
    fn want(&mut self, path: &[u32], length: u64) -> Want;
    fn kept(&mut self, path: &[u32], bytes: &[u8]);
}

#[derive(Debug)]
pub struct Malformed;

/// Limits keys, lengths and numbers, which cost far more to parse than skipped bytes. Real requests have far fewer.
const MOST_VARINTS: u32 = 1 << 18;

#[derive(Clone, Copy, Default)]
struct Varint {
    value: u64,
    shift: u32,
}

impl Varint {
    /// The value, once this byte completes it.
    fn push(&mut self, byte: u8) -> Result<Option<u64>, Malformed> {
        self.value |= u64::from(byte & 0x7f).checked_shl(self.shift).ok_or(Malformed)?;
        self.shift += 7;
        Ok((byte < 0x80).then(|| std::mem::take(self).value))
    }
}

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Key,
    Number,
    Length(u32),
    Skipping {
        until: u64,
    },
    Keeping {
        until: u64,
    },
}

#[derive(Default)]
pub struct Walker {
    at: u64,
    state: State,
    varint: Varint,
    varints: u32,
    path: Vec<u32>,
    /// Where each entered field ends.
    ends: Vec<u64>,
    kept: Vec<u8>,
}

impl Walker {
    /// Returns the offset up to which the message has nothing more to keep. It may be beyond the bytes fed so far.
    pub fn known_until(&self) -> u64 {
        if let State::Skipping { until } = self.state { until } else { self.at }
    }

    /// Returns true once `MOST_VARINTS` is reached. The walker then ignores further input.
    pub fn is_exhausted(&self) -> bool {
        self.varints >= MOST_VARINTS
    }

    pub fn feed(&mut self, mut bytes: &[u8], visitor: &mut impl Visitor) -> Result<(), Malformed> {
        while let Some(first) = bytes.first().filter(|_| !self.is_exhausted()) {
            let taken = match self.state {
                State::Skipping { until } | State::Keeping { until } => {
                    (until - self.at).min(bytes.len() as u64) as usize
                }
                _ => 1,
            };
            self.at += taken as u64;
            match self.state {
                State::Skipping { .. } => {}
                State::Keeping { .. } => self.kept.extend_from_slice(&bytes[..taken]),
                _ => {
                    if let Some(value) = self.varint.push(*first)? {
                        self.varints += 1;
                        self.state = self.after(value, visitor)?;
                    }
                }
            }
            self.close_fields(visitor)?;
            bytes = &bytes[taken..];
        }
        Ok(())
    }

    fn after(&mut self, varint: u64, visitor: &mut impl Visitor) -> Result<State, Malformed> {
        let State::Length(field) = self.state else {
            return Ok(match (self.state, varint & 7) {
                (State::Number, _) => State::Key,
                (_, VARINT) => State::Number,
                (_, FIXED_64) => State::Skipping { until: self.end_of(8)? },
                (_, FIXED_32) => State::Skipping { until: self.end_of(4)? },
                (_, DELIMITED) => State::Length((varint >> 3).try_into().map_err(|_| Malformed)?),
                _ => return Err(Malformed),
            });
        };
        let until = self.end_of(varint)?;
        self.path.push(field);
        Ok(match visitor.want(&self.path, varint) {
            Want::Skip => {
                self.path.pop();
                State::Skipping { until }
            }
            Want::Keep => State::Keeping { until },
            Want::Enter => {
                self.ends.push(until);
                State::Key
            }
        })
    }

    /// Returns where a field of this length ends. Fails if that is beyond the end of the enclosing field.
    fn end_of(&self, length: u64) -> Result<u64, Malformed> {
        self.at.checked_add(length).filter(|end| self.ends.last().is_none_or(|parent| end <= parent)).ok_or(Malformed)
    }

    fn close_fields(&mut self, visitor: &mut impl Visitor) -> Result<(), Malformed> {
        match self.state {
            State::Keeping { until } if until == self.at => {
                visitor.kept(&self.path, &self.kept);
                self.kept.clear();
                self.path.pop();
                self.state = State::Key;
            }
            State::Skipping { until } if until == self.at => self.state = State::Key,
            _ => {}
        }
        while self.ends.pop_if(|end| *end <= self.at).is_some() {
            self.path.pop();
            // A field that ends here was closed above, so a field that is still open overruns its parent.
            if !matches!(self.state, State::Key) || self.varint.shift > 0 {
                return Err(Malformed);
            }
        }
        Ok(())
    }
}
