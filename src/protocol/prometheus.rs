//! Merges pages in Prometheus's text format into one valid page. One bad line would make Prometheus refuse all of it.

use std::collections::BTreeMap;
use std::fmt::Write;

const TYPES: [&str; 5] = ["counter", "gauge", "histogram", "summary", "untyped"];
/// The samples of a histogram or a summary have these after the family's name.
const SUFFIXES: [&str; 4] = ["", "_bucket", "_sum", "_count"];

pub type Labels<'a> = [(&'a str, &'a str)];

/// The format wants each family's `TYPE` once, and its samples together.
#[derive(Default)]
struct Family {
    help: Option<String>,
    kind: Option<&'static str>,
    samples: String,
}

#[derive(Default)]
pub struct Families(BTreeMap<String, Family>);

impl Families {
    /// Reads a page, and adds `labels` to each sample. Fails at a bad line, or if the result would be over `most_bytes`.
    pub fn read(page: &str, labels: &Labels, most_bytes: usize) -> Result<Self, String> {
        let (mut families, mut current, mut bytes) = (BTreeMap::<String, Family>::new(), "", 0);
        for (number, line) in page.lines().map(str::trim).enumerate().filter(|(_, line)| !line.is_empty()) {
            let bad_line = || format!("its line {} is not in Prometheus's text format", number + 1);
            if let Some(comment) = line.strip_prefix('#') {
                let (keyword, rest) = first_word(comment);
                let (name, text) = first_word(rest);
                if !matches!(keyword, "HELP" | "TYPE") || !is_name(name) {
                    continue;
                }
                let family = families.entry(name.to_owned()).or_default();
                match keyword {
                    "HELP" => family.help = Some(text.to_owned()),
                    _ => family.kind = TYPES.into_iter().find(|kind| *kind == text),
                }
                (current, bytes) = (name, bytes + line.len() + size_of::<Family>());
            } else {
                let (name, sample) = relabel(line, labels).ok_or_else(bad_line)?;
                if !name.strip_prefix(current).is_some_and(|suffix| SUFFIXES.contains(&suffix)) || current.is_empty() {
                    (current, bytes) = (name, bytes + size_of::<Family>());
                }
                families.entry(current.to_owned()).or_default().samples.push_str(&sample);
                bytes += sample.len();
            }
            if bytes > most_bytes {
                return Err("it is too large once its labels are added".to_owned());
            }
        }
        Ok(Self(families))
    }

    /// Where two pages describe one family, the first description stays.
    pub fn merge(&mut self, other: Self) {
        for (name, other) in other.0 {
            let family = self.0.entry(name).or_default();
            (family.help, family.kind) = (family.help.take().or(other.help), family.kind.or(other.kind));
            family.samples.push_str(&other.samples);
        }
    }

    pub fn into_page(self) -> String {
        let mut page = String::new();
        for (name, Family { help, kind, samples }) in self.0 {
            let _ = help.map(|help| writeln!(page, "# HELP {name} {help}"));
            let _ = kind.map(|kind| writeln!(page, "# TYPE {name} {kind}"));
            page.push_str(&samples);
        }
        page
    }
}

/// Writes `name="value"`.
pub fn write_label(text: &mut String, name: &str, value: &str) {
    text.extend([name, "=\""]);
    for character in value.chars() {
        match character {
            '"' | '\\' | '\n' => text.extend(character.escape_default()),
            _ => text.push(character),
        }
    }
    text.push('"');
}

fn first_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.trim_start().split_once([' ', '\t']).unwrap_or((text.trim_start(), ""));
    (word, rest.trim_start())
}

fn is_name(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_:".contains(c))
}

/// Returns a sample's name, and its line with `added` in front of its own labels.
/// An own label with the name of an added one gets the prefix `exported_`, as in Prometheus itself.
fn relabel<'a>(line: &'a str, added: &Labels) -> Option<(&'a str, String)> {
    let (name, rest) = line.split_at(line.find(['{', ' ', '\t'])?);
    let (own, rest) = rest.trim_start().strip_prefix('{').map_or(Some((Vec::new(), rest)), read_labels)?;
    let (value, rest) = first_word(rest);
    // After a `#` comes an exemplar, which this format does not have.
    let timestamp = rest.split('#').next()?.trim();
    if !is_name(name)
        || !is_number(value)
        || !(timestamp.is_empty() || timestamp.parse::<u64>().is_ok_and(|it| it < 1 << 63))
    {
        return None;
    }
    let mut sample = format!("{name}{{");
    for (name, value) in added {
        write_label(&mut sample, name, value);
        sample.push(',');
    }
    for (name, value) in &own {
        let mut name = (*name).to_owned();
        if added.iter().any(|(taken, _)| *taken == name) {
            while own.iter().any(|(taken, _)| *taken == name) {
                name.insert_str(0, "exported_");
            }
        }
        sample.extend([&name, "=\"", value, "\","]);
    }
    sample.pop();
    sample.extend(["} ", value, if timestamp.is_empty() { "" } else { " " }, timestamp, "\n"]);
    Some((name, sample))
}

/// Go, which Prometheus is written in, refuses a number that overflows, and a sign before NaN.
fn is_number(text: &str) -> bool {
    text.parse::<f64>().is_ok_and(|number| match number {
        _ if number.is_nan() => text.len() == "NaN".len(),
        _ => number.is_finite() || !text.contains(|c: char| c.is_ascii_digit()),
    })
}

/// Reads the labels after a `{`. Returns them with their values still escaped, and the text after the `}`.
fn read_labels(mut text: &str) -> Option<(Vec<(&str, &str)>, &str)> {
    const MOST_LABELS: usize = 256;
    let mut labels = Vec::new();
    loop {
        text = text.trim_start();
        if let Some(rest) = text.strip_prefix('}') {
            return Some((labels, rest));
        }
        let (name, rest) = text.split_once('=')?;
        let (name, rest) = (name.trim_end(), rest.trim_start().strip_prefix('"')?);
        let mut is_escaped = false;
        let end = rest.find(|c| {
            let was_escaped = std::mem::take(&mut is_escaped);
            is_escaped = c == '\\' && !was_escaped;
            c == '"' && !was_escaped
        })?;
        let is_repeated = labels.iter().any(|(earlier, _)| *earlier == name);
        if !is_name(name) || name.contains(':') || name == "__name__" || is_repeated || labels.len() == MOST_LABELS {
            return None;
        }
        labels.push((name, &rest[..end]));
        text = rest[end + 1..].trim_start();
        text = text.strip_prefix(',').unwrap_or(text);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(page: &str, gpu: &str) -> Result<Families, String> {
        Families::read(page, &[("gpu", gpu)], 4096)
    }

    #[test]
    fn each_family_is_described_once_with_its_samples_together() {
        let page = "# HELP t Time.\r\n# TYPE t histogram\nt_bucket{le=\"+Inf\",} 2\nt_count 2 1700\n\n# note\n\
                    a:b { gpu = \"x\\\"},\" , exported_gpu=\"\\\\\"} NaN # {id=\"1\"} 2\n# EOF";
        let mut all = read(page, "0").unwrap();
        all.merge(read("# TYPE t gauge\nt_count{} 1e3", "1\"").unwrap());
        assert_eq!(
            all.into_page(),
            "a:b{gpu=\"0\",exported_exported_gpu=\"x\\\"},\",exported_gpu=\"\\\\\"} NaN\n# HELP t Time.\n# TYPE t histogram\n\
             t_bucket{gpu=\"0\",le=\"+Inf\"} 2\nt_count{gpu=\"0\"} 2 1700\nt_count{gpu=\"1\\\"\"} 1e3\n"
        );
    }

    #[test]
    fn a_page_that_prometheus_would_refuse_is_refused() {
        let pages =
            ["<html>", "{\"a\": 1}", "a", "a one", "a 1 2 3", "a{b=\"1} 2", "a{b=\"1\",b=\"2\"} 1", "1a 1", "a 1e999"];
        for page in pages.into_iter().chain([&*"a 1\n".repeat(1000)]) {
            assert!(read(page, "0").is_err(), "{page}");
        }
    }
}
