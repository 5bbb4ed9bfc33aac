//! Parses single config values. Each error says what to write instead.

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use bytesize::ByteSize;
use http::HeaderName;
use http::uri::PathAndQuery;

use super::Ready;
use super::error::suggest;

/// Keeps every deadline far from overflowing the clock.
const LONGEST_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);

pub(super) fn duration(text: &str) -> Result<Duration, String> {
    let read = match text.parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        // humantime reads a capital M as months, which nobody means here.
        Err(_) => humantime::parse_duration(&text.to_lowercase()).ok(),
    };
    match read {
        Some(duration) if duration <= LONGEST_DURATION => Ok(duration),
        Some(_) => Err(format!("{text:?} is too long; the most is 365d")),
        None => Err(format!("{text:?} is not a duration; write 250ms, 30s, 5m or a number of seconds")),
    }
}

pub(super) fn duration_in(range: RangeInclusive<Duration>) -> impl Fn(&str) -> Result<Duration, String> {
    move |text| match duration(text)? {
        value if value < *range.start() => {
            Err(format!("{text:?} is too short; the least is {}", humantime::format_duration(*range.start())))
        }
        value if value > *range.end() => Err(format!(
            "{text:?} is too long; the most is {} (a bare number is seconds)",
            humantime::format_duration(*range.end())
        )),
        value => Ok(value),
    }
}

pub(super) fn positive_duration(text: &str) -> Result<Duration, String> {
    duration_in(Duration::from_millis(1)..=LONGEST_DURATION)(text)
}

pub(super) fn count(range: RangeInclusive<usize>) -> impl Fn(&str) -> Result<usize, String> {
    move |text| {
        let value = text.parse().ok().filter(|value| range.contains(value));
        value.ok_or_else(|| format!("expected a whole number from {} to {}, not {text:?}", range.start(), range.end()))
    }
}

pub(super) fn size(range: RangeInclusive<u64>) -> impl Fn(&str) -> Result<u64, String> {
    move |text| match text.parse::<ByteSize>().map(|size| size.as_u64()) {
        Ok(bytes) if bytes < *range.start() => {
            Err(format!("{text:?} is too small; the least is {} (a bare number is bytes)", ByteSize(*range.start())))
        }
        Ok(bytes) if bytes > *range.end() => {
            Err(format!("{text:?} is too big; the most is {}", ByteSize(*range.end())))
        }
        Ok(bytes) => Ok(bytes),
        Err(_) => Err(format!("{text:?} is not a size; write 64KiB, 10MiB, 2GiB or a number of bytes")),
    }
}

pub(super) fn boolean(text: &str) -> Result<bool, String> {
    one_of(&[("true", true), ("false", false)])(text)
}

pub(super) fn path(text: &str) -> Result<&str, String> {
    match text {
        "" => Err("the path is empty; give one, or remove the key".to_owned()),
        // The text is left out of the message, since it may be a private key.
        _ if text.contains('\n') || text.starts_with("-----BEGIN") => {
            Err("give the path of a file, not its content".to_owned())
        }
        _ => Ok(text),
    }
}

/// Returns `None` if the text is `word`, and otherwise parses the text with `read`.
pub(super) fn word_or<T>(
    word: &'static str,
    read: impl Fn(&str) -> Result<T, String>,
) -> impl Fn(&str) -> Result<Option<T>, String> {
    move |text| {
        if text.eq_ignore_ascii_case(word) {
            return Ok(None);
        }
        read(text).map(Some).map_err(|cause| match cause.strip_suffix(" works too") {
            Some(start) => format!("{start} and `{word}` work too"),
            None => format!("{cause}; `{word}` works too"),
        })
    }
}

pub(super) fn one_of<T: Copy>(choices: &[(&str, T)]) -> impl Fn(&str) -> Result<T, String> {
    move |text| {
        let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
        chosen.map(|(_, value)| *value).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
            format!("unknown value {text:?}; {}", suggest(text, &names))
        })
    }
}

pub fn listen_address(text: &str) -> Result<SocketAddr, String> {
    let on = |ip: Ipv4Addr, port: &str| Some(SocketAddr::from((ip, port.parse::<u16>().ok()?)));
    let address = match text.split_once(':') {
        None => on(Ipv4Addr::LOCALHOST, text),
        Some(("", port)) => on(Ipv4Addr::UNSPECIFIED, port),
        Some((host, port)) if host.eq_ignore_ascii_case("localhost") => on(Ipv4Addr::LOCALHOST, port),
        Some(_) => text.parse().ok(),
    };
    address.ok_or_else(|| format!("{text:?} is not an address; write 127.0.0.1:8000, 0.0.0.0:8000 or \"[::]:8000\""))
}

pub(super) fn header_name(text: &str) -> Result<HeaderName, String> {
    text.parse().map_err(|_| format!("{text:?} is not a header name; use letters, digits and hyphens"))
}

pub(super) fn probe_path(text: &str) -> Result<PathAndQuery, String> {
    let path = text.parse().ok().filter(|_| text.starts_with('/'));
    path.ok_or_else(|| format!("{text:?} is not a path; write for example /health_generate"))
}

pub(super) fn ready(text: &str) -> Result<Ready, String> {
    let (kind, service) = text.split_once(':').map_or((text, None), |(kind, service)| (kind, Some(service)));
    let probe = match (kind.to_ascii_lowercase().as_str(), service) {
        _ if text.starts_with('/') => text.parse().ok().map(Ready::Path),
        ("auto", None) => Some(Ready::Auto),
        ("tcp", None) => Some(Ready::Tcp),
        ("grpc", service) => Some(Ready::Grpc(service.unwrap_or_default().trim().to_owned())),
        _ => None,
    };
    probe.ok_or_else(|| format!("{text:?} is not a probe; use auto, a path such as /health, grpc, grpc:SERVICE or tcp"))
}

pub(super) fn credential(kind: &'static str) -> impl Fn(&str) -> Result<String, String> {
    move |text| match text {
        "" => Err(format!("the {kind} is empty; give one, or remove the key")),
        _ if text.contains(char::is_control) => {
            Err(format!("the {kind} has a control character, which no header can carry"))
        }
        _ => Ok(text.to_owned()),
    }
}
