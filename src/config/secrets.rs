//! Finds and hides secrets, which must not appear in logs, the status, `check` output or errors.

use std::borrow::Cow;

/// A variable whose name ends with one of these words holds a secret.
const SECRET_SUFFIXES: [&str; 6] = ["KEY", "TOKEN", "SECRET", "PASSWORD", "PASS", "CREDENTIALS"];
/// Hiding a shorter value would damage ordinary words and numbers, and that would reveal the value.
const SHORTEST: usize = 4;
const HIDDEN: &str = "[secret]";
const MOST_OLD_SECRETS: usize = 64;

/// Sorted longest first, so that a secret that contains another secret is hidden completely.
#[derive(Clone)]
pub struct Secrets(Vec<String>);

impl Secrets {
    pub const NONE: Self = Self(Vec::new());

    pub(super) fn is_in_variable(name: &str) -> bool {
        let name = name.to_ascii_uppercase();
        name.rsplit('_').next().is_some_and(|last| SECRET_SUFFIXES.iter().any(|word| last.ends_with(word)))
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

/// The secrets of the present config and of earlier ones, which a worker that has not restarted may still print.
pub struct SecretHistory {
    newest_first: Vec<String>,
}

impl SecretHistory {
    pub const EMPTY: Self = Self { newest_first: Vec::new() };

    /// Adds the current config's secrets. Returns all secrets that must be hidden from now on.
    pub fn add(&mut self, present: &Secrets) -> Secrets {
        self.newest_first.retain(|old| !present.0.contains(old));
        self.newest_first.truncate(MOST_OLD_SECRETS);
        self.newest_first.splice(..0, present.0.iter().cloned());
        self.newest_first.iter().cloned().collect()
    }
}

impl FromIterator<String> for Secrets {
    fn from_iter<I: IntoIterator<Item = String>>(values: I) -> Self {
        // Treat each line of a secret as its own secret, because workers' output is logged line by line.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_secrets_are_forgotten_first() {
        let mut history = SecretHistory::EMPTY;
        let mut rotate = |number: usize| history.add(&[format!("key-{number:03}")].into_iter().collect());
        let hidden = (0..=100).map(&mut rotate).reduce(|_, latest| latest).unwrap();
        assert_eq!(hidden.hide("key-035 key-036 key-099 key-100"), "key-035 [secret] [secret] [secret]");
    }
}
