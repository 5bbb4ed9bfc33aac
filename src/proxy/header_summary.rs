//! Summarizes a message's headers in one pass, instead of a dozen lookups for headers that are usually absent.

use http::HeaderMap;

/// A colon, a space and the line's end.
const BYTES_AROUND_A_HEADER: usize = 4;

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct HeaderSummary {
    pub bytes: usize,
    /// Whether there is a hop-by-hop header to remove. `te: trailers` is always forwarded.
    pub has_hop_by_hop: bool,
    pub has_te: bool,
    pub has_expect: bool,
    pub has_cookie: bool,
    pub has_origin: bool,
    pub has_priority: bool,
    /// Whether the request came through another proxy.
    pub is_forwarded: bool,
    /// Whether there is a response header that only gpulb may set.
    pub has_own_header: bool,
    pub has_trailer: bool,
}

impl HeaderSummary {
    pub fn of(headers: &HeaderMap) -> Self {
        let mut summary = Self::default();
        for (name, value) in headers {
            let name = name.as_str();
            summary.bytes += name.len() + value.len() + BYTES_AROUND_A_HEADER;
            match name {
                "te" if value == "trailers" && !summary.has_te => summary.has_te = true,
                "expect" => summary.has_expect = true,
                "cookie" => summary.has_cookie = true,
                "origin" => summary.has_origin = true,
                "x-priority" => summary.has_priority = true,
                "trailer" => summary.has_trailer = true,
                "via" | "x-forwarded-for" => summary.is_forwarded = true,
                "x-gpu-device" | "x-gpulb-error" => summary.has_own_header = true,
                _ => summary.has_hop_by_hop |= is_hop_by_hop(name),
            }
        }
        summary
    }
}

pub(super) fn is_hop_by_hop(name: &str) -> bool {
    matches!(
        name,
        "connection" | "te" | "transfer-encoding" | "upgrade" | "keep-alive" | "proxy-connection" | "http2-settings"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_one_plain_te_may_stay() {
        let summary = |values: &[&str]| {
            HeaderSummary::of(&values.iter().map(|it| (http::header::TE, it.parse().unwrap())).collect())
        };
        assert_eq!(summary(&["trailers"]), HeaderSummary { bytes: 14, has_te: true, ..HeaderSummary::default() });
        assert!(summary(&["trailers, gzip"]).has_hop_by_hop && summary(&["trailers", "trailers"]).has_hop_by_hop);
    }
}
