//! Builds a config from command-line flags. The flags become the same tree as a file, so both get the same checks.

use std::path::Path;

use super::yaml::{Node, Value};
use super::{Config, ConfigError, Environment};

const FLAG_OF_KEY: [(&str, &str); 8] = [
    ("listen", "--listen"),
    ("admin.listen", "--admin"),
    ("upstreams.default.gpus", "--gpus"),
    ("upstreams.default.ready", "--ready"),
    ("upstreams.default.concurrency", "--concurrency"),
    ("upstreams.default.workers", "--workers"),
    ("upstreams.default.preset", "--preset"),
    ("upstreams.default.command", "the command"),
];

#[derive(Debug, Default)]
pub struct Flags {
    pub listen: Vec<String>,
    pub admin: Option<String>,
    pub gpus: Vec<String>,
    pub ready: Option<String>,
    pub concurrency: Option<String>,
    pub workers: Option<String>,
    pub preset: Option<String>,
    pub command: Vec<String>,
}

impl Flags {
    pub fn to_config(&self, folder: &Path, environment: Environment) -> Result<Config, ConfigError> {
        let upstream = map([
            ("command", Some(list(&self.command))),
            ("gpus", one_or_list(&self.gpus)),
            ("concurrency", self.concurrency.as_deref().map(scalar)),
            ("workers", self.workers.as_deref().map(scalar)),
            ("preset", self.preset.as_deref().map(scalar)),
            ("ready", self.ready.as_deref().map(scalar)),
        ]);
        let tree = map([
            ("listen", one_or_list(&self.listen)),
            ("admin", Some(map([("listen", self.admin.as_deref().map(scalar))]))),
            ("upstreams", Some(map([("default", Some(upstream))]))),
        ]);
        Config::from_tree(&tree, "", folder, environment)
    }

    /// Returns the first flag that was given, with the equivalent key of a config file.
    pub fn first_given(&self) -> Option<(&'static str, &'static str)> {
        let flags = [
            ("--listen", "listen", !self.listen.is_empty()),
            ("--admin", "admin.listen", self.admin.is_some()),
            ("--gpus", "gpus", !self.gpus.is_empty()),
            ("--ready", "ready", self.ready.is_some()),
            ("--concurrency", "concurrency", self.concurrency.is_some()),
            ("--workers", "workers", self.workers.is_some()),
            ("--preset", "preset", self.preset.is_some()),
        ];
        flags.into_iter().find(|(.., is_given)| *is_given).map(|(flag, key, _)| (flag, key))
    }

    /// Formats an error with the flag's name, because the user wrote a flag and not a key.
    pub fn explain(error: &ConfigError) -> String {
        let path = error.place.path.as_str();
        let flag = FLAG_OF_KEY.iter().find(|(key, _)| path.starts_with(key)).map_or(path, |(_, flag)| flag);
        format!("{flag}: {}", error.message)
    }
}

fn scalar(text: &str) -> Node {
    Node { id: None, value: Value::Scalar { text: text.to_owned(), null: false } }
}

fn list(items: &[String]) -> Node {
    Node { id: None, value: Value::List(items.iter().map(|item| scalar(item)).collect()) }
}

fn one_or_list(items: &[String]) -> Option<Node> {
    match items {
        [] => None,
        [only] => Some(scalar(only)),
        _ => Some(list(items)),
    }
}

fn map<const N: usize>(entries: [(&str, Option<Node>); N]) -> Node {
    let given = entries.into_iter().filter_map(|(key, value)| Some((scalar(key), value?)));
    Node { id: None, value: Value::Map(given.collect()) }
}
