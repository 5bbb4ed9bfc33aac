//! Reads `cors` and `trusted_proxies`.

use std::net::IpAddr;

use http::{HeaderValue, Uri};
use ipnet::IpNet;

use super::key::{Kind, keys};
use super::kind::{list, section, text};
use super::{ConfigError, Place};

const ANY: &str = "*";

/// The web pages that may call gpulb.
#[derive(Clone, Debug)]
pub struct Cors {
    /// As browsers send them, or `*`.
    origins: Vec<String>,
}

keys!(CorsKeys {
    /// The sites whose pages may call, such as https://chat.example; or "*".
    origins: Vec<String> => list(text(read_origin)),
});

/// The origins may also stand directly under `cors`.
pub(super) fn cors() -> Kind<Option<Cors>> {
    let (section, origins) = (section!(CorsKeys, Cors::read).requiring(&["origins"]), list(text(read_origin)));
    let shape = serde_json::json!({"anyOf": [section.shape, origins.shape]});
    Kind::new(shape, move |field| match field.written() {
        Ok(word) if word.trim().eq_ignore_ascii_case("none") => Ok(None),
        _ if field.entries().is_ok() => (section.read)(field).map(Some),
        _ => Cors::of((origins.read)(field)?, &field.place).map(Some),
    })
}

impl Cors {
    fn read(keys: &CorsKeys) -> Result<Self, ConfigError> {
        Self::of(keys.origins().optional()?.unwrap_or_default(), &keys.origins().place())
    }

    fn of(origins: Vec<String>, place: &Place) -> Result<Self, ConfigError> {
        if origins.is_empty() {
            return Err(place.error("give a list such as [\"https://chat.example\"], or \"*\""));
        }
        Ok(Self { origins })
    }

    pub fn names(&self, origin: &HeaderValue) -> bool {
        self.origins.iter().any(|listed| listed != ANY && origin.as_bytes().eq_ignore_ascii_case(listed.as_bytes()))
    }

    pub fn allows(&self, origin: &HeaderValue) -> bool {
        self.names(origin) || self.origins.iter().any(|listed| listed == ANY)
    }
}

/// A browser sends no last slash and no default port, so those are dropped here.
fn read_origin(text: &str) -> Result<String, String> {
    if text == ANY {
        return Ok(text.to_owned());
    }
    let origin = |uri: Uri| {
        let (scheme, authority) = (uri.scheme_str()?, uri.authority()?);
        let is_usual = matches!((scheme, authority.port_u16()), ("http", Some(80)) | ("https", Some(443)));
        let is_bare = uri.path() == "/" && !text.contains(['*', '@', '?', '#', ',']);
        is_bare.then(|| format!("{scheme}://{}", if is_usual { authority.host() } else { authority.as_str() }))
    };
    text.to_ascii_lowercase().parse().ok().and_then(origin).ok_or_else(|| {
        format!("{text:?} is not an origin; write a scheme and one whole host, such as https://chat.example, or \"*\"")
    })
}

pub(super) fn read_network(text: &str) -> Result<IpNet, String> {
    let address = || Some(text.trim_matches(['[', ']']).parse::<IpAddr>().ok()?.to_canonical().into());
    text.parse().ok().or_else(address).ok_or_else(|| {
        format!(
            "{text:?} is not an address or a range; write each as an item of a list, such as [127.0.0.1, 10.0.0.0/8]"
        )
    })
}
