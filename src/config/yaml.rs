//! Turns the bytes of a config file into a tree of text.
//!
//! `serde_yaml::Value` does not work here: it rewrites `1.10` as `1.1` and loses line numbers. So the first pass reads
//! the structure, and the second reads every scalar as written. After an error, a third pass fails on purpose at the
//! faulty node, so that the parser reports its line.
//!
//! An event parser would need only one pass, but neither of the two safe ones fits. `saphyr-parser` rejects files that
//! gpulb accepts, such as a `{ }` that continues on a line with less indentation. `libyaml-safer` panics on a block
//! scalar at the end of a file.

use std::collections::HashSet;
use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, EnumAccess, MapAccess, SeqAccess, Visitor};

use super::error::{ConfigError, NodeId, Place};
use super::nesting::{MAX_DEPTH, first_line_too_deep};

pub const MAX_FILE_BYTES: usize = 1 << 20;
/// Needed because aliases can expand a small file into a huge tree.
const MAX_NODES: NodeId = 100_000;
const MAX_TEXT_BYTES: usize = 16 * MAX_FILE_BYTES;
const MERGE_KEY: &str = "<<";

#[derive(Clone, Debug)]
pub(super) struct Node {
    /// `None` for a node that was made from a flag.
    pub id: Option<NodeId>,
    pub value: Value,
}

#[derive(Clone, Debug)]
pub(super) enum Value {
    /// `null` marks what YAML reads as nothing: no value at all, `~` or `null`.
    Scalar {
        text: String,
        null: bool,
    },
    List(Vec<Node>),
    Map(Vec<(Node, Node)>),
}

impl Node {
    pub fn text(&self) -> Option<&str> {
        match &self.value {
            Value::Scalar { text, .. } => Some(text),
            _ => None,
        }
    }

    pub fn is_null(&self) -> bool {
        matches!(self.value, Value::Scalar { null: true, .. })
    }
}

/// The text of one config file.
pub struct Document {
    name: String,
    pub(super) text: String,
}

/// All that a later gpulb needs to read a config again, after the file has changed.
#[derive(Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct ConfigText {
    pub text: String,
    /// Where relative paths start.
    pub folder: std::ffi::OsString,
}

impl Document {
    pub fn decode(name: &str, bytes: &[u8]) -> Result<Self, String> {
        if bytes.len() > MAX_FILE_BYTES {
            return Err(format!("{name}: the file is over 1 MiB, which is the most that a config may be"));
        }
        // Windows PowerShell writes UTF-16 unless told otherwise.
        let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
            let (pairs, odd_byte) = rest.as_chunks();
            let units: Vec<u16> = pairs.iter().copied().map(unit).collect();
            let text = String::from_utf16(&units).ok().filter(|_| odd_byte.is_empty());
            text.ok_or_else(|| format!("{name}: the file is broken UTF-16; save it as UTF-8"))
        };
        let text = match bytes {
            [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
            [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
            _ => String::from_utf8(bytes.to_vec()).map_err(|error| {
                let line = bytes[..error.utf8_error().valid_up_to()].split(|byte| *byte == b'\n').count();
                format!("{name}, line {line}: the text is not UTF-8; save the file as UTF-8")
            })?,
        };
        Ok(Self { name: name.to_owned(), text: text.trim_start_matches('\u{feff}').to_owned() })
    }

    /// The tree, with merge keys applied and repeated keys refused.
    pub(super) fn tree(&self) -> Result<Node, ConfigError> {
        if let Some(line) = first_line_too_deep(&self.text) {
            return Err(Place::default().error(too_deep(line)));
        }
        let syntax = |error: serde_yaml::Error| Place::default().error(self.syntax_message(&error));
        let mut root = self.shape(None).map_err(syntax)?;
        if !root.is_null() {
            let mut budget = MAX_TEXT_BYTES;
            let fill = Fill { node: &mut root, budget: &mut budget };
            fill.deserialize(serde_yaml::Deserializer::from_str(&self.text)).map_err(syntax)?;
        }
        normalize(&mut root, &Place::default())?;
        Ok(root)
    }

    /// Formats an error, as in `config.yaml, line 3: upstreams.m.comand: unknown key; …`
    pub fn explain(&self, error: &ConfigError) -> String {
        let location = error.place.node.and_then(|node| self.shape(Some(node)).err()?.location());
        let line = location.map(|at| format!(", line {}", at.line())).unwrap_or_default();
        let colon = if error.place.path.is_empty() { "" } else { ": " };
        format!("{}{line}: {}{colon}{}", self.name, error.place.path, error.message)
    }

    fn shape(&self, stop_at: Option<NodeId>) -> Result<Node, serde_yaml::Error> {
        Shape { next_id: &mut 0, stop_at }.deserialize(serde_yaml::Deserializer::from_str(&self.text))
    }

    fn syntax_message(&self, error: &serde_yaml::Error) -> String {
        if let Some(at) = error.location().filter(|_| error.to_string().contains("recursion limit exceeded")) {
            return too_deep(at.line());
        }
        let line = error.location().and_then(|at| self.text.lines().nth(at.line().checked_sub(1)?));
        let odd_space = self.text.lines().position(|line| line.contains(is_odd_space));
        let hint = match (line, odd_space) {
            (Some(line), _) if line.trim_start_matches(' ').starts_with('\t') => "; indent with spaces, not tabs",
            (Some(line), _) if line.starts_with("```") => "; remove the ``` lines that came with a copied example",
            (_, Some(index)) => &format!("; line {} has {ODD_SPACE_ADVICE}", index + 1),
            (None, _) if self.text.contains("\n---") => "; a `---` line starts another document, so remove it",
            (Some(line), _) if line.contains('{') => {
                "; a value that starts with `{`, or has one inside [ ] or { }, needs quotes around it; \
                 also check the commas, and the space after a dash"
            }
            _ => "",
        };
        format!("not valid YAML: {error}{hint}")
    }
}

fn too_deep(line: usize) -> String {
    format!(
        "line {line} nests lists and maps more than {MAX_DEPTH} deep, which is the most that a config may; look for a bracket that is never closed, or a wrong indent"
    )
}

pub(super) const ODD_SPACE_ADVICE: &str = "a no-break space, as text copied from a web page does; type a plain space";

/// Matches non-ASCII whitespace, which looks like a space, but is not a separator in YAML or in a shell.
pub(super) fn is_odd_space(c: char) -> bool {
    c.is_whitespace() && !c.is_ascii()
}

/// Trims keys, refuses repeated ones, and applies `<<`.
fn normalize(node: &mut Node, place: &Place) -> Result<(), ConfigError> {
    let entries = match &mut node.value {
        Value::Scalar { .. } => return Ok(()),
        Value::List(items) => {
            return items.iter_mut().enumerate().try_for_each(|(n, item)| normalize(item, &place.item(n, item.id)));
        }
        Value::Map(entries) => entries,
    };
    let mut seen = HashSet::new();
    let mut inherited = Vec::new();
    for (mut key, mut value) in std::mem::take(entries) {
        let Value::Scalar { text: name, .. } = &mut key.value else {
            return Err(place.error("a key must be plain text; put quotes around a value that starts with `{{`"));
        };
        *name = name.trim().to_owned();
        let here = place.key(name, key.id);
        if !seen.insert(name.clone()) {
            return Err(here.error("this key is repeated; keep one of the two, or begin a list's next item with `- `"));
        }
        normalize(&mut value, &here)?;
        if name != MERGE_KEY {
            entries.push((key, value));
            continue;
        }
        let sources = if let Value::List(items) = value.value { items } else { vec![value] };
        for source in sources {
            let Value::Map(more) = source.value else {
                return Err(here.error("a merge key takes a map or a list of maps, as in `<<: *base`"));
            };
            inherited.extend(more);
        }
    }
    entries.extend(inherited.into_iter().filter(|(key, _)| key.text().is_some_and(|k| seen.insert(k.to_owned()))));
    Ok(())
}

/// Builds the tree with empty scalars, or fails on purpose at `stop_at`.
struct Shape<'a> {
    next_id: &'a mut NodeId,
    stop_at: Option<NodeId>,
}

impl Shape<'_> {
    fn child(&mut self) -> Shape<'_> {
        Shape { next_id: self.next_id, stop_at: self.stop_at }
    }
}

impl<'de> DeserializeSeed<'de> for Shape<'_> {
    type Value = Node;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Node, D::Error> {
        let id = *self.next_id;
        *self.next_id += 1;
        if id > MAX_NODES {
            return Err(de::Error::custom(format!("more than {MAX_NODES} values once aliases are expanded")));
        }
        if self.stop_at == Some(id) {
            return deserializer.deserialize_any(RefuseAll);
        }
        Ok(Node { id: Some(id), value: deserializer.deserialize_any(self)? })
    }
}

macro_rules! visit_scalars {
    (null: $null:literal, $($method:ident($($input:ty)?)),*) => {$(
        fn $method<E: de::Error>(self $(, _: $input)?) -> Result<Value, E> {
            Ok(Value::Scalar { text: String::new(), null: $null })
        }
    )*};
}

impl<'de> Visitor<'de> for Shape<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text, a list or a map")
    }

    visit_scalars!(null: true, visit_unit(), visit_none());
    visit_scalars!(null: false, visit_str(&str), visit_bool(bool), visit_f64(f64));
    visit_scalars!(null: false, visit_i64(i64), visit_u64(u64), visit_i128(i128), visit_u128(u128));

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = list.next_element_seed(self.child())? {
            items.push(item);
        }
        Ok(Value::List(items))
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Value, A::Error> {
        let mut entries = Vec::new();
        while let Some(key) = map.next_key_seed(self.child())? {
            entries.push((key, map.next_value_seed(self.child())?));
        }
        Ok(Value::Map(entries))
    }

    fn visit_enum<A: EnumAccess<'de>>(self, _: A) -> Result<Value, A::Error> {
        Err(de::Error::custom("a value that starts with `!` is a YAML tag, so put quotes around it"))
    }
}

struct RefuseAll;

impl Visitor<'_> for RefuseAll {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("nothing")
    }
}

/// Writes each scalar's text into a tree of the right shape.
struct Fill<'a> {
    node: &'a mut Node,
    budget: &'a mut usize,
}

impl<'de> DeserializeSeed<'de> for Fill<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        match self.node.value {
            Value::Scalar { .. } => deserializer.deserialize_str(self),
            _ => deserializer.deserialize_any(self),
        }
    }
}

impl<'de> Visitor<'de> for Fill<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("what the first pass found")
    }

    fn visit_str<E: de::Error>(self, written: &str) -> Result<(), E> {
        let left = self.budget.checked_sub(written.len());
        *self.budget = left.ok_or_else(|| E::custom("more than 16 MiB of text once aliases are expanded"))?;
        if let Value::Scalar { text, .. } = &mut self.node.value {
            written.clone_into(text);
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        if let Value::List(items) = &mut self.node.value {
            for node in items {
                list.next_element_seed(Fill { node, budget: self.budget })?;
            }
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        if let Value::Map(entries) = &mut self.node.value {
            for (key, value) in entries {
                map.next_key_seed(Fill { node: key, budget: self.budget })?;
                map.next_value_seed(Fill { node: value, budget: self.budget })?;
            }
        }
        Ok(())
    }
}
