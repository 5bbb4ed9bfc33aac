//! Follows protobuf's wire format across chunks, keeping only the fields that are asked for.

const VARINT: u64 = 0;
const FIXED_64: u64 = 1;
const DELIMITED: u64 = 2;
const FIXED_32: u64 = 5;

/// What to do with a field that has a length.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Want {
    Skip,
    Keep,
    Enter,
}

pub trait Visitor {
    /// `path` is the numbers of the fields entered, and then this one's.
    fn want(&mut self, path: &[u32], length: u64) -> Want;
    fn kept(&mut self, path: &[u32], bytes: &[u8]);
}

#[derive(Debug)]
pub struct Malformed;

/// Keys, lengths and numbers. No real request comes near, and each costs far more than a skipped byte.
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
    /// Up to here the message holds nothing more to keep, though not all of that may have been fed.
    pub fn known_until(&self) -> u64 {
        if let State::Skipping { until } = self.state { until } else { self.at }
    }

    /// It then takes no more.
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

    /// No field may reach beyond the one that holds it.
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
            // A field that ends here has been closed above, so this one overruns its parent.
            if !matches!(self.state, State::Key) || self.varint.shift > 0 {
                return Err(Malformed);
            }
        }
        Ok(())
    }
}
