//! Scans one gRPC message for the fields that routing needs, with any chunking and compression.

use std::collections::BTreeSet;
use std::ops::ControlFlow::{Break, Continue};

use prost::Message as _;

use super::grpc::PREFIX_BYTES;
use super::inflate::{Encoding, Inflater};
use super::protobuf::{Visitor, Walker, Want};

/// The longest model, region or sequence name that gpulb supports. Triton limits a sequence id to 128 bytes.
pub const LONGEST_NAME: usize = 4 << 10;
/// Further regions are ignored. If such a region is on another GPU, the worker reports it as unknown.
const MOST_REGIONS: usize = 1024;

/// The parts of an inference request that decide where it must run.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Facts {
    pub model: Option<String>,
    pub regions: BTreeSet<String>,
    pub sequence: Option<SequenceId>,
    pub starts: bool,
    pub ends: bool,
}

/// The number 1 and the text "1" are different sequences.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum SequenceId {
    Number(u64),
    Text(String),
}

/// A value of KServe's `parameters`.
#[derive(Clone, PartialEq, prost::Oneof)]
pub enum Parameter {
    #[prost(bool, tag = "1")]
    Flag(bool),
    #[prost(int64, tag = "2")]
    Signed(i64),
    #[prost(string, tag = "3")]
    Text(String),
    #[prost(uint64, tag = "5")]
    Unsigned(u64),
}

#[derive(prost::Message)]
struct Value {
    #[prost(oneof = "Parameter", tags = "1, 2, 3, 5")]
    choice: Option<Parameter>,
}

#[derive(prost::Message)]
struct Entry {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(message, optional, tag = "2")]
    value: Option<Value>,
}

impl Facts {
    pub fn note_request_parameter(&mut self, key: &str, value: Parameter) {
        match (key, value) {
            ("sequence_id", Parameter::Signed(id)) => {
                self.sequence = (id != 0).then_some(SequenceId::Number(id as u64))
            }
            ("sequence_id", Parameter::Unsigned(id)) => self.sequence = (id != 0).then_some(SequenceId::Number(id)),
            ("sequence_id", Parameter::Text(id)) => self.sequence = (!id.is_empty()).then_some(SequenceId::Text(id)),
            ("sequence_start", Parameter::Flag(starts)) => self.starts = starts,
            ("sequence_end", Parameter::Flag(ends)) => self.ends = ends,
            _ => {}
        }
    }

    pub fn note_tensor_parameter(&mut self, key: &str, value: Parameter) {
        if let ("shared_memory_region", Parameter::Text(name)) = (key, value)
            && self.regions.len() < MOST_REGIONS
        {
            self.regions.insert(name);
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Schema {
    /// KServe's `ModelInferRequest`.
    Infer,
    /// The model's name is at this path of field numbers, and nothing else matters.
    NameAt(&'static [u32]),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScanState {
    Incomplete,
    /// Raw tensors have begun, so the facts are probably complete. Encoders put raw tensors last, but need not.
    Probable,
    /// There is nothing more to find. This also applies to a malformed message.
    Complete,
    /// The message inflates beyond the limit before its facts are known, or has far too many fields.
    OverLimit,
}

struct Reader {
    schema: Schema,
    facts: Facts,
    has_reached_raw_tensors: bool,
}

impl Reader {
    fn has_its_name(&self) -> bool {
        self.schema != Schema::Infer && self.facts.model.is_some()
    }
}

impl Visitor for Reader {
    fn want(&mut self, path: &[u32], length: u64) -> Want {
        let want = match (self.schema, path) {
            // The model; parameters of the request, of an input and of an output.
            (Schema::Infer, [1 | 4] | [5, 4] | [6, 2]) => Want::Keep,
            (Schema::Infer, [5 | 6]) => Want::Enter,
            (Schema::NameAt(name), _) if name == path => Want::Keep,
            (Schema::NameAt(name), _) if name.starts_with(path) => Want::Enter,
            _ => Want::Skip,
        };
        self.has_reached_raw_tensors |= self.schema == Schema::Infer && path == [7];
        if want == Want::Keep && length > 2 * LONGEST_NAME as u64 { Want::Skip } else { want }
    }

    fn kept(&mut self, path: &[u32], bytes: &[u8]) {
        if self.schema != Schema::Infer || path == [1] {
            self.facts.model = Some(String::from_utf8_lossy(bytes).into_owned());
        } else if let Ok(Entry { key, value: Some(Value { choice: Some(value) }) }) = Entry::decode(bytes) {
            let note = if path == [4] { Facts::note_request_parameter } else { Facts::note_tensor_parameter };
            note(&mut self.facts, &key, value);
        }
    }
}

pub struct Scanner {
    encoding: Option<Encoding>,
    /// How much more may be inflated.
    allowance: usize,
    prefix: Vec<u8>,
    length: usize,
    fed: usize,
    inflater: Option<Inflater>,
    walker: Walker,
    reader: Reader,
    /// Set when reading has stopped before the message's end.
    conclusion: Option<ScanState>,
}

impl Scanner {
    pub fn new(schema: Schema, encoding: Option<Encoding>, most_inflated: usize) -> Self {
        let reader = Reader { schema, facts: Facts::default(), has_reached_raw_tensors: false };
        let (prefix, length, fed, inflater, walker, conclusion) = Default::default();
        Self { encoding, allowance: most_inflated, prefix, length, fed, inflater, walker, reader, conclusion }
    }

    pub fn facts(&self) -> &Facts {
        &self.reader.facts
    }

    pub fn has_ended(&self) -> bool {
        self.prefix.len() == PREFIX_BYTES && self.fed == self.length
    }

    pub fn scan_state(&self) -> ScanState {
        let is_plain = self.prefix.len() == PREFIX_BYTES && self.inflater.is_none();

        match self.conclusion {
            _ if self.walker.is_exhausted() => ScanState::OverLimit,
            Some(conclusion) => conclusion,
            // The usual case, even after the first chunk: the last tensor extends to the end of the message.
            None if is_plain && self.walker.known_until() >= self.length as u64 => ScanState::Complete,
            None if self.has_ended() || self.reader.has_its_name() => ScanState::Complete,
            None if self.reader.has_reached_raw_tensors => ScanState::Probable,
            None => ScanState::Incomplete,
        }
    }

    /// Consumes bytes up to the end of the message, and returns how many.
    pub fn feed(&mut self, bytes: &[u8]) -> usize {
        let (prefix, rest) = bytes.split_at(bytes.len().min(PREFIX_BYTES - self.prefix.len()));
        self.prefix.extend_from_slice(prefix);
        if let (false, &[compressed, a, b, c, d]) = (prefix.is_empty(), self.prefix.as_slice()) {
            self.length = u32::from_be_bytes([a, b, c, d]) as usize;
            self.inflater = self.encoding.filter(|_| compressed != 0).map(Inflater::new);
            self.conclusion = (compressed != 0 && self.encoding.is_none()).then_some(ScanState::Complete);
        }
        let payload = &rest[..rest.len().min(self.length - self.fed)];
        self.fed += payload.len();
        if self.conclusion.is_none() {
            self.conclusion = self.read(payload);
        }
        prefix.len() + payload.len()
    }

    fn read(&mut self, payload: &[u8]) -> Option<ScanState> {
        let Some(inflater) = &mut self.inflater else {
            return self.walker.feed(payload, &mut self.reader).err().map(|_| ScanState::Complete);
        };
        let mut conclusion = None;
        let inflated = inflater.feed(payload, |plain| {
            let allowed = &plain[..plain.len().min(self.allowance)];
            self.allowance -= allowed.len();
            let is_malformed = self.walker.feed(allowed, &mut self.reader).is_err();

            let is_over_the_limit = allowed.len() < plain.len();
            // Inflating gigabytes of tensors would stall every other request.
            let skips_tensors = is_over_the_limit && self.reader.has_reached_raw_tensors;
            conclusion = if self.walker.is_exhausted() {
                Some(ScanState::OverLimit)
            } else if is_malformed || self.reader.has_its_name() || skips_tensors {
                Some(ScanState::Complete)
            } else {
                is_over_the_limit.then_some(ScanState::OverLimit)
            };
            if conclusion.is_some() { Break(()) } else { Continue(()) }
        });
        conclusion.or(inflated.err().map(|_| ScanState::Complete))
    }
}
