//! Finds commands that are valid, but probably do not do what the operator means.

use super::command::VISIBLE_DEVICES;
use super::template::{Part, is_variable_name};
use super::{Supervised, Template, command};

/// Flags whose value is a CUDA ordinal.
const DEVICE_FLAGS: [&str; 6] = ["--device", "--device-id", "--gpu", "--gpu-id", "--base-gpu-id", "--main-gpu"];
const CONTAINER_TOOLS: [&str; 3] = ["docker", "podman", "nerdctl"];

/// Each message states the cause and the fix. None quotes a variable's value.
pub(super) fn about_the_command(worker: &Supervised) -> impl Iterator<Item = String> {
    let text = worker.command.iter().map(|word| word.show(&|_| None)).collect::<Vec<_>>().join(" ");
    let words: Vec<_> = text.split(|c: char| c.is_whitespace() || "\"';".contains(c)).collect();
    let unexpanded = about_unexpanded_text(&worker.command);
    [unexpanded, about_the_pin(&words, worker), about_a_container(&words, worker)].into_iter().flatten()
}

/// A shell expands these itself, so a command that runs one gets no warning.
pub(super) fn about_unexpanded_text(words: &[Template]) -> Option<String> {
    if command::position_of_a_script(words).is_some() {
        return None;
    }
    words.iter().flat_map(|word| &word.0).find_map(|part| {
        let Part::Text(text) = part else { return None };
        let names =
            text.split('$').skip(1).filter_map(|rest| rest.split(|c: char| !c.is_alphanumeric() && c != '_').next());
        // `$model` is more likely a template or a part of a password.
        match names.into_iter().find(|name| is_variable_name(name) && !name.contains(char::is_lowercase)) {
            Some(VISIBLE_DEVICES) => Some(format!("no shell expands ${VISIBLE_DEVICES} here; write {{gpu}}")),
            Some(name) => {
                Some(format!("no shell expands ${name} here, so the worker gets that text; write ${{{name}}}"))
            }
            None => {
                text.contains("=~/").then(|| "`~` is the home folder only at the start of a word; write ${HOME}".into())
            }
        }
    })
}

/// Returns the values that follow `name`, as in `name=value` and `name value`.
fn values_of<'a>(words: &'a [&str], name: &'a str) -> impl Iterator<Item = &'a str> {
    let words = words.iter().copied().filter(|word| !word.is_empty());
    words.clone().zip(words.skip(1).chain([""])).filter_map(move |(word, next)| match word.strip_prefix(name)? {
        "" if name.starts_with('-') => Some(next),
        "=" => Some(next),
        rest => rest.strip_prefix('='),
    })
}

fn follows_the_pin(value: &str) -> bool {
    value.contains("{gpu") || value.starts_with(&format!("${VISIBLE_DEVICES}"))
}

fn about_the_pin(words: &[&str], worker: &Supervised) -> Option<String> {
    // In a container that was given one GPU, 0 is that GPU.
    let is_confined = runs_a_container(words) && gives_a_container_its_gpu(words);
    let is_fixed = |name: &&str| !is_confined && values_of(words, name).any(|value| !follows_the_pin(value));
    // ComfyUI copies `--cuda-device` into the variable.
    if let Some(name) = [VISIBLE_DEVICES, "--cuda-device"].into_iter().find(is_fixed) {
        return Some(format!(
            "{name} here replaces the {VISIBLE_DEVICES} that pins each worker, so all copies use the same GPU; \
             remove it, and choose the GPUs with `gpus`"
        ));
    }
    let unsets_it = |pair: &[&str]| matches!(pair, ["env", "-i" | "-"] | ["-u" | "unset", VISIBLE_DEVICES]);
    if words.windows(2).any(unsets_it) && values_of(words, VISIBLE_DEVICES).next().is_none() {
        return Some(format!(
            "this removes {VISIBLE_DEVICES}, so all copies use the same GPU; add {VISIBLE_DEVICES}={{gpu}}"
        ));
    }
    let in_flags =
        DEVICE_FLAGS.into_iter().flat_map(|flag| values_of(words, flag)).map(|value| value.trim_start_matches("CUDA"));
    let in_names = words.iter().filter_map(|word| word.rsplit('=').next()?.strip_prefix("cuda:"));
    // A flag with {gpu} may be for a server that sets the variable itself, so only `cuda:{gpu}` is surely wrong.
    let is_hidden = |ordinal: &&str| ordinal.parse().is_ok_and(|number: usize| number >= worker.gpus_per_worker.value);
    let ordinal = in_flags.filter(is_hidden).chain(in_names.filter(|it| *it == "{gpu}" || is_hidden(it))).next()?;
    Some(format!(
        "a worker sees only its own GPUs, numbered from 0, so it may have no device {ordinal}; write 0, as in cuda:0"
    ))
}

fn gives_a_container_its_gpu(words: &[&str]) -> bool {
    let selects =
        |word: &str| ["device=", "gpu=", "VISIBLE_DEVICES=", "/dev/nvidia"].iter().any(|sign| word.contains(sign));
    words.iter().any(|word| word.contains("{gpu") && selects(word))
}

fn runs_a_container(words: &[&str]) -> bool {
    let mut from_the_tool =
        words.iter().skip_while(|word| !CONTAINER_TOOLS.contains(&word.rsplit('/').next().unwrap_or(word)));
    from_the_tool.any(|word| *word == "run")
}

fn about_a_container(words: &[&str], worker: &Supervised) -> Option<String> {
    let is_pinned = gives_a_container_its_gpu(words) || words.iter().any(|word| word.contains(VISIBLE_DEVICES));
    let message = match (is_pinned, &worker.stop_command) {
        _ if !runs_a_container(words) => return None,
        _ if words.windows(2).any(|pair| matches!(pair, ["run" | "--rm", "-d" | "--detach" | "-it" | "-itd"])) => {
            "a container must stay in the foreground, and has no terminal; remove -d and -it"
        }
        (false, _) => {
            "a container does not inherit CUDA_VISIBLE_DEVICES, so all copies use the same GPU; \
             give it `--gpus device={gpu_uuid}`"
        }
        (true, None) => {
            "a container can outlive this command and keep its GPU; give it `--name NAME-{port}`, \
             and set `stop_command: docker rm -f NAME-{port}`"
        }
        _ => return None,
    };
    Some(message.to_owned())
}
