//! Reads a map from header names to values.

use http::{HeaderName, HeaderValue};

use super::ConfigError;
use super::field::Field;
use super::values::header_name;

/// Returns the headers sorted by name. `objection` says why a name is not allowed.
pub(super) fn read(
    map: &Field,
    objection: impl Fn(&HeaderName) -> Option<&'static str>,
) -> Result<Vec<(HeaderName, HeaderValue)>, ConfigError> {
    let mut headers: Vec<(HeaderName, HeaderValue)> = Vec::new();
    for (name, field) in map.entries()? {
        let name = header_name(name).map_err(|cause| field.error(cause))?;
        if let Some(objection) = objection(&name) {
            return Err(field.error(objection));
        }
        if headers.iter().any(|(earlier, _)| *earlier == name) {
            return Err(field.error("this header is repeated, as letter case does not count; keep one of the two"));
        }
        let value = |text: &str| text.parse().map_err(|_| "a header cannot hold a control character");
        headers.push((name, field.parse(value)?));
    }
    headers.sort_by(|a, b| a.0.as_str().cmp(b.0.as_str()));
    Ok(headers)
}
