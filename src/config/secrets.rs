//! Text that must not appear in logs, the status, `check` output or errors.

use std::borrow::Cow;

/// Parts of a variable's name which say that its value is a secret.
const TELLING_WORDS: [&str; 6] = ["KEY", "TOKEN", "SECRET", "PASSWORD", "PASS", "CREDENTIALS"];
/// Hiding a shorter value would garble ordinary words and numbers, and so give it away.
const SHORTEST: usize = 4;
const HIDDEN: &str = "[secret]";

/// Longest first, so that a secret that holds another is hidden whole.
#[derive(Clone, Default)]
pub struct Secrets(Vec<String>);

impl Secrets {
    pub const NONE: Self = Self(Vec::new());

    pub(super) fn is_in_variable(name: &str) -> bool {
        let name = name.to_ascii_uppercase();
        name.rsplit('_').next().is_some_and(|last| TELLING_WORDS.iter().any(|word| last.ends_with(word)))
    }

    pub fn iter(&self) -> impl Iterator<Item = &String> {
        self.0.iter()
    }

    pub fn hide<'a>(&self, text: &'a str) -> Cow<'a, str> {
        self.0.iter().fold(
            text.into(),
            |text, secret| {
                if text.contains(secret) { text.replace(secret, HIDDEN).into() } else { text }
            },
        )
    }
}

impl FromIterator<String> for Secrets {
    fn from_iter<I: IntoIterator<Item = String>>(values: I) -> Self {
        // Workers' output is logged line by line.
        let trimmed =
            values.into_iter().flat_map(|value| value.lines().map(|line| line.trim().to_owned()).collect::<Vec<_>>());
        let mut secrets: Vec<_> = trimmed
            .filter(|secret| secret.len() >= SHORTEST && !matches!(secret.as_str(), "true" | "false" | "null"))
            .collect();
        secrets.sort_by(|a, b| b.len().cmp(&a.len()).then(a.cmp(b)));
        secrets.dedup();
        Self(secrets)
    }
}
