//! Reads `api_keys`: who may call, with which rights, and with which share of the workers.

use http::HeaderName;
use http::header::AUTHORIZATION;
use serde_json::json;

use super::error::nearest;
use super::field::Field;
use super::key::{Key, Kind, keys};
use super::kind::{boolean, choice, count_or, list, section, text};
use super::values::{credential, header_name, word_or};
use super::{API_KEY, ConfigError, Placed, Upstream, error, shape};

const LONGEST_NAME: usize = 64;
const WEIGHTS: std::ops::RangeInclusive<f64> = 0.001..=1_000_000.0;

/// The first in this order is served first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Priority {
    High,
    #[default]
    Normal,
    Low,
}

impl Priority {
    pub const NAMES: [(&str, Self); 3] = [("high", Self::High), ("normal", Self::Normal), ("low", Self::Low)];

    pub fn named(name: &[u8]) -> Option<Self> {
        Self::NAMES.iter().find(|(known, _)| name.eq_ignore_ascii_case(known.as_bytes())).map(|(_, it)| *it)
    }

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize].0
    }
}

#[derive(Clone)]
pub struct ApiKey {
    pub name: String,
    /// False for a plain string, whose name is `key-N`.
    pub is_named: bool,
    pub secret: String,
    pub priority: Priority,
    pub weight: f64,
    pub max_in_flight: Option<usize>,
    /// `None` is all.
    pub upstreams: Option<Vec<Placed<String>>>,
    pub user_header: Option<HeaderName>,
    pub manages_models: bool,
    /// Why the secret is probably not what the operator means.
    pub warning: Option<ConfigError>,
}

keys!(NamedKeys {
    /// What metrics, the log and `gpulb usage` show.
    name: String => text(read_name),
    /// The secret.
    key: String => text(credential("API key")),
    /// A higher priority goes first.
    priority: Priority = "normal" => choice(&Priority::NAMES),
    /// Its share of the workers' time, within its priority.
    weight: f64 = "1" => text(read_weight),
    /// Its requests at once, over all upstreams; the rest wait.
    max_in_flight: Option<usize> = "unlimited" => count_or("unlimited", 1..=1_000_000),
    /// The upstreams that it may use.
    upstreams: Vec<Placed<String>> = "all" => list(Kind::new(shape::named("text"), read_upstream)),
    /// Its time is shared evenly among the values of this header; or none.
    user_header: Option<HeaderName> = "none" => text(word_or("none", read_user_header)),
    /// Whether it may load, unload, pull or delete models.
    manage_models: bool = "false" => boolean(),
});

/// An entry is a plain string or a section.
pub(super) fn kind() -> Kind<Vec<Placed<ApiKey>>> {
    let (plain, named) = (text(credential("API key")), section!(NamedKeys, read_named).requiring(&["name", "key"]));
    list(Kind::new(json!({"anyOf": [plain.shape, named.shape]}), move |field| {
        // YAML reads a bare `{word}` as a map, and `written` reads it back as text.
        let names = NamedKeys::names();
        let has_a_known_word = field.entries().is_ok_and(|all| all.iter().any(|(word, _)| names.contains(word)));
        if !has_a_known_word && (field.written().is_ok() || field.is_list()) {
            return Ok(field.placed(unnamed((plain.read)(field)?)));
        }
        refuse_an_unknown_word(field)?;
        Ok(field.placed((named.read)(field)?))
    }))
}

/// Rejects an empty list, because it could mean either "deny all" or "allow all".
pub(super) fn read(key: &Key<Vec<Placed<ApiKey>>>, upstreams: &[Upstream]) -> Result<Vec<ApiKey>, ConfigError> {
    let Some(entries) = key.optional()? else { return Ok(Vec::new()) };
    if entries.is_empty() {
        return Err(key.place().error("the list is empty; give a key, or remove `api_keys` to let every request in"));
    }
    let known: Vec<_> = upstreams.iter().map(|upstream| upstream.name.as_str()).collect();
    let (mut keys, mut unnamed) = (Vec::<ApiKey>::new(), 0);
    for Placed { value: mut key, place } in entries {
        if !key.is_named {
            unnamed += 1;
            key.name = format!("key-{unnamed}");
        }
        if keys.iter().any(|earlier| earlier.name == key.name) {
            return Err(place.error(format!("two keys have the name `{}`; give each a name of its own", key.name)));
        }
        // Two plain strings may be equal, as they are when two variables hold the old and the next key.
        if let Some(twin) = keys.iter().find(|it| it.secret == key.secret && (it.is_named || key.is_named)) {
            return Err(place.error(format!(
                "`{}` has the same secret as `{}`, so gpulb could not tell them apart; give each its own",
                key.name, twin.name
            )));
        }
        key.upstreams.take_if(|names| matches!(names.as_slice(), [name] if is_all(name, &known)));
        if let Some(name) = key.upstreams.iter().flatten().find(|name| !known.contains(&name.value.as_str())) {
            let advice = error::suggest(&name.value, &known);
            return Err(name.place.error(format!("there is no upstream {:?}; {advice}", name.value)));
        }
        key.warning = doubt_about(&key.secret).map(|doubt| place.error(doubt));
        keys.push(key);
    }
    Ok(keys)
}

/// `[all]` means the upstream named `all` if there is one. The bare word always means every upstream.
fn is_all(name: &Placed<String>, known: &[&str]) -> bool {
    let is_in_a_list = name.place.path.ends_with(']');
    name.value.eq_ignore_ascii_case("all") && !(is_in_a_list && known.contains(&name.value.as_str()))
}

/// Any text can be a secret, so a slip in the file makes a valid key that nobody meant. The message never quotes it.
fn doubt_about(secret: &str) -> Option<&'static str> {
    let is_a_variable = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if ["name:", "name=", "key:", "key="].iter().any(|start| secret.starts_with(start)) {
        Some("this whole text is one secret, with every right; for a named key, write a space after each colon")
    } else if secret.strip_prefix('$').is_some_and(is_a_variable) {
        Some("the secret is a `$` and a word, which is easy to guess; to read a variable, write \"${NAME}\"")
    } else if secret.contains(char::is_whitespace) {
        Some("the secret has a space in it; leave out `Bearer`, and check the dash and indentation of the next line")
    } else {
        None
    }
}

fn unnamed(secret: String) -> ApiKey {
    ApiKey {
        name: String::new(),
        is_named: false,
        secret,
        priority: Priority::Normal,
        weight: 1.0,
        max_in_flight: None,
        upstreams: None,
        user_header: None,
        manages_models: true,
        warning: None,
    }
}

/// The usual message quotes the unknown word, which here may be a secret, as in `{key:abc}` or `{abc: chat}`.
fn refuse_an_unknown_word(entry: &Field) -> Result<(), ConfigError> {
    let names = NamedKeys::names();
    match entry.entries()?.into_iter().find(|(word, _)| nearest(word, &names).is_none()) {
        None => Ok(()),
        Some((_, field)) => Err(entry.place.at_the_line_of(&field.place).error(format!(
            "a word here is unknown (not shown, as it may be a secret); write each key as a line of a list, \
             `- {{name: NAME, key: SECRET}}`, with a space after each colon, and use only: {}",
            names.join(", ")
        ))),
    }
}

fn read_named(keys: &NamedKeys) -> Result<ApiKey, ConfigError> {
    let missing =
        |name| keys.0.place.error(format!("`{name}` is required, as in {{name: chat, key: \"${{CHAT_KEY}}\"}}"));
    let key = ApiKey {
        name: keys.name().optional()?.ok_or_else(|| missing("name"))?,
        is_named: true,
        secret: keys.key().optional()?.ok_or_else(|| missing("key"))?,
        priority: keys.priority().read()?,
        weight: keys.weight().read()?,
        max_in_flight: keys.max_in_flight().read()?,
        upstreams: Some(keys.upstreams().read()?),
        user_header: keys.user_header().read()?,
        manages_models: keys.manage_models().read()?,
        warning: None,
    };
    if key.name == key.secret {
        return Err(keys
            .name()
            .place()
            .error("the name is the secret itself, and metrics show it; choose another name"));
    }
    if key.upstreams.as_ref().is_some_and(Vec::is_empty) {
        return Err(keys.upstreams().place().error("the list is empty; name an upstream, or write `all`"));
    }
    Ok(key)
}

fn read_name(name: &str) -> Result<String, String> {
    let is_plain = |c: char| c.is_alphanumeric() || " -_./:@".contains(c);
    if name.is_empty() || name.chars().count() > LONGEST_NAME || !name.chars().all(is_plain) {
        return Err(format!("a key's name is 1 to {LONGEST_NAME} letters, digits, spaces and any of - _ . / : @"));
    }
    Ok(name.to_owned())
}

fn read_weight(text: &str) -> Result<f64, String> {
    text.parse().ok().filter(|weight| WEIGHTS.contains(weight)).ok_or_else(|| {
        let (least, most) = (WEIGHTS.start(), WEIGHTS.end());
        format!("expected a number from {least} to {most}, not {text:?}; for a key that goes last, set `priority: low`")
    })
}

fn read_upstream(field: &Field) -> Result<Placed<String>, ConfigError> {
    field.parse(|name| match name.contains(',') {
        true => Err("write several upstreams as a list, such as [chat, embed]"),
        false => Ok(field.placed(name.to_owned())),
    })
}

fn read_user_header(text: &str) -> Result<HeaderName, String> {
    match header_name(text)? {
        name if name == AUTHORIZATION || name == API_KEY => {
            Err(format!("{text:?} carries the key itself; name a header that tells this key's users apart"))
        }
        name => Ok(name),
    }
}
