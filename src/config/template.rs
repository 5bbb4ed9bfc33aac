//! Parses and expands text that contains `${VAR}` references and `{placeholder}`s.

use super::Environment;
use super::error::suggest;

pub const HTTP_PORT: &str = "port";
pub const GRPC_PORT: &str = "grpc_port";
pub const SOCKET: &str = "socket";
pub const SCRATCH: &str = "scratch";
const PLACEHOLDERS: [&str; 9] =
    [HTTP_PORT, GRPC_PORT, "NAME_port", SOCKET, SCRATCH, "gpu", "gpu_uuid", "worker", "self"];

/// A variable's value is plain text: it is never parsed for placeholders or quotes.
#[derive(Clone, PartialEq, Eq)]
pub struct Template(pub(super) Vec<Part>);

#[derive(Clone, PartialEq, Eq)]
pub(super) enum Part {
    Text(String),
    Variable { written: String, value: String },
    Placeholder(String),
}

impl Part {
    /// What a leading `~` stands for.
    pub fn home(environment: Environment) -> Result<Self, String> {
        home(environment).map(|home| Self::Variable { written: home.clone(), value: home })
    }
}

/// Returns the home folder, without a last slash.
pub(super) fn home(environment: Environment) -> Result<String, String> {
    let home = environment("HOME").filter(|home| !home.is_empty());
    let home = home.ok_or("`~` is the home folder, and gpulb's user has none; set HOME, or write the whole path")?;
    Ok(home.trim_end_matches('/').to_owned())
}

/// Only commands, `env` and `metrics` have placeholders.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Placeholders {
    Read,
    AreText,
}

impl Template {
    pub(super) fn parse(text: &str, environment: Environment, placeholders: Placeholders) -> Result<Self, String> {
        if text.contains('\0') {
            return Err("a value cannot hold a NUL character; remove it".to_owned());
        }
        let word_between =
            |rest, open, close| word_between(rest, open, close).filter(|_| placeholders == Placeholders::Read);
        let mut template = Self(Vec::new());
        let mut rest = text;
        while let Some(first) = rest.chars().next() {
            rest = if let Some(after) = rest.strip_prefix("$${") {
                template.push_text("${");
                after
            } else if let Some(after) = rest.strip_prefix("${") {
                let (inside, after) =
                    after.split_once('}').ok_or("`${` is never closed; write `$${` for a literal `${`")?;
                template.0.push(variable(inside, environment)?);
                after
            } else if let Some((word, after)) = word_between(rest, "{{", "}}") {
                template.push_text(&format!("{{{word}}}"));
                after
            } else if let Some((word, after)) = word_between(rest, "{", "}") {
                template.0.push(placeholder(word)?);
                after
            } else {
                let (plain, after) = rest.split_at(first.len_utf8());
                template.push_text(plain);
                after
            };
        }
        Ok(template)
    }

    fn push_text(&mut self, more: &str) {
        match self.0.last_mut() {
            Some(Part::Text(text)) => text.push_str(more),
            _ => self.0.push(Part::Text(more.to_owned())),
        }
    }

    pub fn placeholders(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|part| match part {
            Part::Placeholder(name) => Some(name.as_str()),
            _ => None,
        })
    }

    pub fn ports(&self) -> impl Iterator<Item = &str> {
        self.placeholders().filter(|name| is_port(name))
    }

    /// The text for a worker. A placeholder that `fill` does not know stays as written.
    pub fn render(&self, fill: &dyn Fn(&str) -> Option<String>) -> String {
        self.join(fill, |_, value| value)
    }

    /// The text for people: variables may hold secrets, so they stay as written.
    pub fn show(&self, fill: &dyn Fn(&str) -> Option<String>) -> String {
        self.join(fill, |written, _| written)
    }

    fn join(&self, fill: &dyn Fn(&str) -> Option<String>, variable: for<'a> fn(&'a str, &'a str) -> &'a str) -> String {
        let text = |part: &Part| match part {
            Part::Text(text) => text.clone(),
            Part::Variable { written, value } => variable(written, value).to_owned(),
            Part::Placeholder(name) => fill(name).unwrap_or_else(|| format!("{{{name}}}")),
        };
        self.0.iter().map(text).collect()
    }
}

fn is_port(name: &str) -> bool {
    name == HTTP_PORT || name.strip_suffix("_port").is_some_and(|stem| !stem.is_empty())
}

pub(super) fn is_variable_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// A hyphen counts as part of a word, so that `{grpc-port}` is reported and not passed on.
fn word_between<'a>(text: &'a str, open: &str, close: &str) -> Option<(&'a str, &'a str)> {
    let inside =
        text.strip_prefix(open).filter(|rest| rest.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_'))?;
    let (word, after) = inside.split_at(inside.find(|c: char| !c.is_ascii_alphanumeric() && c != '_' && c != '-')?);
    Some((word, after.strip_prefix(close)?))
}

fn placeholder(word: &str) -> Result<Part, String> {
    if is_port(word) || PLACEHOLDERS.contains(&word) {
        return Ok(Part::Placeholder(word.to_owned()));
    }
    Err(format!(
        "unknown placeholder {{{word}}} (for the text itself write {{{{{word}}}}}); {}",
        suggest(word, &PLACEHOLDERS)
    ))
}

fn variable(inside: &str, environment: Environment) -> Result<Part, String> {
    let (name, default) = inside.split_once(":-").map_or((inside, None), |(name, default)| (name, Some(default)));
    if !is_variable_name(name) || inside.contains('{') {
        return Err(
            "expected ${NAME} or ${NAME:-default}, with no braces in the default; write `$${` for a literal `${`"
                .to_owned(),
        );
    }
    // As in a shell, the default also replaces an empty value.
    let value = match (environment(name), default) {
        (Some(value), None) => value,
        (Some(value), Some(_)) if !value.is_empty() => value,
        (_, Some(default)) => default.to_owned(),
        (None, None) => {
            return Err(format!(
                "the variable {name} is not set in gpulb's environment; set it, give a default with \
                 ${{{name}:-default}}, or in a command write $${{{name}}} to leave it to the worker's shell"
            ));
        }
    };
    Ok(Part::Variable { written: format!("${{{inside}}}"), value })
}
