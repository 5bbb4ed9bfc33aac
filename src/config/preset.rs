//! Applies presets: defaults for known servers. Each is a file in `presets/`, and the user's settings override it.

use std::path::Path;

use super::command::position_of_a_script;
use super::field::{Field, Section};
use super::values::{boolean, count, one_of};
use super::yaml::Node;
use super::{ConfigError, Document, HTTP_PORT, Place, PortLayout, Supervised, Template};

macro_rules! presets {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../presets/", $name, ".yaml")))),*] };
}

pub(super) const PRESETS: [(&str, &str); 9] =
    presets!["gradio", "llama-server", "mlserver", "ollama", "sglang", "tei", "tfserving", "triton", "vllm"];
/// The keys of an upstream that a preset may set.
const SETTINGS: [&str; 7] = ["concurrency", "api", "ready", "deep_probe", "host_header", "metrics", "sticky"];

pub fn preset_names() -> [&'static str; PRESETS.len()] {
    PRESETS.map(|(name, _)| name)
}

pub(super) struct Preset(Node);

impl Preset {
    pub fn named(name: &str) -> Result<Self, String> {
        let document = Document::decode(name, one_of(&PRESETS)(name)?.as_bytes())?;
        document.tree().map(Self).map_err(|error| document.explain(&error))
    }

    fn top(&self) -> Result<Section<'_>, ConfigError> {
        Field::root(&self.0, Path::new("/"), &|_| None).section(&[
            "settings",
            "env",
            "arguments",
            "port",
            "local_hosts_only",
            "memory_flags",
            "unqueued_paths",
            "blocked_with_sleep",
        ])
    }

    pub fn settings(&self) -> Result<Section<'_>, ConfigError> {
        self.top()?.section("settings", &SETTINGS)
    }

    pub fn needs_a_local_host(&self) -> Result<bool, ConfigError> {
        self.top()?.or("local_hosts_only", false, boolean)
    }

    /// These add to the user's own.
    pub fn unqueued_paths(&self) -> Result<Vec<String>, ConfigError> {
        self.texts("unqueued_paths")
    }

    pub fn blocked_with_sleep(&self) -> Result<Vec<String>, ConfigError> {
        self.texts("blocked_with_sleep")
    }

    fn texts(&self, key: &str) -> Result<Vec<String>, ConfigError> {
        self.top()?.get(key).map(Field::items).unwrap_or_default().iter().map(Field::written).collect()
    }

    /// Warns of copies that share a GPU, if each would claim nearly all of its memory.
    pub fn warning_about_memory(&self, worker: &Supervised) -> Result<Option<String>, ConfigError> {
        let flags = self.texts("memory_flags")?;
        let (own, copies) = (words_of(&worker.command), worker.workers_per_gpu);
        let lacks_them = copies > 1 && !own.iter().any(|word| flags.contains(&word.replace('_', "-")));
        Ok(flags.first().filter(|_| lacks_them).map(|flag| {
            format!("the first of {copies} copies takes nearly all of a GPU's memory; give each its share with {flag}")
        }))
    }

    fn describe_port(&self, worker: &mut Supervised) -> Result<(), ConfigError> {
        let port = self.top()?.section("port", &["offsets", "spacing", "random_from", "hint"])?;
        let number = |text: &str| count(1..=u16::MAX.into())(text).map(|number| number as u16);
        let offsets = port.get("offsets").map(Field::items).unwrap_or_default();
        worker.port_layout = PortLayout {
            offsets: offsets.iter().map(|offset| offset.parse(number)).collect::<Result<_, _>>()?,
            spacing: port.or("spacing", PortLayout::SINGLE.spacing, number)?,
            random_from: port.or("random_from", PortLayout::SINGLE.random_from, number)?,
        };
        worker.port_hint = port.get("hint").map(Field::written).transpose()?;
        Ok(())
    }

    /// Adds the variables and the flags that the user has not given.
    pub fn apply(&self, worker: &mut Supervised, command: &Place) -> Result<(), ConfigError> {
        self.describe_port(worker)?;
        let top = self.top()?;
        for (name, value) in top.get("env").map(Field::entries).transpose()?.unwrap_or_default() {
            if worker.env.iter().all(|(own, _)| own != name) {
                worker.env.push((name.to_owned(), value.template()?));
            }
        }
        let (own, mut missing) = (words_of(&worker.command), Vec::new());
        for argument in top.get("arguments").map(Field::items).unwrap_or_default() {
            let argument = argument.section(&["add", "unless"])?;
            let list =
                |key| argument.get(key).map(Field::items).unwrap_or_default().iter().map(Field::template).collect();
            let (add, unless): (Result<Vec<_>, _>, Result<Vec<_>, _>) = (list("add"), list("unless"));
            let (add, unless) = (add?, unless?);
            let flag = words_of(&add).into_iter().take(1).collect::<Vec<_>>();
            let mut signs = unless.chunks(1).map(words_of).chain([flag]);
            if !signs.any(|sign| own.windows(sign.len().max(1)).any(|words| words == sign)) {
                missing.extend(add);
            }
        }
        let script = position_of_a_script(&worker.command);
        if script.is_some() && !missing.is_empty() && !own.iter().any(|word| word == "$@") {
            let flags: Vec<_> = missing.iter().map(|word| word.show(&|_| None)).collect();
            return Err(command.error(format!(
                "the preset adds `{}` at the end, where a shell's script would not pass it on; write those flags \
                 into the script, or end it with \"$@\"",
                flags.join(" ")
            )));
        }
        // The first argument after `sh -c SCRIPT` becomes `$0`, so insert the program's name before the flags.
        if script == Some(worker.command.len() - 1) && !missing.is_empty() {
            worker.command.extend(worker.command.first().cloned());
        }
        worker.command.extend(missing);
        if !worker.ports().contains(HTTP_PORT)
            && !worker.names_a_socket()
            && !own.iter().any(|word| word.contains("$port") || word.contains("${port}"))
        {
            return Err(command.error(
                "this sets a port of its own, which gpulb would not know; leave it to the preset, or write {port}",
            ));
        }
        Ok(())
    }
}

/// Splits a command into lowercase words, so that `--a=b` and `--a b` compare equal, even inside a script.
fn words_of(command: &[Template]) -> Vec<String> {
    let text = command.iter().map(|word| word.render(&|_| None)).collect::<Vec<_>>().join(" ").to_lowercase();
    text.split(|c: char| c.is_whitespace() || "=\"'".contains(c))
        .filter(|word| !word.is_empty())
        .map(String::from)
        .collect()
}
