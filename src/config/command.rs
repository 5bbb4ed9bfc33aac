//! Reads `command`: a list, or one string with shell quoting but no shell.

mod comments;

use super::ConfigError;
use super::field::Field;
use super::template::{Part, Placeholders, Template, is_variable_name};
use super::yaml::{ODD_SPACE_ADVICE, is_odd_space};

/// Encloses a part's index, which replaces that part while the string is split. No value can contain NUL.
const MARK: char = '\0';
pub(super) const VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";
const SHELLS: [&str; 5] = ["sh", "bash", "dash", "zsh", "ash"];
const SHELL_OPERATORS: [&str; 10] = ["&&", "||", "|", ";", "&", ">", ">>", "<", "2>", "2>&1"];

pub(super) fn read(field: &Field) -> Result<Vec<Template>, ConfigError> {
    let words = if field.is_list() {
        field.items().iter().map(Field::word).collect::<Result<_, _>>()?
    } else {
        read_line(&field.written()?, field).and_then(|line| split(&line)).map_err(|cause| field.error(cause))?
    };
    let program = words.first().map(|word| word.render(&|_| None)).unwrap_or_default();
    if program.trim().is_empty() {
        return Err(field.error("there is no program to run; write for example `python server.py --port {port}`"));
    }
    if let Some((name, _)) = program.split_once('=').filter(|(name, _)| is_variable_name(name)) {
        if name == VISIBLE_DEVICES {
            return Err(field
                .error(format!("gpulb sets {name} to pin each worker; remove it, and choose the GPUs with `gpus`")));
        }
        return Err(field.error(format!("no shell runs this, so set {name} under `env`, or start with `env {name}=…`")));
    }
    if words.iter().map(|word| word.show(&|_| None)).any(|word| word.ends_with("$PORT") && !word.contains(' ')) {
        return Err(field.error("no shell runs this, so $PORT would be passed as it stands; write {port}"));
    }
    // A shell's script has comments of its own, which folding joins in the same way.
    if let Some(script) = position_of_a_script(&words).and_then(|position| words.get(position)) {
        refuse_folded(&comments::scan(&script.show(&|_| None)).comments, field).map_err(|cause| field.error(cause))?;
    }
    Ok(words)
}

/// Reads `stop_command`.
pub(super) fn read_optional(field: &Field) -> Result<Option<Vec<Template>>, ConfigError> {
    let is_none = !field.is_list() && field.written()?.trim().eq_ignore_ascii_case("none");
    (!is_none).then(|| read(field)).transpose()
}

fn refuse_folded(comments: &[&str], field: &Field) -> Result<(), String> {
    if comments.iter().any(|comment| comments::swallows_a_line(comment, field.source)) {
        return Err("YAML joins these lines into one, so the # comment would also drop the lines after it; \
                    begin the value with `|` instead of `>` or a quote, or remove the comment"
            .to_owned());
    }
    Ok(())
}

fn read_line(text: &str, field: &Field) -> Result<Template, String> {
    let scanned = comments::scan(text);
    refuse_folded(&scanned.comments, field)?;
    let mut parts = Vec::new();
    for (position, piece) in scanned.pieces.iter().enumerate() {
        parts.extend((position > 0).then(|| Part::home(field.environment)).transpose()?);
        parts.extend(Template::parse(piece, field.environment, Placeholders::Read)?.0);
    }
    Ok(Template(parts))
}

/// Splits before variables are filled in, so that a space or a quote in one never makes a new word.
fn split(line: &Template) -> Result<Vec<Template>, String> {
    let mask = |(number, part): (usize, &Part)| match part {
        Part::Text(text) => text.clone(),
        _ => format!("{MARK}{number}{MARK}"),
    };
    let masked = join_lines(&line.0.iter().enumerate().map(mask).collect::<String>());
    let words = shlex::split(&masked).ok_or("a quote is never closed, or a backslash ends the line")?;
    if shlex::split(&masked.replace(is_odd_space, " ")).is_some_and(|plain| plain.len() != words.len()) {
        return Err(format!("this has {ODD_SPACE_ADVICE}"));
    }
    let is_unquoted = |word: &str| masked.split_whitespace().any(|bare| bare == word);
    if let Some(operator) = words.iter().find(|word| SHELL_OPERATORS.contains(&word.as_str()) && is_unquoted(word)) {
        return Err(format!(
            "no shell runs this, so `{operator}` would be an argument; write `sh -c '…'`, or quote it"
        ));
    }
    let unmask = |(position, piece): (usize, &str)| match position % 2 {
        0 => Some(Part::Text(piece.to_owned())),
        _ => line.0.get(piece.parse::<usize>().ok()?).cloned(),
    };
    Ok(words.iter().map(|word| Template(word.split(MARK).enumerate().filter_map(unmask).collect())).collect())
}

/// Drops the backslash of a continued line, also where YAML has already folded the line break into a space.
fn join_lines(text: &str) -> String {
    let (mut joined, mut quote, mut chars) = (String::new(), None, text.chars());
    while let Some(c) = chars.next() {
        if c == '\\' && quote != Some('\'') {
            match chars.next() {
                Some('\n') => {}
                Some(' ') if quote.is_none() && joined.ends_with(' ') => {}
                escaped => joined.extend([c].into_iter().chain(escaped)),
            }
            continue;
        }
        if matches!(c, '\'' | '"') && quote.is_none_or(|open| open == c) {
            quote = quote.xor(Some(c));
        }
        joined.push(c);
    }
    joined
}

/// Returns the position of the word after a shell's `-c`.
pub(super) fn position_of_a_script(command: &[Template]) -> Option<usize> {
    let mut words = command.iter().map(|word| word.render(&|_| None)).enumerate();
    words.find(|(_, word)| word.rsplit('/').next().is_some_and(|program| SHELLS.contains(&program)))?;
    let mut options = words.take_while(|(_, word)| word.starts_with('-') || word == "pipefail");
    options.find(|(_, word)| !word.starts_with("--") && word.ends_with('c')).map(|(position, _)| position + 1)
}
