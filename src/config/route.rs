//! Reads and evaluates an upstream's `match`, which selects the requests that the upstream takes.

use std::collections::BTreeSet;

use http::uri::Authority;
use http::{HeaderMap, HeaderName, HeaderValue};

use super::field::Field;
use super::key::{Kind, keys};
use super::kind::{section, text};
use super::{ConfigError, headers, shape};

#[derive(Clone, Default)]
pub struct Match {
    /// `match: none`: the upstream takes requests only as a fallback.
    pub is_none: bool,
    /// A host without a port matches any port.
    host: Option<Authority>,
    path_prefix: Option<String>,
    /// Sorted, so that the order in the file does not affect equality.
    headers: Vec<(HeaderName, HeaderValue)>,
    /// Sorted. An empty list matches any model, and also a request that names no model.
    pub models: Vec<String>,
    /// `host` and `path_prefix` as written in the file, for display: an expanded variable may be a secret.
    written: [Option<String>; 2],
}

keys!(MatchKeys {
    /// The request's Host or :authority.
    host: Authority => text(read_host),
    /// The start of its path.
    path_prefix: String => text(read_path_prefix),
    /// Headers with exactly these values.
    headers: Vec<(HeaderName, HeaderValue)> => Kind::new(shape::map_of(shape::named("text")), read_headers),
    /// The model that it is for. This needs an `api`.
    models: Vec<String> => Kind::new(shape::one_or_list(shape::named("text")), read_models),
});

pub(super) fn kind() -> Kind<Match> {
    let section = section!(MatchKeys, Match::read);
    Kind::new(shape::word_or("none", section.shape), move |field| match field.written() {
        Ok(word) if word.trim().eq_ignore_ascii_case("none") => Ok(Match { is_none: true, ..Match::default() }),
        _ => (section.read)(field),
    })
}

impl Match {
    pub fn takes_the_same_as(&self, other: &Self) -> bool {
        (&self.host, &self.path_prefix, &self.headers) == (&other.host, &other.path_prefix, &other.headers)
            && self.models == other.models
            && !(self.is_none || other.is_none)
    }

    fn read(keys: &MatchKeys) -> Result<Self, ConfigError> {
        let written = |field: Option<&Field>| Some(field?.written().ok()?.trim().to_owned());
        Ok(Self {
            is_none: false,
            headers: keys.headers().read()?,
            host: keys.host().optional()?,
            path_prefix: keys.path_prefix().optional()?,
            models: keys.models().optional()?.unwrap_or_default(),
            written: [written(keys.host().field), written(keys.path_prefix().field)],
        })
    }

    pub(super) fn has_a_host(&self) -> bool {
        self.host.is_some()
    }

    /// The number of conditions, then the length of the prefix. The greatest wins.
    pub(super) fn specificity(&self) -> (usize, usize) {
        let conditions = usize::from(self.host.is_some())
            + usize::from(self.path_prefix.is_some())
            + self.headers.len()
            + usize::from(!self.models.is_empty());
        (if self.is_none { usize::MAX } else { conditions }, self.path_prefix.as_ref().map_or(0, String::len))
    }

    /// Checks all conditions except `models`, which may need the body. `usual_port` applies if `host` has no port.
    pub fn holds(&self, host: Option<&Authority>, usual_port: u16, path: &str, headers: &HeaderMap) -> bool {
        self.holds_for_target(host, usual_port, path)
            && self.headers.iter().all(|(name, wanted)| headers.get_all(name).iter().any(|value| value == wanted))
    }

    pub fn header_names(&self) -> impl Iterator<Item = &HeaderName> {
        self.headers.iter().map(|(name, _)| name)
    }

    /// Checks only `host` and `path_prefix`.
    pub fn holds_for_target(&self, host: Option<&Authority>, usual_port: u16, path: &str) -> bool {
        let same_host = |wanted: &Authority| {
            host.is_some_and(|host| {
                host.host().trim_end_matches('.').eq_ignore_ascii_case(wanted.host().trim_end_matches('.'))
                    && wanted.port_u16().is_none_or(|port| host.port_u16().unwrap_or(usual_port) == port)
            })
        };
        !self.is_none
            && self.host.as_ref().is_none_or(same_host)
            && self.path_prefix.as_ref().is_none_or(|prefix| path.starts_with(prefix))
    }

    /// Describes the conditions for people. Header values are left out, because they may be a tenant's secret.
    pub fn describe(&self) -> String {
        if self.is_none {
            return "requests only as a fallback".to_owned();
        }
        let [host, path_prefix] = &self.written;
        let host = host.iter().map(|host| format!("host {host}"));
        let path = path_prefix.iter().map(|prefix| format!("paths under {prefix}"));
        let headers = self.headers.iter().map(|(name, _)| format!("requests with the right {name} header"));
        let conditions: Vec<_> = host
            .chain(path)
            .chain(headers)
            .chain((!self.models.is_empty()).then(|| format!("models {}", self.models.join(", "))))
            .collect();
        if conditions.is_empty() { "any request".to_owned() } else { conditions.join(" and ") }
    }

    /// The path and the headers of a request that this match takes.
    pub fn example(&self) -> (&str, Vec<String>) {
        let [host, path_prefix] = &self.written;
        let host = host.iter().map(|host| format!("host: {host}"));
        let headers = self.headers.iter().map(|(name, _)| format!("{name}: VALUE"));
        (path_prefix.as_deref().unwrap_or("/"), host.chain(headers).collect())
    }
}

fn read_host(text: &str) -> Result<Authority, String> {
    let host = text.parse::<Authority>().ok().filter(|_| !text.contains(['*', '@']));
    host.ok_or_else(|| format!("{text:?} is not a host; write one whole name, such as models.example"))
}

pub(super) fn read_path_prefix(text: &str) -> Result<String, String> {
    if text.starts_with('/') && !text.contains(['?', '#', '*', ' ']) {
        return Ok(text.to_owned());
    }
    Err(format!("{text:?} is not the start of a path; write for example /v1/, with no wildcard or query"))
}

fn read_headers(map: &Field) -> Result<Vec<(HeaderName, HeaderValue)>, ConfigError> {
    headers::read(map, |name| {
        (name == http::header::HOST).then_some("HTTP/2 requests have no such header; use `match.host`")
    })
}

fn read_models(list: &Field) -> Result<Vec<String>, ConfigError> {
    let name = |text: &str| match text {
        "" => Err("the name is empty"),
        _ if text.contains(['*', ',']) => Err("write each whole name as an item of a list, such as [small, large]"),
        _ => Ok(text.to_owned()),
    };
    let models: BTreeSet<_> = list.items().iter().map(|item| item.parse(name)).collect::<Result<_, _>>()?;
    if models.is_empty() {
        return Err(list.error("the list is empty, so no request would match; name a model, or remove `models`"));
    }
    Ok(models.into_iter().collect())
}
