//! Defines config errors, which say what is wrong and at which key.

use std::fmt;

/// A node's number in reading order.
pub(super) type NodeId = u32;

/// A key's dotted path, and the node whose line a message should name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Place {
    pub path: String,
    pub(super) node: Option<NodeId>,
}

impl Place {
    pub(super) fn key(&self, key: &str, node: Option<NodeId>) -> Self {
        // `token:abc`, with no space after the colon, is read as one key. Cut the secret off.
        let key = ["token:", "api_keys:"].into_iter().find(|secret| key.starts_with(secret)).unwrap_or(key);
        // Do the same for a variable written as in a shell, `HF_TOKEN=abc`.
        let is_assignment = |start: &&str| start.chars().all(|c| c.is_ascii_alphanumeric() || "_=-. ".contains(c));
        let key = key.split_inclusive('=').next().filter(is_assignment).unwrap_or(key);
        let dot = if self.path.is_empty() { "" } else { "." };
        Self { path: format!("{}{dot}{}", self.path, key.escape_debug()), node: node.or(self.node) }
    }

    pub(super) fn item(&self, index: usize, node: Option<NodeId>) -> Self {
        Self { path: format!("{}[{index}]", self.path), node: node.or(self.node) }
    }

    /// This path, with the line of `other`.
    pub(super) fn at_the_line_of(&self, other: &Self) -> Self {
        Self { path: self.path.clone(), node: other.node }
    }

    pub fn error(&self, message: impl fmt::Display) -> ConfigError {
        ConfigError { place: self.clone(), message: message.to_string() }
    }
}

/// [`Document::explain`](super::Document::explain) adds the file and the line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigError {
    pub place: Place,
    pub message: String,
}

/// The end of a message about an unknown word: the nearest known one, if it is near, and all of them.
pub(super) fn suggest(word: &str, known: &[&str]) -> String {
    let all = known.join(", ");
    match nearest(word, known) {
        Some(near) => format!("did you mean `{near}`? (known: {all})"),
        None => format!("use one of: {all}"),
    }
}

/// The known word that `word` is, or is a misspelling of.
pub(super) fn nearest<'a>(word: &str, known: &[&'a str]) -> Option<&'a str> {
    let word = word.to_lowercase();
    let (distance, near) = known.iter().map(|k| (strsim::damerau_levenshtein(&word, k), *k)).min()?;
    (distance <= 1 + word.len() / 5).then_some(near)
}
