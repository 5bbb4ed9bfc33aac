//! Walks the config tree and tracks the current path, so that every error names its key.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use super::error::suggest;
use super::template::{Part, Placeholders, Template, home};
use super::yaml::{Node, Value};
use super::{ConfigError, Environment, Place, Placed};

/// One value of the config.
#[derive(Clone)]
pub(super) struct Field<'a> {
    node: &'a Node,
    pub place: Place,
    pub environment: Environment<'a>,
    /// Where relative paths start.
    pub folder: &'a Path,
    /// The text of the whole file. Empty for flags and presets.
    pub source: &'a str,
}

impl<'a> Field<'a> {
    pub fn root(node: &'a Node, folder: &'a Path, environment: Environment<'a>) -> Self {
        Self { node, place: Place::default(), environment, folder, source: "" }
    }

    pub fn with_source(self, source: &'a str) -> Self {
        Self { source, ..self }
    }

    pub fn error(&self, message: impl Display) -> ConfigError {
        self.place.error(message)
    }

    pub fn placed<T>(&self, value: T) -> Placed<T> {
        Placed { value, place: self.place.clone() }
    }

    pub fn is_list(&self) -> bool {
        matches!(self.node.value, Value::List(_))
    }

    pub fn is_a_map(&self) -> bool {
        matches!(self.node.value, Value::Map(_))
    }

    /// Returns the value as it is written in the file.
    pub fn written(&self) -> Result<String, ConfigError> {
        match &self.node.value {
            Value::Scalar { text, .. } => Ok(text.clone()),
            Value::List(_) => Err(self.error("expected one value, not a list; if it is text, put quotes around it")),
            Value::Map(entries) => match entries.as_slice() {
                // YAML reads a bare {port} as a map with one key and no value, which tools write back as `port: null`.
                [(key, value)] if value.is_null() => Ok(format!("{{{}}}", key.text().unwrap_or_default())),
                _ => Err(self.error("expected one value, not a map; if it is text, put quotes around it")),
            },
        }
    }

    pub fn template(&self) -> Result<Template, ConfigError> {
        Template::parse(&self.written()?, self.environment, Placeholders::Read).map_err(|cause| self.error(cause))
    }

    /// Like [`Self::template`], and a leading `~/` is the home folder.
    pub fn word(&self) -> Result<Template, ConfigError> {
        let mut word = self.template()?;
        if let Some(Part::Text(text)) = word.0.first_mut()
            && text.starts_with("~/")
        {
            text.remove(0);
            word.0.insert(0, Part::home(self.environment).map_err(|cause| self.error(cause))?);
        }
        Ok(word)
    }

    /// A path starts at the config file's folder, or with `~/` at the home folder.
    pub fn resolve(&self, path: &str) -> Result<PathBuf, String> {
        Ok(match path.strip_prefix("~/") {
            Some(rest) => format!("{}/{rest}", home(self.environment)?).into(),
            None if path == "." => self.folder.to_owned(),
            None => self.folder.join(path),
        })
    }

    /// The value with `${VAR}` expanded and outer spaces dropped, then read by `read`.
    pub fn parse<T, E: Display>(&self, read: impl FnOnce(&str) -> Result<T, E>) -> Result<T, ConfigError> {
        if self.node.is_null() {
            return Err(self.error("this has no value; give one, or remove it"));
        }
        let template = Template::parse(&self.written()?, self.environment, Placeholders::AreText);
        let template = template.map_err(|cause| self.error(cause))?;
        let (text, written) = (template.render(&|_| None), template.show(&|_| None));
        read(text.trim()).map_err(|cause| {
            // Error messages quote the value. Show it as written, because an expanded variable may contain a secret.
            let quoted = |text: &str| format!("{:?}", text.trim());
            self.error(cause.to_string().replace(&quoted(&text), &quoted(&written)))
        })
    }

    /// Returns the items of a list. A single value counts as a list with one item.
    pub fn items(&self) -> Vec<Self> {
        let Value::List(items) = &self.node.value else { return vec![self.clone()] };
        let item = |(n, node): (usize, &'a Node)| Self { node, place: self.place.item(n, node.id), ..*self };
        items.iter().enumerate().map(item).collect()
    }

    /// The entries of a map whose keys the user chooses.
    pub fn entries(&self) -> Result<Vec<(&'a str, Self)>, ConfigError> {
        let entry = |(key, node): &'a (Node, Node)| {
            let name = key.text().unwrap_or_default();
            (name, Self { node, place: self.place.key(name, key.id), ..*self })
        };
        match &self.node.value {
            Value::Map(entries) => Ok(entries.iter().map(entry).collect()),
            // A section whose lines are all commented out is null.
            Value::Scalar { null: true, .. } => Ok(Vec::new()),
            _ => Err(self.error("expected `key: value` pairs, each with a space after the colon")),
        }
    }

    /// A map that may hold only `keys`.
    pub fn section(&self, keys: &[&str]) -> Result<Section<'a>, ConfigError> {
        let example = keys.first().unwrap_or(&"key");
        let entries = self.entries().map_err(|_| {
            self.error(format!(
                "expected keys ({}), each as in `{example}: …`, with a space after the colon",
                keys.join(", ")
            ))
        })?;
        // As in Compose files, top-level `x-` keys are allowed, to hold YAML anchors.
        let holds_anchors = |key: &str| self.place.path.is_empty() && key.starts_with("x-");
        if let Some((key, field)) = entries.iter().find(|(key, _)| !keys.contains(key) && !holds_anchors(key)) {
            return Err(field.error(format!("unknown key; {}", suggest(key, keys))));
        }
        Ok(Section { entries, place: self.place.clone(), folder: self.folder })
    }
}

#[derive(Clone)]
pub(super) struct Section<'a> {
    entries: Vec<(&'a str, Field<'a>)>,
    pub place: Place,
    folder: &'a Path,
}

impl<'a> Section<'a> {
    pub fn get(&self, key: &str) -> Option<&Field<'a>> {
        self.entries.iter().find(|(name, _)| *name == key).map(|(_, field)| field)
    }

    /// Appends the defaults. The section's own entries win, because `get` returns the first entry for a key.
    pub fn with_defaults(mut self, defaults: Self) -> Self {
        self.entries.extend(defaults.entries);
        self
    }

    /// Where `key` is, or else where it would go.
    pub fn place_of(&self, key: &str) -> Place {
        self.get(key).map_or_else(|| self.place.key(key, None), |field| field.place.clone())
    }

    /// Reads `default` as if the file had it under `key`.
    pub fn read_default<T>(&self, key: &str, default: &str, read: impl Fn(&Field) -> T) -> T {
        let node = Node { id: None, value: Value::Scalar { text: default.to_owned(), null: default.is_empty() } };
        read(&Field { place: self.place_of(key), ..Field::root(&node, self.folder, &|_| None) })
    }

    pub fn optional<T, E: Display>(
        &self,
        key: &str,
        read: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>, ConfigError> {
        self.get(key).map(|field| field.parse(read)).transpose()
    }

    pub fn or<T, E: Display>(
        &self,
        key: &str,
        default: T,
        read: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<T, ConfigError> {
        Ok(self.optional(key, read)?.unwrap_or(default))
    }

    /// The section under `key`, which is empty if the key is absent.
    pub fn section(&self, key: &str, keys: &[&str]) -> Result<Self, ConfigError> {
        match self.get(key) {
            Some(field) => field.section(keys),
            None => Ok(Self { entries: Vec::new(), place: self.place_of(key), folder: self.folder }),
        }
    }
}
