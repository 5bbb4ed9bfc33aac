//! Defines and parses the address where a worker listens.

use std::fmt;
use std::path::PathBuf;

use http::Uri;
use http::uri::Authority;

/// The kernel's limit, without the NUL.
pub const LONGEST_SOCKET_PATH: usize = 107;

static LOCALHOST: Authority = Authority::from_static("localhost");

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Tcp(Authority),
    /// With the file of the authorities to trust. `None` means the system's.
    Tls(Authority, Option<PathBuf>),
    Unix(PathBuf),
}

impl Address {
    /// Parses a server's URL. Error messages never quote the URL, because it may contain a password.
    pub(super) fn read(text: &str, resolve: impl Fn(&str) -> Result<PathBuf, String>) -> Result<Self, String> {
        let refuse = |cause: &str| format!("{cause}; write it as http://127.0.0.1:9001 or unix:/run/model.sock");
        if let Some((_, path)) = text.split_once(':').filter(|(scheme, rest)| is_unix(scheme, rest)) {
            return match resolve(path)?.components().collect::<PathBuf>() {
                _ if path.trim_matches('/').is_empty() => Err(refuse("the socket's path is missing")),
                _ if path.starts_with('@') => Err(refuse("a socket must have a path, not an abstract name")),
                _ if path.starts_with("//") && !path.starts_with("///") => {
                    Err(refuse("two slashes would begin a host"))
                }
                _ if path.contains("{socket}") => Err(refuse("{socket} is for a worker that has a `command`")),
                _ if path.contains(":/") => Err(refuse("the URL may hold only the socket's path")),
                path if path.as_os_str().len() > LONGEST_SOCKET_PATH => Err(format!(
                    "a socket's whole path may have {LONGEST_SOCKET_PATH} bytes at most; use a shorter one"
                )),
                path => Ok(Self::Unix(path)),
            };
        }
        let uri: Uri = text.parse().map_err(|_| refuse("this is not a URL"))?;
        let authority =
            uri.authority().filter(|a| !a.host().is_empty()).ok_or_else(|| refuse("the URL has no host"))?;
        if !matches!(uri.scheme_str(), None | Some("http" | "https")) {
            return Err(refuse("the scheme must be http, https or unix"));
        }
        if authority.as_str().contains('@') || !matches!(uri.path(), "" | "/") || uri.query().is_some() {
            return Err(
                "the URL may hold only a host and a port, as in http://127.0.0.1:9001; remove the rest, since \
                        each request keeps its own path"
                    .to_owned(),
            );
        }
        if authority.as_str() != authority.host() && authority.port_u16().is_none_or(|port| port == 0) {
            return Err(refuse("the port must be from 1 to 65535"));
        }
        Ok(if uri.scheme_str() == Some("https") {
            Self::Tls(authority.clone(), None)
        } else {
            Self::Tcp(authority.clone())
        })
    }

    pub fn is_tls(&self) -> bool {
        matches!(self, Self::Tls(..))
    }

    pub(super) fn trusting(self, ca: Option<&PathBuf>) -> Self {
        if let Self::Tls(authority, _) = self { Self::Tls(authority, ca.cloned()) } else { self }
    }

    /// The host, without an IPv6 address's brackets, and the port. `None` for a Unix socket.
    pub fn host_and_port(&self) -> Option<(&str, u16)> {
        let port = self.port().unwrap_or(if self.is_tls() { 443 } else { 80 });
        (!matches!(self, Self::Unix(_))).then(|| (self.host().host().trim_matches(['[', ']']), port))
    }

    /// Returns the `Host` for a request to this address.
    pub fn host(&self) -> &Authority {
        match self {
            Self::Tcp(authority) | Self::Tls(authority, _) => authority,
            Self::Unix(_) => &LOCALHOST,
        }
    }

    pub fn port(&self) -> Option<u16> {
        self.host().port_u16()
    }

    pub fn url(&self) -> String {
        match self {
            Self::Tcp(_) => format!("http://{self}"),
            Self::Tls(..) | Self::Unix(_) => self.to_string(),
        }
    }
}

/// `unix:9001` means port 9001 on a host named `unix`, and not a socket path.
fn is_unix(scheme: &str, rest: &str) -> bool {
    scheme.eq_ignore_ascii_case("unix") && rest.parse::<u16>().is_err()
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(authority) => write!(f, "{authority}"),
            Self::Tls(authority, _) => write!(f, "https://{authority}"),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_unix_url_is_read_in_each_usual_spelling() {
        let read = |text: &str| {
            Address::read(text, |path| Ok(PathBuf::from("/etc/gpulb").join(path))).map(|address| address.url())
        };
        for text in ["unix:/etc/gpulb/a b.sock", "UNIX:///etc/gpulb/a b.sock", "unix:a b.sock", "unix:./a b.sock"] {
            assert_eq!(read(text).unwrap(), "unix:/etc/gpulb/a b.sock");
        }
        assert_eq!(read("unix:9001").unwrap(), "http://unix:9001");
        for (text, cause) in [
            ("unix:", "missing"),
            ("unix:@a", "abstract"),
            ("unix://a", "slashes"),
            ("unix:{socket}", "command"),
            ("unix:/a:/v1", "only the"),
            (&format!("unix:/{:0107}", 0), "107"),
        ] {
            assert!(read(text).unwrap_err().contains(cause), "{text}");
        }
    }
}
